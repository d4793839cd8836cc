"""Masked scores go to 16 bits, and neither overflow nor give a NaN that the original does not."""

from itertools import cycle

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpconvert
from lpconvert.evaluate.per_node import gather_evidence
from lpconvert.graph.serde import to_proto
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.settings.options import SampleOptions
from tests import judge
from tests.helpers import op_counts, run
from tests.precisions.half.support import X, convert, graph, lowered, normal, recipe_for

LOWEST = float(np.finfo(np.float32).min)
KEEP = np.arange(8) < np.c_[[8, 3, 1, 0]]
INPUTS = "float[4, 8] x, bool[4, 8] keep, float[4, 8] fed"
FEED = {"x": X, "keep": KEEP, "fed": np.where(KEEP, 0, LOWEST).astype(np.float32)}
RAISED = Decision(Precision.FP32, Reason.BUDGET, "")
# Each makes {s} from the scores {a}.
MASKINGS = {
    "chosen": "{s}m = Where(keep, zero, low) {s} = Add({a}, {s}m)",
    "scaled": "{s}f = Cast<to = 1>(keep) {s}n = Sub(one, {s}f) {s}m = Mul({s}n, low)"
    " {s} = Add({s}m, {a})",
    "subtracted": "{s}n = Not(keep) {s}f = Cast<to = 1>({s}n) {s}m = Mul({s}f, high)"
    " {s} = Sub({a}, {s}m)",
    "constant": "{s} = Add({a}, table)",
    "selected": "{s} = Where(keep, {a}, low)",
    "given": "{s} = Add({a}, fed)",
    "given and summed": "{s}m = Add(fed, table) {s} = Add({a}, {s}m)",
    "given and scaled": "{s}m = Div(fed, one) {s} = Add({a}, {s}m)",
    "with a bias": "{s}w = Where(keep, zero, low) {s}m = Add({s}w, bias) {s} = Add({a}, {s}m)",
    "floored": "{s}w = Where(keep, zero, endless) {s}m = Max({s}w, low) {s} = Add({a}, {s}m)",
    "bounded": "{s}m = Add({a}, table) {s} = Max({s}m, low)",
}


def masked(body, low=LOWEST, outputs="float[4, 8] y", **options):
    numbers = {"zero": 0.0, "one": 1.0, "low": low, "high": -low, "last": [-1], "first": [0]}
    arrays = {"table": np.where(KEEP, 0, low), "bias": normal(4, 8, seed=5), "endless": -np.inf}
    return graph(f"a = MatMul(x, W) {body}", INPUTS, outputs, **numbers, **arrays, **options)


def masking(kind, a="a", s="s"):
    return MASKINGS[kind].format(a=a, s=s)


@pytest.mark.parametrize(("kind", "precision"), list(zip(MASKINGS, cycle(["fp16", "bf16"]))))
def test_scores_and_softmax_are_lowered_and_a_row_without_keys_stays_uniform(kind, precision):
    model = masked(f"{masking(kind)} y = Softmax(s)", low=-1e30)
    result = convert(model, precision, samples=[FEED])
    assert {"s", "y"} <= result.lowered
    assert result.sqnr(**FEED) > 40


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(list(MASKINGS)), min_size=1, max_size=3),
    st.sampled_from([LOWEST, -np.inf, -1e9, -65504.0, -1e4]),
    st.sampled_from(["fp16", "bf16"]),
    st.data(),
)
def test_any_plan_for_any_masks_is_finite_where_the_original_is(kinds, low, precision, data):
    steps = [masking(kind, f"s{at}", f"s{at + 1}") for at, kind in enumerate(kinds)]
    body = f"s0 = Add(a, far) {' '.join(steps)} y = Softmax(s{len(kinds)})"
    recipe = recipe_for(masked(body, low, far=-32.0), precision)
    names = sorted(name for name, x in recipe.plan.decisions.items() if x.is_lowered)
    raised = data.draw(st.sets(st.sampled_from(names)))
    actual = lowered(recipe, recipe.replan(dict.fromkeys(raised, RAISED))).run(**FEED)["y"]
    expected = run(recipe.model, **FEED)["y"]
    assert np.isfinite(actual[np.isfinite(expected)]).all()
    is_number = np.isfinite(expected[:3])
    np.testing.assert_allclose(actual[:3][is_number], expected[:3][is_number], atol=0.1)
    assert not actual[:3][is_number & ~KEEP[:3]].any()


@pytest.mark.parametrize("negation", ["Neg(fed)", "Sub(zero, fed)", "Mul(fed, minus)"])
def test_a_given_mask_of_the_other_sign_gives_no_nan(negation):
    result = convert(masked(f"m = {negation} s = Add(a, m) y = Softmax(s)", minus=-1.0))
    assert result.sqnr(**FEED | {"fed": -FEED["fed"]}) > 55


@pytest.mark.parametrize(("rows", "precision"), [([0, 1, 2, 2], "fp16"), ([0, 1, 2, 3], "fp32")])
def test_a_sampled_row_without_keys_does_not_pass_on_the_luck_of_rounding(
    tmp_path, rows, precision
):
    path = tmp_path / "model.onnx"
    onnx.save(masked(f"{masking('chosen')} y = Softmax(s)"), path)
    feed = FEED | {"keep": KEEP[rows]}
    report = lpconvert.to_fp16(path, eval=[feed], calib=[feed])
    assert report.passed
    assert next(x.precision for x in report.nodes if x.name == "s") == precision
    # The CPU adds the mask in fp32, as a fused kernel does.
    sessions = (judge.session(str(x), optimise=True) for x in (path, report.model.path))
    assert judge.accuracy(*sessions, [feed])["sqnr_db"] > 50


