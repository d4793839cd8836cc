"""Rows that a model chooses are compared as sets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lpconvert
from lpconvert.evaluate.outputs.row_matching import pair_rows
from tests.evaluate.outputs.support import (
    WIDTH,
    changed,
    compare,
    convert,
    failed,
    feeds,
    jitter,
    model,
    nms_detector,
    normal,
    weight,
)

SAMPLES = feeds(1, 100, count=12)
_PICK = """b = Gather<axis = 1>(boxes, kept) s = Gather<axis = 1>(best, kept)
    c = Gather<axis = 1>(classes, kept)"""
_JOINED = f"{_PICK} label = Cast<to = 1>(c) rows = Concat<axis = 2>(b, s, label)"
_COUNT = "n = Shape(kept)"
FORMS = {
    "joined": ("float[1, ?, 6] y", f"{_JOINED} y = Identity(rows)", {}),
    "apart": ("float[1, ?, 4] b, float[1, ?, 1] s, int64[1, ?, 1] c", _PICK, {}),
    "counted": ("float[1, ?, 6] rows, int64[1] n", f"{_JOINED} {_COUNT}", {}),
    "whole pixels": ("int32[1, ?, 4] p, float[1, ?, 1] s", f"{_PICK} p = Cast<to = 6>(b)", {}),
    "padded": (
        "float[1, 400, 6] y",
        f"{_JOINED} long = Pad(rows, pads) y = Slice(long, zero, end, one)",
        {"pads": [0, 0, 0, 0, 400, 0], "zero": [0], "end": [400], "one": [1]},
    ),
}


def detector(form):
    outputs, tail, constants = FORMS[form]
    return nms_detector(outputs, tail, **constants)


@pytest.mark.parametrize("form", FORMS)
def test_a_few_rows_more_or_less_pass(form):
    original = detector(form)
    other = changed(original, w_score=jitter(0.01), w_box=jitter(0.001))
    report = compare(original, other, SAMPLES)
    assert report.passed and 0.95 < report.outputs[0].paired_rows < 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "damage",
    [
        {"threshold": lambda x: x + 0.1},
        {"threshold": lambda x: x + 1},
        {"threshold": lambda x: x - 0.1},
        {"corners": lambda x: x + 40},
        {"w_box": lambda w: w[:, [1, 0, 3, 2]]},
    ],
)
def test_lost_added_or_moved_rows_fail(form, damage):
    original = detector(form)
    assert compare(original, changed(original, **damage), SAMPLES).passed is False


def test_a_row_keeps_its_label_across_outputs():
    original = detector("apart")
    other = changed(original, w_score=lambda w: w[:, ::-1])
    assert "min_rows" in failed(compare(original, other, SAMPLES))


def test_a_wrong_count_fails():
    tail = f"{_JOINED} size = Shape(kept) n = Div(size, by)"
    original = nms_detector(FORMS["counted"][0], tail, by=1)
    report = compare(original, changed(original, by=lambda x: 2), SAMPLES)
    assert [x.output for x in report.checks if not x.passed] == ["n"]


def test_a_detector_that_found_nothing_is_not_measured():
    original = changed(detector("joined"), threshold=lambda x: x + 1)
    report = compare(original, original, SAMPLES, min_sqnr=None)
    assert report.passed is None and "Nothing could be measured in y" in report.warnings[0]


def test_a_detector_converts_whole(tmp_path):
    report = convert(lpconvert.to_fp16, detector("joined"), tmp_path, calib=SAMPLES)
    assert report.passed and report.ops["MatMul"]["fp16"] == 2


def classifier(outputs, tail="", **constants):
    body = f"logits = MatMul(x, w) top, ids = TopK(logits, k) {tail}"
    return model(f"float[n, {WIDTH}] x", outputs, body, w=weight(0, 500), k=[50], **constants)


@pytest.mark.parametrize("outputs", ["float[n, 50] top, int64[n, 50] ids", "int64[n, 50] ids"])
def test_top_k_may_change_its_order_but_not_its_images(outputs):
    original, samples = classifier(outputs), feeds(4)
    report = compare(
        original, changed(original, w=jitter(0.02)), samples, min_sqnr=None, min_top1=0.95
    )
    assert report.passed and report.outputs[-1].paired_rows > 0.95
    assert failed(
        compare(original, changed(original, w=lambda w: w[:, ::-1]), samples, min_sqnr=None)
    )


def test_text_is_paired_like_any_label():
    words = np.array([f"class {number}" for number in range(500)], object)
    original = classifier("string[n, 50] y", "y = Gather(words, ids)", words=words)
    assert compare(original, changed(original, w=jitter(0.02)), feeds(4), min_sqnr=None).passed
    other = changed(original, words=lambda x: x[::-1])
    assert compare(original, other, feeds(4), min_sqnr=None).passed is False


def test_a_router_inside_a_model_does_not_make_its_output_a_set():
    tail = "picked = Gather(table, ids) y = ReduceSum<keepdims = 0>(picked, one)"
    original = classifier("float[n, 8] y", tail, table=normal(1, 500, 8), one=[1])
    report = compare(original, changed(original, table=lambda x: x[:, ::-1]), feeds(4))
    assert report.outputs[0].paired_rows is None and failed(report) == ["min_sqnr"]


@pytest.mark.parametrize(
    "tail",
    [
        "noise = RandomNormalLike(s) y = Add(s, noise)",
        "mean = ReduceMean(s) centred = Sub(s, mean) y = CumSum(centred, one)",
    ],
)
def test_a_length_that_a_selection_decides_does_not_make_a_signal_a_set(tail):
    original = nms_detector("float[1, ?, 1] y", f"{_PICK} {tail}", one=1)
    assert compare(original, original, SAMPLES).outputs[0].paired_rows is None


def test_a_metric_of_ones_own_replaces_the_shape_check():
    body = "long = MatMul(x, w) y = Slice(long, zero, end)"
    original = model(
        f"float[n, {WIDTH}] x", "float[?, 8] y", body, w=weight(0, 8), zero=[0], end=[4]
    )
    shorter, options = changed(original, end=lambda x: x - 1), {"min_sqnr": None}
    assert "shape" in failed(compare(original, shorter, feeds(4), **options))
    assert compare(original, shorter, feeds(4), metric=lambda *_: 1, min_metric=1, **options).passed


@given(st.integers(0, 999), st.integers(1, 40), st.integers(0, 5), st.integers(0, 5))
def test_shuffled_rows_are_paired_and_the_others_counted(seed, kept, lost, gained):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(kept + lost + gained, 12))
    order = rng.permutation([*range(kept), *range(kept + lost, len(rows))])
    got = rows[order] + 1e-3 * rng.normal(size=(len(order), 12))
    pairing = pair_rows(rows[: kept + lost], got, np.zeros(12, bool))
    assert sorted(pairing.wanted) == list(range(kept))
    assert order[pairing.found].tolist() == pairing.wanted.tolist()
    assert pairing.misses == max(lost, gained)


def test_only_a_close_call_for_the_last_place_is_no_miss():
    want = np.array([[0.9, 1], [0.5, 2], [0.301, 3]])
    is_label = np.array([False, True])
    assert pair_rows(want, np.array([[0.901, 1], [0.499, 2], [0.3, 4]]), is_label).misses == 0
    assert pair_rows(want, np.array([[0.901, 4], [0.499, 2], [0.3, 3]]), is_label).misses == 1


def query_detector(**changes):
    """The best 300 of all queries and classes, of which few are confident."""
    body = """raw = MatMul(x, w) logits = Add(raw, prior) free = Sigmoid(logits)
        capped = Min(free, cap) all = Flatten(capped) scores, at = TopK(all, k)
        labels = Mod(at, classes) query = Div(at, classes) corners = MatMul(x, v)
        table = Squeeze(corners, zero) boxes = Gather(table, query)"""
    outputs = "float[1, ?] scores, int64[1, ?] labels, float[1, ?, 4] boxes"
    constants = {"w": weight(0, 80) * 2.5, "v": weight(1, 4), "prior": -8.0, "cap": 1.0}
    sizes = {"k": [300], "classes": 80, "zero": [0]}
    return changed(model(f"float[1, n, {WIDTH}] x", outputs, body, **constants, **sizes), **changes)


@pytest.mark.parametrize(
    ("damage", "limit"),
    [
        ({"w": jitter(0.005)}, None),
        ({"cap": lambda _: 0.3}, "min_sqnr"),
        ({"w": lambda w: w[:, [1, 0, *range(2, 80)]]}, "class"),
        ({"w": lambda w: w * (np.arange(80) > 0)}, "class"),
    ],
)
def test_rows_of_no_account_do_not_outvote_the_confident_ones_or_a_class(damage, limit):
    found = failed(compare(query_detector(), query_detector(**damage), SAMPLES))
    assert limit in found if limit else not found


@pytest.mark.parametrize("count", [2, 10, 200])
def test_a_ranking_without_scores_keeps_its_order(count):
    body = "scores = MatMul(x, w) _, y = TopK(scores, k)"
    inputs, constants = f"float[n, {WIDTH}] x", {"w": weight(0, count), "k": [count]}
    original, samples = model(inputs, "int64[n, ?] y", body, **constants), feeds(8)
    assert compare(original, changed(original, w=jitter(0.005)), samples, min_sqnr=None).passed
    unrelated = changed(original, w=lambda _: weight(1, count))
    assert failed(compare(original, unrelated, samples, min_sqnr=None)) == ["min_rows"]


@pytest.mark.parametrize("is_label", [[True, True], [False, False], [False, True]])
def test_any_number_of_rows_is_paired(is_label):
    rng, is_label = np.random.default_rng(0), np.array(is_label)
    want, order = rng.normal(size=(5000, 2)), rng.permutation(5000)[3:]
    got = want[order] + 1e-6 * rng.normal(size=(len(order), 2)) * ~is_label
    pairing = pair_rows(want, got, is_label)
    assert pairing.misses == 3 and (order[pairing.found] == pairing.wanted).all()


def test_rows_that_do_not_pair_fail_beside_a_metric_and_another_limit():
    original = classifier("float[n, 50] top, int64[n, 50] ids")
    other = changed(original, w=np.negative)
    assert compare(original, other, feeds(4), metric=lambda *_: 1, min_metric=1).passed is False


def test_many_equal_rows_pair_in_turn():
    pairing = pair_rows(np.zeros((9000, 1)), np.zeros((8990, 1)), np.array([True]))
    assert pairing.misses == 10 and (pairing.wanted == pairing.found).all()
