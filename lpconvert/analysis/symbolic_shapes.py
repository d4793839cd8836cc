"""Reading the shape arithmetic that exporters leave in a graph with dynamic axes."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, int_list
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import ENDLESS, input_at, is_op, op_name, rank_of, required_input

# A number, or a symbol that equals only the symbols of axes known to be as long.
Size = Hashable

_MAX_DEPTH = 16
_ARITHMETIC: dict[str, Callable[[int, int], int | None]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a // b if a >= 0 and b > 0 else None,
}


def static_size(value: ir.Value | None, axis: int) -> int | None:
    if value is None or value.shape is None or not -len(value.shape) <= axis < len(value.shape):
        return None
    size = value.shape[axis]
    return size if isinstance(size, int) else None


def sizes_of(value: ir.Value) -> list[Size] | None:
    """The length of each axis."""
    if value.shape is None:
        return None
    return [
        size if isinstance(size, int) else size.value or (value, axis)
        for axis, size in enumerate(value.shape)
    ]


def same_product(left: Sequence[Size], right: Sequence[Size]) -> bool:
    def factors(sizes: Sequence[Size]) -> tuple[int, Counter[Size]]:
        numbers = [size for size in sizes if isinstance(size, int)]
        return math.prod(numbers), Counter(size for size in sizes if not isinstance(size, int))

    return factors(left) == factors(right)


def axes_read(shape_node: ir.Node, rank: int) -> list[int]:
    """The axes whose lengths a Shape node gives."""
    attributes = shape_node.attributes
    return list(range(rank))[attributes.get_int("start", 0) : attributes.get_int("end", rank)]


def known_ints(node: ir.Node, attribute: str, slot: int) -> list[int] | None:
    """Like `int_list`, but it also follows arithmetic on the static axes of dynamic shapes."""
    value = input_at(node, slot)
    if value is None:
        return int_list(node, attribute, slot)
    found = entries(value)
    numbers = [entry for entry in found or [] if isinstance(entry, int)]
    return numbers if numbers == found else None


def slice_ranges(node: ir.Node) -> dict[int, slice] | None:
    """What a Slice takes from each axis that it names."""
    starts, ends = known_ints(node, "starts", 1), known_ints(node, "ends", 2)
    if starts is None or ends is None:
        return None
    has_axes = "axes" in node.attributes or input_at(node, 3) is not None
    axes = known_ints(node, "axes", 3) if has_axes else range(len(starts))
    steps = [1] * len(starts) if input_at(node, 4) is None else known_ints(node, "steps", 4)
    if axes is None or steps is None:
        return None
    return dict(zip(axes, map(slice, starts, ends, steps), strict=False))


def slice_cuts(node: ir.Node) -> dict[int, slice] | None:
    """Like `slice_ranges`, without the axes that are named but kept whole."""
    if (ranges := slice_ranges(node)) is None:
        return None
    return {
        axis: cut
        for axis, cut in ranges.items()
        if (cut.start, cut.step) != (0, 1)
        or cut.stop < (static_size(node.inputs[0], axis) or ENDLESS)
    }


def split_range(piece: ir.Value, length: int) -> slice | None:
    """Where one output of a Split lies along an axis of this length."""
    node, index = piece.producer(), piece.index() or 0
    assert node is not None
    sizes: list[int] | None = [-(-length // len(node.outputs))] * len(node.outputs)
    if "split" in node.attributes or input_at(node, 1) is not None:
        sizes = known_ints(node, "split", 1)
    return None if sizes is None else slice(sum(sizes[:index]), sum(sizes[: index + 1]))


def entries(value: ir.Value | None, depth: int = _MAX_DEPTH) -> list[Size] | None:
    """The elements of an integer scalar or vector."""
    if (array := constant_array(value)) is not None:
        return array.reshape(-1).tolist() if array.dtype.kind in "iu" else None
    if value is None:
        return None
    node = value.producer()
    found = _computed_entries(node, depth - 1) if node is not None and depth else None
    length = 1 if rank_of(value) == 0 else static_size(value, 0) if rank_of(value) == 1 else None
    if found is None and length is not None:
        return [(value, "entry", index) for index in range(length)]
    return found


def _computed_entries(node: ir.Node, depth: int) -> list[Size] | None:
    op = op_name(node)
    if op == "Shape":
        sizes = sizes_of(required_input(node, 0))
        return None if sizes is None else [sizes[axis] for axis in axes_read(node, len(sizes))]
    if op not in (*_ARITHMETIC, "Cast", "Concat", "Gather", "Slice", *RESHAPES, "Identity"):
        return None
    if any((rank_of(value) or 0) > 1 for value in (*node.inputs, *node.outputs)):
        return None
    first = entries(node.inputs[0], depth)
    if first is None or is_op(node, *RESHAPES, "Identity"):
        return first
    if op == "Cast":
        return first if node.outputs[0].dtype in (ir.DataType.INT32, ir.DataType.INT64) else None
    if op == "Slice":
        ranges = slice_ranges(node)
        return first[next(iter(ranges.values()))] if ranges else None
    if op == "Gather":
        at = constant_array(node.inputs[1])
        if at is None or np.any((at < -len(first)) | (at >= len(first))):
            return None
        return [first[index] for index in at.reshape(-1)]
    rest = [entries(value, depth) for value in node.inputs[1:]]
    if None in rest:
        return None
    joined = [*first, *(entry for part in rest for entry in part or [])]
    if op == "Concat":
        return joined
    match joined:
        case [int(left), int(right)] if (result := _ARITHMETIC[op](left, right)) is not None:
            return [result]
    return None
