# The default for `lpconvert fp16`. To change it, write a file with `extends: fp16`.
# The lists say what is wanted. The op's schema, the target and the safety rules can still refuse.
version: 1
unlisted: warn
ops:
  # Always lowered: nearly all of the work and the weights are here.
  allow: [
    Attention, CausalConvWithState, Conv, ConvTranspose, DeformConv, Einsum, GRU, Gemm,
    GroupedMatMul, LSTM, LinearAttention, MatMul, RNN, ai.onnx.preview.FlexAttention,
    com.microsoft.Attention, com.microsoft.FusedConv, com.microsoft.FusedGemm,
    com.microsoft.FusedMatMul, com.microsoft.GroupQueryAttention, com.microsoft.MultiHeadAttention,
    com.microsoft.NhwcConv, com.microsoft.TransposeMatMul,
    # Their packed weights stay as they are. Their scales and their arithmetic are lowered.
    com.microsoft.GatherBlockQuantized, com.microsoft.MatMulBnb4, com.microsoft.MatMulNBits,
  ]

  # Lowered when fed by lowered ops, unless downstream of an op that must stay in fp32.
  follow: [
    Abs, Add, Asinh, Atan, AveragePool, Celu, Clip, Col2Im, Cos,
    Div, Dropout, Elu, Erf, GeGLU, Gelu, GlobalAveragePool, GridSample,
    HardSigmoid, HardSwish, LayerNormalization, LeakyRelu, Max, MaxRoiPool, Mean, Min, Mish, Mul,
    PRelu, RMSNormalization, Resize, RoiAlign, RotaryEmbedding, Scatter,
    ScatterElements, ScatterND, Selu, Shrink, Sigmoid, SimplifiedLayerNormalization, Sin, Softmax,
    Softsign, Sub, Sum, SwiGLU, Swish, Tanh, ThresholdedRelu, Upsample,
    com.microsoft.BiasAdd, com.microsoft.BiasGelu, com.microsoft.BiasSoftmax,
    com.microsoft.BiasSplitGelu, com.microsoft.FastGelu, com.microsoft.Gelu,
    com.microsoft.QuickGelu, com.microsoft.RotaryEmbedding, com.microsoft.SkipLayerNormalization,
    com.microsoft.SkipSimplifiedLayerNormalization,
  ]

  # No numeric effect, so each takes whichever side saves casts.
  clear: [
    ArgMax, ArgMin, Cast, CastLike, CenterCropPad, Compress, Concat, Constant, ConstantOfShape,
    DepthToSpace, Expand, EyeLike, Flatten, Gather, GatherElements, GatherND, GlobalMaxPool,
    Hardmax, Identity, If, Loop, MaxPool, MaxUnpool, Neg, OneHot, Pad, ReduceMax, ReduceMin, Relu,
    Reshape, ReverseSequence, Scan, Shape, Sign, Size, Slice, SpaceToDepth, Split, Squeeze,
    TensorScatter, Tile, TopK, Transpose, Trilu, Unsqueeze, Where,
    # Comparisons and tests read a value as it was produced.
    Equal, Greater, GreaterOrEqual, IsInf, IsNaN, Less, LessOrEqual, NonZero,
    # A pair takes one side together, where the opset and the scale allow.
    DequantizeLinear, QuantizeLinear,
  ]

  # Stay in fp32.
  deny: [
    # Results that grow fast, or that magnify the error of the input.
    Acos, Acosh, Asin, Atanh, Cosh, Det, Exp, Expm1, Log, Log1p, LogSoftmax, Pow, Reciprocal, Sinh,
    Softplus, Sqrt, Tan,
    # Long sums and products.
    CumProd, CumSum, DFT, GlobalLpPool, LogCumSumExp, LpPool, NegativeLogLikelihoodLoss, ReduceL1,
    ReduceL2, ReduceLogSum, ReduceLogSumExp, ReduceMean, ReduceProd, ReduceSum, ReduceSumSquare,
    STFT, SoftmaxCrossEntropyLoss,
    # Normalisations whose kernels are free to accumulate in 16 bits.
    BatchNormalization, GroupNormalization, InstanceNormalization, LRN, LpNormalization,
    MeanVarianceNormalization, com.microsoft.EmbedLayerNormalization, com.microsoft.GroupNorm,
    com.microsoft.SkipGroupNorm,
    # Steps, positions and exact bit patterns.
    AffineGrid, BitCast, BlackmanWindow, Ceil, Floor, HammingWindow, HannWindow, MelWeightMatrix,
    Mod, NonMaxSuppression, Range, Round, Unique,
    # Another type draws other numbers from the same seed.
    Bernoulli, Multinomial, RandomNormal, RandomNormalLike, RandomUniform, RandomUniformLike,
    # Integer kernels, whose scales are fp32.
    ConvInteger, DequantizePacked, DynamicQuantizeLinear, MatMulInteger, Pack, QLinearConv,
    QLinearMatMul, Unpack, com.microsoft.DequantizeLinear, com.microsoft.DynamicQuantizeLSTM,
    com.microsoft.DynamicQuantizeMatMul, com.microsoft.MatMulIntegerToFloat,
    com.microsoft.QGemm, com.microsoft.QuantizeLinear,
    # Cast cannot convert a sequence or an optional.
    ConcatFromSequence, Optional, OptionalGetElement, OptionalHasElement, SequenceAt,
    SequenceConstruct, SequenceEmpty, SequenceErase, SequenceInsert, SequenceLength, SequenceMap,
    SplitToSequence,
    # No 16-bit form.
    And, BitShift, BitwiseAnd, BitwiseNot, BitwiseOr, BitwiseXor, ImageDecoder, Not, Or,
    RegexFullMatch, StringConcat, StringNormalizer, StringSplit, TfIdfVectorizer, Xor,
    ai.onnx.ml.ArrayFeatureExtractor, ai.onnx.ml.Binarizer, ai.onnx.ml.CastMap,
    ai.onnx.ml.CategoryMapper, ai.onnx.ml.DictVectorizer, ai.onnx.ml.FeatureVectorizer,
    ai.onnx.ml.Imputer, ai.onnx.ml.LabelEncoder, ai.onnx.ml.LinearClassifier,
    ai.onnx.ml.LinearRegressor, ai.onnx.ml.Normalizer, ai.onnx.ml.OneHotEncoder,
    ai.onnx.ml.SVMClassifier, ai.onnx.ml.SVMRegressor, ai.onnx.ml.Scaler, ai.onnx.ml.TreeEnsemble,
    ai.onnx.ml.TreeEnsembleClassifier, ai.onnx.ml.TreeEnsembleRegressor, ai.onnx.ml.ZipMap,
    # Training.
    ai.onnx.preview.training.Adagrad, ai.onnx.preview.training.Adam,
    ai.onnx.preview.training.Gradient, ai.onnx.preview.training.Momentum,
  ]
