"""Spelled-out norms become one op in any spelling, and nothing else does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.graph.walk import nodes_of
from tests.helpers import prepared
from tests.passes.fusion.support import fused

_FEED = {"x": (2, 4, 4)}
_CENTRED = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)"
_ROOT = "s = Mul(d, d) v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e)"
_NORM = f"{_CENTRED} {_ROOT} n = Div(d, r) a = Mul(n, gain) y = Add(a, bias)"


def _model(body, x="b,4,4", outputs="float[p,q,u] y", opset=17, **changed):
    rng = np.random.default_rng(1)
    constants = {"gain": rng.normal(size=4), "bias": rng.normal(size=4), "eps": 0.1, "zero": 0.0}
    constants |= {"one": 1.0, "two": 2.0, "four": 4.0, "fourth": 0.25, "half": 0.5, "less": -0.5}
    constants |= {"last": [-1], "square": 2}
    text = f"g(float[{x}] x) => ({outputs}) {{ {body} }}"
    return prepared(text, opset, **constants | changed)


_MEANS = [
    "{1} = ReduceMean<axes=[-1]>({0})",
    "{1} = ReduceMean<axes=[2]>({0})",
    "{1} = GlobalAveragePool({0})",
    "{1}0 = ReduceSum({0}, last) {1} = Div({1}0, four)",
    "{1}0 = ReduceSum<keepdims=0>({0}, last) {1}1 = Mul(fourth, {1}0) {1} = Unsqueeze({1}1, last)",
    "{1}0 = Cast<to=1>({0}) {1}1 = ReduceMean<axes=[-1]>({1}0) {1} = Identity({1}1)",
]
_SQUARES = ["s = Mul({0}, {0})", "s = Pow({0}, two)", "s = Pow({0}, square)"]
_INVERSES = [
    "r = Sqrt(e) i = Reciprocal(r)",
    "r = Sqrt(e) i = Div(one, r)",
    "i = Pow(e, less)",
    "r = Pow(e, half) i = Reciprocal(r)",
]
_RMS_ENDS = [
    "y = Mul(d, i)",
    "n = Mul(i, d) c = Cast<to=1>(n) y = Mul(gain, c)",
    "w = Add(one, gain) n = Mul(d, i) y = Mul(n, w)",
    "k = Mul(i, gain) y = Mul(k, d)",
]
_LAYER_ENDS = [
    *_RMS_ENDS,
    "n = Mul(d, i) y = Add(bias, n)",
    "n = Mul(d, i) a = Mul(n, gain) y = Sub(a, bias)",
    "k = Mul(i, gain) t = Mul(m, k) o = Sub(bias, t) a = Mul(x, k) y = Add(a, o)",
    "k = Mul(i, gain) g = Neg(m) t = Mul(g, k) o = Add(t, bias) a = Mul(x, k) y = Add(a, o)",
]


@settings(max_examples=20)
@given(st.data(), st.booleans())
def test_any_spelling_of_a_layer_norm_becomes_one_op(data, from_raw_squares):
    first, second, square, inverse, end = (
        data.draw(st.sampled_from(x)) for x in (_MEANS, _MEANS, _SQUARES, _INVERSES, _LAYER_ENDS)
    )
    variance = f"{square.format('d')} {second.format('s', 'v')}"
    if from_raw_squares:
        variance = f"{square.format('x')} {second.format('s', 'z')}"
        variance += " mm = Mul(m, m) signed = Sub(z, mm) v = Max(zero, signed)"
    body = f"{first.format('x', 'm')} d = Sub(x, m) {variance} e = Add(eps, v) {inverse} {end}"
    result = fused(_model(body), _FEED, runtime_ops=False)
    assert (result.ops, result.reasons) == ({"LayerNormalization": 1}, [("layer_norm", "fused")])


@settings(max_examples=20)
@given(*map(st.sampled_from, (_MEANS, _SQUARES, _INVERSES, _RMS_ENDS)))
def test_any_spelling_of_an_rms_norm_becomes_one_op(mean, square, inverse, end):
    body = f"d = Tanh(x) {square.format('d')} {mean.format('s', 'v')} e = Add(v, eps)"
    result = fused(_model(f"{body} {inverse} {end}"), _FEED)
    assert result.ops == {"Tanh": 1, "SimplifiedLayerNormalization": 1}


@pytest.mark.parametrize(
    ("opset", "runtime_ops", "op"),
    [
        (22, False, "Sqrt"),
        (22, True, "SimplifiedLayerNormalization"),
        (23, False, "RMSNormalization"),
        (23, True, "RMSNormalization"),
    ],
)
def test_an_rms_norm_is_standard_where_the_opset_has_one_and_leaves_a_bias(opset, runtime_ops, op):
    body = "s = Mul(x, x) v = ReduceMean(s, last) r = Sqrt(v) n = Div(x, r) y = Add(n, bias)"
    ops = fused(_model(body, opset=opset), _FEED, runtime_ops=runtime_ops).ops
    assert ops[op] == ops["Add"] == 1


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        (_NORM.replace("[-1]>(x)", "[1]>(x)").replace("Div(d, r)", "Div(x, r)"), {}),
        (_NORM.replace("Div(d, r)", "Div(x, r)"), {}),
        (_NORM.replace("Div(d, r)", "Mul(d, r)"), {}),
        (_NORM.replace("Div(d, r)", "Div(d, e)"), {}),
        (_NORM.replace("Mul(d, d)", "Pow(d, four)"), {}),
        (_NORM.replace("Mul(d, d)", "Pow(d, gain)"), {"gain": [2.0, 2.0, 2.0, 4.0]}),
        (_NORM.replace("e = Add(v, eps) r = Sqrt(e)", "e = Sqrt(v) r = Add(e, eps)"), {}),
        (_NORM.replace("Add(v, eps)", "Max(v, eps)"), {}),
        (_NORM.replace("[-1]>(s)", "[-1], keepdims=0>(s)"), {}),
        (_NORM.replace("v = Red", "w = Mul(s, gain) v = Red").replace(">(s)", ">(w)"), {}),
        (_NORM.replace("e = Add(v,", "h = Cast<to=10>(v) w = Cast<to=1>(h) e = Add(w,"), {}),
        (_NORM, {"eps": [0.1, 0.2, 0.3, 0.4]}),
        (_NORM, {"eps": -1e-4}),
    ],
)
def test_what_only_resembles_a_norm_is_left(body, constants):
    model = _model(body, **{"gain": [1.0, 2.0, 3.0, 4.0]} | constants)
    assert fused(model, {"x": (4, 4, 4)}).reasons == []


@pytest.mark.parametrize("centring", ["m = ReduceMean<axes=[1]>(x)", "m = ReduceSum(x, last)"])
def test_another_centring_stays_ahead_of_an_rms_norm(centring):
    result = fused(_model(_NORM.replace("m = ReduceMean<axes=[-1]>(x)", centring)), _FEED)
    assert result.reasons == [("runtime_rms_norm", "fused")]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"body": _NORM.replace("[-1]", "[1]")}, "other_axes"),
        ({"body": _NORM.replace("[-1]", "[0, 2]")}, "other_axes"),
        ({"body": _NORM, "x": "b,4,w"}, "unknown_shape"),
        ({"body": _NORM, "outputs": "float[b,4,4] y, float[b,4,1] m"}, "used_elsewhere"),
        ({"body": _NORM.replace("Add(a, bias)", "Add(a, d)")}, "used_elsewhere"),
        (
            {"body": f"{_CENTRED} {_ROOT} k = Div(gain, r) y = Mul(d, k)", "gain": np.eye(4)},
            "broadcast",
        ),
    ],
)
def test_why_a_norm_is_refused(model, reason):
    assert fused(_model(**model), _FEED).reasons == [("layer_norm", reason)]


def test_a_norm_is_refused_if_it_holds_an_excluded_node_or_would_need_a_large_scale():
    assert fused(_model(_NORM), _FEED, excluded="r").reasons == [("layer_norm", "excluded")]
    wide = _model(_NORM, x="b,4,40000", gain=2.0, bias=1.0)
    for model in (wide, _model(_NORM.replace("[-1]", "[1, 2]"))):
        assert fused(model).reasons == [("layer_norm", "adds_weights")]


@pytest.mark.parametrize(
    ("model", "left"),
    [
        ({"body": _NORM, "gain": np.ones((4, 1))}, {"Mul": 1, "Add": 1}),
        ({"body": _NORM, "bias": np.eye(4)}, {"Add": 1}),
        ({"body": _NORM, "bias": np.ones((1, 1, 1, 4)), "outputs": "float[1,b,4,4] y"}, {"Add": 1}),
        ({"body": _NORM, "outputs": "float[b,4,4] y, float[b,4,4] n"}, {"Mul": 1, "Add": 1}),
        ({"body": _NORM, "bias": np.ones((1, 1, 4)), "gain": 3.0}, {}),
        ({"body": _NORM.replace("[-1]", "[1, 2]"), "gain": np.eye(4)}, {}),
        ({"body": f"{_NORM} z = Shape(d)", "outputs": "float[b,4,4] y, int64[3] z"}, {"Shape": 1}),
    ],
)
def test_the_op_takes_as_much_of_the_scale_and_bias_as_it_can(model, left):
    assert fused(_model(**model), _FEED).ops == {"LayerNormalization": 1, **left}


def test_a_norm_in_a_branch_reads_outer_values_and_keeps_their_names():
    body = f"""t = ReduceSum<keepdims=0>(x) c = Greater(t, zero) out = If(c) <
        then_branch = a() => (float[b,4,4] y) {{ {_NORM} }},
        else_branch = b() => (float[b,4,4] z) {{ z = Neg(x) }} >"""
    result = fused(_model(body, outputs="float[b,4,4] out"), _FEED)
    (norm,) = nodes_of(result.model, "LayerNormalization")
    assert [x.name for x in norm.inputs] == ["x", "gain", "bias"]


def test_a_large_offset_and_an_empty_batch_give_what_they_gave():
    offset = np.float32(np.random.default_rng(0).integers(-8, 8, (2, 4, 4)) + 4096)
    model = _model(_NORM.replace("r = Sqrt(e)", "r = Pow(e, half)"))  # which the runtime leaves
    assert fused(model, {"x": offset}, {"x": (0, 4, 4)}).ops == {"LayerNormalization": 1}


def test_other_types_are_left():
    text = f"g(double[2,4] x, double eps) => (double[2,4] y) {{ {_CENTRED} {_ROOT} y = Div(d, r) }}"
    assert fused(prepared(text)).reasons == []


_KERAS = """shape = Shape(x) t = Reshape(x, rows) m = ReduceMean<axes=[0,2,3]>(t) d = Sub(t, m)
    s = ReduceSumSquare<axes=[0,2,3], keepdims=0>(d) v = Div(s, four) f = Reshape(m, last)
    count = Shape(f) ones = Expand(one, count) zeros = Expand(zero, count)
    n = BatchNormalization<epsilon=0.1>(t, ones, zeros, f, v) r = Reshape(n, shape)
    a = Mul(r, gain) y = Add(a, bias)"""


@pytest.mark.parametrize(
    ("old", "new", "rows"),
    [
        ("Div(s, four)", "Div(s, two)", 4),
        ("Div(s, four)", "Div(s, two)", 2),
        ("Sub(t, m)", "Sub(t, one)", 4),
        ("Expand(one,", "Expand(two,", 4),
        ("Expand(zero,", "Expand(two,", 4),
        ("shape = Shape(x)", "u = Transpose<perm=[1,0,2]>(x) shape = Shape(u)", 4),
    ],
)
def test_keras_2s_batch_norm_of_rows_is_a_layer_norm_and_its_likes_are_not(old, new, rows):
    assert fused(_model(_KERAS, rows=[1, -1, 4, 1]), _FEED).ops == {"LayerNormalization": 1}
    model = _model(_KERAS.replace(old, new), rows=[1, -1, rows, 1])
    assert fused(model, _FEED, only=["layer_norm"]).reasons == []
