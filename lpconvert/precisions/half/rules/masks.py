"""A mask's own arithmetic stays in fp32. From where it meets the scores, 16 bits will do.

    [constant or input] -> mask arithmetic | -> Add or Where with scores -> views -> Softmax
                                           | -> the bias of a fused attention

Softmax turns any very negative score into zero, so at the bar the mask may be raised to a floor.
That holds only if nothing but a Softmax sees the masked scores. Otherwise all stays in fp32.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis, outputs_of, peak_of
from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.analysis.mask_bounds import mask_bounds
from lpconvert.analysis.masks import MASK_BEFORE_SOFTMAX
from lpconvert.graph.flow import Values
from lpconvert.graph.op_traits import (
    ADDITIONS,
    ARITHMETIC,
    ATTENTION_BIAS_SLOTS,
    ATTENTIONS,
    MOVES,
    PRODUCTS,
    SCORES,
    SHAPE_READERS,
    VIEWS,
    WHERE_OPSET,
)
from lpconvert.graph.walk import input_at, is_fp32, is_op, name_of, op_name, opset_of, stored_tensor
from lpconvert.plan import Reason
from lpconvert.precisions.half.rules.observed_range import Observed

_MASK_ARITHMETIC = (*MOVES, *ARITHMETIC, "ReduceMax")
_LAYERS = (*PRODUCTS, *ATTENTIONS)
_SOFTMAXES = ("Softmax", "com.microsoft.BiasSoftmax")
_SHOWS_MASK = ("Exp", "LogSoftmax", "ReduceLogSumExp")
# Each element of the result is an element of a float input.
_CARRIERS = (*VIEWS, "Concat", "Expand", "Gather", "Slice", "Tile", "Where")
_PICKS = (*_CARRIERS, "Max")


@dataclass(frozen=True)
class MaskSaturation:
    """Nodes and values go by name."""

    floor: float
    """The magnitude that a mask is limited to."""
    signs: Mapping[str, Mapping[int, int]]
    """By node: the slots that take a mask or masked scores, each with the mask's sign."""
    moves: Container[str]
    """Nodes that only pick elements of a mask, and may be repeated on its copy."""
    infinite: Container[str]
    """Values that may hold an infinity."""


