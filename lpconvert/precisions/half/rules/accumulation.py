"""Arithmetic that depends on the digits that 16 bits drop, though every value in it fits."""

from collections.abc import Iterator

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis, outputs_of
from lpconvert.graph.flow import Values, carried_states
from lpconvert.graph.op_traits import ADDITIONS, ARITHMETIC, LOOPS, MOVES, VIEWS
from lpconvert.graph.walk import is_fp32, is_op, sole_consumer
from lpconvert.plan import Reason

_SQUASHERS = ("Sigmoid", "Softmax", "Tanh")
_LOGARITHMS = ("Atanh", "Log", "Log1p")


def fine_arithmetic(analysis: GraphAnalysis) -> Iterator[Fp32Constraint]:
    detail = "A logarithm reads its probabilities, which 16 bits would round to 0 or 1."
    for node in _logged_probabilities(analysis):
        yield Fp32Constraint(node, Reason.UNDERFLOW, detail)
    detail = "It is part of a long sum, whose terms and total need fp32."
    for node in (*_summed_products(analysis), *_running_totals(analysis)):
        yield Fp32Constraint(node, Reason.ACCUMULATION, detail)


def _logged_probabilities(analysis: GraphAnalysis) -> Iterator[ir.Node]:
    """A log-softmax, a logit or a cross entropy, spelled out."""
    squashed = outputs_of(analysis.nodes_of(*_SQUASHERS))
    logged = [x for node in analysis.nodes_of(*_LOGARITHMS) for x in node.inputs if x is not None]
    return _producers(analysis, _between(analysis, squashed, logged, (*MOVES, *ARITHMETIC)))


def _summed_products(analysis: GraphAnalysis) -> Iterator[ir.Node]:
    """A dot product, spelled out. Its terms leave the range as squares do."""
    for node in analysis.nodes_of("Mul"):
        is_summed = is_op(sole_consumer(node.outputs[0]), "ReduceMean", "ReduceSum")
        if is_summed and all(x in analysis.activations for x in node.inputs):
            yield node


def _running_totals(analysis: GraphAnalysis) -> Iterator[ir.Node]:
    """State that a loop adds to. In bf16, 256 + 1 is 256."""
    for loop in analysis.nodes_of(*LOOPS):
        for state, result in carried_states(loop):
            if is_fp32(state):
                path = _between(analysis, [state], [result], (*ADDITIONS, *VIEWS))
                yield from (x for x in _producers(analysis, path) if is_op(x, *ADDITIONS))


def _between(
    analysis: GraphAnalysis, starts: list[ir.Value], ends: list[ir.Value], ops: tuple[str, ...]
) -> Values:
    """The values on the ways from `starts` to `ends` that pass through `ops` alone."""
    before = analysis.flow.upstream(ends, lambda node: is_op(node, *ops))
    return analysis.flow.downstream(starts, lambda node: is_op(node, *ops), before.__contains__)


def _producers(analysis: GraphAnalysis, values: Values) -> Iterator[ir.Node]:
    return (node for value in values if (node := analysis.flow.producer(value)))
