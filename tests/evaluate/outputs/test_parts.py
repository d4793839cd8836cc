"""Unlike things that share an output each hold the budget."""

import pickle

import numpy as np
import pytest

import lpconvert
from lpconvert.evaluate.outputs.parts import OutputParts
from lpconvert.runtime import Runtime
from tests.evaluate.outputs.support import (
    HEADS,
    WIDTH,
    changed,
    compare,
    convert,
    dense_detector,
    failed,
    feeds,
    head_constants,
    jitter,
    model,
    weight,
)
from tests.helpers import prepared, run

SAMPLES = [*feeds(1, 20, count=4), *feeds(1, 12, count=4)]
VALID = "top = ReduceMin<axes = [2]>(x) valid = Greater(top, least)"
TAILS = {
    "plain": ("y = Identity(both)", {}),
    "transposed": ("y = Transpose<perm = [0, 2, 1]>(both)", {}),
    "flattened": ("y = Reshape(both, flat)", {"flat": [1, 1, -1]}),
    "reordered": ("y = Gather<axis = 2>(both, order)", {"order": [4, 0, 5, 1, 6, 2, 3]}),
    "padded": ("y = Pad(both, pads, fill)", {"pads": [0, 0, 0, 0, 5, 0], "fill": -1.0}),
    "rescaled": ("y = Mul(both, two)", {"two": 2.0}),
    "split": ("first, y = Split<axis = 1>(both)", {}),
    "cast": ("wide = Cast<to = 11>(both) y = Cast<to = 1>(wide)", {}),
    "picked": ("best = ArgMax<axis = 1, keepdims = 0>(logits) at = Squeeze(best) "
               "y = Gather<axis = 1>(both, at)", {}),
    "branch": ("y = If(on) <then_branch = a () => (float[?, ?, ?] p) { p = Identity(both) }, "
               "else_branch = b () => (float[?, ?, ?] q) { q = Neg(both) }>", {"on": True}),
    "clamped": ("y = Relu(both)", {}),
    "floored": ("y = Max(both, zero)", {"zero": 0.0}),
    "masked": (f"{VALID} keep = Cast<to = 1>(valid) y = Mul(keep, both)", {"least": -2.0}),
    "gated": ("top = ReduceMax<axes = [2]>(raw) gate = Sigmoid(top) y = Mul(gate, both)", {}),
    "shifted": ("top = ReduceMin<axes = [2]>(x) by = Mul(top, tiny) y = Sub(both, by)",
                {"tiny": 1e-5}),
    "scaled at run time": ("top = ReduceMax<axes = [2]>(x) one = Div(top, top) "
                           "by = Concat<axis = 2>(top, top, top, top, one, one, one) "
                           "y = Mul(by, both)", {}),
    "averaged": ("other = Concat<axis = 2>(boxes, scores) y = Mean(both, other)", {}),
    "zero where invalid": (f"{VALID} size = Shape(both) zeros = ConstantOfShape(size) "
                           "y = Where(valid, both, zeros)", {"least": -2.0}),
    "filled": (f"{VALID} y = Where(valid, both, fill)", {"least": -2.0, "fill": -1e9}),
    "listed": ("list = SequenceConstruct(boxes, scores) "
               "y = ConcatFromSequence<axis = 2>(list)", {}),
    "appended": ("none = SequenceEmpty() one = SequenceInsert(none, boxes) "
                 "list = SequenceInsert(one, scores) y = ConcatFromSequence<axis = 2>(list)", {}),
    "looped": ('steps = Loop(trips, "") <body = b (int64 i, bool go) => (bool on, float[?, ?, ?] p)'
               "{ on = Identity(go) p = Concat<axis = 2>(boxes, scores) }> "
               "y = Squeeze(steps, at)", {"trips": 2, "at": [1]}),
}  # fmt: skip


def lose_scores(original):
    return changed(original, prior=lambda prior: prior - 50)


@pytest.mark.parametrize("tail", TAILS)
def test_lost_scores_fail_however_the_values_are_moved_afterwards(tail):
    body, constants = TAILS[tail]
    original = dense_detector(body, **constants)
    report = compare(original, lose_scores(original), SAMPLES)
    assert report.outputs[0].sqnr_db > 40
    [check] = [x for x in report.checks if not x.passed]
    assert (check.output, check.value) == ("y", pytest.approx(0, abs=0.1))
    assert "scores" in check.part and check.part in check.detail
    assert compare(original, changed(original, w_score=jitter(0.003)), SAMPLES).passed


