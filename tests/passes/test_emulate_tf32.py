import numpy as np
import pytest

from lpconvert.evaluate.session import emulated_rounding, open_faithfully
from lpconvert.passes.emulate_tf32 import emulate_tf32, round_to_tf32
from lpconvert.runtime import Runtime
from lpconvert.target import load_target
from tests.helpers import prepared, run

RNG = np.random.default_rng(0)
WIDE = np.float32(RNG.normal(size=4096) * 10.0 ** RNG.uniform(-30, 30, 4096))


def eleven_bits(array):
    fraction, exponent = np.frexp(np.float64(array))
    return np.float32(np.ldexp(np.round(fraction * 2**11), exponent - 11))


def test_rounding_keeps_eleven_bits_over_the_whole_range():
    assert np.mean(round_to_tf32(WIDE) == eleven_bits(WIDE)) > 0.999  # ties may go either way
    extremes = np.float32([0, np.inf, -np.inf, np.finfo("f4").min, np.nan])
    np.testing.assert_allclose(round_to_tf32(extremes), extremes, rtol=2**-11)


@pytest.mark.parametrize("opset", [7, 10, 11, 21])
def test_only_the_operands_of_products_are_rounded(opset):
    text = "g (float[n, 1] x) => (float[n, 1] y, float[n, 1] z) { y = MatMul(x, w) z = Mul(x, w) }"
    w, x = np.float32([[1.2345678]]), np.float32([*WIDE, np.inf])[:, None]
    model = prepared(text, opset, w=w)
    emulate_tf32(model)
    result = Runtime().open(model, optimise=False).run({"x": x})
    np.testing.assert_array_equal(result["y"], round_to_tf32(x) * round_to_tf32(w))
    np.testing.assert_array_equal(result["z"], x * w)


def test_a_target_has_tf32_emulated_in_bodies_too():
    model = prepared(
        """g (float[1, 2] x, bool c) => (float[1, 1] y) { y = If(c) <
            then_branch = a () => (float[1, 1] p) { p = MatMul(x, w) },
            else_branch = b () => (float[1, 1] q) { q = Gemm(x, w) }> }""",
        w=np.float32([[1], [-1]]),
    )
    for flag in (True, False):
        feed = {"x": np.float32([[1000.1, 1000]]), "c": np.array(flag)}
        assert open_faithfully(model, Runtime(), load_target("cuda")).run(feed)["y"] == 0
        for target in (None, load_target("generic")):
            assert open_faithfully(model, Runtime(), target).run(feed)["y"] > 0.09
        assert run(model, **feed)["y"] > 0.09


def test_a_model_without_fp32_products_needs_none():
    model = prepared("g (float[2] x) => (float[2] y) { y = Mul(x, x) }")
    assert not emulated_rounding(model, Runtime(), load_target("cuda"))
