"""The oldest ONNX Runtime that runs a model as it was measured.

The figures come from loading and running small models on the CPU provider of every release from
1.15 on. A target's file adds what its own kernels need.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.graph.op_traits import ATTENTION_BIAS_SLOTS, ATTENTIONS
from lpconvert.graph.walk import all_nodes, input_at, is_op, op_name, opset_of
from lpconvert.plan import Precision

# Releases are 1.x, and each number here is an x.
_OLDEST, _NEWEST = 15, 32
_BY_OPSET = {19: 15, 20: 17, 21: 18, 22: 21, 23: 23, 25: 24, 26: 25}
_BY_IR_VERSION = {9: 15, 10: 18, 11: 23, 13: 24}
_BY_OP = {
    "com.microsoft.MultiHeadAttention": 16,
    "com.microsoft.RotaryEmbedding": 17,
    "com.microsoft.SkipSimplifiedLayerNormalization": 16,
}
# 1.20 runs a bias that all heads share, and gives wrong results.
_SHARED_BIAS = 21


def oldest_runtime(model: ir.Model, of_kernels: Mapping[str, int]) -> str:
    needs = [_reading(opset_of(model), _BY_OPSET), _reading(model.ir_version, _BY_IR_VERSION)]
    needs += (need for node in all_nodes(model.graph) for need in _needs(node, of_kernels))
    return f"1.{max(needs)}"


def _reading(version: int, releases: Mapping[int, int]) -> int:
    return min((x for highest, x in releases.items() if version <= highest), default=_NEWEST)


def _needs(node: ir.Node, of_kernels: Mapping[str, int]) -> Iterator[int]:
    op, dtype = op_name(node), node.outputs[0].dtype if node.outputs else None
    yield _BY_OP.get(op, _OLDEST)
    if is_op(node, *ATTENTIONS) and input_at(node, ATTENTION_BIAS_SLOTS[op]) is not None:
        yield _SHARED_BIAS
    precision = next((x for x, half in HALF_FORMATS.items() if half.dtype == dtype), Precision.FP32)
    yield from (of_kernels.get(key, _OLDEST) for key in (op, precision, f"{op} {precision}"))
