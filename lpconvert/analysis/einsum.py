"""Reading an Einsum's equation, and finding the dense layer in it."""

import math
from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.cost import Shapes, shape_of
from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.walk import is_fp32, is_op, rank_of, required_input

ELLIPSIS = "."
"""Stands for `...` in a term, where the number of its axes is unknown."""


@dataclass(frozen=True)
class DenseEinsum:
    """Data times a weight. Each term has one label for each axis."""

    data: ir.Value
    weight: ir.Value
    data_term: str
    weight_term: str
    result_term: str

    @property
    def rows(self) -> str:
        """The data's axes that pass through."""
        return "".join(x for x in self.data_term if x not in self.weight_term)

    @property
    def summed(self) -> str:
        return "".join(x for x in self.data_term if x in self.weight_term)

    @property
    def channels(self) -> str:
        return "".join(x for x in self.result_term if x in self.weight_term)

    def sizes(self, labels: str) -> list[int]:
        """Of axes of the weight."""
        return [static_size(self.weight, self.weight_term.index(x)) or 0 for x in labels]


def as_dense(node: ir.Node) -> DenseEinsum | None:
    """None for a diagonal, a lone sum, an outer product, or a weight for each head or batch."""
    constant = [is_constant(x) for x in node.inputs]
    if sorted(constant) != [False, True] or len(terms := _terms(node)) != 3:
        return None
    slot = constant.index(True)
    data, weight = required_input(node, 1 - slot), required_input(node, slot)
    dense = DenseEinsum(data, weight, terms[1 - slot], terms[slot], terms[2])
    if not is_fp32(weight) or rank_of(weight) != len(dense.weight_term):
        return None
    is_product = all(len(set(x)) == len(x) for x in terms) and set(
        Counter("".join(terms)).values()
    ) == {2}
    if not (is_product and dense.summed and dense.channels and all(dense.sizes(terms[slot]))):
        return None
    if ELLIPSIS in dense.data_term and not _keeps_order(dense):  # Transpose needs the rank
        return None
    for label, size in zip(dense.summed, dense.sizes(dense.summed), strict=True):
        # Einsum broadcasts an axis of length 1, and MatMul does not.
        found = static_size(data, dense.data_term.index(label))
        if found != size and (found is not None or size == 1):
            return None
    return dense


def einsum_multiply_adds(node: ir.Node, shapes: Shapes) -> float:
    """Zero for any other op."""
    if not is_op(node, "Einsum") or len(node.inputs) < 2:
        return 0.0
    sizes: dict[str, int] = {}
    for term, value in zip(_terms(node), node.inputs, strict=False):
        sizes |= dict(zip(reversed(term), reversed(shape_of(value, shapes)), strict=False))
    return math.prod(sizes.values())


def _keeps_order(dense: DenseEinsum) -> bool:
    in_order = dense.rows + dense.summed, dense.rows + dense.channels
    return (dense.data_term, dense.result_term) == in_order


def _terms(node: ir.Node) -> list[str]:
    """The operands' and then the result's. Digits label the axes of an ellipsis, from the right."""
    equation = "".join((node.attributes.get_string("equation") or "").split())
    left, arrow, result = equation.replace("...", ELLIPSIS).partition("->")
    operands = left.split(",")
    if not arrow:
        once = sorted(x for x in left if x.isalpha() and left.count(x) == 1)
        result = ELLIPSIS * (ELLIPSIS in left) + "".join(once)
    spans = [
        _ellipsis_labels(term, value) for term, value in zip(operands, node.inputs, strict=False)
    ]
    written = [term.replace(ELLIPSIS, span) for term, span in zip(operands, spans, strict=False)]
    return [*written, result.replace(ELLIPSIS, max(spans, key=len, default=""))]


def _ellipsis_labels(term: str, value: ir.Value | None) -> str:
    if ELLIPSIS not in term:
        return ""
    rank = rank_of(value)
    return ELLIPSIS if rank is None else "0123456789"[: rank - len(term) + 1][::-1]
