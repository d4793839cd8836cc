"""The batch of a cell. Gate arithmetic broadcasts its inputs and states, and an LSTM does not."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.graph.builder import Builder
from lpconvert.graph.walk import opset_of
from lpconvert.passes.fusion.recurrent.axis_lengths import Length

# Expand arrives here.
SPREADS_FROM_OPSET = 8
_MAX_TAKES_INTEGERS, _SHAPE_TAKES_A_RANGE = 12, 15

Lengths = tuple[Length, ...]
"""Of a value's axes ahead of its features."""


def sizes(lengths: Lengths) -> tuple[object, ...]:
    return tuple(length.size for length in lengths)


@dataclass(frozen=True)
class Batch:
    choices: Sequence[Sequence[Length]]
    """For each leading axis, the lengths of which the cell takes the one that is not 1."""
    is_uniform: bool
    """Whether all inputs and states surely have it. A state that is one vector is tiled anyway."""

    @classmethod
    def of(cls, inputs: Iterable[Lengths], states: Iterable[Lengths]) -> "Batch":
        everything = [*inputs, *(x for x in states if set(sizes(x)) - {1})]
        choices = [_choices(lengths) for lengths in zip(*everything, strict=True)]
        return cls(choices, len(set(map(sizes, everything))) == 1)

    @property
    def size(self) -> int | None:
        static = [x[0].size for x in self.choices if isinstance(x[0].size, int)]
        return math.prod(static) if len(static) == len(self.choices) else None

    def is_that_of(self, lengths: Lengths) -> bool:
        return [[x] for x in sizes(lengths)] == [[x.size for x in axis] for axis in self.choices]


def _choices(lengths: Sequence[Length]) -> list[Length]:
    others = {length.size: length for length in lengths if length.size != 1}
    static = [length for length in others.values() if length.source is None]
    return static[:1] or list(others.values()) or [Length(1)]


class Spreader:
    """Writes the nodes that broadcast values over a batch."""

    def __init__(self, build: Builder, batch: Batch) -> None:
        self._build, self.batch = build, batch
        self._opset = opset_of(build.editor.model)
        self.shape = functools.cache(self._shape)

    def spread(self, value: ir.Value, rank: int, width: int, *, widen: bool = False) -> ir.Value:
        """Unless it is to `widen` them, it asks nothing of the features, so a layer can pass."""
        result = self._build.op("Expand", value, self.shape(width if widen else 1))
        result.shape = ir.Shape([*[None] * (rank - 1), width])
        return result

    def _shape(self, width: int) -> ir.Value:
        return self._build.join([*self._lengths, self._build.ints([width])], axis=0)

    @functools.cached_property
    def _lengths(self) -> list[ir.Value]:
        return [self._largest(list(map(self._read, x))) for x in self.batch.choices]

    def _read(self, length: Length) -> ir.Value:
        if length.source is None:
            assert isinstance(length.size, int)
            return self._build.ints([length.size])
        value, index, _ = length.source
        if self._opset < _SHAPE_TAKES_A_RANGE:
            return self._build.gather(self._build.op("Shape", value), [index])
        return self._build.op("Shape", value, start=index, end=index + 1)

    def _largest(self, lengths: Sequence[ir.Value]) -> ir.Value:
        """Lengths that do not broadcast are left for Expand to refuse."""
        if len(lengths) == 1:
            return lengths[0]
        if self._opset < _MAX_TAKES_INTEGERS:
            return self._build.op("ReduceMax", self._build.join(lengths, axis=0))
        return self._build.op("Max", *lengths)
