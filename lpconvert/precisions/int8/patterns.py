"""The Q/DQ patterns round a node, as both planning and lowering must see them."""

import math

import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.graph.op_traits import CLAMPS, LAYOUT
from lpconvert.graph.walk import is_op, sole_consumer

# These only move values, so their results keep their input's scale and zero point.
KEEPS_QPARAMS = (*LAYOUT, "MaxPool", "Resize", "Slice", "Split")


def data_inputs(node: ir.Node) -> list[ir.Value]:
    reads_all = is_op(node, "Add", "Concat", "Mul")
    return [x for x in (node.inputs if reads_all else node.inputs[:1]) if x]


def fused_activation(node: ir.Node) -> ir.Node | None:
    """A Relu or Clip whose work quantizing the node's result can do."""
    follower = sole_consumer(node.outputs[0])
    if follower is None or follower.graph is not node.graph or not is_op(node, "Conv", "Add"):
        return None
    return follower if activation_bounds(follower) is not None else None


def hard_gate(node: ir.Node) -> tuple[float, float]:
    """The slope and offset of a HardSigmoid, or of the one inside a HardSwish."""
    if is_op(node, "HardSwish"):
        return 1 / 6, 0.5
    return node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)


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
