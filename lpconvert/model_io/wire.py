"""Just enough of protobuf's wire format to take weights out of a model, or put them in.

The protobuf library copies every byte that it parses or serialises. Editing the tensors on the
wire lets it see the graph alone, while the weights stay on disk.
"""

import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import onnx_ir as ir

# Protobuf stops at 100 nested messages, and each subgraph costs three.
MAX_NESTING = 30

Buffer = bytes | mmap.mmap
# A tensor stands for its raw bytes, which are read only when the piece is written.
Piece = bytes | ir.TensorProtocol
_AnyPiece = TypeVar("_AnyPiece", bound=Piece)

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
# For each message that can lead to a tensor, the fields that do. From onnx.proto.
LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """A field runs past the end of its message."""


class NestingError(WireError):
    """Subgraphs are nested deeper than `MAX_NESTING`."""


class Field(NamedTuple):
    number: int
    is_sized: bool
    start: int
    payload: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.payload


def fields(buffer: Buffer, start: int, end: int) -> Iterator[Field]:
    """The fields of the message that lies between two offsets."""
    while start < end:
        tag, payload = _read_varint(buffer, start, end)
        number, kind = tag >> 3, tag & 7
        if number == 0 or kind not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
            raise WireError(f"byte {start} does not start a field")
        if kind == _VARINT:
            _, stop = _read_varint(buffer, payload, end)
        elif kind == _SIZED:
            size, payload = _read_varint(buffer, payload, end)
            stop = payload + size
        else:
            stop = payload + (8 if kind == _FIXED_64 else 4)
        if stop > end:
            raise TruncatedError(f"at least {stop - end:,} bytes are missing")
        yield Field(number, kind == _SIZED, start, payload, stop)
        start = stop


def edit_tensors(
    model: Buffer, may_hold: Callable[[Field], bool], edit: Callable[[Field], list[_AnyPiece]]
) -> list[bytes | _AnyPiece]:
    """A serialised model in pieces, with `edit` giving the new content of each tensor.

    Fields for which `may_hold` is false are copied without a look inside.
    """

    def rewrite(message: str, start: int, end: int, nesting: int) -> list[bytes | _AnyPiece]:
        if nesting > MAX_NESTING:
            raise NestingError
        pieces: list[bytes | _AnyPiece] = []
        copied = start
        for field in fields(model, start, end):
            inner = LEADS_TO[message].get(field.number)
            if inner is None or not field.is_sized or not may_hold(field):
                continue
            span, deeper = (field.payload, field.end), nesting + (message == "attribute")
            content = edit(field) if inner == "tensor" else rewrite(inner, *span, deeper)
            size = sum(map(size_of, content))
            pieces += [model[copied : field.start], header(field.number, size), *content]
            copied = field.end
        return [*pieces, model[copied:end]]

    return rewrite("model", 0, len(model), 0)


def header(number: int, size: int) -> bytes:
    """What precedes the `size` bytes of a field."""
    return _varint(number << 3 | _SIZED) + _varint(size)


def size_of(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.nbytes


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _read_varint(buffer: Buffer, at: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            raise TruncatedError("it ends in the middle of a number")
        byte = buffer[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise WireError(f"the number before byte {at} is too long")
