"""Turn the masks of one attention into a single additive bias, written once for all layers."""

import itertools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.builder import Builder
from lpconvert.passes.fusion.attention.core import Core, Mask
from lpconvert.passes.fusion.attention.layout import AxisRole, joined, roles, size_of
from lpconvert.passes.fusion.attention.mask_values import LOWEST, is_idle, spelling, stays_finite
from lpconvert.passes.fusion.attention.scores import ABSORBING
from lpconvert.passes.fusion.attention.shaping import Shaper

_AXES = (AxisRole.BATCH, AxisRole.HEAD, AxisRole.QUERY, AxisRole.KEY)


class Bias(NamedTuple):
    term: ir.Value
    live_rows: ir.Value | None = None
    """1 for a query that sees some key, and else 0. It does the NaN guard's work."""


def guarded(build: Builder, term: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A row in which every key is hidden is left unmasked, to be zeroed afterwards."""
    largest = build.row_maxima(term)
    is_live = build.typed(ir.DataType.BOOL, "Greater", largest, _number(build, -math.inf))
    term = build.typed(ir.DataType.FLOAT, "Where", is_live, term, _number(build, 0))
    return term, build.typed(ir.DataType.FLOAT, "Cast", is_live, to=int(ir.DataType.FLOAT))


def _above_lowest(build: Builder, term: ir.Value, is_finite: bool) -> ir.Value:
    """So that only minus infinity hides a row. A finite mask leaves its weights equal."""
    raised = build.op("Max", term, _number(build, ABSORBING))
    if is_finite:
        return raised
    is_kept = build.typed(ir.DataType.BOOL, "Greater", term, _number(build, -math.inf))
    return build.typed(ir.DataType.FLOAT, "Where", is_kept, raised, term)


def _number(build: Builder, number: float) -> ir.Value:
    with np.errstate(over="ignore"):
        return build.floats("mask", np.array(number))


class SharedBiases:
    """Biases of the shape [batch or 1, heads or 1, queries, keys], which get a fast kernel."""

    def __init__(self, sizes: Sizes, *, zeroes_hidden_rows: bool) -> None:
        self._sizes, self._zeroes_hidden_rows = sizes, zeroes_hidden_rows
        self._written: dict[Hashable, Bias] = {}

    def of(self, core: Core, build: Shaper) -> Bias | None:
        """Its `live_rows` are [batch or 1, queries, heads or 1, 1]."""
        masks = [mask for mask in core.masks if not is_idle(mask.step, self._sizes)]
        masks = [*itertools.dropwhile(lambda mask: mask.step.is_floor, masks)]
        if not masks:
            return None
        key = (
            (build.anchor.graph, bool(core.chain.guard)),
            *((spelling(step.mask, self._sizes), *axes) for step, axes in masks),
            *((step.node.op_type, step.factor, step.fill, step.fills_where) for step, _ in masks),
        )
        if key not in self._written:
            self._written[key] = self._write(masks, core, build)
        return self._written[key]

    def _write(self, masks: list[Mask], core: Core, build: Shaper) -> Bias:
        term = None
        for mask in masks:
            value, step = self._by_role(mask, core, build), mask.step
            if step.fill is None:
                if step.factor != 1:
                    value = build.op("Mul", value, _number(build, step.factor))
                op = "Max" if step.is_floor else "Add"
                term = value if term is None else build.op(op, term, value)
                continue
            # Only the lowest number, added to scores, levels a row as a fill that replaces them.
            fill = LOWEST if step.fill > ABSORBING else step.fill * step.factor
            sides = [_number(build, fill), term or _number(build, 0)]
            term = build.typed(
                ir.DataType.FLOAT, "Where", value, *sides[:: 1 if step.fills_where else -1]
            )
        assert term is not None
        lengths = core.parts[AxisRole.QUERY].size, core.parts[AxisRole.KEY].size
        if (self._sizes.of(term) or ())[2:] != lengths:
            near = [core.queries.value] * 3 + [core.keys.value]
            term = build.op("Expand", term, build.vector([1, 1, *lengths], *near))
        is_finite = stays_finite([x.step for x in masks], self._sizes)
        if self._zeroes_hidden_rows:
            return Bias(_above_lowest(build, term, is_finite))
        if is_finite or not core.chain.guard:
            return Bias(term)
        term, live_rows = guarded(build, term)
        return Bias(term, build.op("Transpose", live_rows, perm=[0, 2, 1, 3]))

    def _by_role(self, mask: Mask, core: Core, build: Shaper) -> ir.Value:
        """The mask, ready to broadcast against [batch, heads, queries, keys]."""
        value, axes = mask.step.mask, mask.axes
        assert value is not None
        if (shape := self._sizes.of(value)) is not None:
            aligned = zip([1] * (len(axes) - len(shape)) + list(shape), axes, strict=True)
            axes = [() if size == 1 else parts for size, parts in aligned]
        in_place = zip(axes[::-1], _AXES[::-1], strict=False)
        if len(axes) <= len(_AXES) and all(roles(x) in ([], [role]) for x, role in in_place):
            return value
        near = [core.keys.value if AxisRole.KEY in roles(x) else core.queries.value for x in axes]
        value = build.op("Expand", value, build.vector([*map(size_of, axes)], *near))
        self._sizes.assume(value, tuple(map(size_of, axes)))
        layout = joined(axes)
        wanted = [tuple(part for part in layout if part.role is role) for role in _AXES]
        return build.arranged(value, layout, wanted, mask.step.scores)
