"""The files of a folder that may hold samples, and that were not read."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from lpconvert.samples.file_kinds import AUDIO_SUFFIXES, FOREIGN_SUFFIXES, loader_advice, suffix_of
from lpconvert.samples.folders import all_files, is_answer, may_hold_samples
from lpconvert.samples.inputs import Input
from lpconvert.samples.waveform_inputs import takes_waveform

# A few of these beside samples are an index, or the model's weights.
_OFTEN_NOTES = (".bin", ".csv", ".tsv")


def passed_over(folder: Path, read: Collection[Path], inputs: Sequence[Input]) -> list[Path]:
    """Without answers, notes, and the previews and sources that are named as a sample is."""
    stems = {path.with_suffix("") for path in read}
    unread = [
        path
        for path in all_files(folder)
        if path.with_suffix("") not in stems and not is_answer(path.relative_to(folder))
    ]
    foreign = [path for path in unread if suffix_of(path) in FOREIGN_SUFFIXES]
    if len(foreign) <= len(read):
        foreign = [path for path in foreign if suffix_of(path) not in _OFTEN_NOTES]
    if any(suffix_of(path) in AUDIO_SUFFIXES for path in read):  # the rest of them are empty
        foreign = [path for path in foreign if suffix_of(path) not in AUDIO_SUFFIXES]
    return [path for path in unread if may_hold_samples(path, inputs)] + foreign


def passed_over_note(
    folder: Path, read: Collection[Path], unread: Collection[Path], inputs: Sequence[Input]
) -> str:
    readable = AUDIO_SUFFIXES if takes_waveform(inputs) else ()
    foreign = [x for x in unread if suffix_of(x) in FOREIGN_SUFFIXES - set(readable)]
    fix = " If that is wrong, give the samples a folder of their own." * (
        len(foreign) < len(unread)
    )
    return (
        f"In {folder}, samples were read from {_listed(folder, read)}, and not from "
        f"{_listed(folder, unread)}.{fix}{loader_advice(foreign)}"
    )


def unread_by_suffix(source: Path, read: Collection[Path]) -> dict[str, int]:
    """Every file of a folder that was not read, whatever it holds. The commonest come first."""
    unread = set(all_files(source)).difference(read) if source.is_dir() else ()
    return dict(Counter(sorted(map(suffix_of, unread))).most_common())


def _listed(folder: Path, paths: Collection[Path], most: int = 3) -> str:
    names = ", ".join(str(path.relative_to(folder)) for path in list(paths)[:most])
    return f"{names} and {len(paths) - most:,} more" if len(paths) > most else names
