"""Layers that predict a length stay in float. Those that choose rows do not."""

import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.index_arithmetic import IndexArithmetic
from lpconvert.passes.emulate_tf32 import tf32_operands
from tests import judge
from tests.helpers import parse, prepared
from tests.precisions.int8.support import normal_feeds, quantize, save, weight

GRAPH = """g (float[16, 64] x) => (float[%s] y) {
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    zeros = Constant<value = int64[1] {0}>()
    ones = Constant<value = int64[1] {1}>()
    half = Constant<value = float {0.5}>()
    encoder = MatMul(x, w)
    hidden = Tanh(encoder)
    head = MatMul(hidden, h)
    score = Exp(head)
    %s
    y = MatMul(frames, v)
}"""
TOTAL = """whole = Ceil(score)
    sum = ReduceSum<keepdims=0>(whole)
    total = Cast<to=7>(sum)
    count = Unsqueeze(total, zeros)
"""
BY_RANGE = "at = Range(zero, total, one) frames = Gather(long, at)"
BY_SLICE = "frames = Slice(long, zeros, count, zeros)"
LONG = "many = Constant<value = int64[2] {16, 1}>() long = Tile(hidden, many) "
LOOP = """frames = Loop(%s) <body = b (int64 i, bool go) => (bool again, float[64] row) {
    picked = Gather(hidden, i)
    row = MatMul(picked, w)
    %s
}>"""
FLAT = "best = ReduceMax<axes=[1], keepdims=0>(score) "
COUNTED = "count = Shape<end=1>(rows) "
PREDICTED = {
    "range": TOTAL + BY_RANGE,
    "slice": TOTAL + BY_SLICE,
    "tile": TOTAL + "times = Concat<axis=0>(count, ones) frames = Tile(hidden, times)",
    "loop": TOTAL + LOOP % ('total, ""', "again = Identity(go)"),
    "mask": TOTAL + "keep = Less(positions, sum) frames = Compress<axis=0>(long, keep)",
    "classes": FLAT + "total = ArgMax<keepdims=0>(best) " + BY_RANGE,
    "spline": FLAT
    + """inside = Greater(best, half) found = NonZero(inside) at = Transpose(found)
    some = GatherND(best, at) blank = Sub(positions, positions) back = ScatterND(blank, at, some)
    sum = ReduceSum<keepdims=0>(back) total = Cast<to=7>(sum) steps = Range(zero, total, one)
    frames = Gather(long, steps)""",
}
CHOSEN = {
    "threshold": """above = Greater(score, half) flags = Cast<to=1>(above)
    sum = ReduceSum<keepdims=0>(flags) total = Cast<to=7>(sum) """
    + BY_RANGE,
    "nonzero": FLAT
    + "above = Greater(best, half) at = NonZero(above) rows = Transpose(at) "
    + COUNTED
    + BY_SLICE,
    "crop": FLAT
    + "top, at = TopK(best, ones) box = Gather(best, at) count = Cast<to=7>(box) "
    + BY_SLICE,
    "window": TOTAL + "end = Add(count, ones) frames = Slice(long, count, end, zeros)",
    "span": FLAT + "count = ArgMax(best) " + BY_SLICE,
}


def arguments(steps, rows="frames"):
    rng = np.random.default_rng(0)
    shapes = {"w": (64, 64), "h": (64, 4), "v": (64, 64)}
    weights = {name: weight(rng, *shape) for name, shape in shapes.items()}
    weights["positions"] = np.arange(256.0)
    return GRAPH % (f"{rows}, 64", LONG + steps), weights


def pinned(steps, **keywords):
    text, weights = arguments(steps, **keywords)
    constraints = IndexArithmetic(GraphAnalysis(prepared(text, **weights))).constraints()
    return {x.node.name for x in constraints if x.reason == "output_length"}


@pytest.mark.parametrize("name", PREDICTED)
def test_the_layers_behind_a_predicted_length_are_found(name):
    assert pinned(PREDICTED[name]) & {"encoder", "head", "y"} == {"encoder", "head"}


@pytest.mark.parametrize("name", CHOSEN)
def test_chosen_rows_are_no_predicted_length(name):
    assert not pinned(CHOSEN[name])


def test_a_stop_token_is_a_predicted_length():
    stop = "gate = ReduceMax<keepdims=0>(row) again = Less(gate, half)"
    found = pinned("yes = Constant<value = bool {1}>() " + LOOP % ('"", yes', stop))
    assert {"encoder", "row"} <= found and "y" not in found


def test_an_output_of_fixed_size_has_no_length_to_keep():
    pooled = "some = Slice(long, zeros, count, zeros) frames = ReduceMax<axes=[0]>(some)"
    assert not pinned(TOTAL + pooled, rows=1)


def test_a_detector_that_casts_its_boxes_keeps_no_layer(rng):
    text, weights = arguments(
        FLAT
        + """top, at = TopK(best, ones) box = Gather(best, at) pixel = Cast<to=7>(box)
        a = Gather(hidden, pixel) b = MatMul(a, v) c = MatMul(b, v) frames = MatMul(c, v)"""
    )
    constraints = IndexArithmetic(GraphAnalysis(prepared(text, **weights))).constraints()
    assert not {x.node.name for x in constraints} & {"encoder", "head"}


@pytest.mark.parametrize(
    ("convert", "options"),
    [("to_int8", {}), ("to_int8", {"weights_only": True}), ("to_fp16", {}), ("to_bf16", {})],
)
def test_lengths_hold_on_unseen_inputs(tmp_path, rng, convert, options):
    text, weights = arguments(PREDICTED["range"])
    original = save(tmp_path, parse(text, **weights))
    report = getattr(lpconvert, convert)(original, calib=normal_feeds(rng, x=(16, 64)), **options)
    reasons = {node.name: node.reason for node in report.nodes}
    assert reasons["encoder"] == reasons["head"] == "output_length" and report.size_ratio < 0.9
    emulated = judge.emulate(judge.with_types(onnx.load(report.model.path))).SerializeToString()
    before, after = (judge.session(x, optimise=False) for x in (str(original), emulated))
    for feed in normal_feeds(rng, 100, x=(16, 64)):
        assert before.run(None, feed)[0].shape == after.run(None, feed)[0].shape


@pytest.mark.parametrize("option", [{"include_nodes": ["encoder"]}, {"include_ops": ["MatMul"]}])
def test_the_user_may_include_them(tmp_path, rng, option):
    text, weights = arguments(PREDICTED["range"])
    feeds = normal_feeds(rng, x=(16, 64))
    result = quantize(tmp_path, parse(text, **weights), feeds, search=False, **option)
    assert result.node("encoder").precision == "int8"


def test_tf32_spares_them_since_the_original_gets_the_same_length_on_a_gpu():
    text, weights = arguments(PREDICTED["range"])
    assert {node.name for node, *_ in tf32_operands(prepared(text, **weights))} == {"y"}
