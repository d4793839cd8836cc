"""The kinds of file that hold samples, and what to do with those that are not read."""

from collections.abc import Iterable
from pathlib import Path

NAMED_SUFFIXES = (".npz", ".safetensors")
BARE_SUFFIXES = (".npy", ".pb")
JSON_SUFFIXES = (".json", ".jsonl")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
SUFFIXES = (*NAMED_SUFFIXES, *BARE_SUFFIXES, *JSON_SUFFIXES, *IMAGE_SUFFIXES)
AUDIO_SUFFIXES = (".wav", ".flac")
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
FORMATS = (
    ".npz, .npy, .safetensors, .pb, Polygraphy's .json, images, .wav, .flac, or text in .txt, "
    ".jsonl, .csv or .tsv"
)

_OR_ELSE = {
    "convert them to PNG": (
        *(".avif", ".dcm", ".dng", ".exr", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jxl"),
        *(".pgm", ".ppm", ".tif", ".tiff"),
    ),
    "convert them to WAV or FLAC": (
        *(".aac", ".aif", ".aiff", ".amr", ".au", ".m4a", ".mp3", ".oga", ".ogg", ".opus"),
        *(".pcm", ".sph", ".wma"),
    ),
    "save their frames as images": (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".webm"),
    "unpack them": (".7z", ".gz", ".tar", ".tgz", ".zip"),
    "save their arrays with numpy.savez": (
        *PICKLE_SUFFIXES,
        *AUDIO_SUFFIXES,  # for a model that takes no waveform
        *(".arrow", ".bin", ".csv", ".feather", ".h5", ".hdf5", ".mat", ".nii", ".parquet"),
        *(".raw", ".tfrecord", ".tsv", ".xls", ".xlsx"),
    ),
}
FOREIGN_SUFFIXES = frozenset(suffix for suffixes in _OR_ELSE.values() for suffix in suffixes)
"""Data that only a loader can turn into samples."""


def suffix_of(path: Path) -> str:
    return path.suffix.lower()


def loader_advice(files: Iterable[Path]) -> str:
    """A sentence, after a space, for each foreign kind among them."""
    found = set(map(suffix_of, files))
    return "".join(
        f" Read {' and '.join(kinds)} files with --loader, or {or_else}."
        for or_else, suffixes in _OR_ELSE.items()
        if (kinds := sorted(found.intersection(suffixes)))
    )
