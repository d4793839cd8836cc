"""Tensors whose data is read, or computed, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir._core import TensorBase

from lpconvert.model_io.source_file import StoredBytes

# Small enough for a chunk and its converted copy to stay in the processor's cache, and for the
# allocator to reuse their memory. At 4 MiB, fresh pages for each chunk nearly doubled the time.
CHUNK_BYTES = 1 << 20


def read_chunks(tensor: ir.TensorProtocol) -> Iterator[np.ndarray]:
    """A tensor's values in flat, read-only chunks. A tensor on disk is never read whole."""
    if isinstance(tensor, _StreamedTensor):
        return tensor.chunks()
    return _split(tensor.numpy())


def raw_chunks(tensor: ir.TensorProtocol) -> Iterator[memoryview]:
    """A tensor's bytes as ONNX stores them."""
    if tensor.dtype.bitwidth < 8:
        yield memoryview(tensor.tobytes())
        return
    for chunk in read_chunks(tensor):
        yield np.ascontiguousarray(chunk).view(np.uint8).data


def read_rows(matrix: ir.TensorProtocol, count: int | None = None) -> Iterator[np.ndarray]:
    """A matrix in blocks of `count` rows, or of about a chunk."""
    width = matrix.shape.numpy()[1]
    step = width * (count or _rows_in_chunk(matrix))
    rest = np.empty(0, matrix.dtype.numpy())
    for chunk in read_chunks(matrix):
        rest = np.concatenate([rest, chunk]) if rest.size else chunk
        while rest.size >= step:
            yield rest[:step].reshape(-1, width)
            rest = rest[step:]
    if rest.size:
        yield rest.reshape(-1, width)


def _rows_in_chunk(matrix: ir.TensorProtocol) -> int:
    return max(1, CHUNK_BYTES // (matrix.shape.numpy()[1] * matrix.dtype.numpy().itemsize))


def _split(array: np.ndarray) -> Iterator[np.ndarray]:
    flat, step = array.reshape(-1), CHUNK_BYTES // array.itemsize
    return (flat[start : start + step] for start in range(0, flat.size, step))


class _StreamedTensor(TensorBase):
    """The part of onnx-ir's tensor protocol that follows from `chunks`."""

    raw: Any = None

    def __init__(self, like: ir.TensorProtocol, dtype: ir.DataType) -> None:
        super().__init__(like.name, like.doc_string, dict(like.metadata_props))
        self._dtype, self._shape = dtype, ir.Shape(like.shape.numpy(), frozen=True)

    @property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return self._dtype

    @property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return self._shape

    def chunks(self) -> Iterator[np.ndarray]:
        raise NotImplementedError

    def numpy(self) -> np.ndarray:
        result, filled = np.empty(self.size, self.dtype.numpy()), 0
        for chunk in self.chunks():
            result[filled : filled + chunk.size] = chunk
            filled += chunk.size
        return result.reshape(self.shape.numpy())

    def tobytes(self) -> bytes:
        return ir.Tensor(self.numpy(), self.dtype).tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: Any = None) -> Any:
        return self.numpy().__dlpack__(stream=stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __repr__(self) -> str:
        return f"{self._repr_base()}(name={self.name!r})"


class FileTensor(_StreamedTensor):
    """A tensor whose bytes lie in a model file or a data file."""

    def __init__(self, like: ir.TensorProtocol, file: StoredBytes, offset: int) -> None:
        super().__init__(like, like.dtype)
        self._file, self._offset = file, offset
        self._copy: np.ndarray | None = None

    def numpy(self) -> np.ndarray:
        """A view of the mapped file; or, where that would be misaligned, a copy that is kept."""
        if self._copy is not None:
            return self._copy
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(
                dims=self.shape.numpy(), data_type=self.dtype, raw_data=self.tobytes()
            )
            self._copy = ir.serde.deserialize_tensor(packed).numpy()
            return self._copy
        dtype = self.dtype.numpy()
        mapping = self._file.mapping() if self._offset % dtype.itemsize == 0 else None
        if mapping is not None:
            data = np.frombuffer(mapping, np.uint8, self.nbytes, self._offset)
            return data.view(dtype).reshape(self.shape.numpy())
        self._copy = self._read(0, self.nbytes).reshape(self.shape.numpy())
        return self._copy

    def chunks(self) -> Iterator[np.ndarray]:
        if self._copy is not None or self.dtype.bitwidth < 8:
            return _split(self.numpy())
        size = self.nbytes
        return (self._read(at, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))

    def tobytes(self) -> bytes:
        return self._file.read(self._offset, self.nbytes).tobytes()

    def _read(self, start: int, size: int) -> np.ndarray:
        data = self._file.read(self._offset + start, size)
        data.flags.writeable = False
        return data.view(self.dtype.numpy())


class ConvertedTensor(_StreamedTensor):
    """Another tensor after an element-wise `convert`, which runs only when the data is needed."""

    def __init__(
        self,
        source: ir.TensorProtocol,
        dtype: ir.DataType,
        convert: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        super().__init__(source, dtype)
        self._source, self._convert = source, convert

    def chunks(self) -> Iterator[np.ndarray]:
        for chunk in read_chunks(self._source):
            converted = self._convert(chunk)
            if converted.dtype != self.dtype.numpy() or converted.shape != chunk.shape:
                raise TypeError(
                    f"converting '{self.name}' gave {converted.dtype}{list(converted.shape)}, "
                    f"not {self.dtype.numpy()}{list(chunk.shape)}"
                )
            yield converted


class RowwiseTensor(_StreamedTensor):
    """Matrices side by side, after a `convert` that keeps the shape and type of a block of rows."""

    def __init__(
        self,
        sources: Sequence[ir.TensorProtocol],
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        super().__init__(sources[0], sources[0].dtype)
        width = sum(x.shape.numpy()[1] for x in sources)
        self._shape = ir.Shape([sources[0].shape.numpy()[0], width], frozen=True)
        self._sources, self._convert = sources, convert

    def chunks(self) -> Iterator[np.ndarray]:
        count = _rows_in_chunk(self)
        for blocks in zip(*(read_rows(x, count) for x in self._sources), strict=True):
            yield self._convert(np.hstack(blocks)).reshape(-1)
