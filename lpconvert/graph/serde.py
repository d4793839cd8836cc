"""Moving between protobuf and onnx-ir without losing what onnx-ir cannot hold."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

# onnx-ir has no map type, so one travels as an opaque type whose name is its serialised form.
_MAP_DOMAIN = "lpconvert.map"
# onnx's checker does not look for external data whose location starts with "#".
_DETACHED = "#detached"
# Smaller tensors stay in a skeleton, because shape inference reads them.
_DETACH_BYTES = 4096


@dataclass(frozen=True)
class Skeleton:
    """A model without the data of its large weights: cheap to copy, and under 2 GB."""

    proto: onnx.ModelProto
    weights: dict[str, ir.TensorProtocol]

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
    for kind in _innermost_types(proto):
        if kind.HasField("map_type"):
            packed = kind.SerializeToString().hex()
            kind.opaque_type.domain, kind.opaque_type.name = _MAP_DOMAIN, packed
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    return model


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
    """Serialise, leaving the main graph's large initializers out."""
    weights = {
        name: tensor
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None and _is_detachable(tensor)
    }
    try:
        for name, tensor in weights.items():
            shape = ir.Shape(tensor.shape.numpy())
            stub = ir.ExternalTensor(
                _DETACHED, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
            model.graph.initializers[name].const_value = stub
        return Skeleton(to_proto(model), weights)
    finally:
        for name, tensor in weights.items():
            model.graph.initializers[name].const_value = tensor


def proto_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from proto_graphs(attribute.g)
            for body in attribute.graphs:
                yield from proto_graphs(body)


def _is_detachable(tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype == ir.DataType.STRING:
        return False
    return tensor.dtype.bitwidth >= 8 and tensor.nbytes >= _DETACH_BYTES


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
