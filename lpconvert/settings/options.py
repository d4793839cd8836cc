"""Every option, declared once for the command line, the YAML files and the Python API.

This module loads neither onnx nor numpy, so that `--help` is quick.
"""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from lpconvert.errors import ConfigError, suggestion

HALF = ("fp16", "bf16")
LOWERING = (*HALF, "quantize")
CONVERTING = (*LOWERING, "fuse")
GATING = (*CONVERTING, "compare")
RUNNING = (*GATING, "calibrate")
CALIBRATING = ("quantize", "calibrate")

TARGETS = ("cuda", "cpu", "tensorrt", "generic")
METHODS = ("auto", "minmax", "percentile", "entropy", "mse")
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


def _number(low: float = -math.inf, high: float = math.inf, *, whole: bool = False) -> OptionType:
    expected = "a whole number" if whole else "a number"
    if low > -math.inf:
        expected += f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}"

    def parse(value: Any, _: Path) -> float:
        try:
            number = int(str(value)) if whole else float(str(value))
        except ValueError:
            raise ValueError(expected) from None
        if not (low <= number <= high and abs(number) < 1e300):
            raise ValueError(expected)
        return number

    return OptionType(parse, "N" if whole else "X")


def _choice(*choices: str) -> OptionType:
    def parse(value: Any, _: Path) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return OptionType(parse, choices=choices)


def _several(item: OptionType, *, commas: bool = False) -> OptionType:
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
    sizes = _several(_number(1, whole=True), commas=True).parse(text, base)
    if len(sizes) not in (1, 2):
        raise ValueError("HEIGHTxWIDTH")
    return sizes[0], sizes[-1]


_FLAG = OptionType(_flag)
_FILE = OptionType(_path, "FILE", is_path=True)
_DATA = OptionType(_data, "DATA", is_path=True)
_FUNCTION = OptionType(_function, "FILE.py:FUNC")
_OPS = _several(OptionType(_text, "OPS"), commas=True)
_GLOBS = _several(OptionType(_text, "GLOB"))
_NUMBERS = _several(_number(), commas=True)
_SAMPLED = (*CONVERTING, "calibrate")


