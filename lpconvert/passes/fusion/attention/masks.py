"""Turn the masks of one attention into a single additive bias, written once for all layers."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.builder import Builder
from lpconvert.graph.op_traits import RANDOM_DRAWS, SELECTIONS
from lpconvert.graph.walk import bodies, is_op, op_name, opset_of
from lpconvert.passes.fusion.attention.core import Core, Mask
from lpconvert.passes.fusion.attention.layout import AxisRole, joined, roles, size_of
from lpconvert.passes.fusion.attention.scores import ABSORBING, Step
from lpconvert.passes.fusion.attention.shaping import Shaper

_LOWEST = float(np.finfo(np.float32).min)
_AXES = (AxisRole.BATCH, AxisRole.HEAD, AxisRole.QUERY, AxisRole.KEY)
_MAX_DEPTH = 10
_MAX_LEVELS = 4
_REDUCE_TAKES_AXES = 18
_ARITHMETIC = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract}


class Bias(NamedTuple):
    term: ir.Value
    live_rows: ir.Value | None = None
    """1 for a query that sees some key, and else 0. It does the NaN guard's work."""


def levels(value: ir.Value | None, sizes: Sizes, depth: int = _MAX_DEPTH) -> set[float] | None:
    """The few numbers that a mask can hold, if the graph shows them."""
    if value is None or not depth:
        return None
    found, node = None, value.producer()
    if is_constant(value) and (array := constant_array(value)) is not None:
        found = set(np.unique(array)[: _MAX_LEVELS + 1].astype(float).tolist())
    elif node is not None:
        found = _computed_levels(node, sizes, depth - 1)
    if found is None and value.dtype == ir.DataType.BOOL:
        return {0.0, 1.0}
    return found if found is not None and len(found) <= _MAX_LEVELS else None


def _computed_levels(node: ir.Node, sizes: Sizes, depth: int) -> set[float] | None:
    if is_op(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return {0.0 if fill is None else float(fill.numpy().item())}
    if is_op(node, *SELECTIONS) or (
        is_op(node, "Cast") and node.outputs[0].dtype == ir.DataType.FLOAT
    ):
        return levels(node.inputs[0], sizes, depth)
    if not is_op(node, "Where", *_ARITHMETIC):
        return None
    operands = [levels(x, sizes, depth) for x in node.inputs]
    if is_op(node, "Where"):
        taken = [operands[1 if is_true else 2] for is_true in operands[0] or ()]
        return None if None in taken else {x for side in taken for x in side or ()}
    if None in operands:
        return None
    with np.errstate(all="ignore"):
        pairs = itertools.product(*(x or () for x in operands))
        return {float(_ARITHMETIC[node.op_type](*np.array(pair, np.float32))) for pair in pairs}


def is_idle(step: Step, sizes: Sizes) -> bool:
    """Whether the mask hides nothing, as the one that PyTorch writes for an image's patches."""
    return levels(step.mask, sizes) == {0.0 if step.fill is None or step.fills_where else 1.0}


def stays_finite(steps: Sequence[Step], sizes: Sizes) -> bool:
    """Whether no masked score can be minus infinity, so that no row of the Softmax is NaN."""
    found = [levels(x.mask, sizes) if x.fill is None else {x.fill} for x in steps]
    least = sum(min(x) * y.factor if x else -math.inf for x, y in zip(found, steps, strict=True))
    return least >= _LOWEST and all(map(math.isfinite, (y for x in found for y in x or ())))


def spelling(value: ir.Value | None, sizes: Sizes, depth: int = _MAX_DEPTH) -> Hashable:
    """Equal for the copies of a mask that each layer cuts and converts for itself."""
    if value is not None and (entries := sizes.entries(value)) is not None:
        return value.dtype, entries.shape, tuple(entries.reshape(-1))
    node = None if value is None else value.producer()
    if node is None or value is None or not depth or node.domain or any(bodies(node)):
        return value
    if is_op(node, *RANDOM_DRAWS, "Dropout", "Multinomial"):
        return value
    settings = {
        name: x.as_tensor().tobytes() if x.type == ir.AttributeType.TENSOR else x.value
        for name, x in node.attributes.items()
    }
    inputs = (spelling(x, sizes, depth - 1) for x in node.inputs)
    return op_name(node), value.dtype, value.index(), len(node.outputs), repr(settings), *inputs


def guarded(build: Builder, term: ir.Value) -> Bias:
    """A row in which every key is hidden is left unmasked, to be zeroed afterwards."""
    if opset_of(build.editor.model) < _REDUCE_TAKES_AXES:
        largest = build.op("ReduceMax", term, axes=[-1])
    else:
        largest = build.op("ReduceMax", term, build.ints([-1]))
    is_live = build.typed(ir.DataType.BOOL, "Greater", largest, _number(build, -math.inf))
    term = build.typed(ir.DataType.FLOAT, "Where", is_live, term, _number(build, 0))
    return Bias(term, build.typed(ir.DataType.FLOAT, "Cast", is_live, to=int(ir.DataType.FLOAT)))


def _number(build: Builder, number: float) -> ir.Value:
    with np.errstate(over="ignore"):
        return build.floats("mask", np.array(number))


class SharedBiases:
    """Biases of the shape [batch or 1, heads or 1, queries, keys], which get a fast kernel."""

    def __init__(self, sizes: Sizes, floor: float | None = None) -> None:
        self._sizes, self._floor = sizes, floor
        self._written: dict[Hashable, Bias] = {}

    def of(self, core: Core, build: Shaper) -> Bias | None:
        """Its `live_rows` are [batch or 1, queries, heads or 1, 1]."""
        masks = [mask for mask in core.masks if not is_idle(mask.step, self._sizes)]
        if not masks:
            return None
        key = (
            (build.anchor.graph, bool(core.chain.guard)),
            *((spelling(step.mask, self._sizes), *axes) for step, axes in masks),
            *((step.factor, step.fill, step.fills_where) for step, _ in masks),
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
                term = value if term is None else build.op("Add", term, value)
                continue
            # Only the lowest number, added to scores, levels a row as a fill that replaces them.
            is_mild = len(masks) == 1 and step.fill > ABSORBING
            fill = _LOWEST if is_mild else step.fill * step.factor
            sides = [_number(build, fill), term or _number(build, 0)]
            term = build.typed(
                ir.DataType.FLOAT, "Where", value, *sides[:: 1 if step.fills_where else -1]
            )
        assert term is not None
        lengths = core.parts[AxisRole.QUERY].size, core.parts[AxisRole.KEY].size
        if (self._sizes.of(term) or ())[2:] != lengths:
            near = [core.queries.value] * 3 + [core.keys.value]
            term = build.op("Expand", term, build.vector([1, 1, *lengths], *near))
        needs_guard = core.chain.guard and not stays_finite([x.step for x in masks], self._sizes)
        if needs_guard and self._zeroes_dead_rows(masks):
            return Bias(term)
        term, live_rows = guarded(build, term) if needs_guard else Bias(term)
        if self._floor is not None:
            term = build.op("Max", term, _number(build, self._floor))
        return Bias(term, live_rows and build.op("Transpose", live_rows, perm=[0, 2, 1, 3]))

    def _zeroes_dead_rows(self, masks: list[Mask]) -> bool:
        """An op with a floor gives zeros for a row below it, and so is its own NaN guard."""
        steps = [mask.step for mask in masks]
        found = [levels(x.mask, self._sizes) if x.fill is None else {x.fill} for x in steps]
        is_plain = all(x and x <= {0.0, -math.inf} for x in found)
        return self._floor is not None and is_plain and all(x.factor > 0 for x in steps)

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
