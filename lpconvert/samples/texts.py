"""Finding and reading passages of text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lpconvert.errors import SampleError
from lpconvert.samples import polygraphy
from lpconvert.samples.file_kinds import (
    FOREIGN_SUFFIXES,
    JSON_SUFFIXES,
    PICKLE_SUFFIXES,
    TEXT_SUFFIXES,
    suffix_of,
)
from lpconvert.samples.folders import all_files, data_files, is_answer, may_hold_samples
from lpconvert.samples.inputs import Input
from lpconvert.samples.stored import MAX_SAMPLE_BYTES, reading
from lpconvert.samples.token_inputs import find_token_inputs
from lpconvert.settings.files import as_text
from lpconvert.wording import counted

_COLUMN = "text"
_NOTES = re.compile(r"readme|licen[cs]e|notice|vocab|merges", re.IGNORECASE)


class Passage(NamedTuple):
    label: str
    text: str


def text_files(source: Path, inputs: Sequence[Input]) -> list[Path]:
    """The files of a source of text. Beside arrays or images, text is notes."""
    takes_text = bool(find_token_inputs(inputs))
    if not source.is_dir():
        return [source] * (source.is_file() and _is_text(source, inputs, is_named=takes_text))
    # Beside recordings, text is their transcript, unless it is what the model takes.
    others = PICKLE_SUFFIXES if takes_text else FOREIGN_SUFFIXES.difference(TEXT_SUFFIXES)
    if any(suffix_of(path) in others for path in all_files(source)):
        return []
    files = [path for path in data_files(source) if not is_answer(path.relative_to(source))]
    texts = {path: None for path in files if _is_text(path, inputs)}
    if any(may_hold_samples(path, inputs) for path in files if path not in texts):
        return []
    found = [path for path in texts if not _NOTES.fullmatch(path.stem)]
    return [path for path in found if suffix_of(path) != ".tsv"] or found  # else it is an index


def _is_text(path: Path, inputs: Sequence[Input], *, is_named: bool = False) -> bool:
    if suffix_of(path) in JSON_SUFFIXES:
        with suppress(SampleError):  # it is reported when the file is read for its arrays
            first: dict[str, object] = next(polygraphy.read_feeds(path), {})
            # A row with strings, or without an array, gets the error that asks for the column.
            kinds = set(map(type, first.values()))
            lacks_column = str in kinds or (bool(kinds) and not kinds & {list, np.ndarray})
            has_text = (is_named and lacks_column) or bool(_text_keys(list(first)))
            return has_text and not any(x.name in first for x in inputs)
    return suffix_of(path) in TEXT_SUFFIXES


def read_passages(path: Path, *, is_one: bool) -> Iterator[Passage]:
    """Without blank ones. A .txt file has one to a line, unless `is_one`."""
    if suffix_of(path) in JSON_SUFFIXES:
        found = _of_json(path)
    elif suffix_of(path) in (".csv", ".tsv"):
        found = _of_csv(path)
    elif is_one:
        found = iter([Passage(str(path), _content(path))])
    else:
        lines = enumerate(_content(path).split("\n"), 1)
        found = (Passage(f"{path}:{number}", line) for number, line in lines)
    return (Passage(label, text.strip()) for label, text in found if text.strip())


def _content(path: Path) -> str:
    with reading(path), path.open("rb") as raw, as_text(raw) as file:
        if path.stat().st_size > MAX_SAMPLE_BYTES:
            raise SampleError(f"{path} is larger than the limit of {MAX_SAMPLE_BYTES >> 30} GiB.")
        try:
            content = file.read()
        except UnicodeDecodeError as error:
            raise SampleError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if (at := content.find("\0")) >= 0:
        line = content.count("\n", 0, at) + 1
        raise SampleError(f"{path}:{line} holds a NUL character, as binary files do. Remove it.")
    return content


def _of_csv(path: Path) -> Iterator[Passage]:
    content = _content(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    first_line = content.lstrip().partition("\n")[0]
    choices = "\t" if suffix_of(path) == ".tsv" else ",;\t"
    delimiters = (x for x in choices if _text_keys(first_line.replace('"', "").split(x)))
    reader = csv.reader(io.StringIO(content), delimiter=next(delimiters, choices[0]), strict=True)
    rows = (row for row in reader if "".join(row).strip())
    try:
        header = next(rows, [_COLUMN])
        column = header.index(_text_key(header, f"the first row of {path}"))
        for row in rows:
            label = f"{path}:{reader.line_num}"
            has_excess = bool("".join(row[len(header) :]).strip())
            if has_excess and len(header) == 1:  # where semicolons part columns, commas go unquoted
                row = [reader.dialect.delimiter.join(row)]
            elif has_excess or len(row) <= column:
                raise SampleError(
                    f"{label} has {counted(len(row), 'field')}, but the header has {len(header)}. "
                    f"Put text that holds {reader.dialect.delimiter!r} in double quotes."
                )
            yield Passage(label, row[column])
    except csv.Error as error:
        raise SampleError(f"{path}:{reader.line_num} is not valid CSV: {error}.") from error


def _of_json(path: Path) -> Iterator[Passage]:
    for number, row in enumerate(polygraphy.read_feeds(path)):
        label = f"{path}[{number}]"
        text = row[_text_key(list(row), label)]
        if not isinstance(text, str | None):
            raise SampleError(f"{label}: '{_COLUMN}' must be a string.")
        yield Passage(label, text or "")


def _text_keys(keys: list[str]) -> list[str]:
    return [key for key in keys if key.strip().lower() == _COLUMN]


def _text_key(keys: list[str], label: str) -> str:
    if len(found := _text_keys(keys)) != 1:
        listed = ", ".join(f"'{key[:40]}'" for key in keys[:8]) or "none"
        raise SampleError(f"{label} must have one column named '{_COLUMN}'. It has {listed}.")
    return found[0]
