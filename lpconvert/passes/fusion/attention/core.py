"""Recognise `softmax(scale * Q·Kᵀ + masks)·V`, and give each axis in it its role."""

import math
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.features import data_readers, sole_data_reader
from lpconvert.analysis.size_algebra import Size, factors, quotient
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.walk import is_op, producer_of, required_input
from lpconvert.passes.fusion.attention.layout import (
    AxisRole,
    Layout,
    SubAxis,
    after,
    by_axis,
    joined,
    moves,
    roles,
    scalar,
    size_of,
)
from lpconvert.passes.fusion.attention.mask_values import can_be_added, hides_keys, spelling
from lpconvert.passes.fusion.attention.scores import (
    MATRIX_PRODUCTS,
    Step,
    nan_guard,
    softmax_axes,
    steps_to,
)
from lpconvert.passes.fusion.rule import Refusal

UNKNOWN_SHAPE = Refusal("unknown_shape", "The graph does not show its heads, widths and axes.")
_BROADCAST = Refusal("broadcast", "Its queries may be broadcast, which the fused op cannot do.")
_USED_ELSEWHERE = Refusal("used_elsewhere", "Its scores or their Softmax have another reader.")
_QUANTIZED = Refusal("quantizer_between", "Its products were trained to run on integers.")
_MILD_FILL = Refusal("mild_fill", "Another mask or a scale may outweigh the fill of its mask.")


class Chain(NamedTuple):
    first: ir.Node
    steps: list[Step]
    softmax: ir.Node
    guard: list[ir.Node]
    later: list[ir.Node]
    """Changes of layout, from the Softmax's result to the last product."""
    last: ir.Node

    @property
    def nodes(self) -> list[ir.Node]:
        inner = (x.node for x in self.steps)
        return [self.first, *inner, self.softmax, *self.guard, *self.later, self.last]

    def scale_after(self, step: Step) -> float:
        return math.prod(x.factor for x in self.steps[self.steps.index(step) + 1 :])


class AttentionInput(NamedTuple):
    value: ir.Value
    axes: list[Layout]
    graph: ir.Graph | None
    """The one that holds the attention."""
    is_broadcast: bool
    """Whether its batch or heads may be 1, where `axes` has the queries'."""


class Mask(NamedTuple):
    step: Step
    """With the factor that later steps apply to it."""
    axes: list[Layout]
    """Of the scores that it meets."""


@dataclass(frozen=True)
class Core:
    chain: Chain
    parts: dict[AxisRole, SubAxis]
    """The width is that of the result."""
    queries: AttentionInput
    keys: AttentionInput
    values: AttentionInput
    scale: float
    masks: list[Mask]
    result: list[Layout]

    @property
    def operands(self) -> tuple[AttentionInput, AttentionInput, AttentionInput]:
        return self.queries, self.keys, self.values


def find_chain(softmax: ir.Node, sizes: Sizes) -> Chain | None:
    if (found := steps_to(softmax, sizes)) is None:
        return None
    (first, steps), guard = found, nan_guard(softmax.outputs[0], sizes)
    if masked_again := _masked_again(softmax, steps, sizes):
        guard, steps = [masked_again], [*steps[:-1], steps[-1]._replace(fill=-math.inf)]
    weights, later = (guard[-1] if guard else softmax).outputs[0], []
    while (node := sole_data_reader(weights)) is not None and moves(node):
        weights = node.outputs[0]
        later.append(node)
    for last in data_readers(weights):
        is_computed = len(set(last.inputs)) == 2 and not any(map(is_constant, last.inputs))
        if is_op(last, *MATRIX_PRODUCTS) and is_computed and last.graph is softmax.graph:
            return Chain(first, steps, softmax, guard, later, last)
    return None


def _masked_again(softmax: ir.Node, steps: list[Step], sizes: Sizes) -> ir.Node | None:
    """Speech models zero the weights that they masked, which differs only in a row with no key."""
    node = sole_data_reader(softmax.outputs[0])
    if node is None or not is_op(node, "Where") or not steps or steps[-1].fill is None:
        return None
    zero, weights = node.inputs[1:] if steps[-1].fills_where else node.inputs[:0:-1]
    is_zero = weights is softmax.outputs[0] and scalar(zero, sizes) == 0
    is_alike = spelling(node.inputs[0], sizes) == spelling(steps[-1].mask, sizes)
    is_alone = not any(x.fill is not None or hides_keys(x, sizes) for x in steps[:-1])
    return node if is_zero and is_alike and is_alone and can_be_added(steps, sizes) else None


