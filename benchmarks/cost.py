"""The cost section: CPU time and peak memory as models and sample sets grow."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import synthetic
from benchmarks.process import lpconvert, peer
from benchmarks.results import Result, Results

NODE_COUNTS = (2_000, 20_000)
SEARCH_NODE_COUNTS, SEARCH_GAIN_DB = (500, 5_000), 3
SEARCHING = ("fp16", "quantize")
SAMPLE_COUNTS = (20, 200)
METHODS = ("auto", "minmax", "percentile", "entropy", "mse")
ORT_METHODS = {"minmax": "MinMax", "percentile": "Percentile", "entropy": "Entropy"}


def _weights(size: float, external: bool, scratch: Path) -> Result:
    model = scratch / "model.onnx"
    synthetic.write_wide_model(model, size, external=external)
    return {
        "lpconvert": lpconvert("fp16", model, "-o", scratch / "ours.onnx", "--no-verify"),
        "ort": peer("ort_fp16", model, scratch / "theirs.onnx"),
    }


def _nodes(tool: str, scratch: Path) -> Result:
    model, out = scratch / "model.onnx", scratch / "out.onnx"
    denied = "--exclude-ops", synthetic.DENIED_OP
    run = {
        "no-verify": lambda: lpconvert("fp16", model, "-o", out, *denied, "--no-verify"),
        "verify": lambda: lpconvert("fp16", model, "-o", out, *denied),
        "ort": lambda: peer("ort_fp16", model, out, synthetic.DENIED_OP, cpu_limit_s=120),
    }[tool]
    runs = []
    for count in NODE_COUNTS:
        synthetic.write_long_model(model, count)
        runs.append(run())
    return {"runs": runs}


def _searches(command: str, scratch: Path) -> Result:
    """Each budget is a little above what the first plan reaches, so that the search must work."""
    model, calib = scratch / "model.onnx", scratch / "calib"
    synthetic.write_samples(calib, 8, (8, synthetic.NARROW))
    flags = ["--calib", calib, "--dry-run", *["--ignore-speed"] * (command == "quantize")]
    runs = []
    for count in SEARCH_NODE_COUNTS:
        synthetic.write_long_model(model, count)
        first = lpconvert(command, model, *flags, "--no-search", "--json", keep_stdout=True)
        budget = json.loads(first["stdout"])["outputs"][0]["sqnr_db"] + SEARCH_GAIN_DB
        runs.append(lpconvert(command, model, *flags, "--min-sqnr", budget))
    return {"runs": runs}


def _samples(tool: str, method: str, scratch: Path) -> Result:
    model, out = scratch / "model.onnx", scratch / "out.onnx"
    synthetic.write_convolutional_model(model)
    runs = []
    for count in SAMPLE_COUNTS:
        calib = scratch / str(count)
        synthetic.write_samples(calib, count, synthetic.IMAGE)
        if tool == "ort":
            runs.append(peer("ort_static", model, out, calib, ORT_METHODS[method]))
        else:
            result = out.with_suffix(".json") if tool == "calibrate" else out
            runs.append(lpconvert(tool, model, "-o", result, "--calib", calib, "--method", method))
    return {"runs": runs}


def _trials() -> dict[tuple[str, str], Callable[[Path], Result]]:
    """The figures of one ratio are measured together, so that they come from the same run."""
    trials: dict[tuple[str, str], Callable[[Path], Result]] = {
        ("weights", "external"): functools.partial(_weights, 3e9, True),
        ("weights", "inline"): functools.partial(_weights, 4e8, False),
    }
    for tool in ("no-verify", "verify", "ort"):
        trials["nodes", tool] = functools.partial(_nodes, tool)
    for command in SEARCHING:
        trials["search", command] = functools.partial(_searches, command)
    for method in METHODS:
        for tool in ("calibrate", "quantize", *["ort"] * (method in ORT_METHODS)):
            trials["samples", f"{tool}-{method}"] = functools.partial(_samples, tool, method)
    return trials


def measure(results: Results) -> None:
    for (row, column), trial in _trials().items():
        results.ensure(row, column, functools.partial(in_scratch, trial, results))


def in_scratch(trial: Callable[[Path], Result], results: Results) -> Result:
    # Not the system's temporary folder, which may be held in memory.
    results.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="scratch-", dir=results.folder.parent) as scratch:
        return trial(Path(scratch))
