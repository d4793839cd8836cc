"""How each type of option is read, from a flag, a YAML file or Python."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPORT_SUFFIXES = (".json", ".md", ".html", ".csv", ".xml")


@dataclass(frozen=True)
class OptionType:
    """How an option's value is read. `parse` takes the value and the folder it is relative to."""

    parse: Callable[[Any, Path], Any]
    metavar: str = ""
    choices: tuple[str, ...] = ()
    repeats: bool = False
    is_path: bool = False


def _flag(value: Any, _: Path) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _text(value: Any, _: Path) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("text")
    return str(value)


def _path(value: Any, base: Path) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise ValueError("a path")
    return base / os.path.expanduser(value)  # noqa: PTH111 (Path's own raises on `~typo`)


def _output(value: Any, base: Path) -> Path | str:
    """A final slash marks a folder that may not exist yet. `Path` would drop it."""
    path = _path(value, base)
    return f"{path}{os.sep}" if os.fspath(value).endswith(("/", os.sep)) else path


def _library(value: Any, base: Path) -> Path:
    """The system would look for a bare name in its own folders, and a worker in another."""
    return _path(value, base).absolute()


def _data(value: Any, base: Path) -> Any:
    """A path, or from Python any iterable of feeds."""
    is_feeds = not isinstance(value, str | os.PathLike) and hasattr(value, "__iter__")
    return value if is_feeds or callable(value) else _path(value, base)


def _function(value: Any, base: Path) -> Any:
    if callable(value):
        return value
    file, _, name = str(value).rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError("FILE.py:FUNC")
    return f"{_path(file, base)}:{name}"


def _config(value: Any, base: Path) -> str | Path:
    is_preset = (
        isinstance(value, str) and Path(value).stem == value and not (base / value).is_file()
    )
    return value if is_preset else _path(value, base)


def _report(value: Any, base: Path) -> Path:
    path = _path(value, base)
    if path.suffix.lower() not in REPORT_SUFFIXES:
        raise ValueError(f"a file name ending in {', '.join(REPORT_SUFFIXES)}")
    return path


def _pair(value: Any, _: Path) -> tuple[str, str]:
    parts = value.split("=", 1) if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or len(parts) != 2 or not all(parts):
        raise ValueError("INPUT=OUTPUT")
    return str(parts[0]), str(parts[1])


def number(low: float = -math.inf, high: float = math.inf, *, whole: bool = False) -> OptionType:
    expected = "a whole number" if whole else "a number"
    if low > -math.inf:
        expected += f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}"

    def parse(value: Any, _: Path) -> float:
        try:
            parsed = int(str(value)) if whole else float(str(value))
        except ValueError:
            raise ValueError(expected) from None
        if not (low <= parsed <= high and abs(parsed) < 1e300):
            raise ValueError(expected)
        return parsed

    return OptionType(parse, "N" if whole else "X")


def choice(*choices: str) -> OptionType:
    def parse(value: Any, _: Path) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return OptionType(parse, choices=choices)


def several(item: OptionType, *, commas: bool = False) -> OptionType:
    def parse(value: Any, base: Path) -> tuple[Any, ...]:
        if isinstance(value, Mapping):
            if item.parse is not _pair:
                raise ValueError("one value or a list")
            value = list(value.items())
        values = value if isinstance(value, list | tuple) else [value]
        if commas:
            values = [part.strip() for text in values for part in str(text).split(",")]
        return tuple(item.parse(one, base) for one in values)

    return OptionType(parse, item.metavar, repeats=True, is_path=item.is_path)


def _image_size(value: Any, base: Path) -> tuple[int, int]:
    text = value.lower().replace("x", ",") if isinstance(value, str) else value
    sizes = several(number(1, whole=True), commas=True).parse(text, base)
    if len(sizes) not in (1, 2):
        raise ValueError("HEIGHTxWIDTH")
    return sizes[0], sizes[-1]


def _block_size(value: Any, _: Path) -> int:
    if str(value) not in ("16", "32", "64", "128", "256"):
        raise ValueError("16, 32, 64, 128 or 256")
    return int(value)


FLAG = OptionType(_flag)
FILE = OptionType(_path, "FILE", is_path=True)
TOKENIZER = OptionType(_path, "PATH", is_path=True)
BLOCK_SIZE = OptionType(_block_size, "N")
DATA = OptionType(_data, "DATA", is_path=True)
FUNCTION = OptionType(_function, "FILE.py:FUNC")
OPS = several(OptionType(_text, "OPS"), commas=True)
GLOBS = several(OptionType(_text, "GLOB"))
OUTPUTS = several(OptionType(_text, "NAME"))
NUMBERS = several(number(), commas=True)
PAIRS = several(OptionType(_pair, "INPUT=OUTPUT"))
IMAGE_SIZE = OptionType(_image_size, "HxW")
CONFIG = OptionType(_config, "NAME_OR_FILE", is_path=True)
OUTPUT = OptionType(_output, "PATH", is_path=True)
REPORTS = several(OptionType(_report, "FILE", is_path=True))
LIBRARIES = several(OptionType(_library, "LIB", is_path=True))
INPUT, ADDRESS = OptionType(_text, "INPUT"), OptionType(_text, "ADDRESS")
