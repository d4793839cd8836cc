"""The Python API. Each function mirrors a command, and takes that command's options by name.

Names have underscores, and `--no-fuse` is `fuse=False`.
A model is a path or an `onnx.ModelProto`, which is never changed, and needs `output=`.
A missed budget is a result, not an error: look at `Report.passed`. Everything else that can go
wrong raises `LpconvertError`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from lpconvert.deferred_imports import import_onnx_ir
from lpconvert.errors import ConfigError, ModelError
from lpconvert.results import Report, RunReport

if TYPE_CHECKING:
    from lpconvert.commands.write_scales import WrittenScales
    from lpconvert.model_io import ModelSource

# This comes before anything that uses onnx-ir. Each function then imports its own command alone.
import_onnx_ir()

_File = str | os.PathLike[str]
_Model = _File | onnx.ModelProto


def to_fp16(model: _Model | None = None, **options: Any) -> Report:
    """Convert to float16, as `lpconvert fp16` does."""
    return convert_model("fp16", model, options)


def to_bf16(model: _Model | None = None, **options: Any) -> Report:
    """Convert to bfloat16, as `lpconvert bf16` does."""
    return convert_model("bf16", model, options)


def to_int8(model: _Model | None = None, **options: Any) -> Report:
    """Calibrate and quantize, as `lpconvert quantize` does."""
    return convert_model("quantize", model, {"format": "int8"} | options)


def to_fp8(model: _Model | None = None, **options: Any) -> Report:
    """Quantize matrix products to E4M3, as `lpconvert quantize --format fp8` does."""
    return convert_model("quantize", model, {"format": "fp8"} | options)


def to_int4(model: _Model | None = None, **options: Any) -> Report:
    """Store weights in blocks, as `lpconvert quantize --format int4` does."""
    return convert_model("quantize", model, {"format": "int4"} | options)


def fuse_model(model: _Model | None = None, **options: Any) -> Report:
    """Fuse recurrent layers and transformers in fp32, as `lpconvert fuse` does."""
    return convert_model("fuse", model, options)


def calibrate_model(model: _Model | None = None, **options: Any) -> dict[str, Any]:
    """Write the scales file, as `lpconvert calibrate` does, and return its content."""
    return calibrate(model, options).content


def inspect_model(model: _Model | None = None, *, report: _File | Sequence[_File] = ()) -> Report:
    """Count any model's nodes by precision, as `lpconvert inspect` does."""
    from lpconvert.commands.inspect import inspect
    from lpconvert.settings.config import resolve_config

    return inspect(_locate(model), resolve_config("inspect", {"report": report}))


def compare_models(original: _Model, converted: _Model, **options: Any) -> Report:
    """Measure and gate any pair of models, as `lpconvert compare` does."""
    from lpconvert.commands.compare import compare
    from lpconvert.settings.config import resolve_config

    sources = (
        _source(original, "<original ModelProto>"),
        _source(converted, "<converted ModelProto>"),
    )
    return compare(*sources, resolve_config("compare", options))


def run_jobs(
    file: _File = "lpconvert.yaml",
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
    from lpconvert.jobs import Flags, run_file
    from lpconvert.settings.options import Settings, parse_options

    if not isinstance(file, str | os.PathLike):
        raise ConfigError(f"run_jobs takes the path of a job file, not {_kind_of(file)}.")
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


def convert_model(command: str, model: _Model | None, options: Mapping[str, Any]) -> Report:
    """Run fp16, bf16, quantize or fuse by name."""
    from lpconvert.commands.convert import convert
    from lpconvert.settings.config import resolve_config

    config = resolve_config(command, options)
    return convert(command, _locate(model), config)


def calibrate(model: _Model | None, options: Mapping[str, Any]) -> "WrittenScales":
    from lpconvert.commands.write_scales import write_scales
    from lpconvert.settings.config import resolve_config

    return write_scales(_locate(model), resolve_config("calibrate", options))


def _locate(model: _Model | None) -> "ModelSource":
    from lpconvert.model_io import find_model

    return find_model(Path()) if model is None else _source(model, "<ModelProto>")


def _source(model: _Model, name: str) -> "ModelSource":
    """`name` stands for a ModelProto in reports and messages."""
    from lpconvert.model_io import in_memory

    if isinstance(model, onnx.ModelProto):
        return in_memory(model, name)
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"a model must be a path or an onnx.ModelProto, not {_kind_of(model)}.")
    return Path(model)


def _kind_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
