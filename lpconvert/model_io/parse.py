"""Parsing a model file into a ModelProto whose large tensors still lie on disk."""

import stat
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from lpconvert.errors import ModelError, raise_if_out_of_memory
from lpconvert.model_io import wire
from lpconvert.model_io.identify import START_BYTES, identify
from lpconvert.model_io.source_file import ModelSource, SourceFile, StoredBytes

# The external-data location of a tensor that was left in the model's own file.
OWN_FILE = "#model"

_LEAVE_ON_DISK_BYTES = 64 << 10
# A tensor with more fields than this stores its values one by one.
_MAX_TENSOR_FIELDS = 64
_Tensor = onnx.TensorProto


def parse_model(path: ModelSource) -> tuple[onnx.ModelProto, StoredBytes]:
    file = _regular_file(path) if isinstance(path, Path) else path
    start = file.read(0, min(file.size, START_BYTES)).tobytes()
    try:
        proto = _parse(file)
    except wire.NestingError as error:
        raise _too_deep(path) from error
    except (wire.WireError, DecodeError) as error:
        raise_if_out_of_memory(error)
        raise _not_onnx(path, start, error) from error
    if not proto.HasField("graph") or not proto.graph.output:
        raise _not_onnx(path, start, None)
    if not proto.opset_import and proto.ir_version >= 3:
        raise ModelError(f"{path} names no opset, so it may be truncated. Export or copy it again.")
    return proto, file


def proto_tensors(
    proto: onnx.ModelProto, path: ModelSource | str
) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Every dense tensor, and whether it is an initializer or a node's single tensor."""
    for holder, is_default in _holders(proto, path):
        if isinstance(holder, onnx.GraphProto):
            yield from ((tensor, True) for tensor in holder.initializer)
        elif holder.type == onnx.AttributeProto.TENSOR and not holder.ref_attr_name:
            yield holder.t, not is_default
        elif holder.type == onnx.AttributeProto.TENSORS:
            yield from ((tensor, False) for tensor in holder.tensors)
        for sparse in _sparse_in(holder):
            yield from ((sparse.values, False), (sparse.indices, False))


def sparse_tensors(proto: onnx.ModelProto, path: ModelSource) -> Iterator[onnx.SparseTensorProto]:
    for holder, _ in _holders(proto, path):
        yield from _sparse_in(holder)


_Holder = onnx.GraphProto | onnx.AttributeProto


def _sparse_in(holder: _Holder) -> Iterable[onnx.SparseTensorProto]:
    if isinstance(holder, onnx.GraphProto):
        return holder.sparse_initializer
    return [holder.sparse_tensor] if holder.HasField("sparse_tensor") else []


def _holders(proto: onnx.ModelProto, path: ModelSource | str) -> Iterator[tuple[_Holder, bool]]:
    """Every graph and attribute, and whether it is part of a function's default value."""

    def visit(holder: _Holder, nesting: int, is_default: bool) -> Iterator[tuple[_Holder, bool]]:
        if nesting > wire.MAX_NESTING:
            raise _too_deep(path)
        yield holder, is_default
        if isinstance(holder, onnx.GraphProto):
            for node in holder.node:
                for attribute in node.attribute:
                    yield from visit(attribute, nesting, is_default)
        else:
            for body in [holder.g] if holder.HasField("g") else holder.graphs:
                yield from visit(body, nesting + 1, is_default)

    yield from visit(proto.graph, 0, False)
    for function in proto.functions:
        for attribute in function.attribute_proto:
            yield from visit(attribute, 0, True)
        for node in function.node:
            for attribute in node.attribute:
                yield from visit(attribute, 0, False)


def point_at(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Make a tensor external. onnx's own helper needs the data to be in it."""
    del tensor.external_data[:]
    tensor.data_location = _Tensor.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def root_cause(error: BaseException) -> BaseException:
    """onnx-ir wraps an error once for each level of the graph that it was in."""
    return error if error.__cause__ is None else root_cause(error.__cause__)


def _regular_file(path: Path) -> SourceFile:
    try:
        mode, file = path.stat().st_mode, SourceFile.at(path)
    except FileNotFoundError as error:
        what = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise ModelError(f"{path} {what}.") from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}.") from error
    if stat.S_ISDIR(mode):
        raise ModelError(f"{path} is a folder. Name the .onnx file inside it.")
    if not stat.S_ISREG(mode):
        raise ModelError(f"{path} is not a regular file. Save the model to a file first.")
    if file.size == 0:
        raise ModelError(f"{path} is empty. Export or copy it again.")
    return file


def _parse(file: StoredBytes) -> onnx.ModelProto:
    buffer = file.mapping() or file.read(0, file.size).tobytes()
    pieces = wire.edit_tensors(
        buffer,
        lambda field: field.size >= _LEAVE_ON_DISK_BYTES,
        lambda field: _without_data(buffer, field),
    )
    try:
        return onnx.ModelProto.FromString(b"".join(pieces))
    except DecodeError:
        # Protobuf does not say why. A walk through every field raises the cause, if it finds one.
        wire.edit_tensors(buffer, lambda _: True, lambda _: [b""])
        raise


def _without_data(buffer: wire.Buffer, tensor: wire.Field) -> list[bytes]:
    """A tensor that points at its data, if that is one run of little-endian values."""
    parts = list(islice(wire.fields(buffer, tensor.payload, tensor.end), _MAX_TENSOR_FIELDS))
    data = max(parts, key=lambda part: part.size)
    data_numbers = (_Tensor.RAW_DATA_FIELD_NUMBER, _Tensor.FLOAT_DATA_FIELD_NUMBER)
    if parts[-1].end == tensor.end and data.is_sized and data.number in data_numbers:
        before, after = buffer[tensor.payload : data.start], buffer[data.end : tensor.end]
        rest = _Tensor.FromString(before + after)
        is_raw = data.number == _Tensor.RAW_DATA_FIELD_NUMBER or rest.data_type == _Tensor.FLOAT
        has_more = rest.HasField("raw_data") or rest.float_data
        if is_raw and not has_more and rest.data_location != _Tensor.EXTERNAL:
            point_at(rest, OWN_FILE, data.payload, data.size)
            return [rest.SerializeToString()]
    return [buffer[tensor.payload : tensor.end]]


def _too_deep(path: ModelSource | str) -> ModelError:
    return ModelError(f"{path} nests subgraphs deeper than the limit of {wire.MAX_NESTING} levels.")


def _not_onnx(path: ModelSource, start: bytes, error: Exception | None) -> ModelError:
    if what := identify(start):
        return ModelError(f"{path} is {what}")
    # An ONNX file starts with its IR version, a small number in field 1.
    if not (start[0] == 0x08 and len(start) > 1 and 0 < start[1] < 64):
        return ModelError(f"{path} is not an ONNX model.")
    if error is None:
        return ModelError(
            f"{path} is truncated or not an ONNX model: it has no graph with outputs."
        )
    what = f"truncated: {error}" if isinstance(error, wire.TruncatedError) else "damaged"
    return ModelError(f"{path} is {what}. Export or copy it again.")
