"""Locks between processes, which the system releases when their holder dies.

filelock leaves its lock file behind, and both it and portalocker fail where a network file system
has no locks (ENOLCK).
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_LOCK_NAME = ".lpconvert.lock"

if sys.platform == "win32":
    import time

    _PATIENCE_S = 3

    @contextlib.contextmanager
    def folder_lock(folder: Path) -> Iterator[None]:
        """The lock is a file, which Windows lets nobody delete while its holder has it open."""
        path, deadline = folder / _LOCK_NAME, time.monotonic() + _PATIENCE_S
        while True:
            remove_if_abandoned(path)
            try:
                file = path.open("xb")
                break
            except FileExistsError:
                deadline = time.monotonic() + _PATIENCE_S
            except PermissionError:  # also raised while the file is being deleted
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.02)
        try:
            yield
        finally:
            file.close()
            remove_if_abandoned(path)

    def mark_in_use(descriptor: int) -> None:
        """Being open is enough."""

    def remove_if_abandoned(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()  # which fails while the file is open

else:
    import fcntl

    @contextlib.contextmanager
    def folder_lock(folder: Path) -> Iterator[None]:
        """Take turns with other runs that write to a folder, leaving no lock file behind."""
        path = folder / _LOCK_NAME
        try:
            while True:
                with _open_lock(path) as file:
                    mark_in_use(file.fileno())
                    if not _is_still_at(file.fileno(), path):
                        continue  # the holder that we waited for has deleted it
                    try:
                        yield
                    finally:
                        with contextlib.suppress(OSError):
                            path.unlink()
                    return
        except KeyboardInterrupt:
            remove_if_abandoned(path)
            raise

    def _open_lock(path: Path) -> BinaryIO:
        try:
            return path.open("ab")  # NFS locks only files that are open for writing
        except PermissionError:
            if not path.exists():
                raise
            return path.open("rb")  # it is another user's

    def mark_in_use(descriptor: int) -> None:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def remove_if_abandoned(path: Path) -> None:
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if _is_still_at(file.fileno(), path):
                path.unlink()

    def _is_still_at(descriptor: int, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), path.stat())
        except FileNotFoundError:
            return False
