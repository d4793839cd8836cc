"""Finding the samples in a folder, however they are arranged."""

import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from lpconvert.errors import SampleError
from lpconvert.samples import polygraphy
from lpconvert.samples.formats import proto_name, read_arrays
from lpconvert.samples.images import IMAGE_SUFFIXES, ImageArray, image_recipe
from lpconvert.samples.inputs import Input
from lpconvert.samples.spool import Spool
from lpconvert.samples.stored import UNNAMED, Arrays, Record, reading
from lpconvert.settings.options import SampleOptions

_NAMED_SUFFIXES = (".npz", ".safetensors")
_BARE_SUFFIXES = (".npy", ".pb")
JSON_SUFFIXES = (".json", ".jsonl")
SUFFIXES = (*_NAMED_SUFFIXES, *_BARE_SUFFIXES, *JSON_SUFFIXES, *IMAGE_SUFFIXES)
TEXT_SUFFIXES = (".txt", ".csv")
PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_FORMATS = (
    ".npz, .npy, .safetensors, .pb, Polygraphy's .json, images, or text in .txt, .jsonl or .csv"
)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")
# Files that are saved beside samples, and hold what the model should answer.
_ANSWERS = re.compile(r"(labels?|targets?|outputs?|y)([_-]?\d+)?", re.IGNORECASE)
_ANSWER_FOLDERS = ("labels", "targets", "outputs")
_NUMBERED_INPUT = re.compile(r"input_(\d+)", re.IGNORECASE)


def data_files(source: Path) -> list[Path]:
    """Every file of a source that may hold samples, in order. Beside arrays, text is notes."""
    if not source.is_dir():
        return [source]
    files = all_files(source)
    has_arrays = any(_suffix(x) in SUFFIXES and _suffix(x) not in JSON_SUFFIXES for x in files)
    suffixes = SUFFIXES if has_arrays else (*JSON_SUFFIXES, *TEXT_SUFFIXES)
    return [path for path in files if _suffix(path) in suffixes]


def all_files(folder: Path) -> list[Path]:
    return list(_walk(folder, set()))


def is_answer(path: Path) -> bool:
    """By a file's path inside its source."""
    in_answers = any(part.lower() in _ANSWER_FOLDERS for part in path.parent.parts)
    return in_answers or bool(_ANSWERS.fullmatch(path.stem))


def is_image(record: Record) -> bool:
    return record.label.lower().endswith(IMAGE_SUFFIXES)