@pytest.mark.parametrize("kind", ["chosen", "given", "given and summed"])
def test_a_guarded_row_of_infinities_still_gives_zeros(kind):
    body = f"{masking(kind)} p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p)"
    result = convert(masked(body, -np.inf))
    feed = FEED | {"fed": np.where(KEEP, 0, -np.inf).astype(np.float32)}
    assert {"s", "p"} <= result.lowered
    assert not result.run(**feed)["y"][3].any()
    assert result.sqnr(**feed) > 55


def test_layers_that_each_cut_one_mask_share_its_limit_and_its_cast():
    layer = "c{0} = Slice(m, first, end, last) s{0} = Add({1}, c{0}) p{0} = Softmax(s{0})"
    body = f"""f = Cast<to = 1>(keep) n = Sub(one, f) m = Mul(n, low) {layer.format(1, "a")}
        b = MatMul(p1, V) end2 = Shape<start = 1>(b) {layer.format(2, "b").replace("end", "end2")}
        y = MatMul(p2, U)"""
    result = convert(masked(body, end=[8]))
    assert op_counts(result.model)["Max"] == 1
    assert result.casts == 4  # of x, keep, the mask and y
    assert result.sqnr(**FEED) > 50


def test_a_mask_at_the_floor_is_not_blamed_for_any_error():
    result = convert(masked(f"{masking('chosen')} y = Softmax(s)", -1e6))
    samples = open_samples([FEED], result.recipe.model, SampleOptions())
    seen = gather_evidence(result.recipe.model, result.model, samples, Runtime()).by_node["s"]
    assert seen.accumulated_sqnr_db > 55 and seen.headroom > 1000


def test_raised_scores_get_the_exact_mask_back():
    recipe = recipe_for(masked(f"{masking('chosen')} y = Softmax(s)", -1e4))
    plan = recipe.replan(dict.fromkeys("asy", RAISED))
    assert to_proto(recipe.lower(plan)) == to_proto(recipe.model)


def test_a_mask_that_is_an_output_too_stays_exact():
    outputs = "float[4, 8] y, float[4, 8] sm"
    result = convert(masked(f"{masking('scaled')} y = Softmax(s)", outputs=outputs))
    assert {"s", "y"} <= result.lowered
    np.testing.assert_array_equal(result.run(**FEED)["sm"], FEED["fed"])


@pytest.mark.parametrize(
    "rest",
    [
        "y = Softmax(s) z = Identity(s)",
        "y = LogSoftmax(s) z = Identity(x)",
        "t = Mul(s, one) y = Softmax(t) z = Identity(x)",
        """t = ReduceMax<axes = [-1]>(s) d = Sub(s, t) e = Exp(d)
        u = ReduceSum(e, last) y = Div(e, u) z = Identity(x)""",
    ],
)
def test_masked_scores_that_more_than_a_softmax_sees_stay_in_fp32(rest):
    model = masked(f"{masking('given')} {rest}", outputs="float[4, 8] y, float[4, 8] z")
    result = convert(model)
    assert result.reasons("s") == ["mask"]
    assert result.sqnr(**FEED) > 55


@pytest.mark.parametrize(
    "body",
    [
        "m = Where(keep, high, zero) s = Add(a, m)",
        "f = Cast<to = 1>(keep) m = Mul(f, high) s = Add(a, m)",
        "m = Where(keep, zero, low) s = Sub(a, m)",
        "s = Add(a, low)",
        "m = Mul(a, low) b = MatMul(x, V) s = Add(b, m)",
    ],
)
def test_a_large_number_that_shifts_the_scores_that_count_is_no_mask_to_saturate(body):
    assert convert(masked(f"{body} y = Softmax(s)", -1e4)).reasons("s", "y") == ["mask"] * 2


def test_scores_that_come_near_the_floor_keep_their_mask_in_fp32():
    model = masked(f"{masking('chosen')} t = Transpose(s) y = Softmax<axis = 0>(t)")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    feed = FEED | {"x": X * 7000}
    result = convert(model, samples=[feed], config="onnxconverter-common")
    assert result.reasons("a", "s", "t", "y") == ["allow", *["overflow"] * 3]
    assert result.sqnr(**feed) > 55


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("attention", "opset"),
    [
        ('com.microsoft.MultiHeadAttention<num_heads = 2>(q, q, q, "", "", m)', 17),
        ('com.microsoft.Attention<num_heads = 2>(q, P, B, "", "", m)', 17),
        ("Attention<q_num_heads = 2, kv_num_heads = 2>(q, q, q, m)", 23),
    ],
)
def test_a_fused_attention_takes_a_saturated_bias(attention, opset, precision):
    model = graph(
        f"q = MatMul(x, W) m = Add(fed, causal) y = {attention}",
        "float[1, 4, 8] x, float[1, 1, 4, 4] fed",
        "float[1, 4, 8] y",
        opset,
        ["com.microsoft"],
        causal=np.triu(np.full((4, 4), -1e30), 1),
        P=normal(8, 24, std=0.3),
        B=normal(24),
    )
    feed = {"x": X[None], "fed": np.tile(np.float32([0, -1e30, 0, 0]), (1, 1, 4, 1))}
    result = convert(model, precision, samples=[feed])
    assert result.reasons("m", "y") == ["mask", "allow"]
    assert result.sqnr(**feed) > 35
    feed["fed"][..., 0] = -1e30
    assert np.isfinite(result.run(**feed)["y"]).all()
