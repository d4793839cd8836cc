"""Element types for the values that onnx's inference leaves untyped.

It stops at ONNX Runtime's own ops, at custom ops and at standard ops without an inference
function. Downstream of those, a schema's type parameters still settle most types.
"""

from collections.abc import Mapping

import onnx_ir as ir

from lpconvert.graph.flow import port_links
from lpconvert.graph.op_traits import CONTROL_FLOW
from lpconvert.graph.schemas import FP32_OUTPUTS, Signature, signature_of
from lpconvert.graph.walk import all_nodes, all_values, input_at, is_op, op_name

# Ops of ONNX Runtime's whose results have the type of one of their inputs.
_LIKE_INPUT = {
    "SimplifiedLayerNormalization": 1,
    "LayerNormalization": 1,
    "com.microsoft.DequantizeLinear": 1,
    "com.microsoft.EmbedLayerNormalization": 2,
    "com.microsoft.GatherBlockQuantized": 2,
    "com.microsoft.MatMulIntegerToFloat": 2,
    "com.microsoft.QAttention": 2,
    "com.microsoft.QLinearConcat": 1,
    "com.microsoft.QuantizeLinear": 2,
} | {
    f"com.microsoft.{op}": 0
    for op in (
        *("Attention", "BiasAdd", "BiasGelu", "BiasSoftmax", "BiasSplitGelu"),
        *("DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "FastGelu", "FusedConv", "FusedGemm"),
        *("FusedMatMul", "Gelu", "GroupNorm", "GroupQueryAttention", "MatMulNBits", "MoE"),
        *("MultiHeadAttention", "NhwcConv", "QuickGelu", "RotaryEmbedding", "SkipGroupNorm"),
        *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "TransposeMatMul"),
        *("GemmFastGelu", "GridSample", "Inverse", "Irfft", "MatMulBnb4", "NhwcFusedConv", "Rfft"),
        *("NhwcMaxPool", "QLinearAdd", "QLinearAveragePool", "QLinearGlobalAveragePool"),
        *("QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid", "QLinearSoftmax", "QMoE"),
        *("nchwc.AveragePool", "nchwc.Conv", "nchwc.GlobalAveragePool", "nchwc.GlobalMaxPool"),
        *("nchwc.MaxPool", "nchwc.ReorderInput", "nchwc.ReorderOutput", "nchwc.Upsample"),
    )
}
_INT32_OUTPUTS = {"com.microsoft.EmbedLayerNormalization": (1,)}


def propagate_types(model: ir.Model) -> bool:
    """Whether any value got a type."""
    untyped = [value for value in all_values(model.graph) if value.type is None]
    for node in all_nodes(model.graph):
        if all(value is None or value.type or not value.name for value in _values(node)):
            continue
        if is_op(node, *CONTROL_FLOW):
            for source, sink in port_links(node):
                sink.type = sink.type or source.type
        elif found := signature_of(node, model.opset_imports):
            _by_schema(node, found)
        elif op_name(node) in _LIKE_INPUT:
            _like_input(node)
    return any(value.type is not None for value in untyped)


def _values(node: ir.Node) -> tuple[ir.Value | None, ...]:
    return (*node.inputs, *node.outputs)


def _by_schema(node: ir.Node, found: Signature) -> None:
    slots = [(found.input_parameter(i), x) for i, x in enumerate(node.inputs) if x is not None]
    slots += [(found.output_parameter(i), x) for i, x in enumerate(node.outputs) if x.name]
    known = {parameter: value.type for parameter, value in slots if value.type}
    if is_op(node, "Cast") and node.attributes["to"].type == ir.AttributeType.INT:
        known[found.output_parameter(0)] = ir.TensorType(ir.DataType(node.attributes["to"].value))
    for parameter, value in slots:
        if value.type is None:
            shared = known.get(parameter) if parameter not in found.mixed else None
            value.type = shared or _only_type(found.types, parameter)


def _only_type(types: Mapping[str, frozenset[str]], parameter: str) -> ir.TensorType | None:
    name, *others = types.get(parameter) or [""]
    dtype = ir.DataType.__members__.get(name.removeprefix("tensor(").removesuffix(")").upper())
    return None if others or dtype is None else ir.TensorType(dtype)


def _like_input(node: ir.Node) -> None:
    op = op_name(node)
    source = input_at(node, _LIKE_INPUT[op])
    for slot, value in enumerate(node.outputs):
        if value.type is not None or not value.name:
            continue
        if slot in FP32_OUTPUTS.get(op, ()):
            value.type = ir.TensorType(ir.DataType.FLOAT)
        elif slot in _INT32_OUTPUTS.get(op, ()):
            value.type = ir.TensorType(ir.DataType.INT32)
        elif source is not None:
            value.type = source.type
