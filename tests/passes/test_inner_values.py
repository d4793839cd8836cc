"""What a fused op holds inside is observed, rounded and shown as its results are."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpconvert
from lpconvert.analysis.cost import multiply_adds
from lpconvert.evaluate.per_node import gather_evidence
from lpconvert.evaluate.session import open_faithfully
from lpconvert.graph.serde import to_proto
from lpconvert.passes.emulate_tf32 import round_to_tf32
from lpconvert.passes.inner_values import fused_nodes, with_inner_values
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.settings.options import SampleOptions
from lpconvert.target import load_target
from tests.helpers import run, sqnr_db
from tests.precisions.half.support import FP32, convert, graph, normal, recipe_for

EYE = np.eye(8)
PACKED = "com.microsoft.Attention<num_heads = 2"
MULTI = "com.microsoft.MultiHeadAttention<num_heads = 2"
BY_HEAD = "r = Reshape(a, heads) h = Transpose<perm = [0, 2, 1, 3]>(r)"
FORMS = [
    "y = com.microsoft.SkipLayerNormalization(a, x, g, b, b)",
    'n, "", "", y = com.microsoft.SkipSimplifiedLayerNormalization(a, x, g, b)',
    "y = com.microsoft.BiasGelu(a, b)",
    "y = com.microsoft.FastGelu(a, b)",
    f"y = {PACKED}>(a, P, B)",
    f"y = {PACKED}, unidirectional = 1, scale = 0.3>(a, P, B)",
    f"y = {PACKED}, qkv_hidden_sizes = [4, 4, 8]>(a, narrow, short)",
    f"y = {PACKED}>(a, P, B, lengths)",
    f"y = {MULTI}>(a, x, a, B)",
    f'{BY_HEAD} y, k, v = {MULTI}, unidirectional = 1>(a, x, a, B, "", "", h, h)',
    f"{BY_HEAD} y = {MULTI}>(a, h, h, B)",
    f"{BY_HEAD} u = Unsqueeze(h, front) c = Concat<axis = 0>(u, u)"
    f' y, cache = {PACKED}, unidirectional = 1>(a, P, B, "", c)',
    f"y = {MULTI}>(a, x, a, B, lengths)",
    f"{BY_HEAD} z = Attention<is_causal = 1>(h, h, h) t = Transpose<perm = [0, 2, 1, 3]>(z)"
    " s = Shape(a) y = Reshape(t, s)",
    "k = MatMul(x, thin) v = MatMul(a, thin)"
    " y = Attention<q_num_heads = 2, kv_num_heads = 1>(a, k, v)",
]


def fused(body, opset=23, **changed):
    constants = {"g": 1 + normal(8, std=0.1), "b": normal(8), "B": normal(24), "short": normal(16)}
    constants |= {"P": normal(8, 24, std=0.3), "narrow": normal(8, 16, std=0.3)}
    constants |= {"thin": normal(8, 4, std=0.3), "heads": [0, 0, 2, 4], "front": [0]}
    sides = "float[m, n, 8] x, int32[m] lengths", "float[m, n, 8] y"
    return graph(
        f"a = MatMul(x, W) {body}", *sides, opset, ["com.microsoft"], **constants | changed
    )


def feed_of(x):
    return {"x": np.float32(x), "lengths": np.full(len(x), max(x.shape[1] - 1, 1), np.int32)}


@pytest.mark.parametrize("form", FORMS)
def test_an_opened_op_computes_the_same_and_its_emulation_nearly_so(form):
    result = convert(fused(form, 9 if "Gelu" in form else 23))
    model = result.recipe.model
    opened = with_inner_values(model, fused_nodes(model, FP32))
    assert len(opened.inner) == 1 and result.casts == 2
    sessions = Runtime().open(opened.model), open_faithfully(result.model, Runtime())
    for batch, length in ((1, 1), (3, 5)):
        feed = feed_of(normal(batch, length, 8))
        exact, emulated = (sqnr_db(run(model, **feed)["y"], x.run(feed)["y"]) for x in sessions)
        assert exact > 110 and 50 < emulated < 90


def in_thirds(*numbers):
    return np.hstack([EYE * x for x in numbers]), np.repeat(numbers, 8)


# The inputs and results of each are small, or at least fit.
OVERFLOWS = {
    "skip": ("y = com.microsoft.SkipLayerNormalization(a, a, g, b, big)", 1.5e4, {}),
    "rms": ("y = com.microsoft.SkipSimplifiedLayerNormalization(a, a, g, big)", 1.5e4, {}),
    "gelu": ("y = com.microsoft.BiasGelu(a, big)", -3e4, {"big": np.full(8, -4e4)}),
    "queries": (f"y = {PACKED}>(a, P, B)", 100, {"P": in_thirds(1e3, 1e-3, 1)[0]}),
    "key bias": (
        f"y = {MULTI}, scale = 1e-9>(a, a, a, B)",
        3e4,
        {"B": in_thirds(0.0, 4e4, 0.0)[1]},
    ),
    "scores": (f"y = {MULTI}>(a, a, a)", 300, {}),
    "scores with lengths": (f"y = {PACKED}>(a, P, B, lengths)", 300, {"P": in_thirds(1, 1, 1)[0]}),
    "standard scores": ("y = Attention<q_num_heads = 2, kv_num_heads = 2>(a, a, a)", 300, {}),
}


def overflowing(kind):
    body, size, changed = OVERFLOWS[kind]
    model = fused(body, W=EYE, **{"big": np.linspace(0, 4e4, 8)} | changed)
    return model, feed_of(size * (1 + normal(1, 3, 8, std=0.02)))


@pytest.mark.parametrize("kind", OVERFLOWS)
def test_an_overflow_inside_is_observed_emulated_and_named(kind):
    model, feed = overflowing(kind)
    blind = convert(model)
    assert not np.isfinite(open_faithfully(blind.model, Runtime()).run(feed)["y"]).all()
    samples = open_samples([feed], blind.recipe.model, SampleOptions())
    findings = gather_evidence(blind.recipe.model, blind.model, samples, Runtime())
    assert findings.first_overflow == "y" and set(findings.by_node) <= {"a", "y", "x/to_f16"}
    assert findings.by_node["y"].overflows and findings.by_node["y"].headroom < 1
    informed = recipe_for(model, samples=[feed]).plan
    assert informed["a"].is_lowered and informed["y"].reason == "overflow"
    assert informed["y"].detail.startswith("Inside it")


def test_a_residual_stream_that_overflows_keeps_its_norms_and_no_other_product():
    norm = "com.microsoft.SkipSimplifiedLayerNormalization"
    body = f"""n, "", "", s = {norm}(a, x, g) h = MatMul(n, loud) m, "", "", t = {norm}(h, s, g)
        q = MatMul(m, V) k = {norm}(q, t, g) y = MatMul(k, U)"""
    feed = feed_of(normal(1, 3, 8))
    result = convert(fused(body, loud=normal(8, 8, std=2e4)), probes=[feed])
    assert result.lowered == set("anqy") and result.reasons(*"hmk") == ["overflow"] * 3
    samples = open_samples([feed], result.recipe.model, SampleOptions())
    seen = gather_evidence(result.recipe.model, result.model, samples, Runtime()).by_node
    assert 55 < seen["n"].own_sqnr_db < 90 and seen["m"].high > 65504
    assert result.sqnr(**feed) > 50


def test_compare_fails_a_file_that_overflows_inside_an_op_that_the_original_lacks(tmp_path):
    model, feed = overflowing("skip")
    big = np.linspace(0, 4e4, 8)
    original = fused("s = Sum(a, a, big) y = LayerNormalization(s, g, b)", W=EYE, big=big)
    onnx.save(original, tmp_path / "a.onnx")
    onnx.save(to_proto(convert(model).model), tmp_path / "b.onnx")
    report = lpconvert.compare_models(tmp_path / "a.onnx", tmp_path / "b.onnx", eval=[feed])
    assert report.passed is False and report.first_overflow == "y"


@settings(max_examples=8)
@given(st.integers(0, 99), st.floats(1, 8))
def test_the_emulation_rounds_projections_and_scores_as_the_spelled_out_ops_do(seed, spread):
    def half(array):
        return np.float32(np.float16(array))

    x, weight = half(normal(5, 8, std=spread, seed=seed)), half(normal(8, 24, std=0.3))
    model = convert(fused(f"y = {PACKED}>(a, P, B)", W=EYE)).model
    packed = half(half(x @ weight) + half(normal(24)))
    queries, keys, values = packed.reshape(5, 3, 2, 4).transpose(1, 2, 0, 3)
    scores = half(queries @ keys.transpose(0, 2, 1) / 2)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    expected = (shares / shares.sum(-1, keepdims=True) @ values).transpose(1, 0, 2)
    actual = open_faithfully(model, Runtime()).run(feed_of(x[None]))["y"]
    assert sqnr_db(half(expected).reshape(1, 5, 8), actual) > 80


def test_tf32_rounds_the_projected_values_of_an_fp32_attention_and_not_its_bias():
    model = recipe_for(fused(f"y = {PACKED}>(a, P, B)", W=EYE, P=in_thirds(1.0, 1, 1)[0])).model
    x = round_to_tf32(normal(1, 1, 8))
    actual = open_faithfully(model, Runtime(), load_target("cuda")).run(feed_of(x))["y"]
    np.testing.assert_array_equal(actual, round_to_tf32(x + normal(24)[16:]))


def test_attention_counts_its_projections_and_its_cache_as_work():
    shapes = dict.fromkeys("axy", (3, 5, 8)) | {"k": (3, 2, 10, 4)}
    packed, cached = (recipe_for(fused(FORMS[at])).model.graph[-1] for at in (4, 9))
    assert multiply_adds(packed, shapes) == 15 * 8 * 24 + 2 * 15 * 8 * 5
    assert multiply_adds(cached, shapes) == 2 * 15 * 8 * 10


def test_the_first_norm_after_the_embeddings_needs_no_casts():
    body = """t = Gather(table, ids) p = Gather(places, ids) s = Add(t, p)
        n = LayerNormalization(s, g) y = MatMul(n, W)"""
    tables = {"table": normal(64, 8), "places": normal(32, 8), "g": normal(8)}
    result = convert(graph(body, "int64[4] ids", **tables))
    assert result.lowered == set("tpsny") and result.casts == 1
