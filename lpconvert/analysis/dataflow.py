"""The facts about a model that the safety rules share, and the form of their verdicts."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.graph.flow import Flow, Values
from lpconvert.graph.op_traits import PRODUCTS, SHAPE_READERS
from lpconvert.graph.schemas import float_slots
from lpconvert.graph.walk import is_fp32, is_op, stored_tensor
from lpconvert.model_io import read_chunks
from lpconvert.plan import Reason
from lpconvert.quant.observers import finite_part


class Fp32Constraint(NamedTuple):
    """Why a node stays in fp32."""

    node: ir.Node
    reason: Reason
    detail: str
    spreads: bool = True
    """Whether its results may not suit 16 bits either, so that the followers stay too."""


class GraphAnalysis:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.flow = Flow(model.graph)
        self.nodes = self.flow.nodes
        self.slots = {node: float_slots(node, model.opset_imports) for node in self.nodes}
        self._peaks: dict[ir.Value, float] = {}

    def nodes_of(self, *ops: str) -> Iterator[ir.Node]:
        return (node for node in self.nodes if is_op(node, *ops))

    @cached_property
    def activations(self) -> Values:
        """What depends on the inputs' values, and not just on constants and shapes."""
        return self.flow.downstream(
            self.model.graph.inputs, lambda node: not is_op(node, *SHAPE_READERS), lambda _: True
        )

    @cached_property
    def features(self) -> Values:
        """What has passed through a learned layer."""
        from_floats = self.flow.downstream(self.model.graph.inputs, lambda _: True)

        def is_layer(node: ir.Node) -> bool:
            has_large_weight = any(map(is_large_weight, node.inputs))
            if is_op(node, "Gather"):
                return has_large_weight and node.outputs[0] in self.activations
            if any(map(_is_vector, node.inputs[:2])):  # frequencies or strides
                return False
            return has_large_weight or any(x in from_floats for x in node.inputs)

        layers = filter(is_layer, self.nodes_of(*PRODUCTS, "Gather", "com.microsoft.Attention"))
        return self.flow.downstream(outputs_of(layers), lambda _: True)

    def peak(self, constant: ir.Value) -> float:
        """The largest finite magnitude in an initializer, which is read only once."""
        if constant not in self._peaks:
            assert constant.const_value is not None
            self._peaks[constant] = peak_of(constant.const_value)
        return self._peaks[constant]

    def constant_inputs(self, node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
        """The initializers that would be converted along with the node."""
        for slot in self.slots[node].inputs:
            value = node.inputs[slot]
            if value is not None and stored_tensor(value) is not None:
                yield slot, value

    def converting_readers(self, value: ir.Value) -> Iterator[ir.Node]:
        """The nodes that would, if lowered, read `value` in 16 bits."""
        for node, slot in value.uses():
            if slot in self.slots[node].inputs and not is_op(node, *SHAPE_READERS):
                yield node
        if value.is_graph_output():
            yield from (node for node in self.flow.readers(value) if node.graph is not value.graph)


def outputs_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


def is_large_weight(value: ir.Value | None) -> bool:
    """Whether halving it saves clearly more than the Cast that widens it again costs."""
    tensor = stored_tensor(value)
    if tensor is None or not is_fp32(value):
        return False
    return tensor.size >= (256 if sum(size != 1 for size in tensor.shape) > 1 else 4096)


def _is_vector(value: ir.Value | None) -> bool:
    tensor = stored_tensor(value)
    return tensor is not None and len(tensor.shape) <= 3 and tensor.size in tensor.shape


def peak_of(tensor: ir.TensorProtocol) -> float:
    peak = 0.0
    for chunk in read_chunks(tensor):
        low, high = float(chunk.min()), float(chunk.max())
        if not math.isfinite(low + high):
            low, high = 0.0, float(np.abs(finite_part(chunk)).max(initial=0))
        peak = max(peak, -low, high)
    return peak


def least_of(tensor: ir.TensorProtocol) -> float:
    """The smallest magnitude other than zero; infinity if there is none."""
    magnitudes = (np.abs(chunk) for chunk in read_chunks(tensor))
    return min((float(x.min(where=x > 0, initial=np.inf)) for x in magnitudes), default=math.inf)