def test_a_part_is_named_by_its_place_and_its_source():
    original = dense_detector()
    parts = compare(original, original, SAMPLES).outputs[0].parts
    assert [x.name for x in parts] == ["y[:, :, 0:4] (boxes)", "y[:, :, 4:7] (scores)"]


def test_a_slice_that_was_assigned_to_is_a_part():
    body = f"{HEADS} y = ScatterElements<axis = 2>(boxes, places, scores)"
    places = np.full((1, 20, 1), 3)
    original = model(
        f"float[1, 20, {WIDTH}] x", "float[1, 20, 4] y", body, **head_constants(1), places=places
    )
    assert failed(compare(original, lose_scores(original), SAMPLES[:4])) == ["min_sqnr"]


def test_the_search_meets_the_budget_in_the_smaller_part(tmp_path):
    options = {"calib": feeds(1, 64, count=16), "ignore_speed": True, "min_sqnr": 50}
    constants = head_constants(32) | {"w_box": weight(0, 256), "corners": 3000.0}
    body = f"{HEADS} y = Concat<axis = -1>(boxes, scores)"
    original = model(f"float[1, n, {WIDTH}] x", "float[1, n, 288] y", body, **constants)
    unaided = convert(lpconvert.to_int8, original, tmp_path, search=False, **options)
    assert unaided.outputs[0].sqnr_db > 50 and failed(unaided) == ["min_sqnr"]
    report = convert(lpconvert.to_int8, original, tmp_path, **options)
    assert report.passed and min(x.sqnr_db for x in report.outputs[0].parts) >= 50


def parts_of(body, **constants):
    graph = prepared(f"g (float[1, {WIDTH}] x) => (float[?, ?] y) {{ {body} }}", **constants)
    [feed], parts = feeds(1, count=1), OutputParts(graph, Runtime())
    parts.numbers(feed, run(graph, **feed))
    numbers = pickle.loads(pickle.dumps(parts)).numbers(feed, run(graph, **feed))
    if not numbers:
        return None
    return (np.searchsorted(np.unique(numbers["y"]), numbers["y"]) + 1).tolist()


def test_the_scales_of_a_detector_share_their_scores():
    body = """a = MatMul(x, w1) l = MatMul(x, w2) b = Sigmoid(l) fine = Concat<axis = 1>(a, b)
        c = MatMul(x, w3) m = MatMul(x, w4) d = Sigmoid(m) coarse = Concat<axis = 1>(c, d)"""
    weights = {f"w{seed}": weight(seed, 1) for seed in range(1, 5)}
    assert parts_of(f"{body} y = Concat<axis = 0>(fine, coarse)", **weights) == [[1, 2], [3, 2]]
    assert parts_of(f"{body} y = Concat<axis = 1>(fine, coarse)", **weights) == [[1, 2, 3, 4]]


@pytest.mark.parametrize(("gain", "weights_gain"), [(300.0, 1), (0.5, 600)])
def test_halves_of_one_layout_and_different_sizes_each_hold_the_budget(gain, weights_gain):
    heads = zip("abcd", ["large", "large", "small", "small"], strict=True)
    body = " ".join(f"l{x} = MatMul(x, w{x}) {x} = Mul(l{x}, {scale})" for x, scale in heads)
    body += " p = Concat<axis = 2>(a, b) q = Concat<axis = 2>(c, d) y = Concat<axis = 1>(p, q)"
    weights = {f"w{x}": weight(ord(x), 2) * (weights_gain if x in "ab" else 1) for x in "abcd"}
    inputs = f"float[1, n, {WIDTH}] x"
    original = model(inputs, "float[?, ?, ?] y", body, large=gain, small=0.5, **weights)
    report = compare(original, changed(original, small=np.zeros_like), SAMPLES)
    assert report.outputs[0].sqnr_db > 40 and set(failed(report)) == {"min_sqnr"}


