"""Groups of ops, by what they do. These are facts, where the op lists in configs are wishes."""

LOOPS = ("Loop", "Scan")
CONTROL_FLOW = ("If", *LOOPS)
SHAPE_READERS = ("Shape", "Size")
"""They take a tensor of any type and never look at its values."""

LINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")
BLOCK_PRODUCT, BLOCK_LOOKUP = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"
PRODUCTS = (
    *(*LINEAR, *RECURRENT, "DeformConv", "Einsum"),
    *("com.microsoft.FusedConv", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul"),
    *("com.microsoft.MatMulBnb4", BLOCK_PRODUCT),
)
ATTENTION_BIAS_SLOTS = {
    "Attention": 3,
    "com.microsoft.Attention": 5,
    "com.microsoft.GroupQueryAttention": 10,
    "com.microsoft.MultiHeadAttention": 5,
}
"""The input that is added to the scores."""
ATTENTIONS = tuple(ATTENTION_BIAS_SLOTS)
SKIP_NORMS = (
    "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
)
SUM, SCORES = "sum", "scores"
"""Roles of the values that a fused op holds without giving them out."""
ADDITIONS = ("Add", "Sub", "Sum")
ARITHMETIC = (*ADDITIONS, "Clip", "Div", "Max", "Min", "Mul")
CLAMPS = ("Clip", "Relu")
AVERAGE_POOLS = ("AveragePool", "GlobalAveragePool")
QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_DRAWS_LIKE_INPUT = ("Bernoulli", "RandomNormalLike", "RandomUniformLike")
RANDOM_DRAWS = (*_DRAWS_LIKE_INPUT, "RandomNormal", "RandomUniform")

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
LAYOUT = (*RESHAPES, "Transpose")
VIEWS = (*LAYOUT, "Cast", "Identity")
"""The result is the whole first input, in another shape or type."""
CUTS = ("Gather", "Slice", "Split")
SELECTIONS = (*LAYOUT, *CUTS, "DepthToSpace", "Expand", "Identity", "SpaceToDepth", "Tile")
"""Each element of the result is an element of the first input."""
MOVES = (
    *(*SELECTIONS, "Cast", "Compress", "Concat", "GatherElements", "GatherND", "Neg", "OneHot"),
    *("Pad", "ScatterElements", "ScatterND", "Trilu", "Where"),
)
"""Each element of the result has the magnitude of an element of an input."""

SIZE_SLOTS = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "OneHot"), (1,)),
    **dict.fromkeys(("Pad", "Reshape", "Split", "SplitToSequence", "Tile", "Upsample"), (1,)),
    **dict.fromkeys(("Range", "com.microsoft.Range"), (0, 1, 2)),
    "Loop": (0,),
    "MaxUnpool": (2,),
    "Resize": (1, 2, 3),
}
"""The inputs whose values set the size of the result."""
CUT_SLOTS = {"Slice": (1, 2, 4), "TopK": (1,)}
"""The inputs whose values say how much of the first is kept."""

CLIP_INPUTS_OPSET = 11
"""From here on, Clip takes its bounds as inputs."""
REDUCE_INPUTS_OPSET = 18
"""From here on, every reduction takes its axes as an input."""
SLICE_INPUTS_OPSET = 10
"""From here on, Slice takes its bounds as inputs."""
WHERE_OPSET = 9
"""From here on, there is a Where."""
ONE_AXIS_OPSET = 13
"""From here on, Softmax and its like work along one axis, and flatten none."""
