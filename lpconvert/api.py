"""The Python API. Each function mirrors a command, and takes that command's options by name.

Names have underscores, and `--no-fuse` is `fuse=False`.
A missed budget is a result, not an error: look at `Report.passed`. Everything else that can go
wrong raises `LpconvertError`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lpconvert.commands.compare import compare, inspect
from lpconvert.commands.convert import convert
from lpconvert.commands.reference_model import locate
from lpconvert.commands.write_scales import write_scales
from lpconvert.jobs import DEFAULT_JOB_FILE, Flags, run_file
from lpconvert.results import Report, RunReport
from lpconvert.settings.config import resolve_config
from lpconvert.settings.options import Settings, parse_options

_File = str | os.PathLike[str]


def to_fp16(model: _File | None = None, **options: Any) -> Report:
    """Convert to float16, as `lpconvert fp16` does."""
    return convert_model("fp16", model, options)


def to_bf16(model: _File | None = None, **options: Any) -> Report:
    """Convert to bfloat16, as `lpconvert bf16` does."""
    return convert_model("bf16", model, options)


def to_int8(model: _File | None = None, **options: Any) -> Report:
    """Calibrate and quantize, as `lpconvert quantize` does."""
    return convert_model("quantize", model, {"format": "int8"} | options)


def to_fp8(model: _File | None = None, **options: Any) -> Report:
    """Quantize matrix products to E4M3, as `lpconvert quantize --format fp8` does."""
    return convert_model("quantize", model, {"format": "fp8"} | options)


def to_int4(model: _File | None = None, **options: Any) -> Report:
    """Store weights in blocks, as `lpconvert quantize --format int4` does."""
    return convert_model("quantize", model, {"format": "int4"} | options)


def fuse_model(model: _File | None = None, **options: Any) -> Report:
    """Fuse recurrent layers and transformers in fp32, as `lpconvert fuse` does."""
    return convert_model("fuse", model, options)


def calibrate_model(model: _File | None = None, **options: Any) -> dict[str, Any]:
    """Write the scales file, as `lpconvert calibrate` does, and return its content."""
    return write_scales(locate(model), resolve_config("calibrate", options)).content


def inspect_model(model: _File | None = None, *, report: _File | Sequence[_File] = ()) -> Report:
    """Count any model's nodes by precision, as `lpconvert inspect` does."""
    return inspect(locate(model), resolve_config("inspect", {"report": report}))


def compare_models(original: _File, converted: _File, **options: Any) -> Report:
    """Measure and gate any pair of models, as `lpconvert compare` does."""
    return compare(Path(original), Path(converted), resolve_config("compare", options))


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
    config = resolve_config(command, options)
    return convert(command, locate(model), config)