def objection(chain: Chain, sizes: Sizes) -> Refusal | None:
    """One that holds however the axes are read."""
    inner = [node for node in chain.nodes[:-1] if node is not chain.softmax or not chain.guard]
    if any(sole_data_reader(node.outputs[0]) is None for node in inner):
        return _USED_ELSEWHERE
    if all(producer_of(x, "DequantizeLinear") for x in chain.first.inputs):
        return _QUANTIZED
    return None if can_be_added(chain.steps, sizes) else _MILD_FILL


def readings(chain: Chain, sizes: Sizes, model: ir.Model) -> list[Core] | Refusal:
    """Every way to tell the batch from the heads. All are equally exact."""
    if (labels := _labels(chain.first, sizes)) is None:
        return UNKNOWN_SHAPE
    reader, refusal = _AxisReader(chain, sizes, model), UNKNOWN_SHAPE
    for slot in (0, 1):
        shape = dict(zip(labels[slot], sizes.of(chain.first.inputs[slot]) or (), strict=True))
        shared = [x for x in labels[2] if x in labels[0] and x in labels[1]]
        splits = _batch_and_heads([shape[x] for x in shared])
        found = [reader.read(labels, slot, dict(zip(shared, x, strict=True))) for x in splits]
        if cores := [x for x in found if isinstance(x, Core)]:
            return cores
        refusal = _BROADCAST if _BROADCAST in found else refusal
        sizes.forget(chain.first.outputs[0])
    return refusal


def _labels(node: ir.Node, sizes: Sizes) -> tuple[str, str, str] | None:
    """A product's axes in Einsum's notation, if it is a batch of plain matrix products."""
    left, right = (len(sizes.of(x) or ()) for x in node.inputs)
    if is_op(node, "MatMul"):
        batch = string.ascii_uppercase[: left - 2]
        return (f"{batch}mk", f"{batch}kn", f"{batch}mn") if left == right >= 2 else None
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    if equation.count("->") != 1 or "." in equation:
        return None
    a, b, result = equation.replace("->", ",").split(",")
    one, two, out = set(a), set(b), set(result)
    is_plain = (len(one), len(two)) == (len(a), len(b)) == (left, right) and one ^ two <= out
    counts = len(one - two), len(two - one), len((one & two) - out)
    return (a, b, result) if is_plain and counts == (1, 1, 1) else None


def _batch_and_heads(shape: Sequence[Size]) -> Iterator[list[Layout]]:
    """The parts of the axes that both operands have, with as many heads as may be first."""
    real = [axis for axis, size in enumerate(shape) if size != 1]
    if len(real) == 1:
        count = factors(size := shape[real[0]])[0]
        for heads in (x for x in range(count, 0, -1) if count % x == 0):
            both = (
                SubAxis(AxisRole.BATCH, quotient(size, heads) or 1),
                SubAxis(AxisRole.HEAD, heads),
            )
            yield [joined([both]) if axis in real else () for axis in range(len(shape))]
    elif len(real) <= 2:
        for head_axis in [x for x in real[::-1] if isinstance(shape[x], int)] if real else [-1]:
            kinds = (AxisRole.HEAD if x == head_axis else AxisRole.BATCH for x in range(len(shape)))
            yield [joined([[SubAxis(*x)]]) for x in zip(kinds, shape, strict=True)]


