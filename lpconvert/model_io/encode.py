"""Laying a model out as files, in pieces whose weights have not been read yet."""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir

from lpconvert.errors import ModelError, brief, raise_if_out_of_memory
from lpconvert.graph.inference import drop_inferable_types
from lpconvert.graph.serde import to_proto
from lpconvert.graph.tensor_slots import Slot, stubbed, tensor_slots
from lpconvert.graph.walk import is_op
from lpconvert.model_io import wire
from lpconvert.model_io.parse import point_at, root_cause

_PLACEHOLDER = "#lpconvert-weight"
_WEIGHT_BYTES = 1024
# Shape inference reads axes, sizes and indices, and cannot read them from a data file.
_INDEX_BYTES = 64 << 10
# Runtimes map large tensors by the page, and vector loads like the rest on a cache line.
_PAGE, _CACHE_LINE, _MAPPED_BYTES = 4096, 64, 1 << 20
# With long names, the types of inner values can cost what a conversion saves: 12% of basic-pitch.
_BULKY_TYPES_SHARE, _BULKY_TYPES_BYTES = 0.02, 8 << 10


class Outline:
    """A serialised graph, with a numbered placeholder in the place of each weight."""

    def __init__(self, model: ir.Model) -> None:
        slots = [slot for slot in tensor_slots(model) if _is_weight(slot)]
        self.weights = [slot.tensor for slot in slots]
        try:
            with stubbed(slots, _PLACEHOLDER):
                proto = to_proto(model)
        except ir.serde.SerdeError as error:
            raise_if_out_of_memory(error)
            raise ModelError(f"the model is not valid ONNX: {brief(root_cause(error))}") from error
        described = sum(info.ByteSize() for info in proto.graph.value_info)
        size = proto.ByteSize() + sum(weight.nbytes for weight in self.weights)
        if described > max(_BULKY_TYPES_BYTES, _BULKY_TYPES_SHARE * size):
            drop_inferable_types(proto)
        self._graph = proto.SerializeToString(deterministic=True)

    def single_file(self) -> list[wire.Piece]:
        """The model with its weights inside."""

        def embed(tensor: onnx.TensorProto, number: int) -> list[wire.Piece]:
            tensor.ClearField("data_location")
            weight = self.weights[number]
            header = wire.header(tensor.RAW_DATA_FIELD_NUMBER, weight.nbytes)
            return [tensor.SerializeToString(deterministic=True) + header, weight]

        return self._fill(embed)

    def data_file(self) -> Iterator[wire.Piece]:
        """The weights alone."""
        end = 0
        for weight, offset in zip(self.weights, self._offsets(), strict=True):
            yield from (bytes(offset - end), weight)
            end = offset + weight.nbytes

    def graph_file(self, location: str) -> bytes:
        """The model, with its weights in a `data_file` at `location`."""
        offsets = list(self._offsets())

        def refer(tensor: onnx.TensorProto, number: int) -> list[wire.Piece]:
            point_at(tensor, location, offsets[number], self.weights[number].nbytes)
            return [tensor.SerializeToString(deterministic=True)]

        return b"".join(piece for piece in self._fill(refer) if isinstance(piece, bytes))

    def _offsets(self) -> Iterator[int]:
        end = 0
        for weight in self.weights:
            offset = end + -end % (_PAGE if weight.nbytes >= _MAPPED_BYTES else _CACHE_LINE)
            yield offset
            end = offset + weight.nbytes

    def _fill(self, fill: Callable[[onnx.TensorProto, int], list[wire.Piece]]) -> list[wire.Piece]:
        graph, marker = self._graph, _PLACEHOLDER.encode()

        def edit(field: wire.Field) -> list[wire.Piece]:
            tensor = onnx.TensorProto.FromString(graph[field.payload : field.end])
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if entries.get("location") != _PLACEHOLDER:
                return [graph[field.payload : field.end]]
            tensor.ClearField("external_data")
            return fill(tensor, int(entries["offset"]))

        return wire.edit_tensors(graph, lambda x: graph.find(marker, x.payload, x.end) >= 0, edit)


def _is_weight(slot: Slot) -> bool:
    """Whether a tensor is large, and in a place where runtimes accept external data."""
    tensor, owner = slot.tensor, slot.owner
    if tensor.dtype == ir.DataType.STRING:
        return False
    if isinstance(owner, ir.Node) and not is_op(owner, "Constant"):
        return False
    may_index = tensor.dtype == ir.DataType.INT64 and len(tensor.shape) == 1
    return tensor.nbytes >= (_INDEX_BYTES if may_index else _WEIGHT_BYTES)
