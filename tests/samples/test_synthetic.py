import numpy as np
import pytest

from lpconvert.errors import RunError, SampleError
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


def first_that_runs(model):
    for feeds in probe_candidates(model, 0):
        try:
            return feeds, [run(model, **feed) for feed in feeds]
        except RunError:
            continue
    raise AssertionError("no probe runs")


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


def test_strings_cannot_be_made_up():
    with pytest.raises(SampleError, match="strings can be made for input 'x'"):
        make_probes(prepared("g (string[1] x) => (string[1] y) { y = Identity(x) }"), 0)
