"""Scales fold into MatMuls, and MatMuls of one input are joined."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.graph.walk import all_values
from lpconvert.model_io import tensors
from tests.helpers import prepared
from tests.passes.fusion.support import fused

_FEED = {"x": (2, 4, 4)}
_LAYER = "p = MatMul(x, w) h = Add(b, p)"
_SOME_TINY = [1e-6, 1.0, 1.0, 1.0]


def _model(body, outputs="", opset=17, **changed):
    rng = np.random.default_rng(1)
    constants = {name: rng.normal(size=(4, 4)) for name in ("w", "w2", "w3")}
    constants |= {name: rng.uniform(1, 2, 4) for name in ("b", "b2", "s")} | {"half": 0.5}
    text = f"g(float[n,4,4] x) => (float[i,j,k] y {outputs}) {{ {body} }}"
    return prepared(text, opset, **constants | changed)


@pytest.mark.parametrize(
    ("body", "constants", "reasons"),
    [
        (f"{_LAYER} y = Mul(s, h)", {}, ["fused"]),
        (f"{_LAYER} a = Div(h, s) y = Mul(a, half)", {"s": [[[1.0, 2, 3, 4]]]}, ["fused"] * 2),
        (f"{_LAYER} t = Transpose<perm=[0,2,1]>(h) y = Mul(t, half)", {}, ["fused"]),
        (f"{_LAYER} t = Transpose<perm=[0,2,1]>(h) y = Mul(t, s)", {}, []),
        (f"{_LAYER} y = Mul(h, s)", {"s": np.full((4, 1), 2.0)}, []),
        (f"{_LAYER} y = Mul(h, s)", {"b": np.eye(4)}, []),
        (f"{_LAYER} y = Div(s, h)", {}, []),
        (f"{_LAYER} y = Mul(h, h)", {}, []),
        ("p = MatMul(w, x) y = Mul(p, s)", {}, []),
        ("p = MatMul(x, w) y = Mul(p, s)", {"w": np.ones((4, 1))}, []),
        (f"{_LAYER} a = Mul(h, s) y = Add(a, p)", {}, ["used_elsewhere"]),
        (f"{_LAYER} a = Mul(h, s) y = MatMul(a, w)", {}, ["shared_weight"]),
        (f"{_LAYER} y = Mul(h, s)", {"s": 1e6}, ["out_of_range"]),
        (f"{_LAYER} y = Mul(h, s)", {"s": _SOME_TINY}, ["out_of_range"]),
        (f"{_LAYER} a = Mul(h, s) y = Add(a, x)", {"s": _SOME_TINY}, ["fused"]),
        (f"{_LAYER} a = Mul(h, s) y = Add(a, x)", {"s": 1e-5}, ["out_of_range"]),
    ],
)
def test_why_a_scale_folds_into_a_product_or_not(body, constants, reasons):
    assert fused(_model(body, **constants), _FEED).reasons == [
        ("product_scale", x) for x in reasons
    ]


def test_a_scaled_value_loses_its_name_and_a_shared_bias_stays_as_it_was():
    model = _model(f"{_LAYER} z = Shape(p) a = Mul(h, s) y = Add(a, b)", ", int64[3] z")
    names = {x.name for x in all_values(fused(model, _FEED).model.graph)}
    assert names & {"p", "h", "a", "w", "b"} == {"a", "b"}
    assert fused(model, excluded="h").reasons == [("product_scale", "excluded")]


_THREE = f"{_LAYER} q = MatMul(x, w2) r = MatMul(x, w3) t = Add(r, b2) y = Concat<axis=2>(h, q, t)"


@pytest.mark.parametrize("opset", [11, 18])
def test_products_of_one_input_are_joined_where_the_target_says_so(opset):
    body = f"z = Shape(x) {_THREE} u = Shape(r)"
    model = _model(body, ", int64[3] u, float[n,4,2] q", opset, w2=np.ones((4, 2)))
    ops = fused(model, _FEED, {"x": (0, 4, 4)}, runtime_ops=False).ops
    assert ops == {"MatMul": 1, "Add": 1, "Split": 1, "Concat": 1, "Shape": 1}
    assert fused(model, target="cpu").reasons == []


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{_LAYER} q = MatMul(x, w2) y = Mul(h, q)", "slower"),
        (f"{_LAYER} q = MatMul(x, w2) t = Add(q, b2) y = Sum(h, t, p)", "slower"),
        (
            f"{_LAYER} q = MatMul(x, w2) a = Mul(h, q) y = MatMul(a, w)",
            "shared_weight",
        ),
    ],
)
def test_why_products_are_not_joined(body, reason):
    assert fused(_model(body), _FEED).reasons == [("joined_products", reason)]


@given(st.integers(1, 9), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 99))
def test_joined_weights_stream_in_chunks_of_any_size(rows, widths, elements):
    rng = np.random.default_rng(0)
    arrays = [np.float32(rng.normal(size=(rows, width))) for width in widths]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "CHUNK_BYTES", 4 * elements)
        joined = tensors.RowwiseTensor([ir.Tensor(x) for x in arrays], np.negative)
        assert np.array_equal(joined.numpy(), -np.hstack(arrays))
        assert max(x.size for x in joined.chunks()) <= max(elements, sum(widths))


def test_products_in_a_branch_keep_their_weights_outside_and_ignore_the_other_branch():
    body = f"""t0 = ReduceSum<keepdims=0>(x) c = Greater(t0, half) o = MatMul(x, w4) y = If(c) <
        then_branch = f() => (float[n,4,12] z) {{ {_THREE.replace("y =", "z =")} }},
        else_branch = e() => (float[n,4,4] u) {{ u = Mul(o, s) }} >"""
    feeds = ({"x": np.full((2, 4, 4), x, np.float32)} for x in (-1, 1))
    result = fused(_model(body, w4=np.eye(4)), *feeds)
    assert result.reasons == [("product_scale", "used_elsewhere"), ("joined_products", "fused")]
    assert "p/joined/weight" in result.model.graph.initializers
