# Which ops may run on 8-bit integers. Every other op keeps float arithmetic.
version: 1
extends: fp16
rest: deny
unlisted: ignore
ops:
  # Quantized where the target runs that faster; elsewhere only their weights are stored in int8.
  # Gather counts where it reads an embedding table, and Einsum where it is a dense layer.
  allow: [
    Conv, ConvTranspose, Einsum, Gather, Gemm, GRU, LSTM, MatMul, RNN, com.microsoft.FusedConv,
    com.microsoft.FusedGemm, com.microsoft.FusedMatMul, com.microsoft.TransposeMatMul,
  ]
  # Quantized between quantized convolutions, so that values need not pass through float.
  follow: [
    Add, AveragePool, Clip, Concat, GlobalAveragePool, HardSigmoid, HardSwish, LeakyRelu, Mul, Relu,
    Sigmoid,
  ]
  # The same, and they leave the 8-bit values as they are.
  clear: [Flatten, MaxPool, Reshape, Resize, Slice, Split, Squeeze, Transpose, Unsqueeze]
