"""The nodes from the product of queries and keys to the product with the values.

product -> [scale, masks, layout] -> Softmax -> [NaN guard, layout] -> product
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.features import data_readers, sole_data_reader
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.op_traits import ONE_AXIS_OPSET
from lpconvert.graph.walk import is_fp32, is_op, opset_of, producer_of, required_input
from lpconvert.passes.fusion.attention.layout import (
    moves,
    scalar,
    scaling,
)

MATRIX_PRODUCTS = ("MatMul", "Einsum")
ABSORBING = -1e30
"""Any score that is added to this leaves it as it is."""
# A score that is replaced by this or less gets no weight. It is the mildest fill in use (GPT-2's).
_MILDEST_FILL = -1e4
_MAX_STEPS = 12


class Step(NamedTuple):
    node: ir.Node
    scores: ir.Value
    """The input through which they arrive."""
    factor: float = 1.0
    mask: ir.Value | None = None
    """A term that is added, or a condition that selects."""
    fill: float | None = None
    """What a condition puts in a score's place."""
    fills_where: bool = False

    @property
    def is_floor(self) -> bool:
        """Its `mask` is a huge negative number, to which lower scores are raised."""
        return is_op(self.node, "Max")


def steps_to(softmax: ir.Node, sizes: Sizes) -> tuple[ir.Node, list[Step]] | None:
    """The product of two computed values that the Softmax's scores come from, and the way."""

    def search(value: ir.Value, later: list[Step]) -> tuple[ir.Node, list[Step]] | None:
        node = value.producer()
        if node is None or node.graph is not softmax.graph or not is_fp32(value):
            return None
        if is_op(node, *MATRIX_PRODUCTS):
            is_computed = len(node.inputs) == 2 and not any(map(is_constant, node.inputs))
            return (node, later) if is_computed else None
        ways = _ways_back(node, later, sizes) if len(later) < _MAX_STEPS else ()
        return next(filter(None, (search(x.scores, [x, *later]) for x in ways)), None)

    return search(required_input(softmax, 0), [])


def _ways_back(node: ir.Node, later: list[Step], sizes: Sizes) -> Iterator[Step]:
    inputs = [x for x in node.inputs if x is not None]
    if moves(node):
        yield Step(node, inputs[0])
    elif found := scaling(node, sizes):
        yield Step(node, *found)
    elif is_op(node, "Add"):
        yield from (Step(node, x, mask=y) for x, y in (inputs, inputs[::-1]))
    elif is_op(node, "Sub"):
        yield Step(node, inputs[0], mask=inputs[1])
    elif is_op(node, "Max") and len(inputs) == 2:
        for scores, floor in (inputs, inputs[::-1]):
            if (scalar(floor, sizes) or 0) <= ABSORBING:
                yield Step(node, scores, mask=floor)
    elif is_op(node, "Where"):
        for slot in (1, 2):
            fill = scalar(inputs[slot], sizes)
            if fill is not None and fill <= _MILDEST_FILL:
                yield Step(node, inputs[3 - slot], 1.0, inputs[0], fill, fills_where=slot == 1)
    elif is_op(node, "Mul") and later and is_op(later[0].node, "Add"):
        hidden = _hidden_by(later[0].mask, sizes)
        for scores, gate in (inputs, inputs[::-1]):
            if hidden is not None and _condition(gate) is hidden:
                yield Step(node, scores)


def _condition(gate: ir.Value | None) -> ir.Value | None:
    cast = producer_of(gate, "Cast")
    source = cast.inputs[0] if cast else None
    return source if source is not None and source.dtype == ir.DataType.BOOL else None


def _hidden_by(term: ir.Value | None, sizes: Sizes) -> ir.Value | None:
    """`keep`, if the term is `huge * not keep`. Keras first zeroes the scores that it absorbs."""
    node = producer_of(term, "Mul")
    for number, gate in (node.inputs, node.inputs[::-1]) if node else ():
        negation = producer_of(_condition(gate), "Not")
        if negation is not None and (scalar(number, sizes) or 0) <= ABSORBING:
            return negation.inputs[0]
    return None


def softmax_axes(softmax: ir.Node, rank: int, model: ir.Model) -> slice:
    if opset_of(model) < ONE_AXIS_OPSET:
        return slice(softmax.attributes.get_int("axis", 1) % rank, rank)
    axis = softmax.attributes.get_int("axis", -1) % rank
    return slice(axis, axis + 1)


def nan_guard(weights: ir.Value, sizes: Sizes) -> list[ir.Node]:
    """PyTorch's `Where(IsNaN(weights), 0, weights)`, for rows in which every key is masked."""
    readers = sorted(data_readers(weights), key=lambda node: node.op_type)
    if [x.op_type for x in readers] != ["IsNaN", "Where"] or weights.is_graph_output():
        return []
    test, choice = readers
    is_guard = sole_data_reader(test.outputs[0]) is choice and choice.inputs[2] is weights
    zero = choice.inputs[1]
    is_zero = scalar(zero, sizes) == 0 and len(sizes.of(zero) or ()) <= 1
    return readers if is_guard and is_zero and choice.graph is weights.graph else []
