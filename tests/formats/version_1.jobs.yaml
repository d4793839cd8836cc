version: 1
defaults: {output_dir: build, precisions: [fp16], eval: eval}
models:
  - path: mod*.onnx
  - path: model.onnx
    precisions: [bf16, int8, fused]
    calib: calib/
    depends_on: [calib]
    report: "build/{name}.{precision}.md"
    min_sqnr: 30
    int8: {min_sqnr: 20, method: minmax}
