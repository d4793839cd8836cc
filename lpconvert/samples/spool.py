"""Feeds that come from Python or JSON, kept in a temporary file so that they can be read again."""

import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from lpconvert.errors import LpconvertError, SampleError, brief
from lpconvert.model_io.temporary import writing_temporary
from lpconvert.samples.inputs import Input
from lpconvert.samples.stored import (
    MAX_SAMPLES,
    MAX_TEMPORARY_BYTES,
    UNNAMED,
    Arrays,
    FileArray,
    Header,
    Record,
    Stored,
)
from lpconvert.settings.user_code import load_function


@dataclass(frozen=True)
class Loader:
    """The function that `--loader FILE.py:FUNC` names. It returns or yields feeds."""

    spec: str

    def __call__(self) -> Any:
        return load_function(self.spec)()

    def __str__(self) -> str:
        return self.spec


def feeds_of(source: Iterable[Any] | Callable[[], Any], name: str) -> Iterator[Any]:
    """The feeds of an iterable, or of a function's result, with the user's errors reported."""
    try:
        feeds = source() if callable(source) and not isinstance(source, Iterable) else source
        if feeds is None:
            raise SampleError(f"{name} returned None. It must return or yield feeds.")
        yield from [feeds] if isinstance(feeds, Mapping | np.ndarray) else feeds
    except LpconvertError:
        raise
    except (Exception, SystemExit) as error:
        raise SampleError(f"{name} failed: {type(error).__name__}: {brief(error)}") from error


class Spool:
    """A temporary folder that lasts as long as this object. Pickled copies only borrow it."""

    def __init__(self, inputs: Collection[Input]) -> None:
        self._inputs = {spec.name: spec for spec in inputs}
        self._path: Path | None = None

    def add(self, feeds: Iterable[Any], name: str, stream: str = "") -> list[Record]:
        labelled = ((f"{name}[{number}]", feed) for number, feed in enumerate(feeds))
        return self.add_labelled(labelled, name, stream)

    def add_labelled(
        self, feeds: Iterable[tuple[str, Any]], name: str, stream: str = ""
    ) -> list[Record]:
        records: list[Record] = []
        with self._open() as file:
            for number, (label, feed) in enumerate(feeds):
                arrays = self._store_feed(feed, file, label)
                records.append(Record(label, functools.partial(dict, arrays), stream))
                if number >= MAX_SAMPLES or file.tell() > MAX_TEMPORARY_BYTES:
                    raise SampleError(
                        f"{name} gives more than the limit of {MAX_SAMPLES:,} samples or "
                        f"{MAX_TEMPORARY_BYTES >> 30} GiB. Make it stop sooner."
                    )
        return records

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with writing_temporary():
            if self._path is None:
                self._path = Path(tempfile.mkdtemp(prefix="lpconvert-samples-"), "arrays")
                weakref.finalize(self, _remove, self._path.parent, os.getpid())
            with self._path.open("ab") as file:
                yield file

    def _store_feed(self, feed: Any, file: IO[bytes], label: str) -> Arrays:
        if isinstance(feed, tuple | list):  # such as (images, labels) from a PyTorch DataLoader
            is_named = bool(feed) and isinstance(feed[0], Mapping)
            feed = feed[0] if is_named else {f"arr_{at}": x for at, x in enumerate(feed)}
        elif hasattr(feed, "__array__") and not isinstance(feed, Mapping):
            feed = {UNNAMED: feed}
        if not isinstance(feed, Mapping):
            found = type(feed).__name__
            raise SampleError(f"{label} is of type {found}, not a dict from input names to arrays.")
        arrays: Arrays = {}
        for key, value in feed.items():
            spec, what = self._inputs.get(key), f"{label}: '{key}'"
            if value is None:
                continue
            if spec is None and key != UNNAMED:
                arrays[str(key)] = _shape_only(value)
            elif spec is not None and spec.is_sequence and isinstance(value, list | tuple):
                arrays[key] = [self._store(_as_array(item, what), file) for item in value]
            else:
                arrays[key] = self._store(_as_array(value, what), file)
        return arrays

    def _store(self, array: np.ndarray, file: IO[bytes]) -> Stored:
        assert self._path is not None
        stored = FileArray(Header(array.shape, array.dtype), self._path, file.tell())
        file.write(array.tobytes())
        return stored


def _shape_only(value: Any) -> Stored:
    """A value that feeds no input. Its key appears in messages, and its shape can size a state."""
    try:
        shape = tuple(np.shape(value))
    except (ValueError, TypeError, RuntimeError):
        shape = ()
    return FileArray(Header(shape, np.dtype(np.float32)), Path(os.devnull), 0)


def _as_array(value: Any, what: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor may be on a GPU, or track gradients
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OT":  # Python objects, which may be strings or numbers
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise SampleError(f"{what} is not an array: {brief(error, 160)}") from error
    if array.dtype.hasobject:
        raise SampleError(f"{what} is not an array of numbers or strings.")
    return array


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker inherits the finalizer
        shutil.rmtree(folder, ignore_errors=True)