class Finder:
    """Turns files and folders into records for one model."""

    def __init__(
        self,
        inputs: Sequence[Input],
        state: Sequence[Input],
        options: SampleOptions,
        spool: Spool,
        strays: Collection[Path] = (),
    ) -> None:
        self._strays = strays
        self.read: dict[Path, None] = {}
        """The files that the records come from, in order."""
        self._all_inputs, self._options, self._spool = list(inputs), options, spool
        self._inputs = [spec for spec in inputs if spec.name not in {x.name for x in state}]
        self._needed = [spec for spec in self._inputs if not spec.is_optional]

    def records(self, source: Path) -> list[Record]:
        if not source.exists():
            raise SampleError(f"{source} does not exist.")
        if not source.is_dir() and not source.is_file():
            raise SampleError(f"{source} is not a regular file or a folder.")
        records = self._in_file(source) if source.is_file() else self._in_source_folder(source)
        if records:
            return records
        others = all_files(source) if source.is_dir() else []
        if any(_suffix(path) in PICKLE_SUFFIXES for path in others):
            raise SampleError(f"{source} holds pickles, which are never loaded. Use numpy.savez.")
        raise SampleError(f"{source} holds no samples. They can be {_FORMATS}.")

    def _in_source_folder(self, folder: Path) -> list[Record]:
        """Beside arrays, images are previews and plain JSON is notes."""
        if records := self._in_folder(folder, set()):
            return records
        files = self._without_strays(data_files(folder))
        for suffixes in (IMAGE_SUFFIXES, _NAMED_SUFFIXES, JSON_SUFFIXES):
            if chosen := [path for path in files if _suffix(path) in suffixes]:
                return [record for path in chosen for record in self._in_file(path)]
        return []

    def _in_folder(self, folder: Path, visited: set[Path]) -> list[Record]:
        files, folders = _entries(folder, visited)
        files = self._without_strays(files)
        if columns := self._onnx_test_data(files) or self._per_input(files, folders):
            return self._zipped(columns, folder)
        records = [record for path in self._sample_files(files) for record in self._in_file(path)]
        for child in folders:
            if child.name.lower() not in _ANSWER_FOLDERS:
                records += self._in_folder(child, visited)
        return records

    def _without_strays(self, files: list[Path]) -> list[Path]:
        return [path for path in files if path not in self._strays]

    def _sample_files(self, files: list[Path]) -> list[Path]:
        named = [
            path
            for path in files
            if _suffix(path) in _NAMED_SUFFIXES
            or (_suffix(path) in JSON_SUFFIXES and polygraphy.is_polygraphy(path))
        ]
        chosen = set(named)
        if len(self._needed) == 1 or not named:
            chosen.update(path for path in files if _suffix(path) in _BARE_SUFFIXES)
        return [path for path in files if path in chosen and not _ANSWERS.fullmatch(path.stem)]

    def _in_file(self, path: Path) -> list[Record]:
        suffix, stream = _suffix(path), str(path.parent)
        self.read[path] = None
        if suffix in JSON_SUFFIXES:
            return self._spool.add(polygraphy.read_feeds(path), str(path), stream)
        if suffix in PICKLE_SUFFIXES:
            raise SampleError(f"{path} is a pickle, which is never loaded. Use numpy.savez.")
        if suffix not in SUFFIXES:
            raise SampleError(f"{path} is not in a format for samples: {_FORMATS}.")
        if suffix in _NAMED_SUFFIXES:
            return [Record(str(path), functools.partial(read_arrays, path.absolute()), stream)]
        if len(self._needed) != 1:
            names = ", ".join(f"'{spec.name}'" for spec in self._needed)
            raise SampleError(
                f"{path} holds one array, but the model's inputs are {names or 'none'}. Use .npz "
                "files, or a file or subfolder for each input, named after it."
            )
        return [self._record({self._needed[0]: path}, str(path), stream)]

    def _record(self, paths: dict[Input, Path], label: str, stream: str) -> Record:
        absolute = {spec: path.absolute() for spec, path in paths.items()}
        return Record(label, functools.partial(_read_each, absolute, self._options), stream)

    def _onnx_test_data(self, files: list[Path]) -> dict[Input, list[Path]]:
        """ONNX's input_N.pb, which go by the names inside them, or else by position."""
        numbered = [
            (int(match[1]), path)
            for path in files
            if _suffix(path) == ".pb" and (match := _NUMBERED_INPUT.fullmatch(path.stem))
        ]
        by_name = {spec.name: spec for spec in self._all_inputs}
        columns: dict[Input, list[Path]] = {}
        for number, path in numbered:
            spec = by_name.get(proto_name(path))
            if spec is None and (number < len(by_name) or len(by_name) == 1):
                spec = self._all_inputs[min(number, len(by_name) - 1)]
            if spec is not None:
                columns.setdefault(spec, []).append(path)
        return columns

    def _per_input(self, files: list[Path], folders: list[Path]) -> dict[Input, list[Path]]:
        """The files of each input, if they or their subfolders are named after the inputs."""
        named = {_plain(spec.name): spec for spec in self._all_inputs}
        named |= {spec.name: spec for spec in self._all_inputs}
        bare = [path for path in files if _suffix(path) in _BARE_SUFFIXES]
        if len(self._all_inputs) == 1 and _is_in_a_series(self._all_inputs[0], bare + folders):
            return {}
        columns: dict[Input, list[Path]] = {}
        for path in bare:
            stem = path.stem
            spellings = stem, re.sub(r"[_.-]?\d+$", "", stem), re.sub(r"^\d+[_.-]", "", stem)
            names = (name for spelling in spellings for name in (spelling, _plain(spelling)))
            if spec := next((named[name] for name in names if name in named), None):
                columns.setdefault(spec, []).append(path)
        for folder in folders:
            if spec := named.get(folder.name) or named.get(_plain(folder.name)):
                inside = self._without_strays(data_files(folder))
                notes = (*JSON_SUFFIXES, *TEXT_SUFFIXES)
                inside = [path for path in inside if _suffix(path) not in notes]
                arrays = [path for path in inside if _suffix(path) not in IMAGE_SUFFIXES]
                if inside:
                    columns.setdefault(spec, []).extend(arrays or inside)
        has_whole_samples = any(_suffix(path) in _NAMED_SUFFIXES for path in files)
        return {} if has_whole_samples else columns

    def _zipped(self, columns: dict[Input, list[Path]], folder: Path) -> list[Record]:
        for spec in self._needed:
            if spec not in columns:
                raise SampleError(
                    f"{folder} has no file or subfolder for the input '{spec.name}', "
                    f"which expects {spec.describe()}."
                )
        self.read.update((path, None) for paths in columns.values() for path in paths)
        columns = {spec: paths for spec, paths in columns.items() if spec in self._inputs}
        longest = max(columns.values(), key=len, default=[])
        for spec, paths in columns.items():
            if len(paths) == 1 and spec.dims in ((), (1,)):
                paths *= len(longest)  # a setting, such as a sample rate
            elif len(longest) > 1:
                _check_paired(spec, paths, longest, columns, folder)
        # A folder with a single sample is a step of a stream, not a stream.
        stream = str(folder if len(longest) > 1 else folder.parent)
        records = []
        for row in zip(*columns.values(), strict=True):
            label = " + ".join([str(row[0]), *(os.path.relpath(x, row[0].parent) for x in row[1:])])
            records.append(self._record(dict(zip(columns, row, strict=True)), label, stream))
        return records


