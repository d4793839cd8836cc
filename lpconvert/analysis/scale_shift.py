"""Read a node as `scale * x + shift`, with one constant of each for every channel."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.graph.walk import is_op, required_input

SCALE_SHIFT_OPS = ("Add", "BatchNormalization", "Div", "Mul", "Sub")


class ScaleShift(NamedTuple):
    """In float64. None stands for a part that the node does not have."""

    scale: np.ndarray | None = None
    shift: np.ndarray | None = None


def data_operand(node: ir.Node) -> ir.Value:
    return required_input(node, 0 if len(node.inputs) != 2 or is_constant(node.inputs[1]) else 1)


def as_scale_shift(
    node: ir.Node, channels: int, per_channel: Callable[[ir.Value], np.ndarray | None]
) -> ScaleShift | None:
    """`per_channel` reads an elementwise op's constant, since only the caller knows the axes."""
    if is_op(node, "BatchNormalization"):
        return _batch_norm(node, channels)
    if len(node.inputs) != 2:
        return None
    slot = 1 if is_constant(node.inputs[1]) else 0
    if (vector := per_channel(required_input(node, slot))) is None:
        return None
    match node.op_type, slot:
        case "Add" | "Sum", _:
            return ScaleShift(shift=vector)
        case "Sub", 1:
            return ScaleShift(shift=-vector)
        case "Sub", 0:
            return ScaleShift(-np.ones_like(vector), vector)
        case "Mul", _:
            return ScaleShift(vector)
        case "Div", 1 if vector.all():
            return ScaleShift(1 / vector)
    return None


def _batch_norm(node: ir.Node, channels: int) -> ScaleShift | None:
    trains = node.attributes.get_int("training_mode", 0) or any(x.name for x in node.outputs[1:])
    arrays = [x.astype(np.float64) for x in map(constant_array, node.inputs[1:]) if x is not None]
    if trains or [x.shape for x in arrays] != [(channels,)] * 4:
        return None
    gain, bias, mean, variance = arrays
    scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return ScaleShift(scale, bias - mean * scale)
