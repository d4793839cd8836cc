"""The sections that convert real models with each tool, and score the files on the CPU."""

import functools
import json
from collections.abc import Callable, Collection
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.corpus import INT8_BUDGETS, TRANSFORMERS, CorpusModel
from benchmarks.process import lpconvert, peer
from benchmarks.results import Result, Results

Tool = Callable[[CorpusModel, Path], Result]


def _lpconvert_int8(model: CorpusModel, out: Path) -> Result:
    budget = INT8_BUDGETS[model.name]
    return lpconvert(
        "quantize", model.path, "-o", out, "--calib", model.calib, "--min-sqnr", budget
    )


def _lpconvert_dynamic(model: CorpusModel, out: Path) -> Result:
    return lpconvert("quantize", model.path, "-o", out, "--dynamic")


def _nncf(model: CorpusModel, out: Path) -> Result:
    model_type = "transformer" if model.name in TRANSFORMERS else ""
    return peer("nncf_static", model.path, out, model.calib, model_type)


def _lpconvert_fp16(*flags: str) -> Tool:
    return lambda model, out: lpconvert("fp16", model.path, "-o", out, *flags)


def _ort_optimizer(recipe: str) -> Tool:
    return lambda model, out: peer(recipe, model.path, out, TRANSFORMERS[model.name])


TOOLS: dict[str, dict[str, Tool]] = {
    "int8": {
        "lpconvert": _lpconvert_int8,
        "lpconvert-dynamic": _lpconvert_dynamic,
        "ort-dynamic": lambda model, out: peer("ort_dynamic", model.path, out),
        "ort-optimizer": _ort_optimizer("ort_fused_dynamic"),
        "ort-static": lambda model, out: peer("ort_static", model.path, out, model.calib),
        "ort-every-op": lambda model, out: peer("ort_every_op", model.path, out, model.calib),
        "nncf": _nncf,
    },
    "fp16": {
        "lpconvert": _lpconvert_fp16(),
        "onnxconverter-common": lambda model, out: peer("common_fp16", model.path, out),
        "ort": lambda model, out: peer("ort_fp16", model.path, out),
    },
    "transformers": {
        "lpconvert": _lpconvert_fp16(),
        "runtime-ops": _lpconvert_fp16("--runtime-ops"),
        "ort-optimizer": _ort_optimizer("ort_fused_fp16"),
        "onnxscript": lambda model, out: peer("onnxscript_fp16", model.path, out),
    },
    "fusion": {"lpconvert": lambda model, out: lpconvert("fuse", model.path, "-o", out)},
}


def applies(tool: str, name: str) -> bool:
    return tool != "ort-optimizer" or name in TRANSFORMERS


def measure(
    section: str, model: CorpusModel, results: Results, tools: Collection[str], *, compare: bool
) -> None:
    for tool in TOOLS[section]:
        if tool in (tools or [tool]) and applies(tool, model.name):
            work = functools.partial(_convert_and_score, section, tool, model, compare)
            results.ensure(model.name, tool, work)


def _convert_and_score(section: str, tool: str, model: CorpusModel, compare: bool) -> Result:
    with TemporaryDirectory(prefix="lpconvert-bench-") as scratch:
        out = Path(scratch, "converted.onnx")
        result = TOOLS[section][tool](model, out)
        if "error" in result:
            return result
        # A CPU computes fp16 in fp32, so timing that says nothing.
        result |= model.score(out, timed=section in ("int8", "fusion"))
        if compare and tool == "lpconvert":
            result["compare_sqnr_db"] = _own_sqnr(model, out)
        return result


def _own_sqnr(model: CorpusModel, out: Path) -> float | None:
    """What `lpconvert compare` makes of the file that the judge scored."""
    done = lpconvert("compare", model.path, out, "--eval", model.eval, "--json", keep_stdout=True)
    outputs = json.loads(done.get("stdout") or "{}").get("outputs", [])
    return min((x["sqnr_db"] for x in outputs if x["sqnr_db"] is not None), default=None)
