"""Trace queries, keys and values back towards their projections, and the result onwards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.features import data_readers, sole_data_reader
from lpconvert.analysis.size_algebra import quotient
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.walk import input_at, is_op, required_input
from lpconvert.passes.fusion.attention.core import AttentionInput, Core
from lpconvert.passes.fusion.attention.layout import (
    AxisRole,
    Layout,
    SubAxis,
    after,
    before,
    by_axis,
    equal_cut,
    joined,
    moves,
    roles,
    scaling,
    size_of,
)

ROTARY = "com.microsoft.RotaryEmbedding"
_FEATURES = (AxisRole.PIECE, AxisRole.HEAD, AxisRole.WIDTH)
_BY_HEAD = [{AxisRole.BATCH}, {AxisRole.HEAD}, {AxisRole.QUERY, AxisRole.KEY}, {AxisRole.WIDTH}]


@dataclass(frozen=True)
class Source:
    """A value that an operand can be made from, and what lies between the two."""

    value: ir.Value
    layout: Layout
    nodes: tuple[ir.Node, ...] = ()
    scale: float = 1.0
    rotary: ir.Node | None = None
    cache: ir.Node | None = None
    """The Concat that appends it to earlier keys or values."""
    bias: np.ndarray | None = None
    """For each head and place in it."""

    def part(self, role: AxisRole) -> SubAxis:
        return next((part for part in self.layout if part.role is role), SubAxis(role, 1))

    @property
    def by_token(self) -> list[Layout]:
        """The axes [batch, length, heads * width]."""
        axes = [AxisRole.BATCH], [AxisRole.QUERY, AxisRole.KEY], [AxisRole.HEAD, AxisRole.WIDTH]
        return [joined([map(self.part, axis)]) for axis in axes]

    @property
    def by_head(self) -> list[Layout]:
        return [
            joined([[self.part(x)]])
            for x in (AxisRole.BATCH, AxisRole.HEAD, AxisRole.KEY, AxisRole.WIDTH)
        ]

    def copies(self, *, is_by_head: bool = False) -> int:
        """How often its data must be moved to give those axes."""
        kept = tuple(part for part in self.layout if part.chosen is None)
        is_moved = kept != joined(self.by_head if is_by_head else self.by_token)
        return len(self.layout) - len(kept) + is_moved

    def through(self, node: ir.Node, value: ir.Value, layout: Layout) -> "Source":
        return replace(self, value=value, layout=layout, nodes=(*self.nodes, node))


class Projection(NamedTuple):
    inputs: list[Source]
    weight: ir.Value
    is_transposed: bool
    columns: np.ndarray
    """Of the weight, for each head and place in it."""
    bias: np.ndarray


def sources(operand: AttentionInput, sizes: Sizes, *, takes_scale: bool = True) -> list[Source]:
    """Nearest first."""
    found = [Source(operand.value, joined(operand.axes))]
    while not operand.is_broadcast and found[-1].value.graph is operand.graph:
        if (earlier := _step_back(found[-1], sizes, takes_scale)) is None:
            break
        found.append(earlier)
    return found


def _step_back(source: Source, sizes: Sizes, takes_scale: bool) -> Source | None:
    node, layout = source.value.producer(), source.layout
    if node is None:
        return None
    if moves(node):
        earlier = before(node, layout, sizes)
        return None if earlier is None else source.through(node, required_input(node, 0), earlier)
    if found := scaling(node, sizes):
        if not takes_scale or source.cache is not None or source.bias is not None:
            return None
        return replace(source.through(node, found[0], layout), scale=source.scale * found[1])
    if is_op(node, "Expand", "Tile"):
        return _before_repeating(source, node, sizes)
    if (axes := by_axis(layout, sizes.of(source.value))) is None:
        return None
    if cut := equal_cut(source.value, sizes):
        if len(axes) < len(sizes.of(cut.source) or ()):
            axes.insert(cut.axis, ())
        axes[cut.axis] = SubAxis(AxisRole.PIECE, cut.pieces, cut.chosen), *axes[cut.axis]
        return source.through(node, cut.source, joined(axes))
    if source.bias is not None or source.rotary is not None:
        return None
    if is_op(node, "Add"):
        return _before_bias(source, node, axes)
    if len(axes) != 4 or not all(set(roles(x)) <= y for x, y in zip(axes, _BY_HEAD, strict=True)):
        return None
    if is_op(node, ROTARY) and axes[3]:
        return replace(source.through(node, required_input(node, 0), layout), rotary=node)
    return _before_cache(source, node, axes, sizes) if is_op(node, "Concat") else None


def _before_repeating(source: Source, node: ir.Node, sizes: Sizes) -> Source | None:
    """Grouped heads: each head of keys or values is repeated for several neighbouring queries'."""
    given, result, heads = (
        sizes.of(node.inputs[0]),
        sizes.of(source.value),
        source.part(AxisRole.HEAD),
    )
    if given is None or result is None or len(given) != len(result):
        return None
    grown = [axis for axis, (a, b) in enumerate(zip(given, result, strict=True)) if a != b]
    if not grown:
        return source.through(node, required_input(node, 0), source.layout)
    count = result[grown[0]]
    is_plain = source.cache is None and source.rotary is None and source.bias is None
    if not is_plain or len(grown) > 1 or given[grown[0]] != 1:
        return None
    if (fewer := quotient(heads.size, count)) is None:
        return None
    group = SubAxis(AxisRole.GROUP, count)
    split = joined(
        [SubAxis(AxisRole.HEAD, fewer), group] if x == heads else [x] for x in source.layout
    )
    if (axes := by_axis(split, result)) is None or axes[grown[0]] != (group,):
        return None
    return source.through(node, required_input(node, 0), tuple(x for x in split if x != group))


