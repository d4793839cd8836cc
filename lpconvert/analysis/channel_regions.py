"""Find where a per-channel scale can be pushed through a graph at no cost.

A region is a set of values that share their channels and are joined only by ops for which
f(s x) = s f(x) when s is positive. If everything that feeds the region can divide by s, and
everything that reads it can multiply by s, then rescaling it adds no node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.constants import int_list, is_constant
from lpconvert.analysis.features import data_readers, sole_data_reader
from lpconvert.analysis.layers import Layer, as_layer
from lpconvert.analysis.value_mixing import mixing_behind, mixing_of
from lpconvert.graph.op_traits import AVERAGE_POOLS, RESHAPES, SHAPE_READERS
from lpconvert.graph.walk import input_at, is_op, producer_of, rank_of, required_input

_ELEMENTWISE = ("Relu", "LeakyRelu", "Identity")
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_POOLS = (*AVERAGE_POOLS, "MaxPool", "GlobalMaxPool")


@dataclass(frozen=True)
class Operand:
    """A constant input that has, or can be given, one value for each channel."""

    node: ir.Node
    slot: int
    axes_after: int


class FreeOffset(NamedTuple):
    source: Operand
    """The shift is taken from this."""
    restoring: list[Operand]
    """And given back to each of these."""


@dataclass
class Region:
    channels: int
    axes_after: dict[ir.Value, int] = field(default_factory=dict)
    """The region's values, each with the number of axes that follow its channel axis."""
    producers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    divided: list[Operand] = field(default_factory=list)
    multiplied: list[Operand] = field(default_factory=list)
    is_closed: bool = True


def find_region(value: ir.Value, channels: int, axes_after: int) -> Region:
    region = Region(channels)
    pending, crossed = [(value, axes_after)], set[ir.Node]()
    while pending:
        value, axes_after = pending.pop()
        if value in region.axes_after:
            region.is_closed &= region.axes_after[value] == axes_after
            continue
        region.axes_after[value] = axes_after
        if value.is_graph_output() or _has_other_width(value, channels, axes_after):
            region.is_closed = False
        ends = [(value.producer(), None), *((use.node, use.idx) for use in value.uses())]
        for node, slot in ends:
            if node is None:
                region.is_closed = False
            elif node in crossed or is_op(node, *SHAPE_READERS):
                continue
            elif not axes_after and (other := _across_attention(value, slot, channels)):
                pending.append((other, 0))
            elif (joined := _cross(node, slot, axes_after, region)) is not None:
                crossed.add(node)
                pending += joined
            elif not _end_at(node, slot, axes_after, region):
                region.is_closed = False
    return region


def axes_after_channels(layer: Layer) -> int:
    return len(layer.layout.shape) - 2


def free_offset(readers: Sequence[Layer]) -> FreeOffset | None:
    """Constants that can take a shift of the readers' input without anyone else noticing."""
    value, layers = readers[0].data, {layer.node for layer in readers}
    channels, axes_after = readers[0].input_channels, axes_after_channels(readers[0])
    source = None if value.is_graph_output() else _addend(value, channels, axes_after)
    others = [node for node in data_readers(value) if node not in layers]
    if source is None or (others and not is_op(source.node, "LayerNormalization")):
        return None
    # After a norm the value is also the residual, and what is added to that makes the shift good.
    restoring = []
    for node in others:
        partners = [x for x in node.inputs if x is not None and x is not value]
        if not is_op(node, "Add") or len(partners) != 1:
            return None
        if (addend := _private_addend(partners[0], channels, axes_after)) is None:
            return None
        restoring.append(addend)
    return FreeOffset(source, restoring)


def _addend(value: ir.Value, channels: int, axes_after: int) -> Operand | None:
    """A constant that reaches `value` as one term of a sum, and reaches nothing else before it."""
    if (add := producer_of(value, "Add")) is not None:
        terms = [x for x in add.inputs if x is not None and add.inputs.count(x) == 1]
        deeper = (_private_addend(x, channels, axes_after) for x in terms if not axes_after)
        return _constant_operand(add, channels, axes_after) or next(filter(None, deeper), None)
    if axes_after:
        return None
    if (norm := producer_of(value, "LayerNormalization")) is not None:
        is_result = value is norm.outputs[0] and _is_vector(input_at(norm, 2), channels, 0)
        return Operand(norm, 2, 0) if is_result else None
    mixing = mixing_behind(value, channels)
    return _addend(mixing.values, channels, 0) if mixing and mixing.is_average else None


