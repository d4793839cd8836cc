"""The files of a folder that may hold samples, and that were not read."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from lpconvert.samples.discover import (
    JSON_SUFFIXES,
    PICKLE_SUFFIXES,
    SUFFIXES,
    all_files,
    is_answer,
)
from lpconvert.samples.inputs import Input

# Data that lpconvert cannot read, which is often the source of the samples beside it.
_FOREIGN_SUFFIXES = (
    *PICKLE_SUFFIXES,
    *(".avif", ".dcm", ".gif", ".heic", ".pgm", ".ppm", ".tif", ".tiff"),
    *(".flac", ".mp3", ".ogg", ".wav"),
    *(".bin", ".csv", ".h5", ".hdf5", ".mat", ".parquet", ".raw", ".tfrecord"),
)
_PEEK_BYTES = 1 << 16


def passed_over(folder: Path, read: Collection[Path], inputs: Sequence[Input]) -> list[Path]:
    """Without answers, notes, and the previews and sources that are named as a sample is."""
    stems = {path.with_suffix("") for path in read}
    unread = [
        path
        for path in all_files(folder)
        if path.with_suffix("") not in stems and not is_answer(path.relative_to(folder))
    ]
    foreign = [path for path in unread if path.suffix.lower() in _FOREIGN_SUFFIXES]
    readable = [path for path in unread if may_hold_samples(path, inputs)]
    return readable + foreign if len(foreign) > len(read) else readable


def passed_over_note(folder: Path, read: Collection[Path], unread: Collection[Path]) -> str:
    return (
        f"In {folder}, samples were read from {_listed(folder, read)}, and not from "
        f"{_listed(folder, unread)}. If that is wrong, give the samples a folder of their own."
    )


def may_hold_samples(path: Path, inputs: Sequence[Input]) -> bool:
    if path.suffix.lower() not in JSON_SUFFIXES:
        return path.suffix.lower() in SUFFIXES
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_PEEK_BYTES)
        return any(f'"{spec.name}"'.encode() in start for spec in inputs)
    return False


def _listed(folder: Path, paths: Collection[Path], most: int = 3) -> str:
    names = ", ".join(str(path.relative_to(folder)) for path in list(paths)[:most])
    return f"{names} and {len(paths) - most:,} more" if len(paths) > most else names
