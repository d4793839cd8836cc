"""The array mathematics of quantization. Nothing here knows a graph."""
