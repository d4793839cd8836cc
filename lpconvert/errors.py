"""The errors that lpconvert raises on purpose. Each message names the cause and the fix."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

# Libraries that raise no MemoryError, in their own words.
_NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|Cannot allocate memory|[Oo]ut of memory|OutOfMemory|^MemoryError"
    r"|Failed to allocate memory|is smaller than requested bytes"  # ONNX Runtime's arenas
    r"|_STATUS_ALLOC_FAILED"  # cuBLAS and cuDNN
    r"|Arena alloc failed"  # protobuf
    r"|failed to map segment"  # the loader of shared libraries
)
_NO_THREAD = re.compile("can't start new thread|pthread_create failed")
_REQUEST = re.compile(r"requested buffer of size (\d+)")
# A single tensor of this size comes from a broken shape, and more memory would not help.
_ABSURD_BYTES = 1 << 40


class LpconvertError(Exception):
    """Base of every expected failure. The command line prints it and exits with 2."""


class ConfigError(LpconvertError):
    """An option, or a config, job, plan or scales file, is wrong."""


class ModelError(LpconvertError):
    """A model cannot be read, or is not valid ONNX."""


class SampleError(LpconvertError):
    """Samples cannot be read, or do not fit the model."""


class RunError(LpconvertError):
    """ONNX Runtime cannot load or run a model."""


class BuildError(LpconvertError):
    """TensorRT cannot build a model. Only its parser says at which node."""

    def __init__(self, message: str, node: str = "", op: str = "") -> None:
        super().__init__(" ".join(message.split()))
        self.node, self.op = node, op


class OutputError(LpconvertError):
    """A result cannot be written."""


class ResourceError(LpconvertError):
    """Memory, the temporary folder or a worker gave out.

    That is no fault of a model or a sample, so no verdict or decision may come of it.
    """


def memory_error(error: BaseException | None) -> ResourceError | None:
    """The error to raise instead, if this one or any of its causes says that memory ran out."""
    if error is None or isinstance(error, ResourceError):
        return error
    if (found := memory_error(error.__cause__)) is not None:
        return found
    # These hold users' paths and names, which may say anything.
    text = "" if isinstance(error, LpconvertError | OSError) else str(error)
    request = _REQUEST.search(text)
    if request and int(request[1]) >= _ABSURD_BYTES:
        return None
    if _NO_THREAD.search(text):
        return ResourceError(
            "out of memory or of threads: a thread could not start. "
            "Lower --jobs, or raise the limits on memory and processes."
        )
    is_refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    if not (is_refused or isinstance(error, MemoryError) or _NO_MEMORY.search(text)):
        return None
    asked = f" for a tensor of {int(request[1]):,} bytes" if request else ""
    return ResourceError(
        f"out of memory{asked}. Free some, or use smaller samples, a lower --batch-size "
        "or fewer --jobs."
    )


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a handler that would otherwise blame the model or the samples."""
    if (found := memory_error(error)) is error:
        raise error
    if found is not None:
        raise ResourceError(*found.args) from error


@contextmanager
def naming_memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        raise


def brief(error: BaseException, limit: int = 300) -> str:
    """Another library's message on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def first_few(names: Sequence[str], most: int = 3) -> str:
    """`a, b, c and 2 more`."""
    return ", ".join(names[:most]) + (f" and {more} more" if (more := len(names[most:])) else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a leading space, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def describe_error(error: Exception) -> str:
    """Any failure as a line or two for a person."""
    error = memory_error(error) or error
    if isinstance(error, LpconvertError):
        return str(error)
    if isinstance(error, OSError):
        return brief(error)
    cause = f"{type(error).__name__}: {brief(error)}"
    return f"internal error, a bug in lpconvert: {cause} (-v shows the trace)"
