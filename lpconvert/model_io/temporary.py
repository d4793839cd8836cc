"""Work in the system's temporary folder, and say so when that is full."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lpconvert.errors import BuildError, OutputError, ResourceError, RunError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_TRIAL_BYTES = 64 << 10


@contextmanager
def writing_temporary() -> Iterator[None]:
    """Report the system's errors as a failure to write in the temporary folder."""
    try:
        folder = tempfile.gettempdir()
    except FileNotFoundError as error:
        raise ResourceError(
            "every temporary folder is full or read-only. Point TMPDIR at a folder with room."
        ) from error
    try:
        yield
    except OSError as error:
        fault = "is full" if error.errno in _FULL else "cannot be written"
        fix = "Point TMPDIR at a folder with more room."
        if error.errno == errno.EFBIG:
            fix = "Raise the file size limit."
        raise ResourceError(
            f"the temporary folder {folder} {fault}: {error.strerror}. {fix}"
        ) from error


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder for the block's own use, in which a lack of room is named, whoever writes."""
    with writing_temporary(), tempfile.TemporaryDirectory(prefix="lpconvert-") as folder:
        try:
            yield Path(folder)
        except OutputError as error:
            if isinstance(error.__cause__, OSError):
                raise error.__cause__ from None
            raise
        except (RunError, BuildError):
            # ONNX Runtime and TensorRT do not say why a write failed. The system says it again.
            for path in (*filter(Path.is_file, Path(folder).iterdir()), Path(folder, "trial")):
                with path.open("ab") as file:
                    file.write(bytes(_TRIAL_BYTES))
            raise
