"""Small models with outputs of each kind, and ways to damage and compare them."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import lpconvert
from tests.helpers import parse

WIDTH = 32


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def weight(seed, columns):
    return normal(seed, WIDTH, columns) / WIDTH**0.5


def feeds(*shape, count=8, seed=100):
    return [{"x": normal(seed + index, *shape, WIDTH)} for index in range(count)]


def model(inputs, outputs, body, opset=17, **constants):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **constants)


def changed(original, **changes):
    """A copy with each named constant passed through its function."""
    copy = onnx.ModelProto.FromString(original.SerializeToString())
    tensors = {tensor.name: tensor for tensor in copy.graph.initializer}
    for name, change in changes.items():
        array = onnx.numpy_helper.to_array(tensors[name])
        array = np.asarray(change(array), array.dtype)
        tensors[name].CopyFrom(onnx.numpy_helper.from_array(array, name))
    return copy


def jitter(share):
    return lambda array: array * (1 + share * normal(7, *array.shape))


def compare(original, other, samples, min_sqnr=25, **options):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("a.onnx", "b.onnx")]
        for proto, path in zip((original, other), paths, strict=True):
            onnx.save(proto, path)
        return lpconvert.compare_models(*paths, eval=samples, min_sqnr=min_sqnr, **options)


def convert(function, original, folder, **options):
    onnx.save(original, folder / "model.onnx")
    return function(folder / "model.onnx", **options)


def failed(report):
    return [check.limit_name for check in report.checks if not check.passed]


HEADS = """
    raw = MatMul(x, w_box) scaled = Mul(raw, pixels) boxes = Add(scaled, corners)
    logits = MatMul(x, w_score) shifted = Add(logits, prior) scores = Sigmoid(shifted)
"""


def head_constants(classes=3, seed=0):
    return {
        "w_box": np.tile(weight(seed, 2), 2),
        "pixels": 150.0,
        "corners": [300.0, 300.0, 360.0, 360.0],
        "w_score": weight(seed + 1, classes),
        "prior": -2.0,
    }


def dense_detector(tail="y = Identity(both)", seed=0, opset=17, **constants):
    body = f"{HEADS} both = Concat<axis = -1>(boxes, scores) {tail}"
    inputs = f"float[1, n, {WIDTH}] x"
    return model(inputs, "float[?, ?, ?] y", body, opset, **head_constants(3, seed), **constants)


def nms_detector(outputs, tail, seed=0, **constants):
    body = f"""{HEADS} best = ReduceMax<axes = [2]>(scores)
        by_box = Transpose<perm = [0, 2, 1]>(best) classes = ArgMax<axis = 2>(scores)
        triples = NonMaxSuppression(boxes, by_box, most, overlap, threshold)
        kept = Gather<axis = 1>(triples, two) {tail}"""
    settings = {"most": [64], "overlap": [0.5], "threshold": [0.3], "two": 2}
    constants = head_constants(3, seed) | settings | constants
    return model(f"float[1, n, {WIDTH}] x", outputs, body, **constants)
