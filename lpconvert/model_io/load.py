"""Loading a model, with its large weights left on disk."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.errors import ModelError, brief, raise_if_out_of_memory
from lpconvert.graph.serde import from_proto, proto_graphs
from lpconvert.graph.tensor_slots import tensor_slots
from lpconvert.model_io.external import DataFiles, check_inline
from lpconvert.model_io.parse import (
    parse_model,
    point_at,
    proto_tensors,
    root_cause,
    sparse_tensors,
)
from lpconvert.model_io.source_file import ModelSource, SourceFile, StoredBytes, digest_of, path_of
from lpconvert.model_io.tensors import FileTensor

# Sparse tensors become dense ones inside a protobuf message, which holds 2 GB.
MAX_SPARSE_VALUES = 1 << 28
_READ_AT_ONCE_BYTES = 1024


@dataclass(frozen=True)
class LoadedModel:
    model: ir.Model
    path: ModelSource
    # In bytes, external data included.
    size: int
    # The model's file, then its data files.
    files: tuple[Path, ...]
    has_external_data: bool
    notes: tuple[str, ...]
    _sources: tuple[StoredBytes, ...] = field(default=(), repr=False)
    _by_location: Mapping[str, StoredBytes] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def digest(self) -> str:
        return digest_of([file.hash() for file in self._sources])

    def mapped_data(self) -> dict[str, np.ndarray]:
        """The data files' bytes, by the names that the model gives them. Empty unless all map."""
        found = {name: file.mapping() for name, file in self._by_location.items()}
        mapped = {name: np.frombuffer(x, np.uint8) for name, x in found.items() if x is not None}
        return mapped if len(mapped) == len(found) else {}


def load_model(path: ModelSource) -> LoadedModel:
    """Read and check a model. Its files must stay as they are while it is in use."""
    proto, data_files = _read_checked(path)
    notes = []
    if proto.training_info:
        notes.append("The model's training_info is left out: only inference is converted.")
    if sparse_values := sum(math.prod(sparse.dims) for sparse in sparse_tensors(proto, path)):
        if sparse_values > MAX_SPARSE_VALUES:
            raise ModelError(
                f"the sparse tensors of {path} expand to {sparse_values:,} values, "
                f"past the limit of {MAX_SPARSE_VALUES:,}."
            )
        notes.append("Sparse tensors are stored as dense ones.")
    _check_names(proto, path)
    try:
        model = from_proto(proto)
        slots = list(tensor_slots(model))
    except Exception as error:  # onnx-ir, onnx and numpy each raise their own
        raise_if_out_of_memory(error)
        raise ModelError(f"{path} is not valid ONNX: {brief(root_cause(error))}") from error
    for slot in slots:
        if isinstance(stub := slot.tensor, ir.ExternalTensor):
            slot.put(FileTensor(stub, data_files[str(stub.location)], stub.offset or 0))
    sources = tuple(data_files.all())
    data_paths = (file.path for file in sources[1:] if isinstance(file, SourceFile))
    return LoadedModel(
        model,
        path,
        size=sum(file.size for file in sources),
        files=(*filter(None, [path_of(path)]), *data_paths),
        has_external_data=len(sources) > 1,
        notes=tuple(notes),
        _sources=sources,
        _by_location=data_files.external(),
    )


def model_digest(path: Path) -> str:
    """`load_model(path).digest`, without building the graph."""
    return digest_of([file.hash() for file in _read_checked(path)[1].all()])


def _read_checked(path: ModelSource) -> tuple[onnx.ModelProto, DataFiles]:
    """The model, in which only large tensors that have a slot in the IR are still external."""
    proto, model_file = parse_model(path)
    data_files = DataFiles(path, model_file)
    for tensor, has_slot in proto_tensors(proto, path):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            check_inline(tensor, path)
            continue
        file, offset, size = data_files.locate(tensor)
        if size < _READ_AT_ONCE_BYTES or not has_slot:
            tensor.raw_data = file.read(offset, size).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        else:
            # onnx warns of, or fails on, entries that are of no use to us.
            location = {entry.key: entry.value for entry in tensor.external_data}["location"]
            point_at(tensor, location, offset, size)
    return proto, data_files


def _check_names(proto: onnx.ModelProto, path: ModelSource) -> None:
    """Protobuf hands over bytes where a string is not UTF-8, and fails only on writing them."""
    for graph in proto_graphs(proto.graph):
        names = [item.name for item in (graph, *graph.input, *graph.output, *graph.initializer)]
        for node in graph.node:
            names += (node.name, node.op_type, node.domain, *node.input, *node.output)
            names += (attribute.name for attribute in node.attribute)
        if bad := next((name for name in names if isinstance(name, bytes)), None):
            raise ModelError(f"{path} is damaged: the name {bad!r} is not UTF-8. Export it again.")
