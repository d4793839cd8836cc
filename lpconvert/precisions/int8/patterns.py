"""The Q/DQ patterns round a node, as both planning and lowering must see them."""

import math

import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.graph.op_traits import CLAMPS, LAYOUT
from lpconvert.graph.walk import BYTE_TYPES, input_at, is_op, required_input, sole_consumer
from lpconvert.quant.qparams import QuantParams

# These only move values, so their results keep their input's scale and zero point.
KEEPS_QPARAMS = (*LAYOUT, "MaxPool")


def data_inputs(node: ir.Node) -> list[ir.Value]:
    return [x for x in (node.inputs if is_op(node, "Add", "Concat") else node.inputs[:1]) if x]


def qat_qparams(value: ir.Value) -> QuantParams | None:
    """The scale and zero point of a value that the model itself has already quantized."""
    node = value.producer()
    if node is None or not is_op(node, "DequantizeLinear"):
        return None
    scale, zero_point = constant_array(node.inputs[1]), constant_array(input_at(node, 2))
    dtype = required_input(node, 0).dtype
    if scale is None or scale.size != 1 or dtype not in BYTE_TYPES:
        return None
    return QuantParams(
        scale.item(), 0 if zero_point is None else zero_point.item(), dtype == ir.DataType.INT8
    )


def fused_activation(node: ir.Node) -> ir.Node | None:
    """A Relu or Clip whose work quantizing the node's result can do."""
    follower = sole_consumer(node.outputs[0])
    if follower is None or follower.graph is not node.graph or not is_op(node, "Conv", "Add"):
        return None
    return follower if activation_bounds(follower) is not None else None


def activation_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    if node is None or not is_op(node, *CLAMPS):
        return None
    bounds = [0.0 if is_op(node, "Relu") else -math.inf, math.inf]
    for slot, value in enumerate(node.inputs[1:]):
        if value is not None:
            if (array := constant_array(value)) is None:
                return None
            bounds[slot] = array.item()
    # Any other lower bound falls between two steps, and the runtime then keeps the op.
    return (bounds[0], bounds[1]) if bounds[0] == 0 < bounds[1] else None
