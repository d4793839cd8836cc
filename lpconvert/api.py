"""The Python API. Each function mirrors a command, and takes that command's options by name.

A missed budget is a result, not an error: look at `Report.passed`. Everything else that can go
wrong raises `LpconvertError`.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from lpconvert.commands.compare import compare, inspect
from lpconvert.commands.convert import convert
from lpconvert.commands.reference_model import locate
from lpconvert.commands.write_scales import write_scales
from lpconvert.jobs import DEFAULT_JOB_FILE, Flags, run_file
from lpconvert.results import Report, RunReport
from lpconvert.settings.options import Settings, parse_options
from lpconvert.settings.policy import resolve_policy

_File = str | os.PathLike[str]
_Feeds = Iterable[Mapping[str, Any]]


class Options(TypedDict, total=False):
    """The command line's options, with underscores. `--no-fuse` is `fuse=False`, and so on."""

    calib: _File | _Feeds
    eval: _File | _Feeds
    loader: str | Callable[[], _Feeds]
    state: Mapping[str, str] | Sequence[str]
    batch_size: int
    image_size: int | tuple[int, int]
    image_mean: float | Sequence[float]
    image_std: float | Sequence[float]
    image_channels: Literal["rgb", "bgr", "grey"]
    image_layout: Literal["nchw", "nhwc"]
    min_sqnr: float
    min_cosine: float
    min_top1: float
    atol: float
    rtol: float
    metric: str | Callable[..., float]
    min_metric: float
    max_size: float
    mask: str
    config: _File
    target: Literal["cuda", "cpu", "tensorrt", "generic"]
    exclude_ops: Sequence[str]
    exclude_nodes: Sequence[str]
    include_ops: Sequence[str]
    include_nodes: Sequence[str]
    keep_io_types: bool
    fuse: bool
    search: bool
    plan: _File
    seed: int
    method: Literal["auto", "minmax", "percentile", "entropy", "mse"]
    percentile: float
    scales: _File
    weights_only: bool
    reduce_range: bool
    ignore_speed: bool
    output: _File
    report: _File | Sequence[_File]
    save_plan: _File
    external_data: bool
    keep_failed: bool
    dry_run: bool
    verify: bool
    provider: Literal["cpu", "cuda"]
    custom_ops: _File | Sequence[_File]
    jobs: int
    scheduler: str


def to_fp16(model: _File | None = None, **options: Unpack[Options]) -> Report:
    """Convert to float16, as `lpconvert fp16` does."""
    return convert_model("fp16", model, options)


def to_bf16(model: _File | None = None, **options: Unpack[Options]) -> Report:
    """Convert to bfloat16, as `lpconvert bf16` does."""
    return convert_model("bf16", model, options)


def to_int8(model: _File | None = None, **options: Unpack[Options]) -> Report:
    """Calibrate and quantize, as `lpconvert quantize` does."""
    return convert_model("quantize", model, options)


def fuse_model(model: _File | None = None, **options: Unpack[Options]) -> Report:
    """Fuse linear layers and cells into recurrent ops, as `lpconvert fuse` does."""
    return convert_model("fuse", model, options)


def calibrate_model(model: _File | None = None, **options: Unpack[Options]) -> dict[str, Any]:
    """Write the scales file, as `lpconvert calibrate` does, and return its content."""
    return write_scales(locate(model), resolve_policy("calibrate", options)).content


def inspect_model(model: _File | None = None, *, report: _File | Sequence[_File] = ()) -> Report:
    """Count any model's nodes by precision, as `lpconvert inspect` does."""
    return inspect(locate(model), resolve_policy("inspect", {"report": report}))


def compare_models(original: _File, converted: _File, **options: Unpack[Options]) -> Report:
    """Measure and gate any pair of models, as `lpconvert compare` does."""
    return compare(Path(original), Path(converted), resolve_policy("compare", options))


def run_jobs(
    file: _File = DEFAULT_JOB_FILE,
    *,
    force: bool = False,
    plan: _File | None = None,
    save_plan: _File | None = None,
    report: _File | Sequence[_File] = (),
    dry_run: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
) -> RunReport:
    """Convert every model of a job file, as `lpconvert run` does. Plans are named by folder.

    One model's error is a result too: look at `RunReport.exit_code`.
    """
    given = {"plan": plan, "save_plan": save_plan, "report": report, "dry_run": dry_run}
    settings = Settings(**parse_options(given | {"jobs": jobs, "scheduler": scheduler}))
    return run_file(
        Path(file),
        Flags(settings.plan, settings.save_plan, settings.dry_run),
        force=force,
        workers=settings.jobs,
        scheduler=settings.scheduler,
        summaries=settings.report,
    )


def convert_model(command: str, model: _File | None, options: Mapping[str, Any]) -> Report:
    """Run fp16, bf16, quantize or fuse by name."""
    policy = resolve_policy(command, options)
    return convert(command, locate(model), policy)