class _AxisReader:
    def __init__(self, chain: Chain, sizes: Sizes, model: ir.Model) -> None:
        self.chain, self.sizes, self.model = chain, sizes, model

    def read(
        self, labels: tuple[str, str, str], slot: int, axes: dict[str, Layout]
    ) -> Core | Refusal | None:
        """With the queries in this slot of the first product."""
        chain = self.chain
        queries, keys = (required_input(chain.first, x) for x in (slot, 1 - slot))
        of_queries, of_keys = labels[slot], labels[1 - slot]
        known = self._shape(keys, of_keys) | self._shape(queries, of_queries)
        for label in known.keys() - axes.keys():
            role = AxisRole.QUERY if label not in of_keys else AxisRole.KEY
            axes[label] = joined(
                [[SubAxis(role if label in labels[2] else AxisRole.WIDTH, known[label])]]
            )
        if (walked := self._walk([axes[x] for x in labels[2]])) is None:
            return None
        masks, weights, layout = walked
        if (ending := self._last_product(weights, layout)) is None:
            return None
        values, result = ending
        operands = (
            self._operand(queries, [axes[x] for x in of_queries]),
            self._operand(keys, [axes[x] for x in of_keys]),
            self._operand(*values),
        )
        found = [x for x in operands if x is not None]
        if len(found) < len(operands) or any(map(self._enlarges, masks)):
            return _BROADCAST
        widths = [[x.size for x in joined(y.axes) if x.role is AxisRole.WIDTH] for y in found]
        if not all(width and isinstance(width[0], int) for width in widths):
            return None
        parts = {role: SubAxis(role, 1) for role in AxisRole}
        parts |= {part.role: part for part in (*layout, *joined(result))}
        self.sizes.assume(chain.last.outputs[0], tuple(map(size_of, result)))
        scale = math.prod(step.factor for step in chain.steps)
        return Core(chain, parts, found[0], found[1], found[2], scale, masks, result)

    def _shape(self, value: ir.Value, labels: str) -> dict[str, Size]:
        return dict(zip(labels, self.sizes.of(value) or (), strict=True))

    def _walk(self, axes: list[Layout]) -> tuple[list[Mask], ir.Value, Layout] | None:
        """Follow the scores. The masks are taken to broadcast to them, and not the reverse."""
        chain, sizes, masks = self.chain, self.sizes, []
        value, layout = chain.first.outputs[0], joined(axes)
        sizes.assume(value, tuple(map(size_of, axes)))
        steps = {step.node: step for step in chain.steps}
        for node in (*steps, chain.softmax, *chain.guard[-1:], *chain.later):
            if moves(node):
                if (moved := after(node, layout, sizes)) is None:
                    return None
                value, layout = node.outputs[0], moved
                continue
            if not (shape := sizes.of(value)) or (groups := by_axis(layout, shape)) is None:
                return None
            if node is chain.softmax:
                summed = joined(groups[softmax_axes(node, len(shape), self.model)])
                if roles(summed) != [AxisRole.KEY]:
                    return None
            elif node in steps and steps[node].mask is not None:
                factor = chain.scale_after(steps[node]) * (-1 if is_op(node, "Sub") else 1)
                masks.append(Mask(steps[node]._replace(factor=factor), groups))
            elif any(len(sizes.of(x) or ()) > len(shape) for x in node.inputs):
                return None
            value = node.outputs[0]
            sizes.assume(value, shape)
        return masks, value, layout

    def _last_product(
        self, weights: ir.Value, layout: Layout
    ) -> tuple[tuple[ir.Value, list[Layout]], list[Layout]] | None:
        """The values with their axes, and the result's axes."""
        last = self.chain.last
        labels, groups = _labels(last, self.sizes), by_axis(layout, self.sizes.of(weights))
        if labels is None or groups is None:
            return None
        slot = last.inputs.index(weights)
        values, of_values = required_input(last, 1 - slot), labels[1 - slot]
        axes = dict(zip(labels[slot], groups, strict=True))
        summed = joined(parts for label, parts in axes.items() if label not in labels[2])
        rows = joined(parts for label, parts in axes.items() if label not in of_values)
        if roles(summed) != [AxisRole.KEY] or list(rows) != [
            x for x in layout if x.role is AxisRole.QUERY
        ]:
            return None
        for label, size in self._shape(values, of_values).items():
            if label not in axes or label not in labels[2]:
                axes[label] = joined(
                    [[SubAxis(AxisRole.KEY if label in axes else AxisRole.WIDTH, size)]]
                )
        return (values, [axes[x] for x in of_values]), [axes[x] for x in labels[2]]

    def _operand(self, value: ir.Value, axes: list[Layout]) -> AttentionInput | None:
        """None if it is known to be larger than the queries, which are then broadcast to it."""
        pairs = zip(self.sizes.of(value) or (), axes, strict=True)
        unlike = [(size, size_of(parts)) for size, parts in pairs if size != size_of(parts)]
        if any(wanted == 1 or (isinstance(size, int) and size != 1) for size, wanted in unlike):
            return None
        return AttentionInput(value, axes, self.chain.softmax.graph, is_broadcast=bool(unlike))

    def _enlarges(self, mask: Mask) -> bool:
        shape = self.sizes.of(mask.step.mask) or ()
        pairs = zip(shape[::-1], mask.axes[::-1], strict=False)
        return len(shape) > len(mask.axes) or any(size != 1 and not axis for size, axis in pairs)
