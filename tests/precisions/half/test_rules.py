"""The safety rules, on several spellings of each pattern."""

import numpy as np
import pytest

from lpconvert.errors import SampleError
from tests.precisions.half.support import FP32, X, convert, graph, normal

FLOAT_MAX = float(np.finfo(np.float32).max)
NUMBERS = {
    "eps": 1e-3,
    "two": 2.0,
    "root": -0.5,
    "one": 1.0,
    "last": [-1],
    "bands": np.full((8, 8), 0.125),
    "mean": np.full((8, 1), 0.125),
}
MEAN = "ReduceMean<axes = [-1]>"
NORMS = {
    "rms": f"s = Pow(h, two) v = {MEAN}(s) e = Add(v, eps) r = Sqrt(e) n = Div(h, r)",
    "power": f"s = Mul(h, h) v = {MEAN}(s) e = Add(v, eps) r = Pow(e, root) n = Mul(r, h)",
    "l1": "s = Abs(h) v = ReduceSum(s, last) e = Max(v, eps) n = Div(h, e)",
    "l2": """r = ReduceL2<axes = [-1]>(h) e = Clip(r, eps)
        z = Shape(h) w = Expand(e, z) n = Div(h, w)""",
    "product": "s = Mul(h, h) v = MatMul(s, mean) r = Sqrt(v) i = Reciprocal(r) n = Mul(h, i)",
    "einsum": """v = Einsum<equation = "ij,ij->i">(h, h)
        u = Unsqueeze(v, last) r = Sqrt(u) n = Div(h, r)""",
    "layer": f"""m = {MEAN}(h) c = Sub(h, m) d = Sub(h, m) s = Mul(c, d) v = {MEAN}(s)
        e = Add(v, eps) r = Sqrt(e) n = Div(c, r)""",
    "moments": f"""m = {MEAN}(h) s = Mul(h, h) q = {MEAN}(s) p = Mul(m, m) v = Sub(q, p)
        e = Add(v, eps) r = Sqrt(e) i = Div(one, r) c = Sub(h, m) n = Mul(c, i)""",
    "scaled": "k = Mul(eps, h) s = Mul(h, k) v = ReduceSum(s, last) r = Sqrt(v) n = Div(h, r)",
    "no root": "s = Mul(h, h) v = ReduceSum(s, last) n = Div(h, v)",
    "logarithm": """g = Relu(h) p = Mul(g, g) q = Mul(g, g) s = Add(p, q) v = MatMul(s, bands)
        e = Add(v, eps) n = Log(e)""",
    "one op": "n = MeanVarianceNormalization<axes = [1]>(h)",
    "16-bit stash": "n = LayerNormalization<stash_type = 16>(h, one)",
}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_stays_in_fp32_whatever_the_lists_say(norm, precision):
    model = graph(f"h = MatMul(x, W) {NORMS[norm]} y = MatMul(n, V)", **NUMBERS)
    result = convert(model, precision, config="onnxconverter-common", target="generic")
    assert result.lowered - {"k", "g"} == {"h", "y"}
    assert result.reasons("n") == ["normalisation"]
    assert result.sqnr(x=X * 500) > 35


def test_layer_normalization_accumulates_in_fp32_by_definition_and_may_follow():
    model = graph("h = MatMul(x, W) y = LayerNormalization(h, gain)", gain=np.ones(8))
    assert convert(model).lowered == {"h", "y"}


def test_a_square_that_is_never_summed_is_no_norm():
    model = graph("h = MatMul(x, W) s = Mul(h, h) t = Tanh(s) y = Mul(h, t)")
    assert convert(model).lowered == {"h", "s", "t", "y"}


def test_index_arithmetic_stays_exact_through_a_matrix_product():
    body = """a = MatMul(x, W) y = MatMul(a, V) p = MatMul(at, strides)
        q = Add(p, one) i = Cast<to = 7>(q)"""
    model = graph(
        body,
        "float[4, 8] x, float[1, 2] at",
        "float[4, 8] y, int64[1, 1] i",
        strides=[[4001.0], [1.0]],
        one=1.0,
    )
    result = convert(model)
    assert result.reasons("p", "q", "i") == ["index_arithmetic"] * 3
    assert result.run(x=X, at=np.float32([[3, 1]]))["i"] == 12005


def test_an_index_that_is_the_models_prediction_stops_at_the_last_layer():
    body = "a = MatMul(x, W) b = MatMul(a, V) s = Sigmoid(b) p = Mul(s, side) y = Cast<to = 7>(p)"
    result = convert(graph(body, outputs="int64[4, 8] y", side=640.0))
    assert result.lowered == {"a", "b"}


def test_index_arithmetic_is_followed_through_a_loop():
    body = """y = MatMul(x, W)
        total = Loop(steps, "", zero) <
            body = b (int64 i, bool go, float so_far) => (bool on, float sum) {
            on = Identity(go) sum = Add(so_far, stride) }>
        index = Cast<to = 7>(total)"""
    model = graph(body, outputs="float[4, 8] y, int64 index", steps=3, zero=0.0, stride=2049.0)
    result = convert(model, config="aggressive")
    assert result.lowered == {"y"}
    assert result.run(x=X)["index"] == 6147


def test_computed_resize_scales_stay_while_the_resize_is_lowered():
    body = 'a = MatMul(x, W) s = Mul(k, k) y = Resize(a, "", s)'
    result = convert(graph(body, "float[4, 8] x, float[2] k", "float[?, ?] y"), config="aggressive")
    assert result.lowered == {"a", "y"}
    assert result.value("s").dtype == FP32


