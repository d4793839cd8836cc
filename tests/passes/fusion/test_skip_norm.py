"""A norm takes the residual Add and the bias before it only where its kernel gives the same."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.runtime import Runtime
from tests.helpers import prepared
from tests.passes.fusion.support import fused

_NORM = "y = LayerNormalization<epsilon=0.3>(t, gain, beta)"
_SKIP = f"t = Add(x, skip) {_NORM}"


def _model(body, x="n,m,4", skip="n,m,4", outputs="", **changed):
    rng = np.random.default_rng(1)
    constants = {name: rng.normal(size=4) for name in ("gain", "beta", "bias")}
    text = f"g(float[{x}] x, float[{skip}] skip) => (float[{x}] y {outputs}) {{ {body} }}"
    return prepared(text, 23, **constants | changed)


_SUMS = [
    "t = Add(x, skip)",
    "h = Add(bias, x) t = Add(skip, h)",
    "h = Add(skip, bias) t = Add(x, h)",
    "h = Add(x, skip) t = Add(h, bias)",
    "h = Add(x, x) t = Add(h, bias)",
]
_NORMS = [
    _NORM,
    "y = LayerNormalization(t, gain)",
    "y = RMSNormalization<epsilon=0.3>(t, gain)",
    "y = SimplifiedLayerNormalization<axis=-1>(t, gain)",
]
_READERS = [
    ("", ""),
    ("", ", float[{0}] t"),
    ("z = Neg(t)", ", float[{0}] z"),
    ("z = Shape(t)", ", int64[r] z"),
]


@settings(max_examples=20)
@given(*map(st.sampled_from, (_SUMS, _NORMS, _READERS, ["n,4", "n,m,4"])))
def test_any_residual_and_bias_join_the_norm(total, norm, reader, shape):
    model = _model(f"{total} {reader[0]} {norm}", shape, shape, reader[1].format(shape))
    sizes = [(batch, 3, 4) if "m" in shape else (batch, 4) for batch in (2, 1, 0)]
    result = fused(model, *({"x": x, "skip": x} for x in sizes))
    assert result.reasons == [("skip_norm", "fused")]
    assert "Add" not in result.ops


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"skip": "k,m,4"}, "broadcast"),
        ({"skip": "n,1,4"}, "broadcast"),
        ({"skip": "m,4"}, "broadcast"),
        ({"x": "?,?,4", "skip": "?,?,4"}, "broadcast"),
        ({"x": "n,m,k,4", "skip": "n,m,k,4"}, "other_axes"),
        ({"x": "4", "skip": "4"}, "other_axes"),
        ({"body": _SKIP.replace("epsilon=0.3", "axis=1")}, "other_axes"),
        ({"body": f"s = Squeeze(skip) t = Add(x, s) {_NORM}"}, "unknown_shape"),
        ({"body": _SKIP.replace("gain", "x")}, "weights_not_constant"),
        ({"gain": [2.0]}, "weights_not_constant"),
        ({"body": _SKIP.replace("y =", "y, u ="), "outputs": ", float[n,m,1] u"}, "used_elsewhere"),
    ],
)
def test_why_a_residual_stays(model, reason):
    assert fused(_model(**{"body": _SKIP} | model)).reasons == [("skip_norm", reason)]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (f"h = Add(x, bias) t = Add(h, skip) {_NORM}", ", float[n,m,4] h"),
        (f"h = Add(x, bias) t = Add(h, h) {_NORM}", ""),
        (f"h = Add(x, skip) t = Add(h, bias) {_NORM}", ", float[n,m,4] h"),
    ],
)
def test_a_bias_whose_sum_is_needed_twice_stays(body, outputs):
    assert fused(_model(body, outputs=outputs), {"x": (2, 3, 4), "skip": (2, 3, 4)}).ops["Add"]


def test_two_norms_of_one_sum_share_it():
    model = _model(f"{_SKIP} z = RMSNormalization(t, beta)", outputs=", float[n,m,4] z")
    ops = fused(model, {"x": (2, 3, 4), "skip": (2, 3, 4)}).ops
    assert ops == {"SkipLayerNormalization": 1, "RMSNormalization": 1}
    assert fused(model, excluded="t").reasons == [("skip_norm", "excluded")] * 2


@pytest.mark.parametrize("total", _SUMS[:4])
def test_the_cpu_gets_a_sum_that_its_runtime_does_not_fuse(total):
    model = _model(f"{total} {_NORM}")
    result = fused(model, {"x": (2, 3, 4), "skip": (2, 3, 4)}, target="cpu")
    assert result.reasons == [("residual_sum", "fused")]
    assert "LayerNormalization" in {x.op_type for x in Runtime().optimised_graph(result.model).node}
    assert fused(model, target="cpu", runtime_ops=False).reasons == []
