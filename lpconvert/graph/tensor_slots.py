"""The places in a model that hold a tensor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.graph.walk import all_graphs


@dataclass(frozen=True)
class Slot:
    """An initializer, or a node's attribute, with the tensor that it held when it was found."""

    tensor: ir.TensorProtocol
    owner: ir.Value | ir.Node
    attribute: ir.Attr | None = None

    def put(self, tensor: ir.TensorProtocol) -> None:
        if isinstance(self.owner, ir.Value):
            self.owner.const_value = tensor
        elif (old := self.attribute) is not None:
            new = old if tensor is self.tensor else ir.AttrTensor(old.name, tensor, old.doc_string)
            self.owner.attributes[old.name] = new


def tensor_slots(model: ir.Model) -> Iterator[Slot]:
    """Every initializer and tensor attribute, those of subgraphs and functions included."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield from graph_slots(root)


def graph_slots(root: ir.Graph) -> Iterator[Slot]:
    for graph in all_graphs(root):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield Slot(value.const_value, value)
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield Slot(attribute.as_tensor(), node, attribute)


@contextmanager
def stubbed(slots: Sequence[Slot], location: str) -> Iterator[None]:
    """Swap each tensor for an external one at `location`, whose offset is its place in `slots`."""
    try:
        for number, slot in enumerate(slots):
            real, shape = slot.tensor, ir.Shape(slot.tensor.shape.numpy())
            stub = ir.ExternalTensor(location, number, None, real.dtype, shape=shape, name="")
            stub.name, stub.doc_string = real.name or "", real.doc_string
            stub.metadata_props.update(real.metadata_props)
            slot.put(stub)
        yield
    finally:
        for slot in slots:
            slot.put(slot.tensor)
