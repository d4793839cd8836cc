"""The gpu section: time and score each tool's fp16 transformers on ONNX Runtime's CUDA provider."""

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime

from benchmarks import conversions, masks
from benchmarks.corpus import CorpusModel
from benchmarks.process import ROOT
from benchmarks.results import Result, describe_gpu, invalid
from tests import judge

TOOLS = conversions.TOOLS["transformers"] | {"ort": conversions.TOOLS["fp16"]["ort"]}
_BATCH, _SMALLER_BATCHES = 64, {"whisper-tiny-encoder": 16}
_WARM_UP, _ROUNDS = 5, 31


def is_present() -> bool:
    """The provider is listed even where it cannot load, so only a session can tell."""
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return False
    onnxruntime.preload_dlls()
    try:
        _session(ROOT / "examples" / "digits" / "model.onnx", "cuda")
    except Exception:  # ONNX Runtime's errors share no base class
        return False
    return True


def measure(model: CorpusModel, device: str = "cuda") -> Result:
    """One result holds every tool, so that a model's times come from one interleaved run."""
    size = _SMALLER_BATCHES.get(model.name, _BATCH)
    samples = list(itertools.islice(itertools.cycle(model.feeds), size))
    feeds = samples[0], {name: np.concatenate([x[name] for x in samples]) for name in samples[0]}
    reference = _session(model.path, device, use_tf32=0)
    tools: Result = {}
    runs = {}
    with TemporaryDirectory(prefix="lpconvert-bench-") as scratch:
        for tool in ("fp32", *TOOLS):
            path = Path(scratch, f"{tool}.onnx") if tool in TOOLS else model.path
            tools[tool] = TOOLS[tool](model, path) if tool in TOOLS else {}
            if "error" in tools[tool]:
                continue
            try:
                session = _session(path, device)
                tools[tool] |= judge.accuracy(reference, session, model.feeds)
                tools[tool] |= masks.score(reference, session, model.feeds)
                runs[tool] = [_bind(session, feed, device) for feed in feeds]
            except Exception as error:
                tools[tool] = invalid(error)
    for column in zip(*runs.values(), strict=True):
        rounds = [[run() for run in column] for _ in range(_WARM_UP + _ROUNDS)][_WARM_UP:]
        for tool, seconds in zip(runs, zip(*rounds, strict=True), strict=True):
            tools[tool].setdefault("ms", []).append(1e3 * statistics.median(seconds))
    return {"tools": tools, "batch": size, "gpu": describe_gpu()}


def _session(path: Path, device: str, **cuda_options: int) -> Any:
    provider = f"{device.upper()}ExecutionProvider"
    options = cuda_options if device == "cuda" else {}
    session = onnxruntime.InferenceSession(path, providers=[(provider, options)], enable_fallback=0)
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"{provider} did not start")
    return session


def _bind(session: Any, feed: masks.Feed, device: str) -> Callable[[], float]:
    """A timer of one inference whose inputs and outputs stay on the device."""
    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(x, device, 0))
    for output in session.get_outputs():
        binding.bind_output(output.name, device)
    binding.synchronize_inputs()

    def seconds() -> float:
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return time.perf_counter() - start

    seconds()  # a model that fails on this feed fails here, and not among the others
    return seconds
