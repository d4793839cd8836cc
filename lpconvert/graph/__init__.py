"""Reading and editing ONNX graphs, with no knowledge of precision."""
