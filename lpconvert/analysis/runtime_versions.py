"""The oldest ONNX Runtime that runs a model as it was measured.

The figures come from loading and running small models on the CPU provider of every release from
1.15 on. A target's file adds what its own kernels need.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.graph.op_traits import ATTENTION_BIAS_SLOTS, ATTENTIONS, BLOCK_LOOKUP, BLOCK_PRODUCT
from lpconvert.graph.walk import (
    all_nodes,
    input_at,
    is_op,
    is_tensor_of,
    op_name,
    opset_of,
)
from lpconvert.plan import Precision

# Releases are 1.x, and each number here is an x.
_OLDEST, _NEWEST = 15, 32
_BY_OPSET = {19: 15, 20: 17, 21: 18, 22: 21, 23: 23, 25: 24, 26: 25}
_BY_IR_VERSION = {9: 15, 10: 18, 11: 23, 13: 24}
_BY_OP = {
    BLOCK_LOOKUP: 23,
    BLOCK_PRODUCT: 17,
    "com.microsoft.MultiHeadAttention": 16,
    "com.microsoft.RotaryEmbedding": 17,
    "com.microsoft.SkipSimplifiedLayerNormalization": 16,
}
# 1.20 runs a bias that all heads share, and gives wrong results.
_SHARED_BIAS = 21
# Earlier optimisers fuse fp8 Q/DQ into an integer product, and then refuse that.
_FP8_PRODUCTS = 32
_BLOCK_BIAS = 5
_INT8 = ir.DataType.INT8


def oldest_runtime(model: ir.Model, of_kernels: Mapping[str, int]) -> str:
    needs = [_reading(opset_of(model), _BY_OPSET), _reading(model.ir_version, _BY_IR_VERSION)]
    needs += (need for node in all_nodes(model.graph) for need in _needs(node, of_kernels))
    return f"1.{max(needs)}"


def _reading(version: int, releases: Mapping[int, int]) -> int:
    return min((x for highest, x in releases.items() if version <= highest), default=_NEWEST)


def _needs(node: ir.Node, of_kernels: Mapping[str, int]) -> Iterator[int]:
    op, dtype = op_name(node), node.outputs[0].dtype if node.outputs else None
    yield _BY_OP.get(op, _OLDEST)
    if is_op(node, "QuantizeLinear") and dtype == ir.DataType.FLOAT8E4M3FN:
        yield _FP8_PRODUCTS
    if is_op(node, *ATTENTIONS) and input_at(node, ATTENTION_BIAS_SLOTS[op]) is not None:
        yield _SHARED_BIAS
    yield from (release for release, is_needed in _of_blocks(node) if is_needed)
    precision = next((x for x, half in HALF_FORMATS.items() if half.dtype == dtype), Precision.FP32)
    yield from (of_kernels.get(key, _OLDEST) for key in (op, precision, f"{op} {precision}"))


def _of_blocks(node: ir.Node) -> Iterator[tuple[int, bool]]:
    """Releases, each with whether the node has the form that it was the first to run rightly."""
    data = input_at(node, 0)
    in_4_bits = is_tensor_of(data, ir.DataType.INT4, ir.DataType.UINT4)
    if is_op(node, BLOCK_PRODUCT):
        weight = input_at(node, 1)
        yield 19, input_at(node, _BLOCK_BIAS) is not None
        yield 22, node.attributes.get_int("bits") == 8
        yield 29, weight is not None and weight.graph is not node.graph
    elif is_op(node, "DequantizeLinear"):
        is_transposed = any(is_op(x, "Transpose") for x in node.outputs[0].consumers())
        yield 19, in_4_bits or bool(node.attributes.get_int("block_size"))
        yield 20, is_transposed and in_4_bits
        yield 28, is_transposed and is_tensor_of(data, _INT8) and input_at(node, 2) is None
    elif is_op(node, "Cast"):
        yield 23, in_4_bits
