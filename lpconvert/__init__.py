"""Convert ONNX models to fp16, bf16 or int8, and show that they still compute the same thing."""
