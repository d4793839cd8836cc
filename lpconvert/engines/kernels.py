"""Which kernel of an engine each of a model's products became."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.engines.layers import EngineLayer
from lpconvert.graph.op_traits import ATTENTIONS, PRODUCTS, RECURRENT
from lpconvert.graph.walk import all_nodes, is_op, label_of, producer_of
from lpconvert.plan import Precision

_FLOATS = {"Float": Precision.FP32, "Half": Precision.FP16, "BFloat16": Precision.BF16}
_NAMES: dict[ir.DataType | None, str] = {
    ir.DataType.FLOAT: "Float",
    ir.DataType.FLOAT16: "Half",
    ir.DataType.BFLOAT16: "BFloat16",
}
_QUANTIZED = {"Int8": Precision.INT8, "FP8": Precision.FP8, "Int4": Precision.INT4}
_KINDS = {"gemm": "gemm", "correlation": "convolution", "deconv": "transposed convolution"}
# A fused layer's name lists the ops inside it.
_FUSED = {"Fc": "gemm", "Corr": "convolution", "Deco": "transposed convolution"}
_GENERATED = "generated kernel"
# The parser's name for a node that has none, and what it puts between a node and its body.
_UNNAMED, _INSIDE = "node_of_", " | "


class Kernel(NamedTuple):
    precision: Precision
    kind: str
    weights: Precision | None = None
    """Their format, where a float kernel reads them quantized."""

    def __str__(self) -> str:
        return f"{self.precision} {self.kind}" + f" on {self.weights} weights" * bool(self.weights)


def product_kernels(model: ir.Model, layers: Sequence[EngineLayer]) -> dict[str, Kernel]:
    """By node. One that the builder folded away has none."""
    names = set(map(label_of, all_nodes(model.graph)))
    by_node: dict[str, list[EngineLayer]] = {}
    # A product's name is also on the layers that prepare its input and scale its result.
    for layer in sorted(layers, key=lambda x: (x.kind not in _KINDS, _kind(x) == _GENERATED)):
        for label in layer.nodes:
            by_node.setdefault(_node_name(label, names), []).append(layer)
    kernels = {}
    for node in all_nodes(model.graph):
        found = (
            next(_candidates(node, by_node), None) if is_op(node, *PRODUCTS, *ATTENTIONS) else None
        )
        if found is not None:
            kernels[label_of(node)] = found
    return kernels


def _candidates(node: ir.Node, by_node: dict[str, list[EngineLayer]]) -> Iterator[Kernel]:
    declared = _NAMES.get(node.inputs[0].dtype if node.inputs[0] else None)

    def kernels(named: ir.Node) -> Iterator[Kernel]:
        return filter(None, (_kernel(x, declared) for x in by_node.get(label_of(named), ())))

    if not is_op(node, *RECURRENT):
        yield from kernels(node)
        return
    # Its products do not bear its name, but a quantized one bears that of its weight's DQ.
    if dequantize := producer_of(node.inputs[1], "DequantizeLinear"):
        yield from (x for x in kernels(dequantize) if x.precision.is_quantized)
    if declared is not None:  # which a strongly typed engine keeps
        yield Kernel(_FLOATS[declared], "loop")


def _node_name(label: str, names: Container[str]) -> str:
    while label not in names and _INSIDE in label:
        label = label.rpartition(_INSIDE)[0]
    return label if label in names else label.removeprefix(_UNNAMED)


def _kind(layer: EngineLayer) -> str:
    if "mha" in layer.name and layer.kind not in _KINDS:
        return "fused attention"
    fused = (kind for op, kind in _FUSED.items() if op in layer.name and layer.kind != "kgen")
    return _KINDS.get(layer.kind) or next(fused, _GENERATED)


def _kernel(layer: EngineLayer, declared: str | None) -> Kernel | None:
    kind, operands = _kind(layer), (*layer.inputs, *layer.constants)
    # Both operands must have the type, since a float kernel may add a quantized skip input.
    paired = [x for x in layer.inputs if x in _QUANTIZED and operands.count(x) > 1]
    if paired and kind != _GENERATED:
        return Kernel(_QUANTIZED[paired[0]], kind)
    if layer.kind not in _KINDS and declared in operands:  # it may hold Casts too
        operands = (declared, *operands)
    floats = [_FLOATS[x] for x in operands if x in _FLOATS]
    stored = [_QUANTIZED[x] for x in layer.constants if x in _QUANTIZED]
    return Kernel(floats[0], kind, next(iter(stored), None)) if floats else None
