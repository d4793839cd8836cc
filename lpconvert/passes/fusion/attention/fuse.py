"""Replace attention, with the changes of layout round it, by one op. `forms` holds the ops."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import onnx_ir as ir

from lpconvert.analysis.size_algebra import Size
from lpconvert.analysis.symbolic_shapes import axes_read
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import is_op, name_of, required_input
from lpconvert.passes.fusion.attention.core import (
    UNKNOWN_SHAPE,
    Core,
    find_chain,
    objection,
    readings,
)
from lpconvert.passes.fusion.attention.layout import AxisRole, Layout, joined, size_of
from lpconvert.passes.fusion.attention.masks import SharedBiases
from lpconvert.passes.fusion.attention.operands import Projection, Source, destinations, sources
from lpconvert.passes.fusion.attention.shaping import Shaper, SizeFinder
from lpconvert.passes.fusion.rule import Match, Refusal, Rule


class Call(NamedTuple):
    inputs: list[ir.Value | None]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Absorption:
    """How far back the fused op reaches."""

    core: Core
    operands: Sequence[Source]
    """Of the queries, keys and values: themselves, or the input of their projections."""
    projections: Sequence[Projection] = ()
    is_by_head: bool = False
    """Whether keys and values are given as [batch, heads, length, width]."""

    @property
    def caches(self) -> list[ir.Node]:
        return [x.cache for x in self.operands if x.cache is not None]


class _Ending(NamedTuple):
    value: ir.Value
    axes: list[Layout]


class AttentionRule(Rule):
    anchor_ops = ("Softmax",)
    opset = 11
    writes_runtime_ops = True
    depends_on_shapes = True
    op: ClassVar[str]
    zeroes_hidden_rows: ClassVar[bool] = False
    """Whether the op gives zeros where every key's bias is fp32's lowest number or less."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._biases = SharedBiases(self.sizes, zeroes_hidden_rows=self.zeroes_hidden_rows)

    @abstractmethod
    def absorptions(self, core: Core, traces: Sequence[list[Source]]) -> Iterator[Absorption]:
        """From the sources of the queries, keys and values. The widest comes first."""

    @abstractmethod
    def call(self, absorption: Absorption, build: Shaper, bias: ir.Value | None) -> Call:
        """It may write nodes that prepare the inputs."""

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        sizes = self.sizes
        if (chain := find_chain(anchor, sizes)) is None:
            return
        name = f"{name_of(chain.last)}/Attention"
        cores = readings(chain, sizes, self.editor.model)  # even if refused: later layers need it
        if isinstance(cores := objection(chain, sizes) or cores, Refusal):
            yield cores.of(name, chain.nodes)
            return
        cores.sort(key=lambda x: min(y.copies() for y in sources(x.queries, sizes)))
        yield from next(filter(None, ([*self._matches_of(x, name)] for x in cores)), [])

    def _matches_of(self, core: Core, name: str) -> Iterator[Match]:
        sizes, chain = self.sizes, core.chain
        traces = [sources(core.queries, sizes), sources(core.keys, sizes)]
        traces.append(sources(core.values, sizes, takes_scale=False))
        end, axes = min(reversed([*destinations(core, sizes)]), key=lambda x: x[0].copies())
        heads = core.parts[AxisRole.HEAD].size
        detail = f"Attention of {heads} heads became one {self.op}."
        for index, absorption in enumerate(self.absorptions(core, traces)):
            earlier = (node for source in absorption.operands for node in reversed(source.nodes))
            absorbed = list(dict.fromkeys([*earlier, *chain.nodes, *end.nodes]))
            finder = SizeFinder(sizes, set(absorbed))
            if self._can_read_sizes(absorption, absorbed, finder):
                ending = _Ending(end.value, axes)
                rewrite = partial(self._write, name, absorption, absorbed, ending, finder)
                yield Match(name, absorbed, detail, rewrite, variant=f"{self.kind}{index}")
            else:
                yield UNKNOWN_SHAPE.of(name, chain.nodes)

    def _can_read_sizes(
        self, absorption: Absorption, absorbed: list[ir.Node], finder: SizeFinder
    ) -> bool:
        core = absorption.core
        needed = [(part.size, core.queries.value) for part in joined(core.queries.axes)]
        needed.append((core.parts[AxisRole.KEY].size, core.keys.value))
        for source, operand in zip(absorption.operands, core.operands, strict=True):
            needed += [(x.size, source.value) for x in source.layout if not operand.is_broadcast]
        for reader in _shape_readers(absorbed):
            shape, near = self._shape_read(reader), required_input(reader, 0)
            if shape is None or any(finder.formula(size, near) is None for size in shape):
                return False
        return all(finder.learn(size, near) for size, near in needed)

    def _shape_read(self, reader: ir.Node) -> list[Size] | None:
        shape = self.sizes.of(reader.inputs[0])
        return None if shape is None else [shape[axis] for axis in axes_read(reader, len(shape))]

    def _write(
        self,
        name: str,
        absorption: Absorption,
        absorbed: list[ir.Node],
        end: _Ending,
        finder: SizeFinder,
    ) -> ir.Node:
        editor, core = self.editor, absorption.core
        for reader in _shape_readers(absorbed):
            shape, near = self._shape_read(reader) or [], required_input(reader, 0)
            editor.substitute(reader.outputs[0], Shaper(editor, reader, finder).vector(shape, near))
        build = Shaper(editor, absorbed[-1], finder)
        bias = self._biases.of(core, build)
        inputs, attributes = self.call(absorption, build, bias.term if bias else None)
        while inputs[-1] is None:
            inputs.pop()
        scale = core.scale * absorption.operands[0].scale * absorption.operands[1].scale
        types = [ir.DataType.FLOAT] * (1 + len(absorption.caches))
        fused = editor.node(self.op, inputs, name, types, scale=scale, **attributes)
        build.anchor.prepend(fused)
        for cache, longer in zip(absorption.caches, fused.outputs[1:], strict=True):
            self.sizes.assume(longer, self.sizes.of(cache.outputs[0]) or ())
            editor.substitute(cache.outputs[0], longer)
        parts = [
            core.parts[x] for x in (AxisRole.BATCH, AxisRole.QUERY, AxisRole.HEAD, AxisRole.WIDTH)
        ]
        value, by_token = fused.outputs[0], (parts[0].size, parts[1].size, size_of(parts[2:]))
        self.sizes.assume(value, by_token)
        build.declare(value)
        if bias is not None and bias.live_rows is not None:
            by_head = tuple(part.size for part in parts)
            value = build.op("Mul", build.shaped(value, by_head), bias.live_rows)
            self.sizes.assume(value, by_head)
        result = build.arranged(value, joined([parts]), end.axes, fused.outputs[0])
        editor.substitute(end.value, result)
        return fused


def _shape_readers(absorbed: list[ir.Node]) -> list[ir.Node]:
    """They would keep the absorbed nodes alive. The last node's result is replaced."""
    values = (x for node in absorbed[:-1] for x in node.outputs)
    return [reader for value in values for reader in value.consumers() if is_op(reader, "Shape")]
