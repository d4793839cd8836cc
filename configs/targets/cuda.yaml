# ONNX Runtime's CUDA provider. docs/how-it-works.md explains the keys.
version: 1
title: ONNX Runtime's CUDA provider
provider: cuda
default_for: [fp16, bf16]
half_ops: kernels
tf32: true
rounds_each_step: true
no_int8: >-
  ONNX Runtime's CUDA provider has no fast int8 path.
  For NVIDIA GPUs use --target tensorrt or --format int4, or convert with lpconvert fp16.
no_fp8: >-
  ONNX Runtime's CUDA provider does not fuse fp8 Q/DQ into a product, so the result would be slower
  than fp16. fp8 is for --target tensorrt or generic.
# In int4, packed_attention would keep its weight in float, and joined_products would keep the
# search from raising one projection alone.
fusions:
  runtime_rms_norm: [fp32, fp16, bf16, int4]
  gelu: [fp32, fp16, bf16, int4]
  silu: [fp32, fp16, bf16, int4]
  skip_norm: [fp32, fp16, bf16, int4]
  rotary: [fp32, fp16, bf16, int4]
  packed_attention: [fp32, fp16, bf16]
  grouped_attention: [fp32, fp16, bf16, int4]
  attention: [fp32, fp16, bf16, int4]
  bias_gelu: [fp32, fp16, bf16, int4]
  joined_products: [fp32, fp16, bf16]
blocks:
  microsoft_ops: true
  int8_by_channel: true
  fp16_remainder: true
oldest_release:
  # Earlier kernels sum the squares in 16 bits, and give zeros once they overflow.
  com.microsoft.SkipLayerNormalization fp16: 27
  com.microsoft.SkipSimplifiedLayerNormalization fp16: 27
  # These kernels came a few at a time, and only this release's were examined.
  Attention: 32
  com.microsoft.GatherBlockQuantized: 32
  bf16: 32

