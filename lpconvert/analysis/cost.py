"""A static model of run time. No decision uses a timing, so equal inputs give equal files."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from lpconvert.graph.op_traits import ATTENTIONS, RECURRENT
from lpconvert.graph.walk import all_nodes, all_values, input_at, is_op, name_of

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes that values had on a sample, by name."""

# One pass over one fp32 element takes about as long as this many multiply-adds in a matrix product.
ELEMENT_COST = 10.0
# Stands in for a size that neither the model nor a sample gives.
_UNKNOWN_SIZE = 16


def shape_of(value: ir.Value | None, shapes: Shapes) -> tuple[int, ...]:
    if value is None:
        return ()
    if name_of(value) in shapes:
        return shapes[name_of(value)]
    sizes = [_UNKNOWN_SIZE] if value.shape is None else value.shape
    return tuple(size if isinstance(size, int) else _UNKNOWN_SIZE for size in sizes)


def least_shapes(model: ir.Model) -> Shapes:
    """Those that the model declares, with 1 for each size that it leaves open."""
    return {
        name_of(value): tuple(size if isinstance(size, int) else 1 for size in value.shape)
        for value in all_values(model.graph)
        if value.name and value.shape is not None
    }


def elements(value: ir.Value | None, shapes: Shapes) -> int:
    return 0 if value is None else math.prod(shape_of(value, shapes))


def multiply_adds(node: ir.Node, shapes: Shapes) -> float:
    """Zero for an op that is not made of matrix products or convolutions."""
    data, weight = shape_of(input_at(node, 0), shapes), shape_of(input_at(node, 1), shapes)
    if is_op(node, "MatMul", "com.microsoft.MatMulBnb4", "com.microsoft.MatMulNBits"):
        return elements(node.outputs[0], shapes) * math.prod(data[-1:])
    if is_op(node, "Gemm", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul"):
        k = data[-2:-1] if node.attributes.get_int("transA", 0) else data[-1:]
        return elements(node.outputs[0], shapes) * math.prod(k)
    if is_op(node, "Einsum") and len(node.inputs) > 1:
        return elements(node.outputs[0], shapes) * _summed_size(node, shapes)
    if is_op(node, "Conv", "DeformConv", "com.microsoft.FusedConv"):
        return elements(node.outputs[0], shapes) * math.prod(weight[1:])
    if is_op(node, "ConvTranspose"):
        return math.prod(data) * math.prod(weight[1:])
    if is_op(node, *RECURRENT):
        return math.prod(data[:2]) * (math.prod(weight) + elements(input_at(node, 2), shapes))
    return _attention_multiply_adds(node, shapes) if is_op(node, *ATTENTIONS) else 0.0


def _attention_multiply_adds(node: ir.Node, shapes: Shapes) -> int:
    data, second = shape_of(input_at(node, 0), shapes), shape_of(input_at(node, 1), shapes)
    queries, keys, projections = math.prod(data), second or data, 0
    results = elements(node.outputs[0], shapes)
    if is_op(node, "com.microsoft.Attention"):  # its second input is the weight of Q, K and V
        rows, keys = math.prod(data[:-1]), data
        projections = rows * math.prod(second)
        queries = max(rows * math.prod(second[1:]) - results, 0) // 2
    cache = node.outputs[1] if len(node.outputs) > 1 and node.outputs[1].name else None
    key_length = math.prod((shape_of(cache, shapes)[-2:-1]) or keys[-2:-1])
    return projections + (queries + results) * key_length


def _summed_size(einsum: ir.Node, shapes: Shapes) -> int:
    """How many terms make up each element of an Einsum's result."""
    equation = einsum.attributes.get_string("equation", "").replace(" ", "")
    terms, arrow, result = equation.partition("->")
    sizes: dict[str, int] = {}
    for term, value in zip(terms.split(","), einsum.inputs, strict=False):
        shape, (leading, _, trailing) = shape_of(value, shapes), term.partition("...")
        sizes.update(zip(leading, shape, strict=False))
        sizes.update(zip(trailing[::-1], shape[::-1], strict=False))
    summed = (x for x in sizes if (x not in result if arrow else terms.count(x) > 1))
    return math.prod(sizes[label] for label in summed)


def float_time(node: ir.Node, shapes: Shapes) -> float:
    """In multiply-adds."""
    moved = sum(elements(value, shapes) for value in node.outputs if value.name)
    return multiply_adds(node, shapes) + ELEMENT_COST * moved


def model_time(model: ir.Model, shapes: Shapes) -> float:
    return max(sum(float_time(node, shapes) for node in all_nodes(model.graph)), 1.0)
