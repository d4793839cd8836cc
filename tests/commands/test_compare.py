"""Comparing a model with a 16-bit one that another tool may have written."""

import numpy as np
import onnx

import lpconvert
from tests.precisions.half.support import X, graph, normal


def compare(original, converted, folder, x):
    for name, proto in (("a", original), ("b", converted)):
        onnx.save(proto, folder / f"{name}.onnx")
    return lpconvert.compare_models(folder / "a.onnx", folder / "b.onnx", eval=[{"x": x}])


def test_nodes_out_of_order_fail_but_are_still_measured(tmp_path):
    converted = graph("y = Cast<to = 1>(s) h = Cast<to = 10>(x) s = Mul(h, h)")
    report = compare(graph("s = Mul(x, x) y = Identity(s)"), converted, tmp_path, X * 500)
    assert "valid" in {check.limit_name for check in report.checks if not check.passed}
    assert report.first_overflow == "s"


def test_the_originals_integer_kernels_are_not_held_against_an_emulated_model(tmp_path):
    body = """q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear(codes, scale) m = MatMul(d, w)"""
    constants = {"scale": 0.02, "zero": np.uint8(128), "codes": np.full((8, 8), 127, np.int8)}
    original = graph(f"{body} y = Identity(m)", **constants)
    converted = graph(f"{body} h = Cast<to = 10>(m) y = Cast<to = 1>(h)", **constants)
    assert compare(original, converted, tmp_path, np.abs(normal(4, 8))).outputs[0].sqnr_db > 60
