"""Arrays whose shape is known before their values are read."""

import contextlib
import functools
import math
import struct
import tempfile
import weakref
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, Protocol

import numpy as np

from lpconvert.errors import LpconvertError, SampleError, brief, raise_if_out_of_memory
from lpconvert.model_io.temporary import writing_temporary

MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 2 << 30
# What may be unpacked or spooled to the temporary folder.
MAX_TEMPORARY_BYTES = 64 << 30
# The key of an array that has no name, as numpy.savez spells it.
UNNAMED = "arr_0"

_BLOCK = 1 << 20

Index = tuple[int | slice, ...]


class Stored(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, index: Index = ()) -> np.ndarray: ...


# The value of a sequence input may be a list of arrays, each of its own shape.
Arrays = dict[str, Stored | list[Stored]]


@dataclass(frozen=True, slots=True)
class Record:
    """Arrays that were stored together: one sample, or a stack of them."""

    label: str
    open: Callable[[], Arrays]
    # Neighbours with the same value make up one stream.
    stream: str = ""


@contextlib.contextmanager
def reading(what: Path | str) -> Iterator[None]:
    """Report any failure of a format's library, each with errors of its own, as a bad file."""
    try:
        yield
    except LpconvertError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        cause = getattr(error, "strerror", None) or f"it may be damaged ({brief(error, 160)})"
        raise SampleError(f"cannot read {what}: {cause}.") from error


@dataclass(frozen=True, slots=True)
class Header:
    """How an array's bytes are laid out."""

    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"

    @classmethod
    def of_npy(cls, file: IO[bytes]) -> "Header":
        formats = np.lib.format
        is_first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
        return cls(shape, dtype, "F" if is_fortran else "C")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_fits(self, available: int) -> None:
        if not all(isinstance(size, int) and 0 <= size < 1 << 60 for size in self.shape):
            raise ValueError(f"the shape {list(self.shape)} is impossible")
        if self.nbytes > available and not self.dtype.hasobject:
            raise ValueError(f"it is truncated: {self.nbytes - available:,} bytes are missing")

    def read_from(self, file: IO[bytes], what: Path | str) -> np.ndarray:
        self.refuse_pickle(what)
        data = file.read(self.nbytes)
        return np.ndarray(self.shape, self.dtype, data, order=self.order)

    def read_part(self, file: IO[bytes], offset: int, index: Index) -> np.ndarray:
        """The mapping ends with the call, so the pages that it touched do not add up."""
        if self.nbytes == 0:
            return np.empty(self.shape, self.dtype)[(*index, ...)]
        mapped = np.memmap(file, self.dtype, "r", offset, self.shape, self.order)
        return np.array(mapped[(*index, ...)])

    def refuse_pickle(self, what: Path | str) -> None:
        if self.dtype.hasobject:
            raise SampleError(
                f"{what} holds pickled Python objects, which are never loaded. "
                "Save plain arrays: one file for each sample if their shapes differ."
            )


@dataclass(frozen=True, slots=True)
class MemoryArray:
    array: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def read(self, index: Index = ()) -> np.ndarray:
        return self.array[(*index, ...)]


@dataclass(frozen=True, slots=True)
class FileArray:
    """An array whose bytes lie in a file, as they are."""

    header: Header
    path: Path
    offset: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.header.shape

    @property
    def dtype(self) -> np.dtype:
        return self.header.dtype

    def read(self, index: Index = ()) -> np.ndarray:
        self.header.refuse_pickle(self.path)
        with reading(self.path), self.path.open("rb") as file:
            if index:
                return self.header.read_part(file, self.offset, index)
            file.seek(self.offset)
            return self.header.read_from(file, self.path)


@dataclass(frozen=True)
class ZipArray(FileArray):
    """A member of an .npz file, whose values start at `offset` once it is unpacked."""

    member: zipfile.ZipInfo

    def read(self, index: Index = ()) -> np.ndarray:
        self.header.refuse_pickle(f"'{self.member.filename[:-4]}' in {self.path}")
        with reading(self.path):
            if index:
                file, start = self._unpacked
                return self.header.read_part(file, start + self.offset, index)
            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as file:
                file.read(self.offset)
                return self.header.read_from(file, self.path)

    @functools.cached_property
    def _unpacked(self) -> tuple[IO[bytes], int]:
        """A file with the member's plain bytes, and where they start. This tests its checksum."""
        is_plain = self.member.compress_type == zipfile.ZIP_STORED
        if not is_plain and self.member.file_size > MAX_TEMPORARY_BYTES:
            raise SampleError(
                f"{self.path} unpacks to more than the limit of {MAX_TEMPORARY_BYTES >> 30} GiB."
            )
        with contextlib.nullcontext() if is_plain else writing_temporary():
            file: Any = self.path.open("rb") if is_plain else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close, file)
        with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
            while block := member.read(_BLOCK):
                if not is_plain:
                    with writing_temporary():
                        file.write(block)
                        file.flush()
        if not is_plain:
            return file, 0
        # A zip's local header is 30 bytes, ending with the lengths of the two fields after it.
        file.seek(self.member.header_offset + 26)
        return file, self.member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # bytes that did not fit were reported as they were written
        file.close()
