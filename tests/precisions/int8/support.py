"""Quantize a small graph through the public API, and look at the result from outside."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import lpconvert
from lpconvert.results import Report
from tests import judge


def weight(rng, *shape, fan_in=None):
    return rng.normal(0, (fan_in or shape[0]) ** -0.5, shape)


def kernel(rng, *shape):
    return weight(rng, *shape, fan_in=np.prod(shape[1:]))


def normal_feeds(rng, count=16, **shapes):
    return [
        {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
        for _ in range(count)
    ]


@dataclass
class Quantized:
    report: Report
    original: Path
    path: Path

    @property
    def proto(self):
        return onnx.load(self.path)

    @property
    def ops(self):
        return judge.op_counts(self.proto)

    def node(self, name):
        return next(node for node in self.report.nodes if node.name == name)

    def tensors(self, dtype):
        arrays = map(onnx.numpy_helper.to_array, judge.constants(self.proto))
        return [array for array in arrays if array.dtype == dtype]

    def sqnr_db(self, feeds):
        onnx.checker.check_model(self.path, full_check=True)
        sessions = (judge.session(str(path), optimise=True) for path in (self.original, self.path))
        return judge.accuracy(*sessions, feeds)["sqnr_db"]

    def kernels(self):
        """Read from ONNX Runtime without the product's help."""
        options = judge.ort.SessionOptions()
        options.log_severity_level = 4
        options.optimized_model_filepath = str(self.path.with_name("optimised.onnx"))
        judge.ort.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])
        return Counter(judge.op_counts(onnx.load(options.optimized_model_filepath)))


def save(folder, proto):
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def quantize(folder, proto, feeds=None, **options):
    original = save(folder, proto)
    options = {"calib": feeds, "keep_failed": True} | options
    report = lpconvert.to_int8(original, **options)
    return Quantized(report, original, Path(report.model.path))
