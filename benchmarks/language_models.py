"""The sections that convert language models: two real ones, and a large synthetic one."""

import functools
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import next_token
from benchmarks.conversions import Tool
from benchmarks.corpus import CorpusModel
from benchmarks.cost import in_scratch
from benchmarks.process import lpconvert, peer
from benchmarks.results import Result, Results, is_named
from benchmarks.synthetic_decoder import Size, write_decoder
from tests import judge

_INT4 = ("--format", "int4")
_LARGE_CPU_LIMIT_S = 4 * 3600


def _calibrated(*flags: object) -> Tool:
    return lambda model, out: lpconvert(
        "quantize", model.path, "-o", out, "--calib", model.folder / "calib.txt", *flags
    )


TOOLS: dict[str, Tool] = {
    "ort-int4": lambda model, out: peer("ort_int4", model.path, out),
    "ort-k-quant": lambda model, out: peer("ort_k_quant", model.path, out),
    "nncf": lambda model, out: peer("nncf_int4", model.path, out, model.calib),
    "lpconvert-int4": _calibrated(*_INT4),
    "lpconvert-max-kl": _calibrated(*_INT4, "--max-kl", 0.05),
    "lpconvert-no-search": _calibrated(*_INT4, "--no-search"),
    "lpconvert-no-samples": lambda model, out: lpconvert("quantize", model.path, "-o", out, *_INT4),
    "lpconvert-int8": _calibrated(),
}
# Each model, with the tools that convert it.
DECODERS = {"smollm2": tuple(TOOLS), "gpt2": ("ort-int4", "lpconvert-int4")}


def measure(model: CorpusModel, results: Results, tools: Collection[str]) -> None:
    for tool in DECODERS[model.name]:
        if not tools or is_named(tool, tools):
            results.ensure(model.name, tool, functools.partial(_convert_and_score, tool, model))


def measure_large(results: Results) -> None:
    trial = functools.partial(_convert_synthetic, Size())
    results.ensure("llama", "lpconvert", functools.partial(in_scratch, trial, results))


def _convert_and_score(tool: str, model: CorpusModel) -> Result:
    with TemporaryDirectory(prefix="lpconvert-bench-") as scratch:
        out = Path(scratch, "converted.onnx")
        result = TOOLS[tool](model, out)
        # lpconvert also writes a model that misses its budget, and that is worth a score.
        return result | (next_token.score(model, out) if out.exists() else {})


def _convert_synthetic(size: Size, scratch: Path) -> Result:
    model, out = scratch / "model.onnx", scratch / "out.onnx"
    write_decoder(scratch, size)
    flags = *_INT4, "--calib", scratch / "calib.txt"
    result = lpconvert("quantize", model, "-o", out, *flags, cpu_limit_s=_LARGE_CPU_LIMIT_S)
    if out.exists():
        result["megabytes"] = judge.stored_bytes(out) / 1e6
    return result | {"fp32_megabytes": judge.stored_bytes(model) / 1e6}
