"""The errors that lpconvert raises on purpose. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable, Sequence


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
    if isinstance(error, LpconvertError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory."
    if isinstance(error, OSError):
        return brief(error)
    cause = f"{type(error).__name__}: {brief(error)}"
    return f"internal error, a bug in lpconvert: {cause} (-v shows the trace)"
