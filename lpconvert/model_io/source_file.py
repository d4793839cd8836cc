"""An input file that is read lazily, and the digest of a model's files."""

import contextlib
import hashlib
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path

import numpy as np
import xxhash

from lpconvert.errors import ModelError, raise_if_out_of_memory

# Each mapping holds a file descriptor, and a process may have as few as 256.
_MAX_MAPPINGS = 64

# A mapping lasts as long as an array uses it.
_mappings: "weakref.WeakValueDictionary[SourceFile, mmap.mmap]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when first seen. Reading it after a change is an error, not a mixture."""

    path: Path
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Path) -> "SourceFile":
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    @contextlib.contextmanager
    def open(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as file:
                self._check_unchanged(file)
                yield file
                self._check_unchanged(file)
        except OSError as error:
            raise_if_out_of_memory(error)
            raise ModelError(f"cannot read {self.path}: {error.strerror}.") from error

    def read(self, offset: int, size: int) -> np.ndarray:
        """A copy of some bytes, aligned for any type."""
        data = np.empty(size, np.uint8)
        with self.open() as file:
            file.seek(offset)
            file.readinto(data.data)
        return data

    def mapping(self) -> mmap.mmap | None:
        """The whole file in memory, or None where it cannot be mapped."""
        mapping = _mappings.get(self)
        if mapping is None and len(_mappings) < _MAX_MAPPINGS:
            with self.open() as file, contextlib.suppress(OSError, ValueError):
                mapping = _mappings[self] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping

    def hash(self) -> str:
        with self.open() as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    def _check_unchanged(self, file: BufferedReader) -> None:
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise ModelError(f"{self.path} changed while it was being read. Run the command again.")


@dataclass(frozen=True, eq=False)
class ModelInMemory:
    """A model that has no file. It is read as a `SourceFile` is, and shown by its name."""

    name: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return len(self.content)

    def read(self, offset: int, size: int) -> np.ndarray:
        return np.frombuffer(self.content, np.uint8, size, offset).copy()

    def mapping(self) -> bytes:
        return self.content

    def hash(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.content)


ModelSource = Path | ModelInMemory
StoredBytes = SourceFile | ModelInMemory


def path_of(source: ModelSource) -> Path | None:
    return source if isinstance(source, Path) else None


def release_pages() -> None:
    """Give back the memory of all mapped files. What is read again comes back by itself."""
    for mapping in _mappings.values() if hasattr(mmap, "MADV_DONTNEED") else ():  # not on Windows
        mapping.madvise(mmap.MADV_DONTNEED)


def digest_of(hashes: Sequence[str]) -> str:
    """A model's digest, from the hashes of its file and of its data files."""
    combined = hashes[0] if len(hashes) == 1 else xxhash.xxh3_64_hexdigest("".join(hashes).encode())
    return f"xxh3:{combined}"
