"""Gather the inputs of an LSTM's steps into one sequence, with as few nodes as possible."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.symbolic_shapes import slice_cuts, split_range, static_size
from lpconvert.graph.builder import Builder
from lpconvert.graph.op_traits import CUTS
from lpconvert.graph.walk import ENDLESS, is_op, producer_of, rank_of, required_input
from lpconvert.passes.fusion.recurrent.layout import original, readers, squeezed_axes
from lpconvert.passes.fusion.recurrent.match_linear import Features, LinearMap, match_linear_map


@dataclass(frozen=True)
class Frame:
    """One position along one axis of a three-axis tensor."""

    sequence: ir.Value
    axis: int
    index: int | ir.Value
    length: int | None


@dataclass(frozen=True)
class SequenceInput:
    """One input over all steps: `values`, which then pass through the same `layers`."""

    values: Sequence[ir.Value]
    width: int
    layers: Sequence[LinearMap]
    absorbed: Sequence[ir.Node]


def frame_of(value: ir.Value) -> Frame | None:
    """Where a [batch, features] value is taken from."""
    if (node := producer_of(original(value), "Gather", "Squeeze", "Reshape")) is None:
        return None
    data = original(required_input(node, 0))
    if is_op(node, "Gather"):
        return _picked(node, data) if rank_of(node.inputs[1]) == 0 else None
    frame = _cut_out(data)
    if frame is None:
        return None
    if is_op(node, "Squeeze"):
        return frame if squeezed_axes(node) in ([frame.axis], [frame.axis - 3]) else None
    width = static_size(value, -1)
    return frame if frame.axis < 2 and width and width == static_size(data, -1) else None


def _picked(gather: ir.Node, data: ir.Value) -> Frame | None:
    if rank_of(data) not in (3, None):
        return None
    axis, at = gather.attributes.get_int("axis", 0) % 3, required_input(gather, 1)
    length, array = static_size(data, axis), constant_array(at)
    if array is None:
        return Frame(data, axis, at, length)
    index = int(array.reshape(-1)[0])
    return Frame(data, axis, index % length if length else index, length)


def _cut_out(value: ir.Value) -> Frame | None:
    """Like `frame_of`, for a value that keeps the axis, with a length of one."""
    if (node := producer_of(value, *CUTS)) is None:
        return None
    data = original(required_input(node, 0))
    if is_op(node, "Gather"):
        at = node.inputs[1]
        return _picked(node, data) if rank_of(at) == 1 == static_size(at, 0) else None
    if rank_of(data) != 3:
        return None
    if is_op(node, "Split"):
        return _split_off(node, value, data)
    cuts = slice_cuts(node) or {}
    if len(cuts) != 1:
        return None
    [(axis, cut)] = cuts.items()
    size = static_size(data, axis)
    if size is None:
        is_frame = cut.step == 1 and cut.start >= 0 and cut.stop == cut.start + 1
        return Frame(data, axis % 3, cut.start, None) if is_frame else None
    positions = range(size)[cut]
    return Frame(data, axis % 3, positions[0], size) if len(positions) == 1 else None


def _split_off(split: ir.Node, piece: ir.Value, data: ir.Value) -> Frame | None:
    axis = split.attributes.get_int("axis", 0) % 3
    length = static_size(data, axis)
    if length is None and all(_loses_axis(output, axis) for output in split.outputs):
        length = len(split.outputs)  # only pieces of length one can be squeezed
    taken = None if length is None else split_range(piece, length)
    if taken is None or taken.stop != taken.start + 1:
        return None
    return Frame(data, axis, taken.start, length)


def _loses_axis(value: ir.Value, axis: int) -> bool:
    return any(
        is_op(reader, "Squeeze") and squeezed_axes(reader) in ([axis], [axis - 3])
        for reader in value.consumers()
    )


def common_frames(values: Sequence[ir.Value]) -> tuple[Frame, list[int]] | None:
    """The sequence and positions of values that are all taken from one sequence."""
    frames = [frame for frame in map(frame_of, values) if frame is not None]
    indices = [frame.index for frame in frames if isinstance(frame.index, int)]
    if len(indices) < len(values) or len({(frame.sequence, frame.axis) for frame in frames}) > 1:
        return None
    return frames[0], indices


def runs_backwards(feed: SequenceInput) -> bool:
    found = common_frames(feed.values)
    return found is not None and all(a > b for a, b in itertools.pairwise(found[1]))


def peel_layers(
    values: Sequence[ir.Value], width: int, inside: Collection[ir.Node]
) -> SequenceInput:
    """Step back over the layers that every step applies alike, so that they can run once."""
    layers: list[LinearMap] = []
    absorbed: list[ir.Node] = []
    allowed = set(inside)
    while all(reader in allowed for value in values for reader in readers(value)):
        found = [x for value in values if (x := match_linear_map(Features(value, -1, width, 2)))]
        if len(found) < len(values) or not all(_same_layer(found[0], x) for x in found):
            break
        layers.insert(0, found[0])
        absorbed.extend(layer.node for layer in found)
        allowed.update(layer.node for layer in found)
        values, width = [original(layer.source.value) for layer in found], found[0].source.width
    return SequenceInput(values, width, layers, absorbed)


def _same_layer(first: LinearMap, other: LinearMap) -> bool:
    pairs = [(first.matrix, other.matrix), (first.scale, other.scale), (first.offset, other.offset)]
    return other.source.axis == -1 and all(
        a is b if a is None or b is None else np.array_equal(a, b) for a, b in pairs
    )


def apply_layers(build: Builder, sequence: ir.Value, layers: Sequence[LinearMap]) -> ir.Value:
    for layer in layers:
        if layer.matrix is not None:
            matrix = layer.matrix if layer.scale is None else layer.matrix * layer.scale
            sequence = build.op("MatMul", sequence, build.floats("weight", matrix))
        elif layer.scale is not None:
            sequence = build.op("Mul", sequence, build.floats("scale", layer.scale))
        if layer.offset is not None:
            sequence = build.op("Add", sequence, build.floats("bias", layer.offset))
    return sequence


def stack(build: Builder, values: Sequence[ir.Value], width: int, rank: int) -> ir.Value:
    """Values of this rank as one [steps, batch, width] tensor."""
    if rank != 2:
        return build.join([build.reshape(value, [1, -1, width]) for value in values], axis=0)
    found = common_frames(values)
    if found is not None:
        frame, indices = found
        if frame.length == len(indices) and indices == list(range(len(indices))):
            return build.move_axis(frame.sequence, frame.axis, 0)
        if len(indices) > 1:
            return build.move_axis(build.gather(frame.sequence, indices, frame.axis), frame.axis, 0)
        if frame.axis == 0:
            return build.rows(frame.sequence, indices[0], indices[0] + 1 or ENDLESS)
    return build.join([_with_step_axis(build, value) for value in values], axis=0)


def _with_step_axis(build: Builder, value: ir.Value) -> ir.Value:
    if (node := producer_of(value, "Squeeze")) and squeezed_axes(node) in ([0], [-3]):
        return required_input(node, 0)
    return build.unsqueeze(value, 0)