class Masks:
    def __init__(
        self, analysis: GraphAnalysis, half: HalfFormat, is_bound: Callable[[ir.Node, int], bool]
    ) -> None:
        """`is_bound` tells the constants that limit a value. On scores, they are no masks."""
        self._analysis, flow = analysis, analysis.flow
        ends = analysis.nodes_of(*_SOFTMAXES, *_SHOWS_MASK, *ATTENTIONS)
        self._ends = {node: _score_inputs(node) for node in ends}
        before = flow.upstream((x for xs in self._ends.values() for x in xs), _is_mask_arithmetic)
        layers = [*outputs_of(analysis.nodes_of(*_LAYERS)), *analysis.features]
        self._data = flow.downstream(layers, lambda _: True)
        self._given = self._given_masks(before)
        fills = [x for x in before if self._is_fill(x, before, is_bound)]
        self._masked = flow.downstream(
            [*fills, *self._given], _is_mask_arithmetic, before.__contains__
        )
        sources = flow.upstream(self._masked, _is_mask_arithmetic)
        self._bounds = mask_bounds(analysis.nodes, sources, self._masked, self._given)
        counts = self._mask_counts() if opset_of(analysis.model) >= WHERE_OPSET else {}
        self._takers = self._hidden_by_softmax(counts)
        most = max((counts[x] for x in self._takers), default=1)
        self._floor, self._largest_score = half.mask_floor / most, half.largest_score / most
        self.scores: Values = {x: None for x in outputs_of(self._takers) if x in self._masked}
        """Scores that hold a saturated mask, so that their fp32 range says nothing."""

    def saturates(self, node: ir.Node, value: ir.Value | None) -> bool:
        """Whether the node, if it is lowered, gets this value raised to the floor."""
        return node in self._takers and value in self._masked and value in self._inputs(node)

    def saturation(self, kept: Container[ir.Node]) -> MaskSaturation:
        """`kept` are the nodes that must not be repeated in 16 bits."""
        signs = {
            name_of(node): {
                slot: _sign(node, slot)
                for slot, value in enumerate(node.inputs)
                if self.saturates(node, value)
            }
            for node in self._takers
        }
        makers = (x.producer() for x in self._masked if x not in self.scores)
        moves = (x for x in makers if x and is_op(x, *_CARRIERS) and x not in kept)
        infinite = (x for x, bounds in self._bounds.items() if bounds.may_be_infinite)
        return MaskSaturation(
            self._floor, signs, frozenset(map(name_of, moves)), frozenset(map(name_of, infinite))
        )

    def constraints(self) -> Iterator[Fp32Constraint]:
        detail = "It handles an additive mask, which 16 bits would round or turn into infinity."
        nodes = [node for value in self._masked if (node := self._analysis.flow.producer(value))]
        nodes += (x for x, inputs in self._ends.items() if any(y in self._masked for y in inputs))
        return (Fp32Constraint(x, Reason.MASK, detail) for x in nodes if x not in self._takers)

    def range_constraints(self, observations: Sequence[Observed]) -> Iterator[Fp32Constraint]:
        """Scores that come near the floor keep their mask in fp32, up to the Softmax."""
        flow, limit = self._analysis.flow, self._largest_score
        for observed in observations:
            for node in self._takers:
                if (peak := self._score_peak(node, observed)) * observed.headroom <= limit:
                    continue
                detail = f"Its scores reach {peak:.3g} on {observed.source}, "
                detail += f"too near a 16-bit mask of {-self._floor:.5g}."
                is_scores = self.scores.__contains__
                values = flow.upstream(self._inputs(node), lambda _: True, is_scores)
                later = flow.downstream(node.outputs, lambda _: True, is_scores)
                earlier = (flow.producer(x) for x in values)
                for held in (node, *earlier, *(y for x in later for y in x.consumers())):
                    if held is not None and held in self._takers:
                        yield Fp32Constraint(held, Reason.OVERFLOW, detail)

    def _score_peak(self, node: ir.Node, observed: Observed) -> float:
        inner = observed.inner.get(name_of(node), {}).get(SCORES)
        peaks = [inner.peak if inner else 0.0]
        for slot, value in enumerate(node.inputs):
            if value in self._inputs(node) and (seen := observed.ranges.get(name_of(value))):
                unmasked_side = seen.high if _sign(node, slot) < 0 else -seen.low
                peaks.append(unmasked_side if value in self._masked else seen.peak)
        return max(peaks)

    def _inputs(self, node: ir.Node) -> list[ir.Value]:
        """Those that become part of the scores."""
        return self._ends[node] if node in self._ends else _score_inputs(node)

    def _is_fill(
        self, value: ir.Value, before: Values, is_bound: Callable[[ir.Node, int], bool]
    ) -> bool:
        if stored_tensor(value) is not None:
            uses = (x for x in value.uses() if x.node in self._ends or x.node.outputs[0] in before)
            is_large = self._analysis.peak(value) >= MASK_BEFORE_SOFTMAX
            return is_large and not all(
                is_bound(*x) and x.node.outputs[0] in self._data for x in uses
            )
        if (node := value.producer()) is None:
            return False
        if is_op(node, "Pad"):
            return abs(node.attributes.get_float("value", 0.0)) >= MASK_BEFORE_SOFTMAX
        fill = node.attributes.get_tensor("value") if is_op(node, "ConstantOfShape") else None
        return fill is not None and peak_of(fill) >= MASK_BEFORE_SOFTMAX

    def _given_masks(self, before: Values) -> Values:
        """A float input that is added to scores, scaled or not, may hold any number at all."""
        analysis, flow = self._analysis, self._analysis.flow
        products = flow.downstream(outputs_of(analysis.nodes_of(*_LAYERS)), lambda _: True)
        sums = (x for x in analysis.nodes_of(*ADDITIONS) if x.outputs[0] in before)
        terms = [x for node in sums if node.outputs[0] in products for x in _score_inputs(node)]
        terms += (x for node in analysis.nodes_of(*ATTENTIONS) for x in self._ends[node])
        sources = flow.upstream(
            terms, self._keeps_magnitude, lambda x: is_fp32(x) and x not in products
        )
        return {x: None for x in analysis.model.graph.inputs if x in sources}

    def _keeps_magnitude(self, node: ir.Node) -> bool:
        """A huge factor turns a flag into a mask, so the input before it is no mask."""
        if not is_op(node, "Div", "Mul"):
            return is_op(node, *MOVES, *ADDITIONS)
        factors = [self._analysis.peak(x) for _, x in self._analysis.constant_inputs(node)]
        return bool(factors) and max(factors) < MASK_BEFORE_SOFTMAX

    def _mask_counts(self) -> dict[ir.Node, int]:
        """The nodes that join masks to scores or pass those on, with the masks summed so far."""
        analysis, data = self._analysis, self._data
        counts: dict[ir.Node, int] = {}
        for node in analysis.nodes_of(*ADDITIONS, *_PICKS, *_SOFTMAXES, *ATTENTIONS):
            inputs = self._inputs(node)
            masked = [
                (i, x) for i, x in enumerate(node.inputs) if x in inputs and x in self._masked
            ]
            terms = [self._count(node, slot, value, counts) for slot, value in masked if value]
            has_scores = is_op(node, *ATTENTIONS) or any(
                self._holds_scores(x, counts) if x in self._masked else x in data for x in inputs
            )
            if terms and all(terms) and has_scores:
                counts[node] = max(terms) if is_op(node, *_PICKS) else sum(terms)
        return counts

    def _holds_scores(self, value: ir.Value, counts: Container[ir.Node]) -> bool:
        return value.producer() in counts and value.producer() not in self._ends

    def _count(self, node: ir.Node, slot: int, value: ir.Value, counts: dict[ir.Node, int]) -> int:
        """How many masks an input holds. Zero if it would lift or shift the scores that count."""
        lowers_scores = _sign(node, slot) < 0
        if (producer := value.producer()) is not None and self._holds_scores(value, counts):
            return counts[producer] * lowers_scores
        high = (self._bounds[value] if lowers_scores else -self._bounds[value]).high
        return int((high if is_op(node, *_PICKS) else abs(high)) < MASK_BEFORE_SOFTMAX)

    def _hidden_by_softmax(self, counts: dict[ir.Node, int]) -> dict[ir.Node, None]:
        """Those whose results nothing but a Softmax sees, and whose scores come from such nodes."""
        hidden: set[ir.Node] = set()
        for node in reversed(counts):
            result = node.outputs[0]
            readers = (x for x in result.consumers() if not is_op(x, *SHAPE_READERS))
            is_inner = not result.is_graph_output() and all(
                x in hidden and result in self._inputs(x) for x in readers
            )
            if is_inner or node in self._ends:
                hidden.add(node)
        takers: dict[ir.Node, None] = {}
        for node in filter(hidden.__contains__, counts):
            scores = (x for x in self._inputs(node) if self._holds_scores(x, counts))
            if all(x.producer() in takers for x in scores):
                takers[node] = None
        return takers


def _is_mask_arithmetic(node: ir.Node) -> bool:
    return is_op(node, *_MASK_ARITHMETIC)


def _score_inputs(node: ir.Node) -> list[ir.Value]:
    slot = ATTENTION_BIAS_SLOTS.get(op_name(node))
    inputs = node.inputs if slot is None else [input_at(node, slot)]
    return [x for x in inputs if x is not None and is_fp32(x)]


def _sign(node: ir.Node, slot: int) -> int:
    """Of a mask in this slot."""
    return 1 if is_op(node, "Sub") and slot == 1 else -1
