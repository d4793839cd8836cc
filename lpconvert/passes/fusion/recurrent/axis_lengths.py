"""Trace an axis back to where its length is set, so that equal lengths are known without names."""

from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.symbolic_shapes import Size, entries, static_size
from lpconvert.graph.op_traits import ARITHMETIC, RECURRENT
from lpconvert.graph.walk import input_at, is_op, rank_of, required_input
from lpconvert.passes.fusion.recurrent.layout import axis_origins, original

_MAX_DEPTH = 64
_ELEMENTWISE = (*ARITHMETIC, "Cast", "Relu", "LeakyRelu", "Sigmoid", "Tanh")


class Axis(NamedTuple):
    value: ir.Value
    position: int
    rank: int
    """Of the value, which may not declare it."""


class Length(NamedTuple):
    size: Size
    source: Axis | None = None
    """Where to read it at run time. None if it is static."""

    @property
    def is_declared(self) -> bool:
        """Whether the model's author, and not a gap in inference, tells it from other lengths."""
        return self.source is None or self.source.value.is_graph_input()


def length_of(axis: Axis) -> Length:
    name = None
    for _ in range(_MAX_DEPTH):
        value, index, rank = axis
        size = value.shape[index] if value.shape is not None and rank_of(value) == rank else None
        if isinstance(size, int):
            return Length(size)
        own = None if size is None else size.value
        name = own if own or value.is_graph_input() else name
        earlier = _earlier(Axis(original(value), index, rank))
        if isinstance(earlier, int):
            return Length(earlier)
        if not isinstance(earlier, Axis):
            name = earlier or name
            break
        axis = earlier
    return Length(name or (axis.value, axis.position), axis)


def leading_lengths(value: ir.Value, rank: int) -> tuple[Length, ...]:
    """Of all axes but the last, lined up as broadcasting does for a result of this rank."""
    own = rank if value.shape is None else len(value.shape)
    lengths = [length_of(Axis(value, index, own)) for index in range(own - 1)]
    return (*[Length(1)] * (rank - 1 - len(lengths)), *lengths)


def _earlier(axis: Axis) -> Axis | int | str | None:
    """An axis of an earlier value that is as long, or else the length or its name."""
    value, index, rank = axis
    if (node := value.producer()) is None or (data := input_at(node, 0)) is None:
        return None
    if is_op(node, "ConstantOfShape"):
        return _requested(data, index - rank)
    if is_op(node, "Expand", "Tile"):
        is_spread = static_size(data, index - rank) == 1 or rank_of(data) == 0
        return _requested(required_input(node, 1), index - rank) if is_spread else None
    if is_op(node, "Reshape"):
        size = _requested(required_input(node, 1), index - rank)
        return None if size in (0, -1) else size
    if is_op(node, *RECURRENT):
        is_batch = index == rank - 2 and not node.attributes.get_int("layout", 0)
        return Axis(data, 1, 3) if is_batch else None
    if is_op(node, "Gemm", "MatMul"):
        keeps_rows = rank_of(node.inputs[1]) == 2 and not node.attributes.get_int("transA", 0)
        return Axis(data, index, rank) if keeps_rows and index < rank - 1 else None
    if is_op(node, "Concat", "Split"):
        is_cut = node.attributes.get_int("axis", 0) % rank == index
        return None if is_cut else Axis(data, index, rank)
    if is_op(node, *_ELEMENTWISE):
        wide = [x for x in node.inputs if x is not None and not _is_single(x, index - rank)]
        return Axis(wide[0], index, rank) if len(wide) == 1 and _has(wide[0], rank) else None
    origins, before = axis_origins(node, rank) or ([None] * rank, rank)
    return None if (origin := origins[index]) is None else Axis(data, origin, before)


def _has(value: ir.Value, rank: int) -> bool:
    return rank_of(value) in (None, rank)


def _is_single(value: ir.Value, axis: int) -> bool:
    rank = rank_of(value)
    return rank is not None and (rank < -axis or static_size(value, axis) == 1)


def _requested(shape: ir.Value, axis: int) -> Axis | int | str | None:
    sizes = entries(shape) or []
    match sizes[axis] if len(sizes) >= -axis else None:
        case int() | str() as size:
            return size
        case (ir.Value() as value, int(index)):
            return Axis(value, index, rank_of(value) or 0)
    return None
