"""Locks between processes, which the system releases when their holder dies."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_LOCK_NAME = ".lpconvert.lock"

if sys.platform == "win32":
    import time

    _PATIENCE_S = 10

    @contextlib.contextmanager
    def folder_lock(folder: Path) -> Iterator[None]:
        """Windows deletes a temporary file when its last handle closes."""
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                descriptor = os.open(folder / _LOCK_NAME, os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
                break
            except FileExistsError:
                deadline = time.monotonic() + _PATIENCE_S
                remove_if_abandoned(folder / _LOCK_NAME)
            except PermissionError:  # also raised while the file is being deleted
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.02)
        try:
            yield
        finally:
            os.close(descriptor)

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
        while True:
            with path.open("ab") as file:
                try:
                    mark_in_use(file.fileno())
                    # The holder that we waited for has deleted its file: start again.
                    if _is_still_at(file.fileno(), path):
                        try:
                            yield
                        finally:
                            path.unlink(missing_ok=True)
                        return
                except KeyboardInterrupt:
                    file.close()
                    remove_if_abandoned(path)
                    raise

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
