# Try it in this folder with `lpconvert run`. Paths are relative to this file.
version: 1
defaults:
  output_dir: build
  precisions: [fp16]
models:
  - path: ../digits/*.onnx
    precisions: [fp16, int8]
    calib: ../digits/calib
    eval: ../digits/eval
    report: "build/{name}.{precision}.html"
    fp16: {min_sqnr: 50}
    int8: {min_sqnr: 30, min_top1: 0.99}
