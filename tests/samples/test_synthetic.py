import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.errors import SampleError
from lpconvert.runtime import Runtime
from lpconvert.samples.find_probes import find_probes
from lpconvert.samples.synthetic import probe_candidates
from tests import cases
from tests.helpers import prepared, run
from tests.precisions.half.support import graph, normal, recipe_for

TOKENS = """g (int64[b, n] ids, int64[b, n] attention_mask, float[b, n] keep)
    => (float[b, n, 4] y, float[b, n] drop) {
    flat = Identity(ids) y = Gather(table, flat) drop = Sub(one, keep)
}"""


def make_probes(model, seed):
    return next(probe_candidates(model, seed))


def first_that_runs(model, seed=0):
    feeds = list(find_probes(model, Runtime().open(model), seed))
    return feeds, [run(model, **feed) for feed in feeds]


def test_ids_stay_inside_their_table_and_masks_are_ones():
    for feed in make_probes(prepared(TOKENS, table=normal(7, 4), one=1.0), 0):
        assert set(feed["ids"].flat) == set(range(7))
        assert feed["ids"].shape == feed["keep"].shape == (1, 32)
        assert (feed["attention_mask"] == 1).all() and (feed["keep"] == 1).all()


def test_ids_include_the_special_and_common_tokens_of_a_large_table():
    probes = make_probes(prepared(TOKENS, table=normal(30000, 4), one=1.0), 0)
    for feed in probes:
        assert {0, 1, 2, 3, 29999} <= set(feed["ids"].flat)
    assert np.median(probes[1]["ids"]) < 2000 < np.median(probes[0]["ids"])


def test_a_length_covers_the_sequence_if_the_model_allows():
    text = "g (float[b, n] x, int64[b] lengths) => (float[b, n] y) { y = Abs(x) }"
    lengths = [
        (feeds[0]["x"].shape[1], feeds[0]["lengths"].item())
        for feeds in probe_candidates(prepared(text), 0)
    ]
    assert lengths[0] == (512, 512) and (512, 1) in lengths


def test_ids_stay_inside_the_one_hot_depth():
    text = "g (int32[99] x) => (float[99, 5] y) { y = OneHot(x, depth, values) }"
    (feed, *_) = make_probes(prepared(text, depth=5, values=[0.0, 1.0]), 0)
    assert feed["x"].dtype == np.int32 and set(feed["x"]) == set(range(5))