def _option(
    default: Any, kind: OptionType, commands: tuple[str, ...], group: str, text: str
) -> Any:
    metadata = {"kind": kind, "commands": commands, "group": group, "help": text}
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class Settings:
    """Validated options. A flag that defaults to true is switched off as `--no-NAME`."""

    calib: Any = _option(None, _DATA, _SAMPLED, "Samples",
        "Samples that decisions may use.")
    eval: Any = _option(None, _DATA, GATING, "Samples",
        "Samples used only for the verdict.")
    loader: Any = _option(None, _FUNCTION, RUNNING, "Samples",
        "A function that yields feeds, in place of --calib (in compare, of --eval).")
    state: tuple[tuple[str, str], ...] = _option(
        (), _several(OptionType(_pair, "INPUT=OUTPUT")), RUNNING, "Samples",
        "Treat samples as a stream, and feed OUTPUT into INPUT at the next step.")
    batch_size: int | None = _option(None, _number(1, whole=True), RUNNING, "Samples",
        "Split stacked arrays into batches of this size.")
    image_size: tuple[int, int] | None = _option(
        None, OptionType(_image_size, "HxW"), RUNNING, "Samples",
        "Resize images to this size.")
    image_mean: tuple[float, ...] = _option((), _NUMBERS, RUNNING, "Samples",
        "Subtract from images: one value, or one per channel. On a scale of 0..1, or of 0..255 "
        "if any mean or standard deviation is above 1.")
    image_std: tuple[float, ...] = _option((), _NUMBERS, RUNNING, "Samples",
        "Then divide by this.")
    image_channels: Literal["rgb", "bgr", "grey"] | None = _option(
        None, _choice("rgb", "bgr", "grey"), RUNNING, "Samples",
        "The channel order that the model expects.")
    image_layout: Literal["nchw", "nhwc"] | None = _option(
        None, _choice("nchw", "nhwc"), RUNNING, "Samples",
        "The axis order that the model expects.")

    min_sqnr: float | None = _option(None, _number(), GATING, "Budget",
        "Least SQNR in dB. With no budget given: 40 for fp16, 25 for bf16 and int8.")
    min_cosine: float | None = _option(None, _number(-1, 1), GATING, "Budget",
        "Least cosine similarity.")
    min_top1: float | None = _option(None, _number(0, 1), GATING, "Budget",
        "Least share of predictions that keep their class.")
    atol: float | None = _option(None, _number(0), GATING, "Budget",
        "Every error must be within atol + rtol * |fp32 value|.")
    rtol: float | None = _option(None, _number(0), GATING, "Budget",
        "See --atol.")
    metric: Any = _option(None, _FUNCTION, GATING, "Budget",
        "Your own f(reference_outputs, converted_outputs, feeds); higher is better.")
    min_metric: float | None = _option(None, _number(), GATING, "Budget",
        "Least value of --metric.")
    max_size: float | None = _option(None, _number(0), GATING, "Budget",
        "Largest size, as a share of the input's.")
    mask: str | None = _option(None, OptionType(_text, "INPUT"), GATING, "Budget",
        "Leave positions where this input is zero out of the metrics.")

    config: str | Path | None = _option(
        None, OptionType(_config, "NAME_OR_FILE", is_path=True), RUNNING, "Decisions",
        "A preset or a YAML file. Flags beat the file.")
    target: str | None = _option(None, _choice(*TARGETS), (*LOWERING, "calibrate"), "Decisions",
        "The runtime you deploy on. Default: cuda for 16 bits, cpu for int8.")
    exclude_ops: tuple[str, ...] = _option((), _OPS, LOWERING, "Decisions",
        "Keep these op types in fp32.")
    exclude_nodes: tuple[str, ...] = _option((), _GLOBS, LOWERING, "Decisions",
        "Keep these nodes in fp32.")
    include_ops: tuple[str, ...] = _option((), _OPS, LOWERING, "Decisions",
        "Lower these op types wherever the target can.")
    include_nodes: tuple[str, ...] = _option((), _GLOBS, LOWERING, "Decisions",
        "Lower these nodes wherever the target can.")
    keep_io_types: bool = _option(True, _FLAG, HALF, "Decisions",
        "Make inputs and outputs 16-bit too.")
    fuse: bool = _option(True, _FLAG, (*LOWERING, "calibrate"), "Decisions",
        "Skip fusion.")
    search: bool = _option(True, _FLAG, LOWERING, "Decisions",
        "Skip the search for nodes to keep in float.")
    plan: Path | None = _option(None, _FILE, LOWERING, "Decisions",
        "Replay the decisions in this file.")
    seed: int = _option(0, _number(0, whole=True), RUNNING, "Decisions",
        "Seeds probes and the choice of held-out samples.")

    method: str = _option("auto", _choice(*METHODS), CALIBRATING, "Quantization",
        "How activation ranges are chosen. auto picks for each tensor.")
    percentile: float = _option(99.999, _number(50, 100), CALIBRATING, "Quantization",
        "The share of values that --method percentile covers.")
    scales: Path | None = _option(None, _FILE, ("quantize",), "Quantization",
        "Reuse the ranges that calibrate wrote.")
    weights_only: bool = _option(False, _FLAG, ("quantize",), "Quantization",
        "Store weights in int8 and keep float arithmetic. Needs no samples.")
    reduce_range: bool = _option(False, _FLAG, CALIBRATING, "Quantization",
        "Use 7-bit weights, for processors without VNNI.")
    ignore_speed: bool = _option(False, _FLAG, ("quantize",), "Quantization",
        "Quantize even ops that the target runs slower in int8.")

    output: Path | str | None = _option(
        None, OptionType(_output, "PATH", is_path=True), _SAMPLED, "Output",
        "The file or folder/ that the result goes to. Default: beside the input.")
    report: tuple[Path, ...] = _option(
        (), _several(OptionType(_report, "FILE", is_path=True)), (*GATING, "inspect"), "Output",
        "Also write a .json, .md, .html, .csv or .xml (JUnit) report.")
    save_plan: Path | None = _option(None, _FILE, LOWERING, "Output",
        "Write the decisions to this file, for review and --plan.")
    external_data: bool = _option(False, _FLAG, CONVERTING, "Output",
        "Put the weights in a file of their own.")
    keep_failed: bool = _option(False, _FLAG, CONVERTING, "Output",
        "Write a model that missed its budget as *.failed.onnx.")
    dry_run: bool = _option(False, _FLAG, _SAMPLED, "Output",
        "Write nothing.")

    verify: bool = _option(True, _FLAG, CONVERTING, "Running",
        "Never run the model.")
    provider: str = _option("cpu", _choice("cpu", "cuda"), RUNNING, "Running",
        "Where lpconvert itself runs models.")
    custom_ops: tuple[Path, ...] = _option(
        (), _several(OptionType(_library, "LIB", is_path=True)), RUNNING, "Running",
        "Load this ONNX Runtime custom op library.")
    jobs: int = _option(1, _number(1, whole=True), (*LOWERING, "calibrate"), "Running",
        "Calibrate and search in this many processes.")
    scheduler: str | None = _option(
        None, OptionType(_text, "ADDRESS"), (*LOWERING, "calibrate"), "Running",
        "Calibrate and search on this Dask cluster.")
# fmt: on


OPTIONS: dict[str, Field[Any]] = {option.name: option for option in fields(Settings)}
_NEGATIONS = {f"no_{name}": name for name, option in OPTIONS.items() if option.default is True}


def applies_to(name: str, command: str) -> bool:
    return command in OPTIONS[name].metadata["commands"]


def flag_of(name: str) -> str:
    return f"--{'no-' if OPTIONS[name].default is True else ''}{name.replace('_', '-')}"


def option_name(key: str) -> str:
    """The option that a key sets: `no_fuse` sets `fuse`."""
    return _NEGATIONS.get(key, key)


def parse_options(
    given: Mapping[Any, Any],
    file: Path | None = None,
    other_keys: tuple[str, ...] = (),
    section: str = "",
) -> dict[str, Any]:
    """Validate options from a YAML file, whose paths are relative to it, or from the caller.

    `other_keys` belong to the file's format, and are left out of the result. `section` tells
    messages where in the file the options stand.
    """
    where, base = (f"{file}: ", file.parent) if file else ("", Path())
    where += f"{section}: " if section else ""
    parsed: dict[str, Any] = {}
    for key, value in given.items():
        if key in other_keys:
            continue
        name = option_name(key)
        if name not in OPTIONS:
            hint = suggestion(str(key), [*OPTIONS, *_NEGATIONS, *other_keys])
            raise ConfigError(f"{where}unknown {'key' if file else 'option'} '{key}'.{hint}")
        if value is None:
            continue
        if name in parsed:
            raise ConfigError(f"{where}give either '{name}' or 'no_{name}', not both.")
        try:
            if file and OPTIONS[name].metadata["kind"] is _DATA:
                _path(value, base)
            result = OPTIONS[name].metadata["kind"].parse(value, base)
        except ValueError as expected:
            label = f"'{key}'" if file else flag_of(name)
            raise ConfigError(f"{where}{label} must be {expected}, not {value!r}.") from None
        parsed[name] = not result if key in _NEGATIONS else result
    return parsed
