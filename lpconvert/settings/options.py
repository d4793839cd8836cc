"""Every option, declared once for the command line, the YAML files and the Python API.

Options come in groups, so that a stage can be given only those that it reads. This module loads
neither onnx nor numpy, so that `--help` is quick.
"""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from lpconvert.errors import ConfigError, suggestion
from lpconvert.settings import option_types as types
from lpconvert.settings.effort import EFFORTS
from lpconvert.settings.option_types import FILE, FLAG, OptionType, choice, number

Group = TypeVar("Group")

# A wheel holds the presets and targets inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
TARGETS = tuple(sorted(path.stem for path in CONFIGS.glob("targets/*.yaml")))
METHODS = ("auto", "minmax", "percentile", "entropy", "mse")

HALF = ("fp16", "bf16")
LOWERING = (*HALF, "quantize")
CONVERTING = (*LOWERING, "fuse")
GATING = (*CONVERTING, "compare")
RUNNING = (*GATING, "calibrate")
CALIBRATING = ("quantize", "calibrate")
_SAMPLED = (*CONVERTING, "calibrate")
_TARGETED = (*LOWERING, "calibrate")


def _option(
    default: Any, kind: OptionType, commands: tuple[str, ...], group: str, text: str
) -> Any:
    """A flag that defaults to true is switched off as `--no-NAME`. With None it has both forms."""
    metadata = {"kind": kind, "commands": commands, "group": group, "help": text}
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class SampleSources:
    calib: Any = _option(None, types.DATA, _SAMPLED, "Samples",
        "Samples that decisions may use.")
    eval: Any = _option(None, types.DATA, GATING, "Samples",
        "Samples used only for the verdict.")
    loader: Any = _option(None, types.FUNCTION, RUNNING, "Samples",
        "A function that yields feeds, in place of --calib (in compare, of --eval).")


@dataclass(frozen=True)
class SampleOptions:
    state: tuple[tuple[str, str], ...] = _option((), types.PAIRS, RUNNING, "Samples",
        "Treat samples as a stream, and feed OUTPUT into INPUT at the next step. Takes globs.")
    tokenizer: Path | None = _option(None, types.TOKENIZER, RUNNING, "Samples",
        "The tokenizer.json for text samples. Default: beside the model, or in the folder above.")
    max_length: int | None = _option(None, number(1, whole=True), RUNNING, "Samples",
        "Cut text to this many tokens, and audio to this many points: with --state, for each step.")
    batch_size: int | None = _option(None, number(1, whole=True), RUNNING, "Samples",
        "Split stacked arrays into batches of this size.")
    image_size: tuple[int, int] | None = _option(None, types.IMAGE_SIZE, RUNNING, "Samples",
        "Resize images to this size.")
    image_fit: str | None = _option(None, choice("stretch", "crop", "letterbox"), RUNNING,
        "Samples", "How an image of another shape gets to that size: crop for a classifier, "
        "letterbox for a detector. Default: as preprocessor_config.json says, else stretch.")
    image_mean: tuple[float, ...] = _option((), types.NUMBERS, RUNNING, "Samples",
        "Subtract from images: one value, or one per channel. On a scale of 0..1, or of 0..255 "
        "if any mean or standard deviation is above 1.")
    image_std: tuple[float, ...] = _option((), types.NUMBERS, RUNNING, "Samples",
        "Then divide by this.")
    image_channels: str | None = _option(None, choice("rgb", "bgr", "grey"), RUNNING, "Samples",
        "The channel order that the model expects.")
    image_layout: str | None = _option(None, choice("nchw", "nhwc"), RUNNING, "Samples",
        "The axis order that the model expects.")
    sample_rate: int | None = _option(None, number(1, whole=True), RUNNING, "Samples",
        "Resample WAV and FLAC files to this rate, in Hz. Default: preprocessor_config.json's.")


