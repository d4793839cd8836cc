"""Run a bf16 conversion in OpenVINO, and compare its error with the emulated figure.

Usage: python benchmarks/openvino_bf16.py [MODEL DATA]      (needs `pip install openvino`)

Only a processor with AVX-512 BF16 or AMX computes in bf16. Elsewhere OpenVINO widens the file to
fp32, so the script prints the precision that each matrix product and convolution really ran in.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")  # no telemetry

import numpy as np
import openvino as ov

import lpconvert

DIGITS = Path(__file__).resolve().parent.parent / "examples" / "digits"
HEAVY_LAYERS = ("Convolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell", "Deconvolution")
Feed = dict[str, np.ndarray]


def compiled(core: ov.Core, path: Path, precision: str) -> ov.CompiledModel:
    """Without the hint, OpenVINO runs even an fp32 file in bf16 where it can."""
    options = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": 1}
    return core.compile_model(path, "CPU", options)


def executed_precisions(model: ov.CompiledModel) -> Counter[str]:
    layers = (op.get_rt_info() for op in model.get_runtime_model().get_ordered_ops())
    heavy = (layer for layer in layers if layer["layerType"].astype(str) in HEAVY_LAYERS)
    return Counter(layer["runtimePrecision"].astype(str) for layer in heavy)


def worst_sqnr(reference: ov.CompiledModel, model: ov.CompiledModel, feeds: list[Feed]) -> float:
    signal, noise = np.zeros((2, len(reference.outputs)))
    for feed in feeds:
        pairs = zip(reference(feed).to_tuple(), model(feed).to_tuple(), strict=True)
        for slot, (expected, actual) in enumerate(pairs):
            signal[slot] += np.square(expected, dtype=np.float64).sum()
            noise[slot] += np.square(expected - actual.astype(np.float64)).sum()
    with np.errstate(divide="ignore"):
        return float(np.min(10 * np.log10(signal / noise)))


def speedup(reference: ov.CompiledModel, model: ov.CompiledModel, feeds: list[Feed]) -> float:
    def seconds(which: ov.CompiledModel, feed: Feed) -> float:
        start = time.perf_counter()
        which(feed)
        return time.perf_counter() - start

    return statistics.median(seconds(reference, feed) / seconds(model, feed) for feed in feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, nargs="?", default=DIGITS / "model.onnx")
    parser.add_argument("data", type=Path, nargs="?", default=DIGITS / "eval", help=".npz feeds")
    args = parser.parse_args()
    feeds = [dict(np.load(path)) for path in sorted(args.data.glob("*.npz"))]
    core = ov.Core()
    is_native = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "model.bf16.onnx")
        # Fusion is off, so that the two files differ in precision alone.
        report = lpconvert.to_bf16(
            args.model, output=output, eval=args.data, target="generic", fuse=False, min_sqnr=0
        )
        reference = compiled(core, args.model, "f32")
        model = compiled(core, output, "bf16" if is_native else "f32")
        precisions = executed_precisions(model)
        emulated = min(x.sqnr_db for x in report.outputs if x.sqnr_db is not None)
        print(f"Processor      {core.get_property('CPU', 'FULL_DEVICE_NAME').strip()}")
        print(f"OpenVINO       {ov.get_version()}")
        print(
            f"Executed in    {', '.join(f'{name}: {n} layers' for name, n in precisions.items())}"
        )
        print(f"Emulated SQNR  {emulated:.1f} dB")
        print(f"OpenVINO SQNR  {worst_sqnr(reference, model, feeds):.1f} dB")
        print(f"Speed          {speedup(reference, model, feeds):.2f} times fp32's, on one thread")
    if "bf16" not in precisions:
        print("No layer ran in bf16 here, so these figures say nothing about native bf16 kernels.")


if __name__ == "__main__":
    main()
