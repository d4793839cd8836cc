"""Fold a constant scale into the MatMul before it: s·(x W + b) = x (s·W) + s·b.

A scale for each feature must follow the product directly. A scalar may lie past Reshapes and
Transposes, as attention's does.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.features import (
    Biased,
    as_biased,
    data_readers,
    sole_data_reader,
    unchanged_input,
    weight_matrix,
)
from lpconvert.analysis.scale_shift import as_scale_shift, data_operand
from lpconvert.graph.edit import remove_node
from lpconvert.graph.op_traits import ADDITIONS, LAYOUT
from lpconvert.graph.walk import is_op, name_of, rank_of, required_input, sole_consumer
from lpconvert.model_io.tensors import RowwiseTensor, read_rows
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

_FP16 = np.finfo(np.float16)
_SHARED = Refusal("shared_weight", "The layer's weight has another reader.")
_USED_ELSEWHERE = Refusal("used_elsewhere", "The unscaled value has another reader.")
_OUT_OF_RANGE = Refusal("out_of_range", "The scaled weights would leave fp16's normal range.")


class _Product(NamedTuple):
    matmul: ir.Node
    weight: ir.TensorProtocol
    biased: Biased | None
    views: list[ir.Node]

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.matmul, *([self.biased.add] if self.biased else []), *self.views]


class ProductScaleFold(Rule):
    kind = "product_scale"
    anchor_ops = ("Div", "Mul")

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        product = None if anchor.attributes else _product_of(data_operand(anchor))
        if product is None or (scale := _scale(anchor, product)) is None:
            return
        name = name_of(product.matmul)
        if not all(sole_data_reader(node.outputs[0]) for node in product.nodes):
            if np.ptp(scale):  # else it is most likely a step of an activation
                yield _USED_ELSEWHERE.of(name, [anchor])
        elif sole_consumer(required_input(product.matmul, 1)) is None:
            yield _SHARED.of(name, [anchor])
        elif not _stays_in_range(product, scale, _only_adds_to_data(anchor.outputs[0])):
            yield _OUT_OF_RANGE.of(name, [anchor])
        else:
            detail = f"The {anchor.op_type} became part of the MatMul's weights."
            fold = partial(self._fold, anchor, product, scale)
            yield Match(name, [anchor], detail, fold, edited=product.nodes)

    def _fold(self, node: ir.Node, product: _Product, scale: np.ndarray) -> ir.Node:
        matmul, editor = product.matmul, self.editor
        weight = RowwiseTensor([product.weight], partial(np.multiply, scale.astype(np.float32)))
        old = required_input(matmul, 1)
        matmul.replace_input_with(1, editor.constant(f"{old.name}/scaled", weight, old.graph))
        if (biased := product.biased) is not None:
            bias = (biased.vector() * scale).astype(np.float32)
            value = editor.constant(f"{name_of(biased.bias)}/scaled", bias, biased.add.graph)
            biased.add.replace_input_with(biased.add.inputs.index(biased.bias), value)
        *inner, last = (x.outputs[0] for x in product.nodes)
        for value in inner:  # a scales file knows the old numbers by the old name
            value.name = editor.fresh_name(f"{value.name}/scaled")
        editor.substitute(node.outputs[0], last)
        remove_node(node)
        return matmul


def _product_of(value: ir.Value) -> _Product | None:
    views: list[ir.Node] = []
    while (node := value.producer()) and (is_op(node, *LAYOUT) or unchanged_input(node)):
        views.insert(0, node)
        value = required_input(node, 0)
    biased = as_biased(value)
    matmul = (biased.data if biased else value).producer()
    if matmul is None or (weight := weight_matrix(matmul)) is None:
        return None
    return _Product(matmul, weight, biased, views)


def _scale(node: ir.Node, product: _Product) -> np.ndarray | None:
    """One factor for each column of the weight."""
    width, is_moved = product.weight.shape.numpy()[1], any(is_op(x, *LAYOUT) for x in product.views)
    rank = rank_of(data_operand(node)) or (0 if is_moved else 1)

    def per_column(constant: ir.Value) -> np.ndarray | None:
        if (array := constant_array(constant)) is None or array.ndim > rank:
            return None
        lines_up = not is_moved and array.size == width and array.shape[-1:] == (width,)
        fits = array.size == 1 or lines_up
        return np.broadcast_to(array.reshape(-1), width).astype(np.float64) if fits else None

    found = as_scale_shift(node, width, per_column)
    return None if found is None else found.scale


def _only_adds_to_data(value: ir.Value) -> bool:
    """Whether it is a residual branch, whose smallest features are lost in the sum in any case."""
    return not value.is_graph_output() and all(
        is_op(node, *ADDITIONS)
        and any(x is not value and constant_array(x) is None for x in node.inputs)
        for node in data_readers(value)
    )


def _stays_in_range(product: _Product, scale: np.ndarray, is_residual: bool) -> bool:
    """For every precision, since a fused fp32 model may be converted later."""
    peaks = np.zeros(len(scale), np.float32)
    for rows in read_rows(product.weight):
        peaks = np.maximum(peaks, np.abs(rows).max(axis=0))
    with np.errstate(invalid="ignore"):
        scaled = peaks * np.abs(scale)
        bias = np.abs(product.biased.vector() * scale) if product.biased else 0
    if not (np.maximum(scaled, bias) <= _FP16.max).all():
        return False
    # Below this, fp16's fixed step is coarser than its rounding of a column's largest weight.
    underflows = (scaled > 0) & (scaled < np.minimum(peaks, _FP16.smallest_normal))
    return bool(np.mean(underflows) <= (0.5 if is_residual else 0))
