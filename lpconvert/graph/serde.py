"""Moving between protobuf and onnx-ir without losing what onnx-ir cannot hold."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.graph.tensor_slots import Slot, graph_slots, stubbed
from lpconvert.graph.walk import is_op

# The first IR version in which an initializer need not be an input.
MIN_IR_VERSION = 4
# onnx-ir has no map type, so one travels as an opaque type whose name is its serialised form.
_MAP_DOMAIN = "lpconvert.map"
# onnx's checker does not look for external data whose location starts with "#".
_DETACHED = "#detached"
# Smaller tensors stay in a skeleton, because shape inference reads them.
_DETACH_BYTES = 4096
_MOST_INNER_BYTES = 64 << 20


@dataclass(frozen=True)
class Skeleton:
    """A model without the data of its large weights: cheap to copy, and under 2 GB."""

    proto: onnx.ModelProto
    weights: dict[str, ir.TensorProtocol]

    def data_files(self) -> dict[str, ir.TensorProtocol]:
        """Each weight, by the name of the external file that the proto says it fills."""
        stubs = (x for x in self.proto.graph.initializer if x.name in self.weights)
        return {stub.external_data[0].value: self.weights[stub.name] for stub in stubs}

    def to_model(self) -> ir.Model:
        model = from_proto(self.proto)
        for name, value in model.graph.initializers.items():
            value.const_value = self.weights.get(name, value.const_value)
        return model


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Deserialise, editing `proto` on the way. Sparse initializers become dense."""
    for graph in proto_graphs(proto.graph):
        graph.initializer.extend(_dense(sparse) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
        for node in graph.node:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.name == "sparse_value":
                    dense = _dense(attribute.sparse_tensor)
                    attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    _pack_maps(proto)
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    return model


def declared_values(proto: onnx.ModelProto) -> dict[str, ir.Value]:
    """The types and shapes that `from_proto` would give, without the cost of building a graph."""
    _pack_maps(proto)
    return {
        info.name: ir.serde.deserialize_value_info_proto(info, None)
        for graph in proto_graphs(proto.graph)
        for info in (*graph.value_info, *graph.input, *graph.output)
    }


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for kind in _innermost_types(proto):
        if kind.opaque_type.domain == _MAP_DOMAIN:
            kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))
    for graph in proto_graphs(proto.graph):
        # onnx-ir repeats each initializer's type as value_info, which only adds bytes.
        stored = {tensor.name for tensor in graph.initializer}
        described = [info for info in graph.value_info if info.name not in stored]
        del graph.value_info[:]
        graph.value_info.extend(described)
    return proto


def to_skeleton(model: ir.Model) -> Skeleton:
    """Serialise, leaving the large weights out.

    ONNX Runtime takes weights from memory only as initializers of the main graph. Those in bodies
    and Constant nodes therefore stay where they are, unless together they are too large to copy.
    """
    slots = [x for x in graph_slots(model.graph) if _is_detachable(x)]
    outermost = [x for x in slots if isinstance(x.owner, ir.Value) and x.owner.graph is model.graph]
    inner_bytes = sum(x.tensor.nbytes for x in slots) - sum(x.tensor.nbytes for x in outermost)
    detached = slots if inner_bytes > _MOST_INNER_BYTES else outermost
    with stubbed(detached, _DETACHED):
        proto = to_proto(model)
    if len(detached) > len(outermost):
        _hoist_stubs(proto)
    weights = {}
    for stub in filter(_is_stub, proto.graph.initializer):
        weights[stub.name] = detached[number := _number_of(stub)].tensor
        del stub.external_data[:]
        stub.external_data.add(key="location", value=f"{_DETACHED}{number}")
    return Skeleton(proto, weights)


def proto_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for body in (body for node in graph.node for body in proto_bodies(node)):
        yield from proto_graphs(body)


def proto_bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [body for x in node.attribute for body in ([x.g] if x.HasField("g") else x.graphs)]


def _is_detachable(slot: Slot) -> bool:
    tensor, owner = slot.tensor, slot.owner
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes < _DETACH_BYTES:
        return False
    if isinstance(owner, ir.Value):  # ONNX Runtime refuses to be given a weight that is unused
        return bool(owner.uses()) or owner.is_graph_output()
    return is_op(owner, "Constant")


def _is_stub(tensor: onnx.TensorProto) -> bool:
    return any(entry.value == _DETACHED for entry in tensor.external_data)


def _number_of(stub: onnx.TensorProto) -> int:
    return next(int(entry.value) for entry in stub.external_data if entry.key == "offset")


def _hoist_stubs(proto: onnx.ModelProto) -> None:
    """Make every stub an initializer of the main graph, under its own name where it can be."""
    main, *inner = graphs = list(proto_graphs(proto.graph))
    definitions = Counter(x.name for graph in graphs for x in (*graph.input, *graph.initializer))
    definitions.update(name for graph in graphs for node in graph.node for name in node.output)

    def hoist(stub: onnx.TensorProto, name: str) -> str:
        while definitions[name]:
            name += "/stored"
        definitions[name] += 1
        main.initializer.append(stub)
        main.initializer[-1].name = name
        return name

    for node in (node for graph in graphs for node in graph.node if node.op_type == "Constant"):
        if node.attribute and _is_stub(node.attribute[0].t):
            node.input.append(hoist(node.attribute.pop().t, node.output[0]))
            node.op_type = "Identity"
    for graph in inner:
        inputs, outputs = ({info.name for info in side} for side in (graph.input, graph.output))
        for index in reversed(range(len(graph.initializer))):
            if not _is_stub(graph.initializer[index]):
                continue
            stub = graph.initializer.pop(index)
            if stub.name in inputs:  # before IR version 4, every initializer is listed as one
                graph.input.remove(next(x for x in graph.input if x.name == stub.name))
                definitions[stub.name] -= 1
            if definitions[stub.name] == 1 and stub.name not in outputs:
                main.initializer.append(stub)
            else:
                alias = onnx.helper.make_node("Identity", [hoist(stub, stub.name)], [stub.name])
                graph.node.insert(0, alias)
    proto.ir_version = max(proto.ir_version, MIN_IR_VERSION)


def _pack_maps(proto: onnx.ModelProto) -> None:
    for kind in _innermost_types(proto):
        if kind.HasField("map_type"):
            packed = kind.SerializeToString().hex()
            kind.opaque_type.domain, kind.opaque_type.name = _MAP_DOMAIN, packed


def _innermost_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for graph in proto_graphs(proto.graph):
        for info in (*graph.input, *graph.value_info, *graph.output):
            kind = info.type
            while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
                kind = getattr(kind, field).elem_type
            yield kind


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values = onnx.numpy_helper.to_array(sparse.values)
    indices = onnx.numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
