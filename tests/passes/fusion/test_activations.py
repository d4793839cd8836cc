"""Gelu and SiLU, in each exporter's spelling, with the bias before them."""

import numpy as np
import pytest

from lpconvert.plan import Precision
from tests.helpers import prepared
from tests.passes.fusion.support import fused

_ERF = "a = Div(h, root2) b = Erf(a) c = Add(b, one) d = Mul(h, c) y = Mul(d, half)"
_ERFC = (
    "n = Neg(h) a = Div(n, root2) b = Erf(a) c = Sub(one, b) k = Cast<to=1>(c) "
    "d = Mul(half, h) y = Mul(d, k)"
)
_TANH = (
    "a = Mul(h, h) b = Mul(a, cubic) c = Add(b, one) d = Mul(h, slope) e = Mul(c, d) f = Tanh(e) "
    "k = Add(f, one) m = Mul(h, k) y = Div(m, two)"
)
_SILU = "s = Sigmoid(h) y = Mul(h, s)"
_FEED = {"x": (2, 4, 4)}


def _model(body, start="h = Add(bias, x)", x="n,4,4", outputs="", opset=17, bias=(4,)):
    constants = {"root2": 2**0.5, "one": 1.0, "two": 2.0, "half": 0.5, "cubic": 0.044715}
    constants |= {"slope": (2 / np.pi) ** 0.5, "clip": 1.702, "steep": 1e3}
    text = f"g(float[{x}] x) => (float[p,4,4] y {outputs}) {{ {start} {body} }}"
    return prepared(text, opset, bias=np.random.default_rng(0).normal(size=bias), **constants)


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize(
    ("body", "op"), [(_ERF, "BiasGelu"), (_ERFC, "BiasGelu"), (_TANH, "FastGelu")]
)
def test_a_gelu_takes_its_bias_with_runtime_ops_and_is_standard_without(body, op, opset):
    model = _model(body, opset=opset, bias=(1, 1, 4))
    assert fused(model, _FEED, {"x": (0, 4, 4)}).ops == {op: 1}
    portable = fused(model, _FEED, runtime_ops=False)
    assert portable.ops["Gelu"] == (opset == 20)
    assert set(portable.model.opset_imports) == {""}


@pytest.mark.parametrize(
    ("model", "reasons"),
    [
        ({"outputs": ", float[n,4,4] h"}, [("bias_gelu", "used_elsewhere")]),
        ({"bias": (4, 1)}, []),
        ({"bias": (4, 4)}, []),
        ({"bias": (1,)}, []),
        ({"x": "n,4,w"}, []),
        ({"x": "4,4", "bias": (1, 1, 4)}, []),
        (
            {"start": "h = Add(x, bias) z = Shape(h)", "outputs": ", int64[3] z"},
            [("bias_gelu", "fused")],
        ),
    ],
)
def test_only_a_vector_that_nothing_else_needs_is_taken_for_the_bias(model, reasons):
    feed = {"x": {"4,4": (4, 4), "n,4,w": (2, 4, 1)}.get(model.get("x"), (2, 4, 4))}
    result = fused(_model("y = Gelu(h)", opset=20, **model), feed)
    assert result.reasons == reasons
    assert ("Add" in result.ops) == (reasons != [("bias_gelu", "fused")])


@pytest.mark.parametrize(
    ("body", "reasons"),
    [
        (_SILU, ["fused"]),
        ("a = Mul(h, clip) s = Sigmoid(a) y = Mul(s, h)", ["fused"]),
        ("a = Neg(h) s = Sigmoid(a) y = Mul(s, h)", ["fused"]),
        ("s = Sigmoid(h) a = Mul(h, s) y = Add(a, s)", ["used_elsewhere"]),
        ("s = Sigmoid(h) y = Mul(x, s)", []),
        ("a = Add(h, one) s = Sigmoid(a) y = Mul(s, h)", []),
        ("m = Mul(h, steep) a = Add(m, one) s = Sigmoid(a) y = Mul(s, h)", []),
        ("a = Mul(h, bias) s = Sigmoid(a) y = Mul(s, h)", []),
        ("a = Cast<to=10>(h) b = Cast<to=1>(a) s = Sigmoid(b) y = Mul(s, h)", []),
    ],
)
def test_silu_is_known_by_its_values(body, reasons):
    assert fused(_model(body), _FEED).reasons == [("silu", x) for x in reasons]


def test_int8_keeps_silu_apart():
    assert fused(_model(_SILU), target="cpu", precision=Precision.INT8).reasons == []
