"""A weight that is computed from stored tensors is stored, and its layer can then be quantized."""

import numpy as np
import pytest

from tests.helpers import prepared
from tests.passes.fusion.support import fused

_FEED = {"x": (1, 4, 4)}
_NORM = "n = ReduceL2<axes=[1,2]>(v) d = Div(v, n) w = Mul(d, g)"
_CONV = "y = Conv(x, w)"


def _model(body, outputs=""):
    rng = np.random.default_rng(1)
    constants = {"v": rng.normal(size=(4, 4, 3)), "g": rng.uniform(1, 2, (4, 1, 1))}
    constants |= {"m": rng.normal(size=(4, 4)), "two": 2.0, "eps": 1e-12}
    return prepared(
        f"g(float[1,4,4] x) => (float[i,j,k] y {outputs}) {{ {body} }}", 17, **constants
    )


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{_NORM} {_CONV}", {"Conv": 1}),
        (f"{_NORM} y = ConvTranspose(x, w)", {"ConvTranspose": 1}),
        (f"{_NORM} h = Conv<pads=[1,1]>(x, w) y = Conv(h, w)", {"Conv": 2}),
        (
            "a = ReduceMean<axes=[1,2]>(v) c = Sub(v, a) p = Pow(c, two) "
            f"s = ReduceMean<axes=[1,2]>(p) r = Sqrt(s) w = Div(c, r) {_CONV}",
            {"Conv": 1},
        ),
        (
            "n = ReduceL2<axes=[1]>(m) c = Clip(n, eps) s = Shape(m) e = Expand(c, s) "
            "d = Div(m, e) w = Transpose(d) y = MatMul(x, w)",
            {"MatMul": 1},
        ),
    ],
)
def test_a_normalised_weight_is_stored(body, left):
    result = fused(_model(body), _FEED)
    assert (result.ops, result.reasons) == (left, [("computed_weight", "fused")])


@pytest.mark.parametrize(
    ("body", "outputs", "reasons"),
    [
        (f"{_NORM} h = Conv<pads=[1,1]>(x, w) y = Conv(h, v)", "", ["shared_weight"]),
        (f"{_NORM} {_CONV}", ", float[4,1,1] n", ["shared_weight"]),
        (f"{_NORM} {_CONV}", ", float[4,4,3] w", []),
        (f"n = ReduceL2(x) w = Div(v, n) {_CONV}", "", []),
        (f"n = RandomUniformLike(g) w = Mul(v, n) {_CONV}", "", []),
    ],
)
def test_a_weight_stays_computed_if_it_varies_or_the_file_would_grow(body, outputs, reasons):
    result = fused(_model(body, outputs), only=["computed_weight"])
    assert result.reasons == [("computed_weight", x) for x in reasons]


def test_an_excluded_step_stays():
    result = fused(_model(f"{_NORM} {_CONV}"), excluded=["n"], only=["computed_weight"])
    assert result.reasons == [("computed_weight", "excluded")]