def test_the_seed_decides_the_values():
    model = prepared("g (float[8] x) => (float[8] y) { y = Abs(x) }")
    first, again, other = (make_probes(model, seed)[0]["x"].tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_both_branches_of_an_if_are_probed():
    model = recipe_for(cases.build_case("half_if_outer_scope")[0]).model
    assert {bool(feed["flag"]) for feed in make_probes(model, 0)} == {True, False}


def test_larger_images_are_tried_until_one_passes_the_convolutions():
    proto = graph(
        "y = Conv(x, K)", "float[n, 3, h, w] x", "float[n, 1, ?, ?] y", K=normal(1, 3, 99, 1)
    )
    feeds, _ = first_that_runs(recipe_for(proto).model)
    assert feeds[0]["x"].shape == (1, 3, 224, 224)


def test_a_recurrent_state_gets_the_batch_size():
    text = "g (float[5, 1, 4] x, float[1, ?, 4] memory) => (float[5, 1, 1, 4] y) {"
    text += ' y = RNN<hidden_size = 4>(x, W, W, "", "", memory) }'
    assert make_probes(prepared(text, W=normal(1, 4, 4)), 0)[0]["memory"].shape == (1, 1, 4)


def test_a_declared_size_of_zero_is_kept():
    model = prepared(
        """g (float[1, 4] x, float[0, 4] cache, int64[0] ids) => (float[1, 4] y) {
            rows = Gather(table, ids) y = Concat<axis = 0>(cache, rows, x) }""",
        table=normal(7, 4),
    )
    for feed in make_probes(model, 0):
        assert (feed["cache"].shape, feed["ids"].shape) == ((0, 4), (0,))
        np.testing.assert_array_equal(run(model, **feed)["y"], feed["x"])


@pytest.mark.parametrize(
    ("declared", "durations"),
    [
        ("float[1]", "Div(ten, s)"),
        ("float[1]", "Mul(ten, s)"),
        ("float[b]", "Reciprocal(s) e = Mul(ten, d)"),
        ("float[3]", "Gather(s, first) e = Mul(ten, d)"),
        ("float[1]", "Sqrt(s) e = Div(ten, d)"),
        ("float[99]", "Div(ten, s)"),
        ("uint8[1]", "Cast<to = 1>(s) e = Mul(ten, d)"),
    ],
)
@given(seed=st.integers(0, 999))
def test_the_first_draw_of_a_speed_gives_a_usual_length(declared, durations, seed):
    last = "e" if "e =" in durations else "d"
    model = prepared(
        f"""g (float[4] x, {declared} s) => (float[?] y) {{ d = {durations}
            longest = ReduceMax({last}) count = Cast<to = 7>(longest) y = Tile(x, count) }}""",
        ten=[10.0],
        first=[0],
    )
    for feed in make_probes(model, seed):
        assert 8 <= run(model, **feed)["y"].size // 4 <= 12


def test_data_that_sets_a_size_is_still_noise():
    model = prepared(
        """g (float[99] x, float[4] z) => (float[?] y) { most = ReduceMax(x)
            count = Cast<to = 7>(most) own = Shape(z) sum = Add(count, own) y = Tile(z, sum) }"""
    )
    feed = make_probes(model, 0)[0]
    assert feed["x"].min() < 0 and feed["z"].min() < 0


NEEDS_CARE = {
    "scales": """g (float[1, 9, 4, 4] x, float[4] s) => (float[?, ?, ?, ?] y) {
        large = Resize<mode = "cubic">(x, "", s) y = Abs(large) }""",
    "durations": """g (float[4] x, float[64] d) => (float[?] y) { least = ReduceMin(d)
        whole = Ceil(least) count = Cast<to = 7>(whole) y = Tile(x, count) }""",
    "whole_divisor": """g (float[4] x, float[1] s) => (int64[4] y) {
        data = Cast<to = 7>(x) whole = Cast<to = 7>(s) y = Div(data, whole) }""",
    "index_of_a_row": """g (float[b, 4] x, int64[2] at) => (float[2, 4] y) { y = Gather(x, at) }""",
    "scattered_row": """g (float[1, 4] x, int64[1, 1] at) => (float[1, 4] y) {
        y = ScatterND(x, at, x) }""",
    "float_index": """g (float[b, 4] x, float[99] at) => (float[99, 4] y) {
        whole = Cast<to = 7>(at) y = Gather(x, whole) }""",
    "ids_with_an_offset": """g (int64[64] ids) => (float[64, 4] y) { next = Add(ids, one)
        a = Gather(table, ids) b = Gather(table, next) y = Add(a, b) }""",
}


@pytest.mark.parametrize("kind", NEEDS_CARE)
@pytest.mark.parametrize("seed", range(4))
def test_a_draw_that_does_not_run_is_followed_by_one_that_does(kind, seed):
    feeds, results = first_that_runs(prepared(NEEDS_CARE[kind], table=normal(9, 4), one=1), seed)
    assert all(result["y"].size for result in results)
    assert any(np.unique(array).size > 1 for array in feeds[0].values())


def test_a_draw_that_gives_nan_is_replaced_if_another_does_better():
    text = "g (float[99] x) => (float[1] y) { a = %s(x) root = Sqrt(a) y = ReduceSum(root) }"
    _, results = first_that_runs(prepared(text % "Identity"))
    assert all(np.isfinite(result["y"]) for result in results)
    hopeless = prepared(text % "Neg")
    np.testing.assert_equal(first_that_runs(hopeless)[0], make_probes(hopeless, 0))


def test_the_runtimes_reason_is_given_if_no_draw_runs():
    text = "g (float[b, 4] x) => (float[4] y) { y = Gather(x, far) }"
    with pytest.raises(SampleError, match="out of data bounds"):
        first_that_runs(prepared(text, far=9))


def test_strings_cannot_be_made_up():
    with pytest.raises(SampleError, match="strings can be made for input 'x'"):
        make_probes(prepared("g (string[1] x) => (string[1] y) { y = Identity(x) }"), 0)
