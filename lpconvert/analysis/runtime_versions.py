"""The oldest ONNX Runtime that runs a model as it was measured.

The figures come from loading and running small models on the CPU provider of every release from
1.15 on. A target's file adds what its own kernels need.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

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
from lpconvert.runtime import installed_release

# Releases are 1.x, and each number here is an x.
_NEWEST = 32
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
_WRONG_RESULTS, OPTIMISER_ABORTS = "would compute it wrongly", "may abort as it optimises that"
_BLOCK_BIAS = 5
_INT8 = ir.DataType.INT8


@dataclass(frozen=True)
class Need:
    release: int
    cause: str
    harm: str = ""
    """What an older release would do, where it does not simply refuse the model."""

    def __str__(self) -> str:
        return (
            f"needs ONNX Runtime 1.{self.release} for {self.cause}, "
            f"and 1.{installed_release()} is installed"
        )


def oldest_runtime(model: ir.Model, of_kernels: Mapping[str, int]) -> str:
    return f"1.{max(need.release for need in _needs(model, of_kernels))}"


def unmet_needs(model: ir.Model, of_kernels: Mapping[str, int] | None = None) -> list[Need]:
    """What the installed release lacks, with the newest first."""
    needs = dict.fromkeys(_needs(model, of_kernels or {}))
    return sorted((x for x in needs if x.release > installed_release()), key=lambda x: -x.release)


def may_be_too_old() -> bool:
    return installed_release() < _NEWEST


def loads_opset(opset: int) -> bool:
    return _reading(opset, _BY_OPSET) <= installed_release()


def runs_block_tables() -> bool:
    return _BY_OP[BLOCK_LOOKUP] <= installed_release()


def _needs(model: ir.Model, of_kernels: Mapping[str, int]) -> Iterator[Need]:
    yield Need(_reading(opset_of(model), _BY_OPSET), f"opset {opset_of(model)}")
    yield Need(_reading(model.ir_version, _BY_IR_VERSION), f"IR version {model.ir_version}")
    for node in all_nodes(model.graph):
        yield from _of_node(node, of_kernels)


def _reading(version: int, releases: Mapping[int, int]) -> int:
    return min((x for highest, x in releases.items() if version <= highest), default=_NEWEST)


def _of_node(node: ir.Node, of_kernels: Mapping[str, int]) -> Iterator[Need]:
    op, dtype = op_name(node), node.outputs[0].dtype if node.outputs else None
    if op in _BY_OP:
        yield Need(_BY_OP[op], op)
    if is_op(node, "QuantizeLinear") and dtype == ir.DataType.FLOAT8E4M3FN:
        yield Need(_FP8_PRODUCTS, "fp8 products")
    if is_op(node, *ATTENTIONS) and input_at(node, ATTENTION_BIAS_SLOTS[op]) is not None:
        yield Need(_SHARED_BIAS, f"{op} with a bias", _WRONG_RESULTS)
    yield from _of_blocks(node)
    precision = next((x for x, half in HALF_FORMATS.items() if half.dtype == dtype), Precision.FP32)
    keys = (op, precision, f"{op} {precision}")
    yield from (Need(of_kernels[key], key) for key in keys if key in of_kernels)


def _of_blocks(node: ir.Node) -> Iterator[Need]:
    """Each release is the first to run that form of the node rightly."""
    data = input_at(node, 0)
    in_4_bits = is_tensor_of(data, ir.DataType.INT4, ir.DataType.UINT4)
    if is_op(node, BLOCK_PRODUCT):
        if input_at(node, _BLOCK_BIAS) is not None:
            yield Need(19, "MatMulNBits with a bias")
        if node.attributes.get_int("bits") == 8:
            yield Need(22, "MatMulNBits in 8 bits")
        if (weight := input_at(node, 1)) is not None and weight.graph is not node.graph:
            yield Need(29, "MatMulNBits in a body, on weights from outside it", _WRONG_RESULTS)
    elif is_op(node, "DequantizeLinear"):
        is_transposed = any(is_op(x, "Transpose") for x in node.outputs[0].consumers())
        if in_4_bits or node.attributes.get_int("block_size"):
            yield Need(19, "DequantizeLinear in blocks")
        if is_transposed and in_4_bits:
            yield Need(20, "a transposed 4-bit weight")
        if is_transposed and is_tensor_of(data, _INT8) and input_at(node, 2) is None:
            yield Need(28, "a transposed int8 weight without zero points", OPTIMISER_ABORTS)
    elif is_op(node, "Cast") and in_4_bits:
        yield Need(23, "a Cast from 4 bits")