@dataclass(frozen=True)
class BudgetOptions:
    min_sqnr: float | None = _option(None, number(), GATING, "Budget",
        "Least SQNR in dB. With no budget given: 40 for fp16, 25 for bf16 and 8 bits, 15 for int4.")
    min_cosine: float | None = _option(None, number(-1, 1), GATING, "Budget",
        "Least cosine similarity.")
    min_top1: float | None = _option(None, number(0, 1), GATING, "Budget",
        "Least share of predictions, labels and chosen rows that stay the same.")
    max_kl: float | None = _option(None, number(0), GATING, "Budget",
        "Largest mean KL divergence of a language model's next token. With no budget given: "
        "0.1 for int4, else 0.02.")
    atol: float | None = _option(None, number(0), GATING, "Budget",
        "Every error must be within atol + rtol * |fp32 value|.")
    rtol: float | None = _option(None, number(0), GATING, "Budget",
        "See --atol.")
    metric: Any = _option(None, types.FUNCTION, GATING, "Budget",
        "Your own f(reference_outputs, converted_outputs, feeds); higher is better.")
    min_metric: float | None = _option(None, number(), GATING, "Budget",
        "Least value of --metric.")
    max_size: float | None = _option(None, number(0), GATING, "Budget",
        "Largest size, as a share of the input's.")
    mask: str | None = _option(None, types.INPUT, GATING, "Budget",
        "Leave positions where this input is zero out of the metrics.")
    gate_outputs: tuple[str, ...] = _option((), types.GLOBS, GATING, "Budget",
        "Only these outputs must hold the budget. The others are reported.")
    audio_output: tuple[str, ...] = _option((), types.OUTPUTS, GATING, "Budget",
        "This output is a waveform: judge it by its magnitude spectrogram.")


@dataclass(frozen=True)
class DecisionOptions:
    config: str | Path | None = _option(None, types.CONFIG, RUNNING, "Decisions",
        "A preset or a YAML file. Flags beat the file.")
    target: str | None = _option(None, choice(*TARGETS), RUNNING, "Decisions",
        "The runtime you deploy on. Default: cuda for 16 bits, tensorrt for fp8, else cpu. In "
        "compare, tensorrt adds its check, and the others change nothing.")
    runtime_ops: bool | None = _option(None, FLAG, _SAMPLED, "Decisions",
        "Write ONNX Runtime's own fused ops where the target runs them faster. Transformers gain "
        "most. Default: only for int8 on cpu, and int4 on cpu or cuda.")
    keep_io_types: bool = _option(True, FLAG, HALF, "Decisions",
        "Make inputs and outputs 16-bit too.")
    keep_cache_types: bool = _option(True, FLAG, LOWERING, "Decisions",
        "Make a decoder's key-value cache 16-bit, where its arithmetic is.")
    fuse: bool = _option(True, FLAG, _TARGETED, "Decisions",
        "Skip fusion.")
    search: bool = _option(True, FLAG, LOWERING, "Decisions",
        "Skip the search for nodes to keep in float.")
    effort: str = _option("normal", choice(*EFFORTS), LOWERING, "Decisions",
        "How many samples and trials the fitting and the search may use.")
    plan: Path | None = _option(None, FILE, LOWERING, "Decisions",
        "Replay the decisions in this file.")
    seed: int = _option(0, number(0, whole=True), RUNNING, "Decisions",
        "Seeds probes and the choice of held-out samples.")


@dataclass(frozen=True)
class Overrides:
    exclude_ops: tuple[str, ...] = _option((), types.OPS, LOWERING, "Decisions",
        "Keep these op types in fp32.")
    exclude_nodes: tuple[str, ...] = _option((), types.GLOBS, LOWERING, "Decisions",
        "Keep these nodes in fp32.")
    include_ops: tuple[str, ...] = _option((), types.OPS, LOWERING, "Decisions",
        "Lower these op types wherever the target can.")
    include_nodes: tuple[str, ...] = _option((), types.GLOBS, LOWERING, "Decisions",
        "Lower these nodes wherever the target can.")


