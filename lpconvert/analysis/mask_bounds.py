"""Between which numbers the values of a mask's arithmetic lie, to tell its sign.

Only the constants are known. A model input or an integer is taken for a flag, between 0 and 1,
and any other number for a small one of either sign.
"""

import math
from collections.abc import Collection, Container, Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.graph.op_traits import MOVES
from lpconvert.graph.walk import is_fp32, is_op, stored_tensor

FP32_LARGEST = float(np.finfo(np.float32).max)


class Bounds(NamedTuple):
    low: float
    high: float

    def __neg__(self) -> "Bounds":
        return Bounds(-self.high, -self.low)

    @property
    def may_be_infinite(self) -> bool:
        return max(-self.low, self.high) > FP32_LARGEST


_ZERO, _FLAG, _SMALL = Bounds(0, 0), Bounds(0, 1), Bounds(-1, 1)
_GIVEN_MASK, _ANY = Bounds(-math.inf, 0), Bounds(-math.inf, math.inf)


def mask_bounds(
    nodes: Iterable[ir.Node],
    values: Collection[ir.Value],
    masked: Container[ir.Value],
    given: Container[ir.Value],
) -> dict[ir.Value, Bounds]:
    """For each of `values`. `nodes` are in graph order, and `given` are the caller's masks."""
    found: dict[ir.Value, Bounds] = {}
    for value in values:
        if (tensor := stored_tensor(value)) is not None:
            found[value] = _of_tensor(tensor)
        elif value in given:
            found[value] = _GIVEN_MASK
        else:
            found[value] = _ANY if value in masked else _FLAG if value.is_graph_input() else _SMALL
    for node in nodes:
        if results := [x for x in node.outputs if x in found]:
            operands = [found.get(x, _SMALL) for x in node.inputs if x is not None and is_fp32(x)]
            if bounds := _of_result(node, operands):
                found.update(dict.fromkeys(results, bounds))
    return found


def _of_tensor(tensor: ir.TensorProtocol) -> Bounds:
    array = tensor.numpy()
    if not array.size or np.isnan(array).any():
        return _ANY
    return Bounds(float(array.min()), float(array.max()))


def _of_result(node: ir.Node, operands: list[Bounds]) -> Bounds | None:
    if is_op(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return _ZERO if fill is None else _of_tensor(fill)
    if not operands:
        return _FLAG if is_op(node, "Cast") else None
    if is_op(node, "Neg", "Sub"):
        operands[-1] = -operands[-1]
    if is_op(node, "Div") and operands[1].low * operands[1].high > 0:
        operands[1] = Bounds(1 / operands[1].high, 1 / operands[1].low)
    elif is_op(node, "Div"):
        return None
    if is_op(node, "Mul", "Div"):
        corners = [a * b if a and b else 0.0 for a, b in product(*operands)]
        return Bounds(min(corners), max(corners))
    lows, highs = zip(*operands, *[_ZERO] * is_op(node, "Pad", "Trilu"), strict=True)
    if is_op(node, "Add", "Sub", "Sum"):
        return Bounds(sum(lows), sum(highs))
    if is_op(node, "Max"):
        return Bounds(max(lows), max(highs))
    if is_op(node, *MOVES, "Clip", "Min"):
        return Bounds(min(lows), max(highs))
    return None
