"""Build a TensorRT engine for an Ada GPU, which takes no GPU, and count its layers.

Usage: python -m benchmarks.engine MODEL SAMPLE.npz

It uses none of lpconvert's code, and gets a process of its own: the builder can crash.
"""

import json
import re
import statistics
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.process import ROOT
from benchmarks.results import Result

_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*?), Outputs: ", re.MULTILINE)
_PRODUCTS = ("gemm", "correlation", "deconv")
_GENERATED = ("runtime_fusion", "kgen")
# A generated kernel is named for its steps, as in __myl_FcAddSilu or __myl_CorrMulAdd.
_PRODUCT_STEP = re.compile(r"(?:Fc|Corr|Deco)(?![a-z])")
_SYNCHRONIZATION = ("signal", "wait")
_TYPE_NAMES = {"Float": "fp32", "Half": "fp16", "BFloat16": "bf16"}


def describe(model: Path, sample: Path) -> Result:
    """The counts, or `unbuilt` with the reason."""
    command = [sys.executable, "-m", "benchmarks.engine", model, sample]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    if done.returncode > 0:  # not the model's fault, so it must not be stored as its result
        raise SystemExit(f"Cannot run TensorRT's builder (the `tensorrt` extra):\n{done.stderr}")
    if done.returncode:
        return {"unbuilt": "the builder crashed"}
    return json.loads(done.stdout.splitlines()[-1])


def count(log: str) -> Result:
    """Layers that do work, and products and fused attentions by type."""
    layers = [x for x in _LAYER.findall(log) if x[1] not in _SYNCHRONIZATION]
    products: Counter[str] = Counter()
    attentions: Counter[str] = Counter()
    for name, kind, operands in layers:
        if kind in _GENERATED and "_mha" in name:
            # A mask may come first, but the query, key and value outnumber it.
            attentions[statistics.mode(_types(operands.partition("Constants: ")[0]))] += 1
        elif kind in _PRODUCTS or (kind in _GENERATED and _PRODUCT_STEP.search(name)):
            products[_types(operands)[0]] += 1
    return {"layers": len(layers), "products": dict(products), "attentions": dict(attentions)}


def _types(operands: str) -> list[str]:
    return [_TYPE_NAMES.get(x, x.lower()) for x in re.findall(r"Datatype: (\w+)", operands)]


def _build(model: str, feed: dict[str, np.ndarray]) -> Result:
    import tensorrt_rtx_libs  # noqa: F401  (loads the libraries that the bindings need)

    # isort: split
    import tensorrt_rtx_bindings as trt

    messages: list[str] = []
    errors: list[str] = []

    class Log(trt.ILogger):
        def log(self, severity: trt.ILogger.Severity, message: str) -> None:
            (errors if severity <= trt.ILogger.ERROR else messages).append(message)

    log = Log()
    builder = trt.Builder(log)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(model):
        return _unbuilt(str(parser.get_error(0)))
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        profile.set_shape(tensor.name, *[feed[tensor.name].shape] * 3)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        return _unbuilt(" ".join(errors))
    return count("\n".join(messages)) | {"builder": metadata.version("tensorrt-rtx-cu13-libs")}


def _unbuilt(reason: str) -> Result:
    return {"unbuilt": " ".join(reason.split())[:200]}


if __name__ == "__main__":
    print(json.dumps(_build(sys.argv[1], dict(np.load(sys.argv[2])))))
