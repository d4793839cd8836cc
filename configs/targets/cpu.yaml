# ONNX Runtime's CPU provider. docs/how-it-works.md explains the keys.
version: 1
title: a CPU
provider: cpu
default_for: [fp32, int8, int4]
half_ops: none
no_fp8: >-
  ONNX Runtime's CPU provider has no fp8 product, so the result would be slower than the original.
  For a CPU use --format int8. fp8 is for --target tensorrt or generic.
fusions:
  runtime_rms_norm: [fp32, int8, int4]
  gelu: [fp32, int8, int4]
  rotary: [fp32, int8, int4]
  attention: [fp32, int8, int4]
  residual_sum: [fp32]
int8:
  symmetric: false
  integer_results: true
  saturates: true
  dynamic: true
  microsoft_ops: true
  cpu_kernels: true
  float_only: [ConvTranspose, GRU, RNN]
blocks:
  microsoft_ops: true
  holds_bias: true
  packs_at_load: true

# The CPU kernels that the onnxruntime-gpu 1.32.0 wheel for Linux x86-64 registers.
# Each line is an op, then its float types by the version of its schema: `first-last types`.
kernels:
  Abs: 6-13 fp32
  Acos: 7-22 fp32
  Acosh: 9-22 fp32
  Add: 7-14 fp32
  Affine: 1 fp32
  AffineGrid: 20 fp32
  And: 7 other
  ArgMax: 1-13 fp32
  ArgMin: 1-13 fp32
  Asin: 7-22 fp32
  Asinh: 9-22 fp32
  Atan: 7-22 fp32
  Atanh: 9-22 fp32
  Attention: 23-24 fp32 fp16
  AveragePool: 7-22 fp32
  BatchNormalization: 7-15 fp32
  BitCast: 26 fp32 fp16 bf16
  BitShift: 11-28 other
  BitwiseAnd: 18 other
  BitwiseNot: 18 other
  BitwiseOr: 18 other
  BitwiseXor: 18 other
  BlackmanWindow: 17 fp32
  Cast: 6-28 fp32 fp16 bf16
  Ceil: 6-13 fp32
  Celu: 12-27 fp32, 28 fp32 fp16 bf16
  Clip: 6-11 fp32, 12-13 fp32 fp16
  Col2Im: 18 fp32
  Compress: 9-28 fp32 fp16 bf16
  Concat: 4-13 fp32 fp16 bf16
  ConcatFromSequence: 11 other
  ConstantOfShape: 9-25 fp32 fp16 bf16
  Conv: 1-22 fp32
  ConvInteger: 10 other
  ConvTranspose: 1-22 fp32
  Cos: 7-22 fp32
  Cosh: 9-22 fp32
  Crop: 1 fp32
  CumProd: 26 fp32
  CumSum: 11-14 fp32
  DFT: 17-20 fp32
  DeformConv: 19-22 fp32
  DepthToSpace: 1-28 fp32
  DequantizeLinear: 10-18 other, 19-25 fp32 fp16
  Det: 11-22 fp32
  Div: 7-14 fp32
  Dropout: 7-11 fp32 fp16, 12-22 fp32
  DynamicQuantizeLinear: 11 other
  DynamicSlice: 1 fp32 fp16 bf16
  Einsum: 12-27 fp32, 28 fp32 bf16
  Elu: 6-22 fp32
  Equal: 7-19 fp32
  Erf: 9-13 fp32
  Exp: 6-13 fp32
  Expand: 8-13 fp32 fp16
  EyeLike: 9-22 fp32
  Flatten: 1-25 fp32 fp16 bf16
  Floor: 6-13 fp32
  GRU: 7-22 fp32
  Gather: 1-13 fp32 fp16 bf16
  GatherElements: 11-13 fp32 fp16 bf16
  GatherND: 11-13 fp32 fp16 bf16
  Gelu: 20 fp32
  Gemm: 7-13 fp32
  GlobalAveragePool: 1-22 fp32
  GlobalLpPool: 2 fp32
  GlobalMaxPool: 1-22 fp32
  Greater: 7-13 fp32
  GreaterOrEqual: 12-16 fp32
  GridSample: 16-22 fp32
  HammingWindow: 17 fp32
  HannWindow: 17 fp32
  HardSigmoid: 6-22 fp32
  Hardmax: 1-13 fp32
  Identity: 1-25 fp32 fp16 bf16
  If: 1-25 fp32 fp16 bf16
  ImageScaler: 1 fp32
  InstanceNormalization: 6-22 fp32
  IsInf: 10-19 fp32, 20 fp32 fp16 bf16
  IsNaN: 9-19 fp32 fp16, 20 fp32 fp16 bf16
  LRN: 1-13 fp32
  LSTM: 7-22 fp32
  LayerNormalization: 1-17 fp32 fp16 bf16
  LeakyRelu: 6-16 fp32
  Less: 7-13 fp32
  LessOrEqual: 12-16 fp32
  Log: 6-13 fp32
  LogSoftmax: 1-13 fp32
  Loop: 1-25 fp32 fp16 bf16
  LpNormalization: 1-22 fp32
  LpPool: 2-22 fp32
  MatMul: 1-13 fp32
  MatMulInteger: 10 other
  Max: 6-11 fp32, 12-13 fp32 fp16
  MaxPool: 1-22 fp32
  MaxRoiPool: 1 fp32
  MaxUnpool: 9-22 fp32
  Mean: 6-13 fp32
  MeanVarianceNormalization: 1-13 fp32
  MelWeightMatrix: 17 fp32
  MemcpyFromHost: 1 fp32 fp16 bf16
  MemcpyToHost: 1 fp32 fp16 bf16
  Min: 6-11 fp32, 12-13 fp32 fp16
  Mod: 10-28 fp32 fp16
  Mul: 7-14 fp32
  Multinomial: 7 fp32
  Neg: 6-13 fp32
  NonMaxSuppression: 10-11 other
  NonZero: 9-13 fp32
  Not: 1 other
  OneHot: 9-27 fp32, 28 fp32 bf16
  Optional: 15 fp32 fp16 bf16
  OptionalGetElement: 15-18 fp32 fp16 bf16
  OptionalHasElement: 15-17 other, 18 fp32 fp16 bf16
  Or: 7 other
  PRelu: 7-16 fp32
  Pad: 2-20 fp32, 21-25 fp32 bf16
  ParametricSoftplus: 1 fp32
  Pow: 7-15 fp32
  QLinearConv: 10 other
  QLinearMatMul: 10-20 other, 21 fp32
  QuantizeLinear: 10-18 fp32, 19-25 fp32 fp16
  RMSNormalization: 23 fp32 fp16
  RNN: 7-22 fp32
  RandomNormal: 1 fp32
  RandomNormalLike: 1 fp32 fp16 bf16
  RandomUniform: 1 fp32
  RandomUniformLike: 1 fp32 fp16 bf16
  Range: 11-27 fp32
  Reciprocal: 6-13 fp32
  ReduceL1: 1-18 fp32
  ReduceL2: 1-18 fp32
  ReduceLogSum: 1-18 fp32
  ReduceLogSumExp: 1-18 fp32
  ReduceMax: 1-20 fp32
  ReduceMean: 1-18 fp32
  ReduceMin: 1-20 fp32
  ReduceProd: 1-18 fp32
  ReduceSum: 1-13 fp32
  ReduceSumSquare: 1-18 fp32
  RegexFullMatch: 20 other
  Relu: 6-14 fp32
  Reshape: 1-25 fp32 fp16 bf16
  Resize: 10-19 fp32
  ReverseSequence: 10-28 fp32 fp16 bf16
  RoiAlign: 10-16 fp32
  RotaryEmbedding: 23 fp32 fp16
  Round: 11-22 fp32 fp16
  STFT: 17 fp32
  Scale: 1 fp32
  ScaledTanh: 1 fp32
  Scan: 8-25 fp32 fp16 bf16
  Scatter: 9-10 fp32 fp16 bf16
  ScatterElements: 11-18 fp32 fp16 bf16
  ScatterND: 11-18 fp32 fp16 bf16
  Selu: 6-22 fp32
  SequenceAt: 11 fp32 fp16 bf16
  SequenceConstruct: 11 fp32 fp16 bf16
  SequenceEmpty: 11 other
  SequenceErase: 11 other
  SequenceInsert: 11 other
  SequenceLength: 11 other
  Shape: 1-25 fp32 fp16 bf16
  Shrink: 9 fp32 fp16 bf16
  Sigmoid: 6-13 fp32
  Sign: 9-13 fp32 fp16 bf16
  SimplifiedLayerNormalization: 1 fp32 fp16 bf16
  Sin: 7-22 fp32
  Sinh: 9-22 fp32
  Size: 1-25 fp32
  Slice: 1-13 fp32 fp16 bf16
  Softmax: 1-13 fp32
  Softplus: 1-22 fp32
  Softsign: 1-22 fp32
  SpaceToDepth: 1-28 fp32
  Split: 2-18 fp32 fp16 bf16
  SplitToSequence: 11-24 fp32 fp16
  Sqrt: 6-13 fp32
  Squeeze: 1-25 fp32 fp16 bf16
  StringConcat: 20 other
  StringNormalizer: 10 other
  StringSplit: 20 other
  Sub: 7-14 fp32
  Sum: 6-13 fp32
  Tan: 7-22 fp32
  Tanh: 6-13 fp32
  TensorScatter: 24 fp32 fp16 bf16
  TfIdfVectorizer: 9 fp32
  ThresholdedRelu: 1-22 fp32
  Tile: 6-13 fp32
  TopK: 1-24 fp32
  Transpose: 1-25 fp32 fp16 bf16
  Trilu: 14 fp32
  Unique: 11-27 fp32, 28 fp32 bf16
  Unsqueeze: 1-25 fp32 fp16 bf16
  Upsample: 7-9 fp32
  Where: 9-16 fp32
  Xor: 7 other
  ai.onnx.ml.ArrayFeatureExtractor: 1 fp32
  ai.onnx.ml.Binarizer: 1 fp32
  ai.onnx.ml.CastMap: 1 fp32
  ai.onnx.ml.CategoryMapper: 1 other
  ai.onnx.ml.DictVectorizer: 1 fp32
  ai.onnx.ml.FeatureVectorizer: 1 fp32
  ai.onnx.ml.Imputer: 1 fp32
  ai.onnx.ml.LabelEncoder: 1 other, 2-4 fp32
  ai.onnx.ml.LinearClassifier: 1 fp32
  ai.onnx.ml.LinearRegressor: 1 fp32
  ai.onnx.ml.Normalizer: 1 fp32
  ai.onnx.ml.OneHotEncoder: 1 fp32
  ai.onnx.ml.SVMClassifier: 1 fp32
  ai.onnx.ml.SVMRegressor: 1 fp32
  ai.onnx.ml.Scaler: 1 fp32
  ai.onnx.ml.TreeEnsemble: 5 fp32
  ai.onnx.ml.TreeEnsembleClassifier: 1-3 fp32
  ai.onnx.ml.TreeEnsembleRegressor: 1-3 fp32
  ai.onnx.ml.ZipMap: 1 other
  com.microsoft.Attention: 1 fp32
  com.microsoft.AttnLSTM: 1 fp32
  com.microsoft.BeamSearch: 1 fp32
  com.microsoft.BiasGelu: 1 fp32
  com.microsoft.BifurcationDetector: 1 other
  com.microsoft.BranchwiseRMSNorm: 1 fp32 fp16 bf16
  com.microsoft.CDist: 1 fp32
  com.microsoft.CausalConvWithState: 1 fp32
  com.microsoft.ConvTransposeWithDynamicPads: 1 fp32
  com.microsoft.CropAndResize: 1 fp32
  com.microsoft.DecoderMaskedMultiHeadAttention: 1 fp32
  com.microsoft.DequantizeLinear: 1 fp32
  com.microsoft.DynamicQuantizeLSTM: 1 fp32
  com.microsoft.DynamicQuantizeMatMul: 1 fp32
  com.microsoft.DynamicTimeWarping: 1 fp32
  com.microsoft.EmbedLayerNormalization: 1 fp32
  com.microsoft.EngramGate: 1 fp32 fp16
  com.microsoft.ExpandDims: 1 fp32 fp16 bf16
  com.microsoft.FastGelu: 1 fp32
  com.microsoft.FusedConv: 1 fp32
  com.microsoft.FusedGemm: 1 fp32
  com.microsoft.FusedMatMul: 1 fp32
  com.microsoft.GatedAdd: 1 fp32 fp16
  com.microsoft.GatedDeltaNet: 1 fp32 fp16 bf16
  com.microsoft.GatedRMSNorm: 1 fp32 fp16 bf16
  com.microsoft.GatherBlockQuantized: 1 fp32 fp16
  com.microsoft.GatherND: 1 fp32 fp16 bf16
  com.microsoft.GatherPacked: 1 fp32 fp16 bf16
  com.microsoft.Gelu: 1 fp32
  com.microsoft.GreedySearch: 1 fp32
  com.microsoft.GridSample: 1 fp32
  com.microsoft.GroupQueryAttention: 1 fp32 fp16
  com.microsoft.HyperConnectionPostMix: 1 fp32 fp16 bf16
  com.microsoft.HyperConnectionPreMix: 1 fp32 fp16 bf16
  com.microsoft.Inverse: 1 fp32 fp16
  com.microsoft.LinearAttention: 1 fp32
  com.microsoft.LinearAttentionGate: 1 fp32 fp16 bf16
  com.microsoft.MRotaryEmbedding: 1 fp32 fp16
  com.microsoft.MatMulBnb4: 1 fp32
  com.microsoft.MatMulFpQ4: 1 fp32
  com.microsoft.MatMulInteger16: 1 other
  com.microsoft.MatMulIntegerToFloat: 1 fp32
  com.microsoft.MatMulNBits: 1 fp32 fp16
  com.microsoft.MaxpoolWithMask: 1 fp32
  com.microsoft.MoE: 1 fp32
  com.microsoft.MoEGroupRouter: 1 fp32 fp16 bf16
  com.microsoft.MultiHeadAttention: 1 fp32
  com.microsoft.MurmurHash3: 1 fp32
  com.microsoft.NGramHashMapping: 1 other
  com.microsoft.NGramRepeatBlock: 1 fp32
  com.microsoft.NhwcMaxPool: 1 other
  com.microsoft.Pad: 1 fp32
  com.microsoft.QAttention: 1 fp32
  com.microsoft.QEmbedLayerNormalization: 1 fp32
  com.microsoft.QGemm: 1 fp32
  com.microsoft.QLinearAdd: 1 other
  com.microsoft.QLinearAveragePool: 1 other
  com.microsoft.QLinearConcat: 1 other
  com.microsoft.QLinearConv: 1 other
  com.microsoft.QLinearGlobalAveragePool: 1 other
  com.microsoft.QLinearLeakyRelu: 1 other
  com.microsoft.QLinearMul: 1 other
  com.microsoft.QLinearSigmoid: 1 other
  com.microsoft.QLinearSoftmax: 1 other
  com.microsoft.QLinearWhere: 1 other
  com.microsoft.QMoE: 1 fp32 fp16 bf16
  com.microsoft.QuantizeLinear: 1 fp32
  com.microsoft.QuickGelu: 1 fp32
  com.microsoft.Range: 1 fp32
  com.microsoft.RotaryEmbedding: 1 fp32 fp16
  com.microsoft.SampleOp: 1 fp32
  com.microsoft.Sampling: 1 fp32
  com.microsoft.ScaledSiLU: 1 fp32 fp16 bf16
  com.microsoft.SkipLayerNormalization: 1 fp32 fp16 bf16
  com.microsoft.SkipSimplifiedLayerNormalization: 1 fp32 fp16 bf16
  com.microsoft.SparseAttention: 1 fp32 fp16
  com.microsoft.SparseToDenseMatMul: 1 fp32
  com.microsoft.Tokenizer: 1 other
  com.microsoft.TransposeMatMul: 1 fp32
  com.microsoft.Trilu: 1 fp32
  com.microsoft.UnfoldTensor: 1 fp32 fp16 bf16
  com.microsoft.Unique: 1 fp32
  com.microsoft.VarlenCausalConvWithState: 1 fp32 fp16 bf16
  com.microsoft.VarlenNGramHashMapping: 1 other
  com.microsoft.WhisperBeamSearch: 1 fp32
  com.microsoft.WordConvEmbedding: 1 fp32
