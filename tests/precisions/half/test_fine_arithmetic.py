"""Arithmetic whose values all fit 16 bits, but whose result does not survive the rounding."""

import numpy as np
import pytest

from tests.precisions.half.support import X, convert, graph

pytestmark = pytest.mark.parametrize("precision", ["fp16", "bf16"])


@pytest.mark.parametrize(
    "logarithm",
    [
        "p = Softmax(a) y = Log(p)",
        "p = Sigmoid(a) k = Min(p, most) q = Sub(one, k) y = Log(q)",
        "p = Tanh(a) k = Mul(p, most) y = Atanh(k)",
    ],
)
def test_probabilities_reach_a_logarithm_unrounded(logarithm, precision):
    result = convert(graph(f"a = MatMul(x, W) {logarithm}", one=1.0, most=0.9999), precision)
    assert result.lowered == {"a"}
    assert result.sqnr(x=X * 8) > 35


@pytest.mark.parametrize("scale", [500, 1e-4])
def test_the_terms_of_a_dot_product_stay(scale, precision):
    body = "a = MatMul(x, W) b = MatMul(x, V) p = Mul(a, b) y = ReduceSum(p, last)"
    result = convert(graph(body, outputs="float[4, 1] y", last=[-1]), precision)
    assert result.reasons("a", "b", "p") == ["allow", "allow", "accumulation"]
    assert result.sqnr(x=X * np.float32(scale)) > 35


def loop(step):
    body = f"""a = MatMul(x, W) y = Loop(steps, "", a) <
        body = b (int64 i, bool go, float[4, 8] state) => (bool on, float[4, 8] new) {{
        on = Identity(go) term = MatMul(x, V) {step} }}>"""
    return graph(body, steps=600)


def test_a_loop_keeps_its_running_total_in_fp32(precision):
    result = convert(loop("new = Add(state, term)"), precision)
    assert result.lowered == {"a", "term"}
    assert result.sqnr(x=X) > 35


def test_a_state_that_is_squashed_at_each_step_is_no_total(precision):
    assert "s" in convert(loop("s = Add(state, term) new = Tanh(s)"), precision).lowered


def test_a_scan_keeps_its_running_total_in_fp32(precision):
    body = """y = Scan(start, x) <num_scan_inputs = 1,
        body = b (float[8] state, float[8] row) => (float[8] new) {
        term = MatMul(row, V) new = Add(term, state) }>"""
    result = convert(graph(body, outputs="float[8] y", start=np.zeros(8)), precision)
    assert result.reasons("term", "new") == ["allow", "accumulation"]
