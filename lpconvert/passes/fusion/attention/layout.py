"""What a tensor's elements mean, in the order in which they lie in memory.

A Reshape changes no layout, and a Transpose reorders one. So any spelling of "split into heads"
can be followed, without knowing the exporter.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.size_algebra import Size, product, quotient
from lpconvert.analysis.size_inference import Sizes, permutation
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import is_fp32, is_op, producer_of


class AxisRole(Enum):
    BATCH = auto()
    HEAD = auto()
    GROUP = auto()
    """Among the query heads that share one head of keys and values."""
    QUERY = auto()
    KEY = auto()
    WIDTH = auto()
    """Of a head, or of a projection's input."""
    PIECE = auto()
    """Of a packed tensor, which also holds other operands."""


class SubAxis(NamedTuple):
    role: AxisRole
    size: Size
    chosen: int | None = None
    """Which piece is meant."""


Layout = tuple[SubAxis, ...]
"""Outermost first, and without parts of size 1."""


def joined(groups: Iterable[Iterable[SubAxis]]) -> Layout:
    return tuple(part for group in groups for part in group if part.size != 1)


def size_of(parts: Iterable[SubAxis]) -> Size:
    return product(part.size for part in parts)


def roles(parts: Iterable[SubAxis]) -> list[AxisRole]:
    return [part.role for part in parts]


def by_axis(layout: Layout, shape: Sequence[Size] | None) -> list[Layout] | None:
    """The parts that make up each axis, if no axis cuts through one."""
    groups, start = [], 0
    for size in shape or ():
        end = start
        while size_of(layout[start:end]) != size:
            if (end := end + 1) > len(layout):
                return None
        groups.append(layout[start:end])
        start = end
    return groups if shape is not None and start == len(layout) else None


def moves(node: ir.Node | None) -> bool:
    """Whether the node only gives an fp32 tensor another shape or order."""
    if node is None or not is_fp32(node.inputs[0] if node.inputs else None):
        return False
    if is_op(node, "Dropout"):
        return len(node.inputs) < 3 and not any(x.uses() for x in node.outputs[1:])
    return is_op(node, *RESHAPES, "Transpose", "Identity", "Cast") and is_fp32(node.outputs[0])


def after(node: ir.Node, layout: Layout, sizes: Sizes) -> Layout | None:
    if not is_op(node, "Transpose"):
        return layout
    axes = by_axis(layout, sizes.of(node.inputs[0]))
    return None if axes is None else joined(axes[x] for x in permutation(node, len(axes)))


def before(node: ir.Node, layout: Layout, sizes: Sizes) -> Layout | None:
    if not is_op(node, "Transpose"):
        return layout
    if (axes := by_axis(layout, sizes.of(node.outputs[0]))) is None:
        return None
    order = permutation(node, len(axes))
    return joined(axes[order.index(axis)] for axis in range(len(axes)))


def scalar(value: ir.Value | None, sizes: Sizes) -> float | None:
    """A number that is stored, or computed from a fixed width."""
    found = sizes.entries(value)
    return found.item() if found is not None and found.size == 1 and is_fp32(value) else None


def scaling(node: ir.Node | None, sizes: Sizes) -> tuple[ir.Value, float] | None:
    """The operand and the positive factor of a Mul or Div by one number."""
    if node is None or not is_op(node, "Mul", "Div"):
        return None
    for slot in (1, 0) if is_op(node, "Mul") else (1,):
        factor, data = scalar(node.inputs[slot], sizes), node.inputs[1 - slot]
        if data is not None and factor is not None and 1e-9 < factor < 1e9:
            return data, factor if is_op(node, "Mul") else 1 / factor
    return None


class Piece(NamedTuple):
    source: ir.Value
    axis: int
    pieces: int
    chosen: int


def equal_cut(value: ir.Value | None, sizes: Sizes) -> Piece | None:
    """Which of several equal pieces of another value this is."""
    node = producer_of(value, "Gather", "Slice", "Split")
    if node is None or value is None or (source := node.inputs[0]) is None:
        return None
    whole, piece = sizes.of(source), sizes.of(value)
    if whole is None or piece is None:
        return None
    length: Size
    if is_op(node, "Gather"):
        axis, at = node.attributes.get_int("axis", 0) % len(whole), sizes.ints(node, "", 1)
        start, length = at[0] if at and len(at) == 1 else None, 1
    else:
        differing = [i for i, (a, b) in enumerate(zip(whole, piece, strict=True)) if a != b]
        if len(differing) != 1:
            return None
        axis = differing[0]
        start, length = _start(node, value, axis, sizes), piece[axis]
    total = whole[axis]
    if not (
        isinstance(start, int) and isinstance(length, int) and isinstance(total, int) and total
    ):
        return None
    count, chosen = quotient(total, length), quotient(start + total * (start < 0), length)
    is_equal = isinstance(count, int) and isinstance(chosen, int) and 0 <= chosen < count
    return Piece(source, axis, total // length, start % total // length) if is_equal else None


def _start(node: ir.Node, piece: ir.Value, axis: int, sizes: Sizes) -> Size | None:
    if is_op(node, "Split"):
        earlier = [(sizes.of(x) or ())[axis] for x in node.outputs[: piece.index()]]
        return sum(x for x in earlier if isinstance(x, int))
    starts = sizes.ints(node, "starts", 1) or []
    is_plain = len(starts) == 1 and (len(node.inputs) < 5 or sizes.ints(node, "steps", 4) == [1])
    return starts[0] if is_plain else None