def _private_addend(value: ir.Value, channels: int, axes_after: int) -> Operand | None:
    return _addend(value, channels, axes_after) if sole_data_reader(value) else None


def _has_other_width(value: ir.Value, channels: int, axes_after: int) -> bool:
    if value.shape is None:
        return False
    size = value.shape[-1 - axes_after] if len(value.shape) > axes_after else 1
    return isinstance(size, int) and size != channels


def _is_vector(value: ir.Value | None, channels: int, axes_after: int) -> bool:
    if value is None or not is_constant(value) or value.shape is None:
        return False
    shape = list(value.shape)
    lead, tail = shape[: -1 - axes_after], shape[-1 - axes_after :]
    return tail == [channels, *[1] * axes_after] and all(size == 1 for size in lead)


def _constant_operand(node: ir.Node, channels: int, axes_after: int) -> Operand | None:
    """In a transformer a scalar belongs to a pattern, such as Gelu's, that the runtime fuses."""
    for slot, value in enumerate(node.inputs):
        is_scalar = (
            value and is_constant(value) and value.shape is not None and {*value.shape} <= {1}
        )
        if _is_vector(value, channels, axes_after) or (axes_after and is_scalar):
            return Operand(node, slot, axes_after)
    return None


def _cross(
    node: ir.Node, slot: int | None, axes_after: int, region: Region
) -> list[tuple[ir.Value, int]] | None:
    """The values on both sides of an op that a scale passes through. No slot means its output."""
    data = [value for value in node.inputs if value is not None and not is_constant(value)]
    if is_op(node, "Add") and len(data) == 1:
        if (operand := _constant_operand(node, region.channels, axes_after)) is None:
            return None
        region.divided.append(operand)
    if is_op(node, "Add", *_ELEMENTWISE):
        return [(value, axes_after) for value in (*data, node.outputs[0])]
    if slot not in (None, 0) or not is_op(node, "ReduceMean", *_POOLS, *RESHAPES):
        return None
    sides = required_input(node, 0), node.outputs[0]
    if is_op(node, *_POOLS):
        is_spatial = axes_after > 0 and len(node.outputs) == 1
        return [(value, axes_after) for value in sides] if is_spatial else None
    ranks = [rank_of(value) or 0 for value in sides]
    if min(ranks) < 2 or ranks[1 if slot is None else 0] - 2 != axes_after:
        return None
    if is_op(node, "ReduceMean"):
        keeps_channels = all(axis % ranks[0] > 1 for axis in int_list(node, "axes", 1) or [0])
    else:
        keeps_channels = all(
            list(x.shape or [])[1:] == [region.channels, *[1] * (r - 2)]
            for x, r in zip(sides, ranks, strict=True)
        )
    return [(x, rank - 2) for x, rank in zip(sides, ranks, strict=True)] if keeps_channels else None


def _across_attention(value: ir.Value, slot: int | None, channels: int) -> ir.Value | None:
    """Its values for its result, where there is no slot, and else its result for its values."""
    mixing = (mixing_behind if slot is None else mixing_of)(value, channels)
    return mixing and (mixing.values if slot is None else mixing.result)


def _end_at(node: ir.Node, slot: int | None, axes_after: int, region: Region) -> bool:
    """Record an op that can absorb the scale, and say whether this is one."""
    channels, is_source = region.channels, slot is None
    if is_op(node, "Mul") and (operand := _constant_operand(node, channels, axes_after)):
        (region.divided if is_source else region.multiplied).append(operand)
        return True
    if is_op(node, *_NORMS) and is_source and axes_after == 0:
        slots = [index for index in (1, 2) if input_at(node, index) is not None]
        region.divided += [Operand(node, index, 0) for index in slots]
        are_vectors = all(_is_vector(node.inputs[index], channels, 0) for index in slots)
        return are_vectors and len(node.outputs) == 1
    layer = as_layer(node)
    if layer is None or not (layer.is_linear and layer.owns_weight):
        return False
    (region.producers if is_source else region.readers).append(layer)
    width = layer.layout.channels if is_source else layer.input_channels
    return width == channels and axes_after_channels(layer) == axes_after
