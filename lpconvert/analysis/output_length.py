"""The values that decide how long an output is, as a speech synthesiser's durations do.

Any error in them can move a rounding, and the output then has another length. Rows chosen by
their scores are no such case: one more or fewer leaves the others as they were.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.dataflow import GraphAnalysis, outputs_of
from lpconvert.graph.flow import Values, carried_states
from lpconvert.graph.op_traits import (
    ATTENTIONS,
    CUT_SLOTS,
    PRODUCTS,
    SELECTIONS,
    SHAPE_READERS,
    SIZE_SLOTS,
    VIEWS,
)
from lpconvert.graph.walk import input_at, is_fp32, is_op, op_name, producer_of

_RANKINGS = ("NonMaxSuppression", "TopK")
CHOICES = (*_RANKINGS, "Compress", "NonZero")
"""Ops that choose rows."""
_GATHERS = ("Gather", "GatherElements", "GatherND")
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
_ORDERINGS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# As for `is_large_weight`: a smaller matrix is a table of strides or an affine map.
_MIN_LEARNED_ELEMENTS = 256
# A box has four bounds, so a longer count than this is one of positions.
_MIN_POSITIONS = 5


def length_values(analysis: GraphAnalysis) -> Values:
    """Every fp32 value on which a length depends that a learned layer predicts."""
    flow, layers = analysis.flow, [x for x in analysis.nodes if _is_learned(x, analysis)]
    barriers = {*analysis.nodes_of(*SHAPE_READERS, *CHOICES), *_picks(analysis, layers)}

    def predicted_by(sources: Iterable[ir.Node], *stops: str) -> Values:
        return flow.downstream(
            outputs_of(sources),
            lambda node: node not in barriers and not is_op(node, *stops),
            lambda value: value.dtype != ir.DataType.BOOL,
        )

    predicted = predicted_by(layers)
    # A cut at an ArgMax takes the best row or span, which is a choice too.
    measured = predicted_by(layers, "ArgMax", "ArgMin")
    uses = [(node, x) for node, x in _uses(analysis, SIZE_SLOTS) if x in predicted]
    uses += [(n, x) for n, x in _uses(analysis, CUT_SLOTS) if x in measured and not _is_window(n)]
    uses += [(node, x) for node, x in _frame_masks(analysis) if x in predicted]
    for loop in filter(_grows, analysis.nodes_of("Loop")):
        body = loop.attributes["body"].as_graph()
        inner = predicted_by((x for x in layers if x.graph is body), "ArgMax", "ArgMin")
        tests = _orderings_behind(body.outputs[0], analysis)  # such as a stop token's
        uses += [(loop, x) for test in tests for x in test.inputs if x in inner]

    open_ended = (x for x in flow.graph.outputs if x.shape is None or not x.shape.is_static())
    shown = flow.upstream(open_ended, lambda _: True, lambda _: True)
    lengths = [x for node, x in uses if any(result in shown for result in node.outputs)]
    cone = flow.upstream(lengths, lambda node: not is_op(node, *SHAPE_READERS), lambda _: True)
    return {value: None for value in cone if value.dtype == ir.DataType.FLOAT}


def _is_learned(node: ir.Node, analysis: GraphAnalysis) -> bool:
    is_layer = node.domain or is_op(node, *PRODUCTS, *ATTENTIONS, "Gather")
    if not is_layer or not any(x in analysis.activations for x in node.outputs):
        return False
    if (
        is_op(node, "Gather")
        and is_constant(node.inputs[0])
        and any(producer_of(x, *CHOICES) for x in _behind(node.inputs[1], analysis))
    ):
        return False  # the anchors of chosen rows
    return any(
        x.shape is not None
        and x.shape.is_static()
        and np.prod(x.shape.numpy()) >= _MIN_LEARNED_ELEMENTS
        for x in node.inputs
        if x is not None and is_fp32(x) and x not in analysis.activations
    )


def _behind(value: ir.Value | None, analysis: GraphAnalysis) -> Values:
    """The integers and flags that a value is computed from."""
    return analysis.flow.upstream(
        [] if value is None else [value],
        lambda node: not is_op(node, *SHAPE_READERS),
        lambda x: not is_fp32(x),
    )


def _picks(analysis: GraphAnalysis, layers: list[ir.Node]) -> Iterator[ir.Node]:
    """The Gathers of chosen rows. `y[mask] = f(x[mask])` puts its rows back, and chooses none."""
    flow, learned = analysis.flow, set(layers)

    def chosen_by(*ops: str) -> Values:
        nodes = (x for x in analysis.nodes_of(*ops) if x.inputs[0] in scored)
        return flow.downstream(
            outputs_of(nodes), lambda x: not is_op(x, *SHAPE_READERS), lambda x: not is_fp32(x)
        )

    scored = flow.downstream(
        outputs_of(layers), lambda x: not is_op(x, *SHAPE_READERS), lambda _: True
    )
    ranked, masked = chosen_by(*_RANKINGS), chosen_by("NonZero")
    updates = (x for node in analysis.nodes_of(*_SCATTERS) if (x := input_at(node, 2)))
    put_back = flow.upstream(updates, lambda node: node not in learned)
    for node in analysis.nodes_of(*_GATHERS):
        indices = node.inputs[1]
        if indices in ranked or (indices in masked and node.outputs[0] not in put_back):
            yield node


def _uses(
    analysis: GraphAnalysis, slots: dict[str, tuple[int, ...]]
) -> Iterator[tuple[ir.Node, ir.Value]]:
    for node in analysis.nodes_of(*slots):
        yield from ((node, x) for slot in slots[op_name(node)] if (x := input_at(node, slot)))


def _is_window(node: ir.Node) -> bool:
    """Whether it is x[at : at + constant], whose length is fixed."""

    def origin(value: ir.Value | None) -> ir.Value | None:
        while step := producer_of(value, *VIEWS, "Add"):
            operands = step.inputs if is_op(step, "Add") else step.inputs[:1]
            variable = [x for x in operands if not is_constant(x)]
            if len(variable) != 1:
                break
            value = variable[0]
        return value

    return is_op(node, "Slice") and origin(input_at(node, 1)) is origin(input_at(node, 2))


def _frame_masks(analysis: GraphAnalysis) -> Iterator[tuple[ir.Node, ir.Value]]:
    """The bound in x[arange(n) < bound]."""
    for node in analysis.nodes_of("Compress", "NonZero"):
        for test in _orderings_behind(node.inputs[-1], analysis):
            for one, other in (test.inputs, reversed(test.inputs)):
                if other is not None and _is_positions(one):
                    yield node, other


def _orderings_behind(flags: ir.Value | None, analysis: GraphAnalysis) -> list[ir.Node]:
    return [node for x in _behind(flags, analysis) if (node := producer_of(x, *_ORDERINGS))]


def _is_positions(value: ir.Value | None) -> bool:
    while step := producer_of(value, *SELECTIONS, "Cast"):
        value = step.inputs[0]
    if (array := constant_array(value)) is None:
        return producer_of(value, "Range") is not None
    return array.size >= _MIN_POSITIONS and np.array_equal(array.ravel(), np.arange(array.size))


def _grows(loop: ir.Node) -> bool:
    """Whether each trip makes a result longer."""
    states = carried_states(loop)
    readers = (node for before, _ in states for node in before.consumers())
    appends = any(is_op(node, "Concat", "SequenceInsert") for node in readers)
    return appends or len(loop.outputs) > len(states)