def _is_in_a_series(spec: Input, paths: list[Path]) -> bool:
    """Whether a name such as `input_1` matches one of several numbered samples by chance."""
    name = _plain(spec.name)
    series = re.compile(re.sub(r"\d+", r"\\d+", name))
    stems = (_plain(path.name if path.is_dir() else path.stem) for path in paths)
    return any(stem != name and series.fullmatch(stem) for stem in stems)


def _check_paired(
    spec: Input, paths: list[Path], longest: list[Path], columns: dict[Input, list[Path]], at: Path
) -> None:
    """Files pair up by their order, so their counts and their numbers must agree."""
    leader = next(other for other, column in columns.items() if column is longest)
    if len(paths) != len(longest):
        raise SampleError(
            f"{at} has {len(longest)} files for the input '{leader.name}', but {len(paths)} "
            f"for '{spec.name}'. Each sample needs one of each."
        )
    for path, partner in zip(paths, longest, strict=True):
        if _numbers(path, spec) != _numbers(partner, leader):
            raise SampleError(f"{path} does not pair with {partner}. Number them alike.")


def _numbers(path: Path, spec: Input) -> list[int]:
    return [int(x) for x in re.findall(r"\d+", _plain(path.stem).replace(_plain(spec.name), "", 1))]


def _read_each(paths: dict[Input, Path], options: SampleOptions) -> Arrays:
    arrays: Arrays = {}
    for spec, path in paths.items():
        if _suffix(path) in IMAGE_SUFFIXES:
            arrays[spec.name] = ImageArray(path, image_recipe(spec, options))
            continue
        found = read_arrays(path, spec.is_sequence)
        key = next((key for key in (spec.name, UNNAMED) if key in found), None)
        if key is None:
            raise SampleError(f"{path} has no array for the input '{spec.name}'.")
        arrays[spec.name] = found[key]
    return arrays


def _entries(folder: Path, visited: set[Path]) -> tuple[list[Path], list[Path]]:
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
    files, folders = _entries(folder, visited)
    yield from files
    for child in folders:
        yield from _walk(child, visited)


def _natural(name: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10."""
    parts = re.split(r"([0-9]+)", name.lower())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def _plain(name: str) -> str:
    """An input's name as a file's name can hold it: `input:0` is `input_0`."""
    return re.sub(r"\W", "_", name).strip("_").lower()


def _suffix(path: Path) -> str:
    return path.suffix.lower()
