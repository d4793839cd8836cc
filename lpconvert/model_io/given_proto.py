"""Taking a caller's ModelProto, which is only ever read."""

import onnx
from google.protobuf.message import EncodeError, Message

from lpconvert.errors import ModelError, naming_memory_errors
from lpconvert.model_io import wire
from lpconvert.model_io.parse import proto_tensors
from lpconvert.model_io.source_file import ModelInMemory


@naming_memory_errors()
def in_memory(proto: onnx.ModelProto, name: str) -> ModelInMemory:
    """The bytes that `onnx.save` would write, so that both have one digest."""
    if not proto.graph.output:
        raise ModelError(f"{name} has no graph with outputs.")
    for tensor, _ in proto_tensors(proto, name):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ModelError(
                f"{name} keeps tensor '{tensor.name}' in an external file, and does not know its "
                "folder. Give the model's path, or load it with its external data."
            )
    try:
        return ModelInMemory(name, b"".join(_serialised(proto, "model")))
    except (EncodeError, ValueError) as error:
        raise ModelError(
            f"{name} has a tensor that protobuf cannot hold. Save the model with external data, "
            "and give its path."
        ) from error


def _serialised(message: Message, kind: str) -> list[bytes]:
    try:
        return [message.SerializeToString()]
    except (EncodeError, ValueError):  # protobuf's limit of 2 GB
        if kind not in wire.LEADS_TO:
            raise
    return _field_by_field(message, kind)


def _field_by_field(message: Message, kind: str) -> list[bytes]:
    pieces = []
    for field, value in message.ListFields():
        if (inner := wire.LEADS_TO[kind].get(field.number)) is None:
            pieces.append(type(message)(**{field.name: value}).SerializeToString())
            continue
        for item in [value] if isinstance(value, Message) else value:
            content = _serialised(item, inner)
            pieces += [wire.header(field.number, sum(map(len, content))), *content]
    return pieces