@dataclass(frozen=True)
class QuantizationOptions:
    format: str = _option("int8", choice("int8", "fp8", "int4"), ("quantize",), "Quantization",
        "fp8 is E4M3, for matrix products. int4 stores weights in blocks, each with its own scale.")
    block_size: int | None = _option(None, types.BLOCK_SIZE, ("quantize",), "Quantization",
        "How many weights share a scale. Default: 32, and for tensorrt 64.")
    method: str = _option("auto", choice(*METHODS), CALIBRATING, "Quantization",
        "How activation ranges are chosen. auto picks for each tensor.")
    percentile: float = _option(99.999, number(50, 100), CALIBRATING, "Quantization",
        "The share of values that --method percentile covers.")
    scales: Path | None = _option(None, FILE, ("quantize",), "Quantization",
        "Reuse the ranges that calibrate wrote.")
    dynamic: bool = _option(False, FLAG, ("quantize",), "Quantization",
        "Find activation scales at run time, in the layers where that is faster. Needs no samples.")
    weights_only: bool = _option(False, FLAG, ("quantize",), "Quantization",
        "Store weights in int8 and keep float arithmetic. Needs no samples.")
    reduce_range: bool = _option(False, FLAG, CALIBRATING, "Quantization",
        "Use 7-bit weights, for processors without VNNI.")
    ignore_speed: bool = _option(False, FLAG, ("quantize",), "Quantization",
        "Quantize even ops that the target runs slower in int8.")


@dataclass(frozen=True)
class OutputOptions:
    output: Path | str | None = _option(None, types.OUTPUT, _SAMPLED, "Output",
        "The file or folder/ that the result goes to. Default: beside the input.")
    report: tuple[Path, ...] = _option((), types.REPORTS, (*GATING, "inspect"), "Output",
        "Also write a .json, .md, .html, .csv or .xml (JUnit) report.")
    save_plan: Path | None = _option(None, FILE, LOWERING, "Output",
        "Write the decisions to this file, for review and --plan.")
    external_data: bool = _option(False, FLAG, CONVERTING, "Output",
        "Put the weights in a file of their own.")
    keep_failed: bool = _option(False, FLAG, CONVERTING, "Output",
        "Write a model that missed its budget as *.failed.onnx.")
    dry_run: bool = _option(False, FLAG, _SAMPLED, "Output",
        "Write nothing.")


@dataclass(frozen=True)
class RunOptions:
    verify: bool = _option(True, FLAG, CONVERTING, "Running",
        "Never run the model.")
    engine: bool = _option(True, FLAG, GATING, "Running",
        "For tensorrt: do not build the result into an engine to check it.")
    provider: str = _option("cpu", choice("cpu", "cuda"), RUNNING, "Running",
        "Where lpconvert itself runs models.")
    custom_ops: tuple[Path, ...] = _option((), types.LIBRARIES, RUNNING, "Running",
        "Load this ONNX Runtime custom op library.")
    jobs: int = _option(1, number(1, whole=True), _TARGETED, "Running",
        "Calibrate and search in this many processes.")
    scheduler: str | None = _option(None, types.ADDRESS, _TARGETED, "Running",
        "Calibrate and search on this Dask cluster.")


@dataclass(frozen=True)
class Settings(
    RunOptions, OutputOptions, QuantizationOptions, Overrides, DecisionOptions, BudgetOptions,
    SampleOptions, SampleSources,
):
    """Every validated option. `--help` lists the last group first."""

    def only(self, group: type[Group]) -> Group:
        return group(**{x.name: getattr(self, x.name) for x in fields(group)})  # type: ignore[arg-type]
# fmt: on


OPTIONS: dict[str, Field[Any]] = {option.name: option for option in fields(Settings)}
_NEGATIONS = {
    f"no_{name}": name
    for name, option in OPTIONS.items()
    if option.metadata["kind"] is FLAG and option.default is not False
}


def applies_to(name: str, command: str) -> bool:
    return command in OPTIONS[name].metadata["commands"]


def kind_of(name: str) -> OptionType:
    return OPTIONS[name].metadata["kind"]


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
            if file and kind_of(name) is types.DATA:  # only Python can give feeds
                FILE.parse(value, base)
            result = kind_of(name).parse(value, base)
        except ValueError as expected:
            label = f"'{key}'" if file else flag_of(name)
            raise ConfigError(f"{where}{label} must be {expected}, not {value!r}.") from None
        parsed[name] = not result if key in _NEGATIONS else result
    return parsed