# The CUDA kernels that the onnxruntime-gpu 1.32.0 wheel for Linux x86-64 registers.
# Each line is an op, then its float types by the version of its schema: `first-last types`.
kernels:
  Abs: 6-12 fp32 fp16, 13 fp32 fp16 bf16
  Add: 7-12 fp32 fp16, 13-14 fp32 fp16 bf16
  Affine: 1 fp32 fp16
  And: 7 other
  ArgMax: 1-12 fp32 fp16, 13 fp32 fp16 bf16
  ArgMin: 1-12 fp32 fp16, 13 fp32 fp16 bf16
  Attention: 23-24 fp32 fp16 bf16
  AveragePool: 7-21 fp32 fp16, 22 fp32 fp16 bf16
  BatchNormalization: 7-15 fp32 fp16
  BitShift: 11-28 other
  BitwiseAnd: 18 other
  BitwiseNot: 18 other
  BitwiseOr: 18 other
  BitwiseXor: 18 other
  Cast: 6-28 fp32 fp16 bf16
  Ceil: 6-13 fp32 fp16
  Clip: 6-11 fp32, 12-13 fp32 fp16
  Compress: 9-28 fp32 fp16 bf16
  Concat: 4-13 fp32 fp16 bf16
  ConcatFromSequence: 11 other
  ConstantOfShape: 9-25 fp32 fp16 bf16
  Conv: 1-21 fp32 fp16, 22 fp32 fp16 bf16
  ConvTranspose: 1-22 fp32 fp16
  Cos: 7-21 fp32 fp16, 22 fp32 fp16 bf16
  Crop: 1 fp32 fp16
  CumSum: 11-13 fp32, 14 fp32 fp16
  DeformConv: 19-21 fp32 fp16, 22 fp32 fp16 bf16
  DepthToSpace: 1-28 fp32 fp16
  DequantizeLinear: 10-18 other, 19-25 fp32 fp16
  Div: 7-12 fp32 fp16, 13-14 fp32 fp16 bf16
  Dropout: 7-12 fp32 fp16, 13 fp32 fp16 bf16
  DynamicSlice: 1 fp32 fp16 bf16
  Einsum: 12-28 fp32 fp16
  Elu: 6 fp32 fp16
  Equal: 7-10 other, 11-19 fp32 fp16
  Erf: 9-12 fp32 fp16, 13 fp32 fp16 bf16
  Exp: 6-12 fp32 fp16, 13 fp32 fp16 bf16
  Expand: 8-13 fp32 fp16 bf16
  EyeLike: 9 fp32
  Flatten: 1-25 fp32 fp16 bf16
  Floor: 6-13 fp32 fp16
  GRU: 7-22 fp32 fp16
  Gather: 1-13 fp32 fp16 bf16
  GatherElements: 11-13 fp32 fp16 bf16
  GatherND: 11-12 fp32 fp16, 13 fp32 fp16 bf16
  Gelu: 20 fp32 fp16 bf16
  Gemm: 7-12 fp32 fp16, 13 fp32 fp16 bf16
  GlobalAveragePool: 1-22 fp32 fp16
  GlobalMaxPool: 1-22 fp32 fp16
  Greater: 7-13 fp32 fp16
  GreaterOrEqual: 12-16 fp32 fp16
  GridSample: 16-22 fp32
  HardSigmoid: 6-21 fp32 fp16, 22 fp32 fp16 bf16
  HardSwish: 14-21 fp32 fp16, 22 fp32 fp16 bf16
  Identity: 1-25 fp32 fp16 bf16
  If: 1-25 fp32 fp16 bf16
  ImageScaler: 1 fp32 fp16
  InstanceNormalization: 6 fp32 fp16
  IsInf: 10-19 fp32, 20 fp32 fp16 bf16
  IsNaN: 9-12 fp32 fp16, 13-20 fp32 fp16 bf16
  LRN: 1-13 fp32 fp16
  LSTM: 7-22 fp32 fp16
  LayerNormalization: 1-17 fp32 fp16 bf16
  LeakyRelu: 6-16 fp32 fp16
  Less: 7-13 fp32 fp16
  LessOrEqual: 12-16 fp32 fp16
  Log: 6-13 fp32 fp16
  LogSoftmax: 1-13 fp32 fp16
  Loop: 1-25 fp32 fp16 bf16
  LpNormalization: 1-21 fp32 fp16, 22 fp32 fp16 bf16
  MatMul: 1-12 fp32 fp16, 13 fp32 fp16 bf16
  MatMulInteger: 10 other
  Max: 6-13 fp32 fp16 bf16
  MaxPool: 1-12 fp32 fp16
  MemcpyFromHost: 1 fp32 fp16 bf16
  MemcpyToHost: 1 fp32 fp16 bf16
  Min: 6-13 fp32 fp16 bf16
  Mod: 10-12 fp32 fp16, 13-28 fp32 fp16 bf16
  Mul: 7-12 fp32 fp16, 13-14 fp32 fp16 bf16
  Neg: 6-12 fp32 fp16, 13 fp32 fp16 bf16
  NonMaxSuppression: 10-11 other
  NonZero: 9-13 fp32 fp16
  Not: 1 other
  OneHot: 11-27 fp32 fp16, 28 fp32 fp16 bf16
  Or: 7 other
  PRelu: 7-16 fp32 fp16
  Pad: 2-25 fp32 fp16 bf16
  ParametricSoftplus: 1 fp32 fp16
  Pow: 7-12 fp32 fp16, 13-15 fp32 fp16 bf16
  QuantizeLinear: 10-18 fp32, 19-25 fp32 fp16
  RMSNormalization: 23 fp32 fp16 bf16
  RNN: 7-22 fp32 fp16
  RandomNormal: 1-21 fp32 fp16, 22 fp32 fp16 bf16
  RandomNormalLike: 1-22 fp32 fp16 bf16
  RandomUniform: 1-21 fp32 fp16, 22 fp32 fp16 bf16
  RandomUniformLike: 1-22 fp32 fp16 bf16
  Range: 11-27 fp32
  Reciprocal: 6-13 fp32 fp16
  ReduceL1: 1-18 fp32 fp16
  ReduceL2: 1-18 fp32 fp16
  ReduceLogSum: 1-18 fp32 fp16
  ReduceLogSumExp: 1-18 fp32 fp16
  ReduceMax: 1-20 fp32 fp16
  ReduceMean: 1-18 fp32 fp16 bf16
  ReduceMin: 1-20 fp32 fp16
  ReduceProd: 1-18 fp32 fp16
  ReduceSum: 1-12 fp32 fp16, 13 fp32 fp16 bf16
  ReduceSumSquare: 1-18 fp32 fp16
  Relu: 6-12 fp32 fp16, 13-14 fp32 fp16 bf16
  Reshape: 1-25 fp32 fp16 bf16
  Resize: 10-19 fp32 fp16
  ReverseSequence: 10-28 fp32 fp16 bf16
  RoiAlign: 10-15 fp32, 16-21 fp32 fp16, 22 fp32 fp16 bf16
  RotaryEmbedding: 23 fp32 fp16 bf16
  Round: 11-22 fp32 fp16
  ScaledTanh: 1 fp32 fp16
  Scan: 8-25 fp32 fp16 bf16
  Scatter: 9-10 fp32 fp16 bf16
  ScatterElements: 11-18 fp32 fp16 bf16
  ScatterND: 11-18 fp32 fp16 bf16
  Selu: 6 fp32 fp16
  SequenceAt: 11 fp32 fp16 bf16
  SequenceConstruct: 11 fp32 fp16 bf16
  SequenceEmpty: 11 other
  SequenceErase: 11 other
  SequenceInsert: 11 other
  SequenceLength: 11 other
  Shape: 1-25 fp32 fp16 bf16
  Shrink: 9 fp32 fp16
  Sigmoid: 6-12 fp32 fp16, 13 fp32 fp16 bf16
  Sign: 13 fp32 fp16 bf16
  SimplifiedLayerNormalization: 1 fp32 fp16 bf16
  Sin: 7-21 fp32 fp16, 22 fp32 fp16 bf16
  Size: 1-25 fp32 fp16 bf16
  Slice: 1-13 fp32 fp16 bf16
  Softmax: 1-12 fp32 fp16, 13 fp32 fp16 bf16
  Softplus: 1-21 fp32 fp16, 22 fp32 fp16 bf16
  Softsign: 1-21 fp32 fp16, 22 fp32 fp16 bf16
  SpaceToDepth: 1-28 fp32 fp16
  Split: 2-18 fp32 fp16 bf16
  Sqrt: 6-12 fp32 fp16, 13 fp32 fp16 bf16
  Squeeze: 1-25 fp32 fp16 bf16
  Sub: 7-12 fp32 fp16, 13-14 fp32 fp16 bf16
  Sum: 6-13 fp32 fp16 bf16
  Tanh: 6-12 fp32 fp16, 13 fp32 fp16 bf16
  TensorScatter: 24 fp32 fp16 bf16
  ThresholdedRelu: 1 fp32 fp16, 10 fp32 fp16
  Tile: 6-12 fp32 fp16, 13 fp32 fp16 bf16
  TopK: 1-23 fp32 fp16, 24 fp32 fp16 bf16
  Transpose: 1-25 fp32 fp16 bf16
  Trilu: 14 fp32 fp16 bf16
  Unsqueeze: 1-25 fp32 fp16 bf16
  Upsample: 7-9 fp32 fp16
  Where: 9-15 fp32 fp16, 16 fp32 fp16 bf16
  Xor: 7 other
  ai.onnx.ml.LabelEncoder: 2-4 fp32
  com.microsoft.Attention: 1 fp32 fp16 bf16
  com.microsoft.BeamSearch: 1 fp32 fp16
  com.microsoft.BiasAdd: 1 fp32 fp16
  com.microsoft.BiasDropout: 1 fp32 fp16 bf16
  com.microsoft.BiasGelu: 1 fp32 fp16 bf16
  com.microsoft.BiasSoftmax: 1 fp32 fp16
  com.microsoft.BiasSplitGelu: 1 fp32 fp16
  com.microsoft.BitmaskBiasDropout: 1 fp32 fp16 bf16
  com.microsoft.BitmaskDropout: 1 fp32 fp16 bf16
  com.microsoft.BranchwiseRMSNorm: 1 fp32 fp16 bf16
  com.microsoft.CausalConvWithState: 1 fp32 fp16 bf16
  com.microsoft.ComplexMul: 1 fp32 fp16
  com.microsoft.ComplexMulConj: 1 fp32 fp16
  com.microsoft.ConvTransposeWithDynamicPads: 1 fp32
  com.microsoft.DecoderAttention: 1 fp32 fp16
  com.microsoft.DecoderMaskedMultiHeadAttention: 1 fp32 fp16
  com.microsoft.DecoderMaskedSelfAttention: 1 fp32 fp16
  com.microsoft.DequantizeLinear: 1 fp16
  com.microsoft.DequantizeWithOrder: 1 fp32 fp16
  com.microsoft.DynamicSparseAttention: 1 fp32 fp16 bf16
  com.microsoft.DynamicTimeWarping: 1 fp32
  com.microsoft.EmbedLayerNormalization: 1 fp32 fp16
  com.microsoft.EngramGate: 1 fp32 fp16 bf16
  com.microsoft.FastGelu: 1 fp32 fp16 bf16
  com.microsoft.FusedConv: 1 fp32
  com.microsoft.FusedMatMul: 1 fp32 fp16 bf16
  com.microsoft.GatedAdd: 1 fp32 fp16 bf16
  com.microsoft.GatedDeltaNet: 1 fp32 fp16 bf16
  com.microsoft.GatedRMSNorm: 1 fp32 fp16 bf16
  com.microsoft.GatedRelativePositionBias: 1 fp32 fp16
  com.microsoft.GatherBlockQuantized: 1 fp32 fp16 bf16
  com.microsoft.GatherPacked: 1 fp32 fp16 bf16
  com.microsoft.Gelu: 1 fp32 fp16 bf16
  com.microsoft.GemmFloat8: 1 fp32 fp16 bf16
  com.microsoft.GemmaRotaryEmbedding: 1 fp32 fp16
  com.microsoft.GreedySearch: 1 fp32 fp16
  com.microsoft.GridSample: 1 fp32
  com.microsoft.GroupNorm: 1 fp32 fp16
  com.microsoft.GroupQueryAttention: 1 fp32 fp16 bf16
  com.microsoft.HyperConnectionLowRankMix: 1 fp32 fp16 bf16
  com.microsoft.HyperConnectionPostMix: 1 fp32 fp16 bf16
  com.microsoft.HyperConnectionPreMix: 1 fp32 fp16 bf16
  com.microsoft.Inverse: 1 fp32 fp16
  com.microsoft.Irfft: 1 fp32 fp16
  com.microsoft.LinearAttention: 1 fp32 fp16 bf16
  com.microsoft.LinearAttentionGate: 1 fp32 fp16 bf16
  com.microsoft.LongformerAttention: 1 fp32 fp16
  com.microsoft.MRotaryEmbedding: 1 fp32 fp16 bf16
  com.microsoft.MatMulBlockQuantizedFp4Weight: 1 fp32 fp16 bf16
  com.microsoft.MatMulBlockQuantizedFp8Weight: 1 fp32 fp16 bf16
  com.microsoft.MatMulBnb4: 1 fp32 fp16 bf16
  com.microsoft.MatMulNBits: 1 fp32 fp16 bf16
  com.microsoft.MatMulPacked: 1 fp32 fp16 bf16
  com.microsoft.MoE: 1 fp32 fp16 bf16
  com.microsoft.MoEGroupRouter: 1 fp32 fp16 bf16
  com.microsoft.MoEPacked: 1 fp16 bf16
  com.microsoft.MultiHeadAttention: 1 fp32 fp16 bf16
  com.microsoft.NGramHashMapping: 1 other
  com.microsoft.NGramRepeatBlock: 1 fp32
  com.microsoft.NhwcConv: 1 fp32 fp16
  com.microsoft.PackedAttention: 1 fp32 fp16
  com.microsoft.PackedMultiHeadAttention: 1 fp32 fp16
  com.microsoft.PackedSparseAttentionIndexer: 1 fp32 fp16 bf16
  com.microsoft.PackedSparseAttentionIndexerMerge: 1 other
  com.microsoft.PagedAttention: 1 fp32 fp16 bf16
  com.microsoft.QAttention: 1 fp32 fp16
  com.microsoft.QMoE: 1 fp32 fp16 bf16
  com.microsoft.QOrderedAttention: 1 fp32
  com.microsoft.QOrderedGelu: 1 fp32
  com.microsoft.QOrderedLayerNormalization: 1 fp32 fp16
  com.microsoft.QOrderedLongformerAttention: 1 fp32 fp16
  com.microsoft.QOrderedMatMul: 1 fp32
  com.microsoft.QuantizeLinear: 1 fp16
  com.microsoft.QuantizeWithOrder: 1 fp32 fp16
  com.microsoft.QuickGelu: 1 fp32 fp16 bf16
  com.microsoft.RMSNormRotary: 1 fp32 fp16 bf16
  com.microsoft.RelativePositionBias: 1 fp32 fp16
  com.microsoft.RemovePadding: 1 fp32 fp16
  com.microsoft.RestorePadding: 1 fp32 fp16
  com.microsoft.Rfft: 1 fp32 fp16
  com.microsoft.RotaryEmbedding: 1 fp32 fp16 bf16
  com.microsoft.RouterGateUpProj: 1 fp16 bf16
  com.microsoft.Sampling: 1 fp32 fp16
  com.microsoft.ScaledSiLU: 1 fp32 fp16 bf16
  com.microsoft.SkipGroupNorm: 1 fp32 fp16
  com.microsoft.SkipLayerNormalization: 1 fp32 fp16 bf16
  com.microsoft.SkipSimplifiedLayerNormalization: 1 fp32 fp16 bf16
  com.microsoft.SparseAttention: 1 fp16 bf16
  com.microsoft.SparseAttentionIndexer: 1 fp32 fp16 bf16
  com.microsoft.SparsePagedAttention: 1 fp32 fp16 bf16
  com.microsoft.SpeculativePrefixCommit: 1 other
  com.microsoft.SwiGLU: 1 fp32 fp16 bf16
  com.microsoft.TransposeMatMul: 1 fp32 fp16 bf16
  com.microsoft.Trilu: 1 fp32 fp16 bf16
  com.microsoft.UnfoldTensor: 1 fp32 fp16 bf16
  com.microsoft.VarlenCausalConvWithState: 1 fp32 fp16 bf16
  com.microsoft.VarlenNGramHashMapping: 1 other
  com.microsoft.WhisperBeamSearch: 1 fp32 fp16