def test_rotary_angles_stay_but_their_use_is_lowered():
    body = (
        "p = Cast<to = 1>(at) angle = MatMul(p, rate) c = Cos(angle) q = MatMul(x, W) y = Mul(q, c)"
    )
    result = convert(graph(body, "float[4, 8] x, int64[4, 1] at", rate=normal(1, 8)))
    assert result.lowered == {"q", "y"}
    assert result.sqnr(x=X, at=np.int64([[4097], [5001], [9999], [30001]])) > 55


def test_a_product_with_a_vector_of_frequencies_is_no_learned_layer():
    body = "angle = MatMul(t, rate) s = Sin(angle) y = MatMul(s, W)"
    result = convert(graph(body, "float[4, 1] t", rate=normal(1, 8)))
    assert result.lowered == {"y"}
    assert result.sqnr(t=np.float32([[1], [77], [500], [999]])) > 55


def test_a_size_is_never_cast_to_16_bits():
    body = "a = MatMul(x, W) n = Size(a) f = Cast<to = 1>(n) y = Div(a, f)"
    result = convert(graph(body, "float[n, 8] x", "float[n, 8] y"))
    assert result.lowered == {"a"}
    assert result.sqnr(x=normal(9000, 8)) > 55


def test_a_sine_of_learned_features_is_an_ordinary_activation():
    assert convert(graph("a = MatMul(x, W) y = Sin(a)")).lowered == {"a", "y"}


def test_sampling_positions_stay_as_far_back_as_the_layer_that_predicts_them():
    body = "a = MatMul(at, R) grid = Tanh(a) y = GridSample(x, grid)"
    model = graph(
        body, "float[1, 1, 4, 4] x, float[1, 2, 2, 2] at", "float[1, 1, 2, 2] y", R=normal(2, 2)
    )
    assert convert(model, target="generic").reasons("a", "grid") == ["allow", "index_arithmetic"]


@pytest.mark.parametrize(
    ("body", "constant"),
    [
        ("y = Mul(a, k)", 1e6),
        ("y = Add(a, k)", 1e-12),
        ("y = Div(a, k)", [1.0] * 7 + [1e-9]),
        ("y = Max(a, k)", 1e6),
        ("y = Clip(a, k)", 1e-12),
        ("y = MatMul(a, k)", normal(8, 8, std=1e6)),
        ("y = MatMul(a, k)", normal(8, 8, std=1e-7)),
        ("y = Gemm<beta = 1e7>(a, V, k)", normal(8, std=1e-7)),
        ("z = Shape(W) e = Expand(k, z) y = MatMul(a, e)", 1e6),
        ("z = Shape(W) e = ConstantOfShape<value = float[1] {1e6}>(z) y = MatMul(a, e)", 0.0),
    ],
)
def test_a_constant_that_does_not_fit_keeps_its_reader(body, constant):
    result = convert(graph(f"a = MatMul(x, W) {body}", k=constant))
    assert result.reasons("a", "y") == ["allow", "constant_range"]
    assert result.sqnr(x=X) > 55


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("op", ["Min(a, high)", "Max(a, low)", "Clip(a, low, high)"])
def test_a_bound_is_saturated(op, precision):
    model = graph(f"a = MatMul(x, W) y = {op}", low=-FLOAT_MAX, high=FLOAT_MAX)
    result = convert(model, precision, target="generic")
    assert result.lowered == {"a", "y"}
    assert all(
        np.isfinite(x.const_value.numpy()).all() for x in result.model.graph.initializers.values()
    )


STREAM = "a = MatMul(x, W) b = MatMul(a, G) c = Add(b, a) d = MatMul(c, S) y = MatMul(d, V)"


@pytest.mark.parametrize("source", ["samples", "probes"])
def test_an_observed_overflow_keeps_its_producer_and_readers(source):
    model = graph(STREAM, G=normal(8, 8, std=2e4), S=normal(8, 8, std=1e-3))
    assert not np.isfinite(convert(model).run(x=X)["y"]).all()
    result = convert(model, **{source: [{"x": X}]})
    assert result.reasons("a", "b", "c", "d", "y") == ["allow", *["overflow"] * 3, "allow"]
    assert result.sqnr(x=X) > 55


def test_probes_get_more_headroom_than_samples():
    model, feeds = graph("y = MatMul(x, I)", I=np.eye(8)), [{"x": np.full_like(X, 2e4)}]
    assert convert(model, samples=feeds).reasons("y") == ["allow"]
    assert convert(model, probes=feeds).reasons("y") == ["overflow"]


@pytest.mark.parametrize(("peak", "on_probes"), [(1e-7, "underflow"), (1e-4, "allow")])
def test_only_samples_get_headroom_against_underflow(peak, on_probes):
    model, feeds = graph("y = MatMul(x, I)", I=np.eye(8)), [{"x": np.full_like(X, peak)}]
    assert convert(model, samples=feeds).reasons("y") == ["underflow"]
    assert convert(model, probes=feeds).reasons("y") == [on_probes]


def test_on_probes_a_large_term_of_an_overflowing_sum_is_not_trusted():
    body = "a = MatMul(x, A) b = MatMul(x, B) c = MatMul(x, W) s = Sum(a, b, c) y = Tanh(s)"
    model = graph(body, A=np.eye(8) * 5e4, B=np.eye(8) * 5e3)
    feeds = [{"x": np.ones_like(X)}]
    assert convert(model, probes=feeds).lowered == {"c"}
    assert convert(model, samples=feeds).lowered == {"b", "c"}


def test_a_failing_probe_is_a_note_and_a_failing_sample_is_an_error():
    model = graph("r = Reshape(x, shape) y = MatMul(r, W)", "float[n] x", shape=[4, 8])
    feeds = [{"x": normal(5)}]
    assert convert(model, probes=feeds).recipe.notes[0].startswith("Overflow was not looked for")
    with pytest.raises(SampleError):
        convert(model, samples=feeds)
