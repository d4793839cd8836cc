"""Spectra of 16-bit audio, in a conversion that has seen only probes of unit scale."""

import numpy as np
import pytest

from tests.precisions.half.support import convert, graph, normal

BINS = 17
_ANGLES = 2 * np.pi * np.outer(np.arange(32), np.arange(BINS)) / 32
CONSTANTS = {
    "fourier": np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], -1).reshape(32, -1),
    "bank": np.maximum(1 - abs(np.c_[:BINS] - np.linspace(1, 15, 8)) / 2, 0),
    "both": np.ones(2),
    "pairs": [4, BINS, 2],
    "last": [-1],
    "first": 0,
    "second": 1,
    "two": 2.0,
    "floor": 1e-3,
}
_PARTS = "re = Gather<axis = 2>(z, first) im = Gather<axis = 2>(z, second)"
POWERS = {
    "sum": "q = Mul(z, z) p = ReduceSum<keepdims = 0>(q, last)",
    "mean of Pow": "q = Pow(z, two) p = ReduceMean<keepdims = 0, axes = [2]>(q)",
    "one op": "p = ReduceSumSquare<keepdims = 0, axes = [2]>(z)",
    "einsum": 'p = Einsum<equation = "tfc,tfc->tf">(z, z)',
    "parts": f"{_PARTS} u = Mul(re, re) v = Pow(im, two) p = Add(u, v)",
    "parts cut twice": f"""{_PARTS}
        re2 = Gather<axis = 2>(z, first) im2 = Gather<axis = 2>(z, second)
        u = Mul(re, re2) v = Mul(im, im2) p = Add(u, v)""",
    "squared length": "m = ReduceL2<keepdims = 0, axes = [2]>(z) p = Pow(m, two)",
    "squared root": "q = Mul(z, z) s = ReduceSum<keepdims = 0>(q, last) m = Sqrt(s) p = Mul(m, m)",
}
OTHERS = {
    "length": "p = ReduceL2<keepdims = 0, axes = [2]>(z)",
    "root": "q = Mul(z, z) s = ReduceSum<keepdims = 0>(q, last) p = Sqrt(s)",
    "summed by a product": "q = Mul(z, z) p = MatMul(q, both)",
}
LOUD = normal(4, 32, std=2e4)


def front_end(spectrum, tail, precision="fp16", **options):
    body = f"f = MatMul(x, fourier) z = Reshape(f, pairs) {spectrum} b = MatMul(p, bank) {tail}"
    model = graph(body, "float[4, 32] x", **CONSTANTS)
    return convert(model, precision, probes=[{"x": normal(4, 32)}], **options)


@pytest.mark.parametrize("config", ["fp16", "onnxconverter-common"])
@pytest.mark.parametrize("spectrum", POWERS | OTHERS)
def test_only_the_network_behind_a_log_spectrum_is_lowered(spectrum, config):
    tail = "e = Max(b, floor) l = Log(e) h = MatMul(l, W) r = Relu(h) y = MatMul(r, V)"
    result = front_end((POWERS | OTHERS)[spectrum], tail, config=config)
    assert result.lowered & {"f", "p", "b", "h", "y"} == {"h", "y"}
    assert result.sqnr(x=LOUD) > 50


def test_the_quiet_bins_beside_a_loud_tone_keep_their_level():
    result = front_end(POWERS["sum"], "e = Max(b, floor) y = Log(e)")
    tone = 1e4 * np.cos(_ANGLES[:, 3]).astype(np.float32)
    assert result.sqnr(x=tone + normal(4, 32)) > 50


@pytest.mark.parametrize("spectrum", POWERS)
def test_a_bank_over_powers_needs_no_logarithm_to_stay(spectrum):
    result = front_end(POWERS[spectrum], "y = Identity(b)")
    assert result.reasons("f", "b") == ["normalisation"] * 2
    assert result.sqnr(x=LOUD) > 50


@pytest.mark.parametrize(
    "middle",
    [
        "r = Relu(h) s = Mul(r, r) u = Identity(s)",
        "s = Mul(h, h) v = ReduceSum(s, last) r = Sqrt(v) u = Div(h, r)",
        "r = Relu(h) s = Mul(r, r) v = ReduceSum(s, last) l = Log(v) u = Add(l, h)",
    ],
)
def test_a_networks_own_squares_keep_no_layer(middle):
    body = f"h = MatMul(x, W) {middle} d = MatMul(u, U) n = Relu(d) y = MatMul(n, V)"
    assert convert(graph(body, **CONSTANTS)).lowered >= {"h", "d", "y"}
