"""The oldest ONNX Runtime that runs a model as it was measured.

The figures come from loading and running small models on the CPU provider of every release from
1.15 on, but for those of CUDA, which are from the kernels that its wheels hold.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from lpconvert.graph.op_traits import ATTENTION_BIAS_SLOTS, ATTENTIONS, SKIP_NORMS
from lpconvert.graph.walk import HALF_TYPES, all_nodes, input_at, is_op, op_name, opset_of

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
# Before it, CUDA's kernels sum the squares in 16 bits, and give zeros once they overflow.
_SKIP_NORM_IN_16_BITS = 27


def oldest_runtime(model: ir.Model, provider: str | None) -> str:
    needs = [_reading(opset_of(model), _BY_OPSET), _reading(model.ir_version, _BY_IR_VERSION)]
    needs += (need for node in all_nodes(model.graph) for need in _needs(node, provider))
    return f"1.{max(needs)}"


def _reading(version: int, releases: Mapping[int, int]) -> int:
    return min((x for highest, x in releases.items() if version <= highest), default=_NEWEST)


def _needs(node: ir.Node, provider: str | None) -> Iterator[int]:
    op, dtype = op_name(node), node.outputs[0].dtype if node.outputs else None
    yield _BY_OP.get(op, _OLDEST)
    if is_op(node, *ATTENTIONS) and input_at(node, ATTENTION_BIAS_SLOTS[op]) is not None:
        yield _SHARED_BIAS
    if provider == "cuda" and is_op(node, *SKIP_NORMS) and dtype in HALF_TYPES:
        yield _SKIP_NORM_IN_16_BITS
    # These kernels came a few at a time, and lpconvert knows only the newest release's.
    if provider == "cuda" and (op == "Attention" or dtype == ir.DataType.BFLOAT16):
        yield _NEWEST