INNER_CONCATS = {
    "dense block": """a = MatMul(x, w) ab = Concat<axis = 1>(x, a) b = MatMul(ab, tall)
        all = Concat<axis = 1>(ab, b) scaled = Mul(all, two) y = Relu(scaled)""",
    "class token": """a = MatMul(x, w) tokens = Concat<axis = 0>(token, a)
        mixed = MatMul(tokens, w) y = Add(tokens, mixed)""",
    "rotary halves": """q = MatMul(x, w) low, high = Split<axis = 1>(q) minus = Neg(high)
        turned = Concat<axis = 1>(minus, low) sin = Sin(x) cos = Cos(x)
        a = Mul(q, cos) b = Mul(turned, sin) y = Add(a, b)""",
    "cache": """new = MatMul(x, w) keys = Concat<axis = 0>(x, new) read = MatMul(keys, w)
        gate = Sigmoid(read) y = Mul(keys, gate)""",
    "two directions": """a = MatMul(x, w) b = MatMul(x, w) c = Tanh(b) both = Concat<axis = 1>(a, c)
        next = MatMul(both, tall) y = Tanh(both)""",
    "joined mask": """a = MatMul(x, w) on = Greater(x, two) off = Less(x, two)
        both = Concat<axis = 0>(on, off) mask = Cast<to = 1>(both) y = Mul(a, mask)""",
}


@pytest.mark.parametrize("network", INNER_CONCATS)
def test_an_inner_concat_makes_no_parts(network):
    constants = {"w": weight(0, WIDTH), "tall": weight(1, 2 * WIDTH).T, "token": weight(2, 1).T}
    body = INNER_CONCATS[network]
    constants = {name: x for name, x in constants.items() if name in body}
    outputs = "float[?, ?] y" + (", float[?, ?] next" if "next" in body else "")
    original = model(f"float[1, {WIDTH}] x", outputs, body, two=2.0, **constants)
    report = compare(original, changed(original, w=jitter(0.003)), feeds(1))
    assert report.passed and not report.outputs[0].parts


@pytest.mark.parametrize(
    "tail",
    [
        "bytes = Cast<to = 2>(lit) y = Transpose(bytes)",
        "bytes = Cast<to = 2>(lit) a, b = Split<axis = 2>(bytes) y = Concat<axis = 2>(b, a)",
        "whole = Cast<to = 6>(lit) held = Clip(whole, low, high) y = Cast<to = 2>(held)",
    ],
)
def test_pixels_stay_pixels_when_they_are_moved_after_the_cast(tail):
    body = f"a0 = MatMul(x, w) a1 = Sigmoid(a0) lit = Mul(a1, white) {tail}"
    limits = {"white": 255.0, "low": np.int32(0), "high": np.int32(255)}
    original = model(f"float[1, n, {WIDTH}] x", "uint8[?, ?, ?] y", body, w=weight(0, 8), **limits)
    report = compare(original, changed(original, w=jitter(0.01)), SAMPLES)
    assert report.passed and report.outputs[0].equal_share < 0.9
    assert set(failed(compare(original, changed(original, w=np.negative), SAMPLES))) == {"min_sqnr"}


def test_the_steps_of_one_cell_are_one_part():
    body = "a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) d = Tanh(c) y = Concat<axis = 0>(b, d)"
    assert parts_of(body, w=weight(0, WIDTH)) is None


def test_classes_stored_as_floats_must_be_equal():
    body = f"""{HEADS} best = ArgMax<axis = 2>(logits) far = Add(best, offset)
        label = Cast<to = 1>(far) y = Concat<axis = 2>(boxes, label)"""
    original = model(
        f"float[1, n, {WIDTH}] x", "float[1, n, 5] y", body, offset=900, **head_constants()
    )
    other = changed(original, w_score=lambda w: w[:, ::-1])
    assert failed(compare(original, other, SAMPLES)) == ["min_equal"]


def test_a_poor_channel_draws_a_warning_where_the_graph_shows_no_parts():
    w = weight(0, 6) * np.float32([300, 300, 300, 300, 1, 300])
    original = model(f"float[1, n, {WIDTH}] x", "float[1, n, 6] y", "y = MatMul(x, w)", w=w)
    report = compare(original, changed(original, w=lambda w: w * (np.arange(6) != 4)), SAMPLES)
    assert "y[:, :, 4] has only 0.0 dB" in " ".join(report.warnings)
    assert not compare(original, changed(original, w=jitter(0.01)), SAMPLES).warnings
