"""Listing the files of a folder of samples."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from lpconvert.samples.file_kinds import (
    AUDIO_SUFFIXES,
    JSON_SUFFIXES,
    SUFFIXES,
    TEXT_SUFFIXES,
    suffix_of,
)
from lpconvert.samples.inputs import Input
from lpconvert.samples.stored import reading
from lpconvert.settings.files import as_text

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")
# Files that are saved beside samples, and hold what the model should answer.
ANSWERS = re.compile(r"(labels?|targets?|outputs?|y)([_-]?\d+)?", re.IGNORECASE)
ANSWER_FOLDERS = ("labels", "targets", "outputs")
_PEEK_BYTES = 1 << 16


def data_files(source: Path) -> list[Path]:
    """Every file of a source that may hold samples, in order. Beside arrays, text is notes."""
    if not source.is_dir():
        return [source]
    files = all_files(source)
    has_arrays = any(suffix_of(x) in SUFFIXES and suffix_of(x) not in JSON_SUFFIXES for x in files)
    suffixes = SUFFIXES if has_arrays else (*JSON_SUFFIXES, *TEXT_SUFFIXES)
    return [path for path in files if suffix_of(path) in (*suffixes, *AUDIO_SUFFIXES)]


def all_files(folder: Path) -> list[Path]:
    return list(_walk(folder, set()))


def is_answer(path: Path) -> bool:
    """By a file's path inside its source."""
    in_answers = any(part.lower() in ANSWER_FOLDERS for part in path.parent.parts)
    return in_answers or bool(ANSWERS.fullmatch(path.stem))


def may_hold_samples(path: Path, inputs: Sequence[Input]) -> bool:
    if suffix_of(path) not in JSON_SUFFIXES:
        return suffix_of(path) in SUFFIXES
    with suppress(OSError), path.open("rb") as raw, as_text(raw, "replace") as file:
        start = file.read(_PEEK_BYTES)
        return any(f'"{spec.name}"' in start for spec in inputs)
    return False


def entries(folder: Path, visited: set[Path]) -> tuple[list[Path], list[Path]]:
    """A folder's files and subfolders in natural order, without hidden ones or loops of links."""
    with reading(folder):
        if folder.resolve() in visited:
            return [], []
        visited.add(folder.resolve())
        names = sorted(os.listdir(folder), key=_natural)  # noqa: PTH208
        paths = [folder / x for x in names if not x.startswith(".") and x not in _SYSTEM_FOLDERS]
        # A broken link counts as a file, so that a missing sample is reported.
        files = [path for path in paths if path.is_file() or not path.exists()]
        return files, [path for path in paths if path.is_dir()]


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    files, folders = entries(folder, visited)
    yield from files
    for child in folders:
        yield from _walk(child, visited)


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10."""
    parts = re.split(r"([0-9]+)", name.lower())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name
