"""Finding the samples in a folder, however they are arranged."""

import functools
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from lpconvert.errors import SampleError
from lpconvert.samples import polygraphy
from lpconvert.samples.audio import AudioFeeds
from lpconvert.samples.file_kinds import (
    AUDIO_SUFFIXES,
    BARE_SUFFIXES,
    FORMATS,
    IMAGE_SUFFIXES,
    JSON_SUFFIXES,
    NAMED_SUFFIXES,
    PICKLE_SUFFIXES,
    SUFFIXES,
    TEXT_SUFFIXES,
    loader_advice,
    suffix_of,
)
from lpconvert.samples.folders import (
    ANSWER_FOLDERS,
    ANSWERS,
    all_files,
    data_files,
    entries,
    is_answer,
    may_hold_samples,
)
from lpconvert.samples.formats import proto_name, read_arrays
from lpconvert.samples.image_recipe import ImageRecipe, image_recipe
from lpconvert.samples.images import ImageArray, PixelMask
from lpconvert.samples.inputs import Input
from lpconvert.samples.spool import Spool
from lpconvert.samples.stored import UNNAMED, Arrays, Record
from lpconvert.samples.waveform_inputs import takes_waveform, waveform_inputs
from lpconvert.settings.options import SampleOptions
from lpconvert.wording import counted

