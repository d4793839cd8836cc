"""Join the MatMuls that share an input: x A + a, x B + b = Split(x [A B] + [a b]).

It pays where each kernel launch costs more than the Split's copy, which a target's file says.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.features import Biased, as_biased, sole_data_reader, weight_matrix
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import move_shape_readers
from lpconvert.graph.walk import required_input, sole_consumer
from lpconvert.model_io.tensors import RowwiseTensor
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

_SHARED = Refusal("shared_weight", "A product's weight has another reader.")
_SLOWER = Refusal("slower", "With the Split, it would take as many nodes.")
_Biases = dict[ir.Node, Biased | None]
"""Each product, and the bias that only it is added to."""


class ProductJoin(Rule):
    kind = "joined_products"
    anchor_ops = ("MatMul",)
    needs_listing = True
    opset = 11

    def anchors(self) -> Iterator[ir.Node]:
        """The first product of each input, ahead of which the joined one can stand."""
        seen = set()
        for node in super().anchors():
            if weight_matrix(node) is not None and (node.inputs[0], node.graph) not in seen:
                seen.add((node.inputs[0], node.graph))
                yield node

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        source, name = required_input(anchor, 0), f"{anchor.name}/joined"
        products = [x for x in source.consumers() if x.graph is anchor.graph and _rows(x)]
        products = [x for x in products if _rows(x) == _rows(anchor)]
        if len(products) < 2 or is_constant(source):
            return
        biases = {x: _bias_after(x) for x in products if sole_consumer(required_input(x, 1))}
        adds = [x.add for x in biases.values() if x is not None]
        if len(biases) < 2:
            yield _SHARED.of(name, products)
        elif len(biases) + len(adds) <= 2 + bool(adds):
            yield _SLOWER.of(name, [*biases, *adds])
        else:
            detail = f"{len(biases)} products of one input became one."
            yield Match(name, [*biases, *adds], detail, partial(self._join, anchor, biases, name))

    def _join(self, anchor: ir.Node, biases: _Biases, name: str) -> ir.Node:
        weights = [x for x in map(weight_matrix, biases) if x is not None]
        widths = [x.shape.numpy()[1] for x in weights]
        scope = required_input(anchor, 1).graph
        weight = self.editor.constant(f"{name}/weight", RowwiseTensor(weights), scope)
        matmul = self.editor.node("MatMul", [anchor.inputs[0], weight], name, [ir.DataType.FLOAT])
        anchor.prepend(matmul)
        build, joined = Builder(self.editor, anchor), matmul.outputs[0]
        if any(biases.values()):
            pairs = zip(biases.values(), widths, strict=True)
            bias = np.concatenate([x.vector() if x else np.zeros(width) for x, width in pairs])
            joined = build.op("Add", joined, build.floats("bias", bias))
        parts = build.split_last_axis(joined, widths)
        for (product, biased), part in zip(biases.items(), parts, strict=True):
            move_shape_readers(product.outputs[0], part)
            self.editor.substitute((biased.add if biased else product).outputs[0], part)
        return matmul


def _rows(node: ir.Node) -> int:
    return 0 if (weight := weight_matrix(node)) is None else weight.shape.numpy()[0]


def _bias_after(product: ir.Node) -> Biased | None:
    reader = sole_data_reader(product.outputs[0])
    return None if reader is None else as_biased(reader.outputs[0])
