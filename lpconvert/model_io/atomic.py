"""Writing files so that their final names only ever show complete content."""

import contextlib
import errno
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from lpconvert.errors import OutputError
from lpconvert.model_io.locks import folder_lock, mark_in_use, remove_if_abandoned

_TEMPORARY = ".lpconvert-{}.tmp"
_CACHED_BYTES = 64 << 20
_FIXES = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EFBIG: "Raise the file size limit, or write to another disk.",
}


class PendingFile:
    """A temporary file in the folder where it will be published."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _TEMPORARY.format(secrets.token_hex(8))
        self._file: BinaryIO | None = None
        self._hasher = xxhash.xxh3_64()
        self.size = self._flushed = 0

    @property
    def hash(self) -> str:
        return self._hasher.hexdigest()

    def create(self) -> None:
        """Under the folder's lock, no other run can take the new file for an abandoned one."""
        with folder_lock(self._path.parent):
            for path in self._path.parent.glob(_TEMPORARY.format("*")):
                remove_if_abandoned(path)
            self._file = self._path.open("xb")
            mark_in_use(self._file.fileno())

    def write(self, data: bytes | memoryview) -> None:
        assert self._file is not None
        self.size += self._file.write(data)
        self._hasher.update(data)
        if sys.platform == "linux" and self.size - self._flushed >= _CACHED_BYTES:
            # Reusing the same cache pages costs less than finding gigabytes of new ones.
            self.sync()
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self.size

    def sync(self) -> None:
        """Wait for the disk, which may only now report that it is full."""
        assert self._file is not None
        self._file.flush()
        os.fsync(self._file.fileno())

    def publish(self, path: Path) -> None:
        """Give the synced file its name. The caller holds the folder's lock."""
        assert self._file is not None
        self._file.close()  # Windows cannot rename an open file
        self._path.replace(path)
        _sync_folder(path.parent)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            if self._file is not None:
                self._file.close()
        with contextlib.suppress(OSError):
            self._path.unlink()


@contextlib.contextmanager
def pending_file(folder: Path) -> Iterator[PendingFile]:
    """A temporary file. Unless it is published, it goes, and so do folders made for it."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    file = PendingFile(folder)
    try:
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                file.create()
                break
            except FileNotFoundError:
                if folder.exists():  # otherwise another run has just removed the folder it made
                    raise
        yield file
    finally:
        file.discard()
        with contextlib.suppress(OSError):
            for path in missing:
                path.rmdir()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report the system's errors as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "Choose another output path.")
        raise OutputError(f"cannot write {path}: {error.strerror or error}. {fix}") from error


def write_text(path: Path, text: str) -> None:
    """Replace a text file in one step, creating its folder if need be."""
    with writing(path):
        check_replaceable(path, ())
        with pending_file(path.parent) as file:
            # A file name that is not valid Unicode can find its way into a report.
            file.write(text.encode(errors="backslashreplace"))
            file.sync()
            with folder_lock(path.parent):
                file.publish(path)


def check_destination(destination: Path, protect: Iterable[Path]) -> None:
    """Fail now if writing `destination` would fail later, or would replace an input."""
    with writing(destination):
        check_replaceable(destination, protect)
        folder = next(path for path in destination.absolute().parents if path.exists())
        if not folder.is_dir():
            raise OutputError(f"cannot write {destination}: {folder} is a file, not a folder.")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OutputError(
                f"cannot write {destination}: the folder {folder} is read-only. "
                "Choose another place with -o."
            )


def check_replaceable(destination: Path, protect: Iterable[Path]) -> None:
    if destination.is_dir():
        raise OutputError(f"cannot write {destination}: it is a folder. Name a file.")
    if destination.exists() and not destination.is_file():
        raise OutputError(f"cannot write {destination}: it is not a regular file. Name a file.")
    if is_among(destination, protect):
        raise OutputError(
            f"cannot write {destination}: it is an input, and inputs are never overwritten. "
            "Choose another name with -o."
        )


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether `path` is one of the files, under any name or link."""
    path = Path(os.path.realpath(path))  # `new/../model.onnx` exists once `new` has been made
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def _sync_folder(folder: Path) -> None:
    """Keep renames in order across a power cut, on systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
