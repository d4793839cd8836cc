"""What a report says of the files that samples came from."""

from collections.abc import Mapping

from lpconvert.results import SamplesRead
from lpconvert.wording import counted

_KINDS_SHOWN = 4


def source_lines(sources: Mapping[str, SamplesRead]) -> list[str]:
    """Nothing, for arrays that were all read."""
    lines = [_files(x) for x in sources.values() if x.passed_over or x.preparation]
    lines += [_preparation(x) for x in sources.values() if x.preparation]
    return list(dict.fromkeys(lines))


def _files(source: SamplesRead) -> str:
    text = (
        f"{source.path}: {counted(source.samples, 'sample')} from {counted(source.files, 'file')}"
    )
    if not (kinds := [f"{n:,} {x or 'other'}" for x, n in source.passed_over.items()]):
        return text
    kinds[_KINDS_SHOWN:] = ["..."] * (len(kinds) > _KINDS_SHOWN)
    total = counted(sum(source.passed_over.values()), "file")
    return f"{text}; {total} passed over ({', '.join(kinds)})"


def _preparation(source: SamplesRead) -> str:
    config = source.preprocessor_config
    return f"{source.preparation}" + f", using {config}" * bool(config)