_NUMBERED_INPUT = re.compile(r"input_(\d+)", re.IGNORECASE)
_PIXEL_MASK = "pixel_mask"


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
        config: Path | None,
        strays: Collection[Path] = (),
    ) -> None:
        self._config, self._strays, self._is_stream = config, strays, bool(state)
        self.recipes: dict[Input, ImageRecipe] = {}
        """For the inputs that images feed."""
        self.audio: AudioFeeds | None = None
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
        advice = loader_advice(x for x in others if suffix_of(x) not in AUDIO_SUFFIXES)
        if any(suffix_of(path) in PICKLE_SUFFIXES for path in others):
            raise SampleError(f"{source} holds pickles, which are never loaded.{advice}")
        if advice:
            raise SampleError(f"{source} holds no samples in a format that is read.{advice}")
        raise SampleError(f"{source} holds no samples. They can be {FORMATS}.")

    def _in_source_folder(self, folder: Path) -> list[Record]:
        """Beside arrays, images are previews and plain JSON is notes."""
        if records := self._in_folder(folder, set()):
            return records
        files = self._without_strays(data_files(folder))
        audio = [x for x in files if suffix_of(x) in AUDIO_SUFFIXES]
        audio = [x for x in audio if not is_answer(x.relative_to(folder))] or audio
        if audio:  # beside it, JSON without feeds is an index, and a picture may be a cover
            files = [path for path in files if may_hold_samples(path, self._inputs)]
            if takes_waveform(self._inputs):
                files = [path for path in files if suffix_of(path) not in IMAGE_SUFFIXES]
        elif loader_advice(all_files(folder)) and not any(
            may_hold_samples(path, self._inputs) for path in files
        ):
            return []
        for suffixes in (IMAGE_SUFFIXES, NAMED_SUFFIXES, JSON_SUFFIXES):
            if chosen := [path for path in files if suffix_of(path) in suffixes]:
                return [record for path in chosen for record in self._in_file(path)]
        return self._of_audio(audio, folder) if audio else []

    def _of_audio(self, files: list[Path], source: Path) -> list[Record]:
        inputs = waveform_inputs(self._inputs)
        self.audio = AudioFeeds(inputs, self._options, self._config, is_stream=self._is_stream)
        records = self.audio.records(files, self._spool, source)
        self.read = dict.fromkeys(self.audio.read)
        return records

    def _in_folder(self, folder: Path, visited: set[Path]) -> list[Record]:
        files, folders = entries(folder, visited)
        files = self._without_strays(files)
        if columns := self._onnx_test_data(files) or self._per_input(files, folders):
            return self._zipped(columns, folder)
        records = [record for path in self._sample_files(files) for record in self._in_file(path)]
        for child in folders:
            if child.name.lower() not in ANSWER_FOLDERS:
                records += self._in_folder(child, visited)
        return records

    def _without_strays(self, files: list[Path]) -> list[Path]:
        return [path for path in files if path not in self._strays]

    def _sample_files(self, files: list[Path]) -> list[Path]:
        named = [
            path
            for path in files
            if suffix_of(path) in NAMED_SUFFIXES
            or (suffix_of(path) in JSON_SUFFIXES and polygraphy.is_polygraphy(path))
        ]
        chosen = set(named)
        if len(self._needed) == 1 or not named:
            chosen.update(path for path in files if suffix_of(path) in BARE_SUFFIXES)
        return [path for path in files if path in chosen and not ANSWERS.fullmatch(path.stem)]

    def _in_file(self, path: Path) -> list[Record]:
        suffix, stream = suffix_of(path), str(path.parent)
        self.read[path] = None
        if suffix in JSON_SUFFIXES:
            return self._spool.add(polygraphy.read_feeds(path), str(path), stream)
        if suffix in PICKLE_SUFFIXES:
            raise SampleError(f"{path} is a pickle, which is never loaded.{loader_advice([path])}")
        if suffix in AUDIO_SUFFIXES:
            return self._of_audio([path], path)
        if suffix not in SUFFIXES:
            advice = loader_advice([path]) or " Read other files with --loader."
            raise SampleError(f"{path} is not in a format for samples: {FORMATS}.{advice}")
        if suffix in NAMED_SUFFIXES:
            return [Record(str(path), functools.partial(read_arrays, path.absolute()), stream)]
        masks = [x for x in self._needed if x.name == _PIXEL_MASK and suffix in IMAGE_SUFFIXES]
        needed = [spec for spec in self._needed if spec not in masks]
        if len(needed) != 1:
            names = ", ".join(f"'{spec.name}'" for spec in self._needed)
            raise SampleError(
                f"{path} holds one array, but the model's inputs are {names or 'none'}. Use .npz "
                "files, a file or subfolder for each input, named after it, or --loader."
            )
        return [self._record({needed[0]: path}, str(path), stream, masks)]

    def _record(
        self, paths: dict[Input, Path], label: str, stream: str, masks: Sequence[Input] = ()
    ) -> Record:
        for spec, path in paths.items():
            if suffix_of(path) in IMAGE_SUFFIXES and spec not in self.recipes:
                self.recipes[spec] = image_recipe(spec, self._options, self._config)
        absolute = {spec: path.absolute() for spec, path in paths.items()}
        return Record(label, functools.partial(_read_each, absolute, self.recipes, masks), stream)

    def _onnx_test_data(self, files: list[Path]) -> dict[Input, list[Path]]:
        """ONNX's input_N.pb, which go by the names inside them, or else by position."""
        numbered = [
            (int(match[1]), path)
            for path in files
            if suffix_of(path) == ".pb" and (match := _NUMBERED_INPUT.fullmatch(path.stem))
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
        bare = [path for path in files if suffix_of(path) in BARE_SUFFIXES]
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
                others = (*JSON_SUFFIXES, *TEXT_SUFFIXES, *AUDIO_SUFFIXES)
                inside = [path for path in inside if suffix_of(path) not in others]
                arrays = [path for path in inside if suffix_of(path) not in IMAGE_SUFFIXES]
                if inside:
                    columns.setdefault(spec, []).extend(arrays or inside)
        has_whole_samples = any(suffix_of(path) in NAMED_SUFFIXES for path in files)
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
            f"{at} has {counted(len(longest), 'file')} for the input '{leader.name}', but "
            f"{len(paths)} for '{spec.name}'. Each sample needs one of each."
        )
    for path, partner in zip(paths, longest, strict=True):
        if _numbers(path, spec) != _numbers(partner, leader):
            raise SampleError(f"{path} does not pair with {partner}. Number them alike.")


def _numbers(path: Path, spec: Input) -> list[int]:
    return [int(x) for x in re.findall(r"\d+", _plain(path.stem).replace(_plain(spec.name), "", 1))]


def _read_each(
    paths: dict[Input, Path], recipes: dict[Input, ImageRecipe], masks: Sequence[Input]
) -> Arrays:
    arrays: Arrays = {}
    for spec, path in paths.items():
        if suffix_of(path) in IMAGE_SUFFIXES:
            arrays[spec.name] = image = ImageArray(path, recipes[spec])
            arrays |= {mask.name: PixelMask(image, mask) for mask in masks}
            continue
        found = read_arrays(path, spec.is_sequence)
        key = next((key for key in (spec.name, UNNAMED) if key in found), None)
        if key is None:
            raise SampleError(f"{path} has no array for the input '{spec.name}'.")
        arrays[spec.name] = found[key]
    return arrays


def _plain(name: str) -> str:
    """An input's name as a file's name can hold it: `input:0` is `input_0`."""
    return re.sub(r"\W", "_", name).strip("_").lower()
