"""Nodes that move whole feature vectors about, and so commute with a linear layer."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, int_list
from lpconvert.analysis.symbolic_shapes import (
    Size,
    entries,
    same_product,
    sizes_of,
    slice_cuts,
    static_size,
)
from lpconvert.graph.builder import Builder
from lpconvert.graph.walk import input_at, is_op, op_name, rank_of, required_input
from lpconvert.passes.fusion.recurrent.match_linear import Features, match_linear_map


@dataclass(frozen=True)
class LayoutChange:
    node: ir.Node
    source: Features


def is_copy(value: ir.Value) -> bool:
    """Whether a value is its producer's first input, unchanged."""
    node = value.producer()
    if node is None or value is not node.outputs[0]:
        return False
    if is_op(node, "Dropout") and input_at(node, 2) is not None:
        training = constant_array(node.inputs[2])
        return training is not None and not training.any()
    if is_op(node, "Cast"):
        return required_input(node, 0).dtype == node.attributes.get_int("to")
    if is_op(node, "Slice"):
        return slice_cuts(node) == {}
    return is_op(node, "Identity", "Dropout")


def original(value: ir.Value) -> ir.Value:
    """The value behind any copies."""
    while is_copy(value) and (node := value.producer()) is not None:
        value = required_input(node, 0)
    return value


def readers(value: ir.Value) -> Iterator[ir.Node | None]:
    """The nodes that read a value or a copy of it. None stands for a graph's output."""
    if value.is_graph_output():
        yield None
    for node in value.consumers():
        if node.inputs[0] is value and is_copy(node.outputs[0]):
            yield from readers(node.outputs[0])
        else:
            yield node


def match_layout_change(result: Features) -> LayoutChange | None:
    node = result.value.producer()
    if node is None or not node.inputs or (data := node.inputs[0]) is None:
        return None
    rank = result.rank
    if is_copy(result.value):
        return LayoutChange(node, Features(data, result.axis, result.width, rank))
    if rank is None:
        return None
    if is_op(node, "Reshape", "Flatten"):
        source = _before_reshape(node, result, rank)
        return None if source is None else LayoutChange(node, source)
    origins = axis_origins(node, rank)
    if origins is None or (origin := origins[0][result.axis]) is None:
        return None
    return LayoutChange(node, Features(data, origin - origins[1], result.width, origins[1]))


def axis_origins(node: ir.Node, rank: int) -> tuple[list[int | None], int] | None:
    """For each output axis, the input axis that it holds whole; and the input's rank."""
    match op_name(node):
        case "Transpose":
            return list(node.attributes.get_ints("perm") or reversed(range(rank))), rank
        case "Squeeze" if (axes := squeezed_axes(node)) is not None:
            before = rank + len(axes)
            gone = {axis % before for axis in axes}
            return [axis for axis in range(before) if axis not in gone], before
        case "Unsqueeze" if (axes := int_list(node, "axes", 1)) is not None:
            new, kept = {axis % rank for axis in axes}, iter(range(rank))
            return [None if axis in new else next(kept) for axis in range(rank)], rank - len(new)
        case "Slice" if (ranges := slice_cuts(node)) is not None:
            cut = {axis % rank for axis in ranges}
            return [None if axis in cut else axis for axis in range(rank)], rank
        case "Gather" if (added := rank_of(node.inputs[1])) in (0, 1):
            before = rank + 1 - added
            origins: list[int | None] = list(range(before))
            axis = node.attributes.get_int("axis", 0) % before
            origins[axis : axis + 1] = [None] * added
            return origins, before
        case "Expand" if rank_of(node.inputs[0]) == rank and (wanted := entries(node.inputs[1])):
            wanted = [1] * (rank - len(wanted)) + wanted
            return [axis if size == 1 else None for axis, size in enumerate(wanted)], rank
    return None


def squeezed_axes(node: ir.Node) -> list[int] | None:
    if "axes" in node.attributes or input_at(node, 1) is not None:
        return int_list(node, "axes", 1)
    shape = required_input(node, 0).shape
    if shape is None or not shape.is_static():
        return None
    return [axis for axis, size in enumerate(shape) if size == 1]


def _before_reshape(node: ir.Node, result: Features, rank: int) -> Features | None:
    """An axis stays whole if it keeps its length, and as much lies before it or after it."""
    data = required_input(node, 0)
    before = sizes_of(data)
    if result.axis == -1 and static_size(data, -1) is None:
        guess = Features(data, -1, result.width, rank_of(data))
        return guess if _ends_in_product(guess) else None
    if before is None:
        return None
    position = rank + result.axis
    for after in (sizes_of(result.value), _requested_sizes(node, before)):
        if after is None or len(after) != rank:
            continue
        for axis, size in enumerate(before):
            if size == result.width and (
                same_product(before[:axis], after[:position])
                or same_product(before[axis + 1 :], after[position + 1 :])
            ):
                return Features(data, axis - len(before), result.width, len(before))
    return None


def _ends_in_product(features: Features) -> bool:
    """Where inference lost the shape, a layer's own weights still give its width."""
    layer = match_linear_map(features)
    while layer is not None and layer.matrix is None:
        layer = match_linear_map(layer.source)
    return layer is not None


def _requested_sizes(node: ir.Node, before: list[Size]) -> list[Size] | None:
    target = entries(input_at(node, 1))
    if target is None:
        return None
    return [
        before[axis] if size == 0 and axis < len(before) else object() if size == -1 else size
        for axis, size in enumerate(target)
    ]


def repeat_layout_change(
    build: Builder, change: LayoutChange, result: Features, data: ir.Value, width: int
) -> ir.Value:
    """The same move, on `data` whose feature vectors have another width."""
    node = change.node
    if is_copy(result.value):
        return data
    if is_op(node, "Squeeze"):  # without its axes, it would also drop a width of 1
        axes = squeezed_axes(node)
        return build.squeeze(data, *axes) if axes else data
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    others = node.inputs[1:]
    if is_op(node, "Reshape") and width != result.width:
        others = [_target_with_width(build, change, result, width)]
    return build.op(node.op_type, data, *others, **attributes)


def _target_with_width(
    build: Builder, change: LayoutChange, result: Features, width: int
) -> ir.Value:
    assert result.rank is not None
    target, position = required_input(change.node, 1), result.rank + result.axis
    if (array := constant_array(target)) is None:
        return build.with_entry(target, result.rank, position, width)
    sizes = array.tolist()
    if change.source.rank is not None:
        old_position = change.source.rank + change.source.axis
        if sizes[old_position : old_position + 1] == [0]:  # a zero copies the input's length
            sizes[old_position] = result.width
    sizes[position] = width
    return build.ints(sizes)
