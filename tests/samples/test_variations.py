"""Variations of a sample are inputs that real exports take."""

import numpy as np
import pytest

from lpconvert.model_io import load_model
from lpconvert.runtime import Runtime
from lpconvert.samples.variations import variations
from tests.helpers import prepared
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed


@pytest.mark.parametrize(("name", "past"), [("optimum_llama", 5), ("dynamo_bert", 0)])
def test_the_batch_the_lengths_and_the_mask_vary(name, past):
    model = load_model(EXPORTS[name]).model
    feeds = list(variations(model, make_feed(name, 1, 12, 0, "full")))
    masks, session = [feed["attention_mask"] for feed in feeds], Runtime().open(model)
    assert [x.shape for x in masks] == [(1, 12), (3, 12), (3, 7 + past), (1, 1 + past)]
    assert [x.shape for x in masks] == [
        (y.shape[0], y.shape[1] + past * (y.shape[1] < 12))
        for y in (next(iter(session.run(feed).values())) for feed in feeds)
    ]
    left_with_holes, right, none = masks[1]
    assert not left_with_holes[0] and np.abs(np.diff(left_with_holes)).sum() > 2
    assert right[0] and not right[-1] and not none.any()


def test_a_mask_that_is_added_hides_keys_with_its_own_fill():
    model = prepared("g(float[b,n] mask) => (float[b,n] y) { y = Softmax(mask) }")
    [first, *_] = variations(model, {"mask": np.float32([[0, 0, 0, 0, 0, -1e4]])})
    assert first["mask"].tolist() == [[-1e4, -1e4, -1e4, 0, 0, 0]]
