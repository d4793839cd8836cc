"""The tensorrt section: each tool's file is scored on the CPU, and built into an engine."""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import engine
from benchmarks.conversions import Tool
from benchmarks.corpus import TRANSFORMERS, CorpusModel
from benchmarks.process import lpconvert, peer
from benchmarks.results import Result, Results, is_named
from tests import judge

# Each model, with its formats beside fp32.
FORMATS = {
    "minilm": ("fp16", "int8", "fp8"),
    "distilbert-sst2": ("fp16", "fp8"),
    "t5-small-encoder": ("fp16", "int8"),
    "resnet50": ("fp16", "int8"),
    "yolox": ("fp16", "int8"),
    "rapidocr-rec": ("fp16", "int8"),
    "ddddocr": ("fp16", "int8"),
}
_TARGET = ("--target", "tensorrt")
_SEARCH = ("--min-sqnr", 20)
_NO_SEARCH = ("--no-search", "--min-sqnr", 0)


def _quantize(*flags: object) -> Tool:
    return lambda model, out: lpconvert(
        "quantize", model.path, "-o", out, "--calib", model.calib, *_TARGET, *flags
    )


def _modelopt_quantize(mode: str) -> Tool:
    return lambda model, out: _modelopt(
        "modelopt_quantize", model.path, out, model.calib, mode, TRANSFORMERS.get(model.name, "")
    )


def _modelopt(recipe: str, *arguments: object) -> Result:
    python = os.environ.get("MODELOPT_PYTHON", sys.executable)
    return {"modelopt": _modelopt_version(python)} | peer(recipe, *arguments, python=python)


TOOLS: dict[str, Tool] = {
    "lpconvert-fp16": lambda model, out: lpconvert("fp16", model.path, "-o", out, *_TARGET),
    "modelopt-fp16": lambda model, out: _modelopt(
        "modelopt_autocast", model.path, out, model.calib
    ),
    "lpconvert-int8": _quantize(*_SEARCH),
    "lpconvert-no-search-int8": _quantize(*_NO_SEARCH),
    "modelopt-int8": _modelopt_quantize("int8"),
    "lpconvert-fp8": _quantize("--format", "fp8", *_SEARCH),
    "lpconvert-no-search-fp8": _quantize("--format", "fp8", *_NO_SEARCH),
    "modelopt-fp8": _modelopt_quantize("fp8"),
}


def tools_for(name: str) -> list[str]:
    return [tool for tool in TOOLS if tool.endswith(FORMATS[name])]


def measure(
    model: CorpusModel, results: Results, tools: Collection[str], keep: Path | None
) -> None:
    results.ensure(model.name, "fp32", functools.partial(_engine, model, model.path))
    for tool in tools_for(model.name):
        if not tools or is_named(tool, tools):
            results.ensure(
                model.name, tool, functools.partial(_convert_and_score, tool, model, keep)
            )


def _convert_and_score(tool: str, model: CorpusModel, keep: Path | None) -> Result:
    with TemporaryDirectory(prefix="lpconvert-bench-") as scratch:
        out = Path(scratch, "converted.onnx")
        result = TOOLS[tool](model, out)
        # lpconvert also writes a model that misses its budget, and that is worth a score.
        if not out.exists():
            return result
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(out, keep / f"{model.name}.{tool}.onnx")
        return result | model.score_as_written(out) | _engine(model, out)


def _engine(model: CorpusModel, path: Path) -> Result:
    sample = min(model.eval.glob("*.npz"))
    return engine.describe(path, sample) | {"megabytes": judge.stored_bytes(path) / 1e6}


@functools.cache
def _modelopt_version(python: str) -> str:
    """A peer that is absent must stop the run, or the table would say that it failed."""
    query = "from importlib.metadata import version; print(version('nvidia-modelopt'))"
    if shutil.which(python):
        done = subprocess.run([python, "-c", query], capture_output=True, text=True)
        if not done.returncode:
            return done.stdout.strip()
    raise SystemExit("Set MODELOPT_PYTHON to a Python with benchmarks/requirements-modelopt.txt.")
