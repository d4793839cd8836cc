"""Polygraphy's JSON: a list of feeds, in which each array is an .npy file as text."""

import base64
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from lpconvert.errors import SampleError
from lpconvert.samples.stored import MAX_SAMPLE_BYTES, Header, reading
from lpconvert.settings.files import as_text, unique_keys

_BLOCK = 1 << 18
_CLOSING_QUOTE = re.compile(r'"(?<!\\")')


def is_polygraphy(path: Path) -> bool:
    """Whether a JSON file in a folder holds samples, rather than notes about them."""
    with reading(path), path.open("rb") as file:
        # Each array's class follows its data, so skip the middle, in whole UTF-32 characters.
        start = file.read(4)
        file.seek(max(4, path.stat().st_size - 4096) // 4 * 4)
        return "polygraphy" in as_text(io.BytesIO(start + file.read()), errors="replace").read()


def read_feeds(path: Path) -> Iterator[Any]:
    """The file's feeds, one at a time. Arrays may also be written as nested lists."""
    with reading(path), path.open("rb") as raw, as_text(raw) as file:
        for number, feed in enumerate(_Items(file, path)):
            if isinstance(feed, dict) and feed.get("polygraphy_class") == "IterationResult":
                feed = feed["outputs"]
            if not isinstance(feed, dict):
                raise SampleError(f"{path} must hold a list of objects, keyed by input name.")
            where = f"{path}[{number}]"
            yield {key: _decode(value, f"'{key}' in {where}") for key, value in feed.items()}


def _decode(value: Any, what: str) -> Any:
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("values"), dict):  # a LazyArray
        return _decode(value["values"], what)
    if "tensor" in value:
        raise SampleError(f"{what} is a pickled PyTorch tensor, which is never loaded. Use NumPy.")
    if not isinstance(text := value.get("array"), str):
        return value
    with reading(what):
        if text.startswith(("\x93NUMPY", "PK")):  # early versions wrote a character for each byte
            return _load_npy(text.encode("latin-1"), what)
        return _load_npy(base64.b64decode(text, validate=True), what)


def _load_npy(data: bytes, what: str) -> np.ndarray:
    if data.startswith(b"PK"):  # early versions also wrapped each array in an .npz
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            member = archive.infolist()[0]
            if member.file_size > MAX_SAMPLE_BYTES:
                raise SampleError(f"{what} unpacks past the limit of {MAX_SAMPLE_BYTES >> 30} GiB.")
            data = archive.read(member)
    file = io.BytesIO(data)
    header = Header.of_npy(file)
    header.check_fits(len(data) - file.tell())
    return header.read_from(file, what)


class _Items:
    """The items of a top-level JSON list, or a lone object, without the whole file in memory.

    ijson refuses Infinity, which masks hold. json-stream reads `[1 2]` as if it had the comma.
    """

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._line = "", 1
        self._decoder = json.JSONDecoder(object_pairs_hook=unique_keys)

    def __iter__(self) -> Iterator[Any]:
        if self._take("["):
            if not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    raise self._invalid("Expecting ',' or ']'", 0)
        else:
            while self._peek():  # also one object on each line
                yield self._value()
        if self._peek():
            raise self._invalid("Extra data", 0)

    def _peek(self) -> str:
        while True:
            self._drop(len(self._text) - len(self._text.lstrip()))
            if self._text or not self._read_more():
                return self._text[:1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._drop(found)
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text)
            except json.JSONDecodeError as error:
                if not (self._may_be_cut(error.pos) and self._read_more()):
                    raise self._invalid(error.msg, error.pos) from error
            else:
                self._drop(end)
                return value

    def _may_be_cut(self, position: int) -> bool:
        """Whether the token here reaches the end of the text. Only a string can be long."""
        if self._text.startswith('"', position):
            return not _CLOSING_QUOTE.search(self._text, position + 1)
        return position > len(self._text) - 16

    def _read_more(self) -> bool:
        if len(self._text) > MAX_SAMPLE_BYTES:
            limit = MAX_SAMPLE_BYTES >> 30
            raise SampleError(f"a sample in {self._path} is larger than the limit of {limit} GiB.")
        more = self._file.read(max(_BLOCK, len(self._text)))
        self._text += more
        return bool(more)

    def _drop(self, count: int) -> None:
        self._line += self._text.count("\n", 0, count)
        self._text = self._text[count:]

    def _invalid(self, problem: str, position: int) -> SampleError:
        line = self._line + self._text.count("\n", 0, position)
        return SampleError(f"{self._path}, line {line}: not valid JSON: {problem}.")