def _before_cache(source: Source, node: ir.Node, axes: list[Layout], sizes: Sizes) -> Source | None:
    if source.cache is not None or len(node.inputs) != 2 or roles(axes[2]) != [AxisRole.KEY]:
        return None
    new = sizes.of(node.inputs[1])
    if node.attributes.get_int("axis", 0) % 4 != 2 or new is None:
        return None
    # The fused op gives the longer cache last of all, which is too late for another reader.
    later = [x for step in source.nodes for x in step.outputs]
    if len(data_readers(source.value)) > 1 or not all(map(sole_data_reader, later)):
        return None
    axes[2] = (SubAxis(AxisRole.KEY, new[2]),)
    return replace(source.through(node, required_input(node, 1), joined(axes)), cache=node)


def _before_bias(source: Source, node: ir.Node, axes: list[Layout]) -> Source | None:
    for data, constant in (node.inputs, node.inputs[::-1]):
        if data is None or not is_constant(constant) or (bias := constant_array(constant)) is None:
            continue
        spanned = joined(x for x, n in zip(axes[::-1], bias.shape[::-1], strict=False) if n != 1)
        if set(spanned) == set(features := _features(source.layout)):
            vector = bias.reshape(-1)[_columns(features)]
            return replace(source.through(node, data, source.layout), bias=vector)
    return None


def _features(layout: Layout) -> Layout:
    return tuple(part for part in layout if part.role in _FEATURES)


def _columns(features: Layout) -> np.ndarray:
    """Where each head's places lie in a vector of this layout."""
    shape = [part.size for part in features if isinstance(part.size, int)]
    chosen = tuple(slice(None) if part.chosen is None else part.chosen for part in features)
    places = np.arange(np.prod(shape)).reshape(shape)[chosen]
    is_by_width = next(x.role for x in features if x.chosen is None) is AxisRole.WIDTH
    return (places.T if is_by_width else places).reshape(-1)


def projection(source: Source, sizes: Sizes) -> Projection | None:
    """The product with a constant weight that gives this value."""
    node, axes = source.value.producer(), by_axis(source.layout, sizes.of(source.value))
    if node is None or not is_op(node, "MatMul", "Gemm") or not is_constant(node.inputs[1]):
        return None
    weight, given = required_input(node, 1), node.attributes
    shape, features = sizes.of(weight) or (), _features(source.layout)
    if not axes or axes[-1] != features or len(shape) != 2 or source.rotary or source.cache:
        return None
    if given.get_int("transA", 0) or given.get_float("alpha", 1.0) != 1:
        return None
    columns = _columns(features)
    bias = np.zeros(len(columns), np.float32) if source.bias is None else source.bias
    if input_at(node, 2) is not None:
        own = constant_array(node.inputs[2])
        if own is None or own.shape[-1:] != (own.size,) or own.size != size_of(features):
            return None
        bias = bias + np.float32(given.get_float("beta", 1.0)) * own.reshape(-1)[columns]
    is_transposed = bool(given.get_int("transB", 0))
    layout = joined([*axes[:-1], [SubAxis(AxisRole.WIDTH, shape[is_transposed])]])
    inputs = [Source(required_input(node, 0), layout, (*source.nodes, node), source.scale)]
    while moves(maker := inputs[-1].value.producer()) and maker and maker.graph is node.graph:
        if (earlier := before(maker, inputs[-1].layout, sizes)) is None:
            break
        inputs.append(inputs[-1].through(maker, required_input(maker, 0), earlier))
    return Projection(inputs, weight, is_transposed, columns, bias)


def destinations(core: Core, sizes: Sizes) -> Iterator[tuple[Source, list[Layout]]]:
    """The result and each change of its layout that follows, with their axes."""
    reached: Source | None = Source(core.chain.last.outputs[0], joined(core.result))
    while reached is not None:
        if (axes := by_axis(reached.layout, sizes.of(reached.value))) is not None:
            yield reached, axes
        node = sole_data_reader(reached.value)
        if node is None or not moves(node):
            return
        later = after(node, reached.layout, sizes)
        reached = None if later is None else reached.through(node, node.outputs[0], later)
