"""Which samples are held out of fitting."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.cluster import SerialExecutor
from lpconvert.precisions.int8.split import split_samples
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.settings.options import SampleOptions
from tests.helpers import prepared


def split(sources, seed=0):
    """Each sample is a noisy copy of its source, whose number it carries."""
    rng = np.random.default_rng(seed)
    model = prepared(
        """g(float[4,64] x, int64 source) => (float[4,64] y, int64 same) {
            y = MatMul(x, w) same = Identity(source) }""",
        w=rng.normal(size=(64, 64)),
    )
    centres = rng.normal(size=(max(sources) + 1, 64))
    feeds = [
        {"x": np.float32(rng.normal(centres[source], 0.1, (4, 64))), "source": np.array(source)}
        for source in sources
    ]
    samples = open_samples(feeds, model, SampleOptions())
    fitting, held, groups = split_samples(model, samples, seed, Runtime(), SerialExecutor())
    return *([int(feed["source"]) for feed in part or ()] for part in (fitting, held)), groups


@given(st.integers(4, 8), st.integers(2, 4), st.integers(0, 99))
def test_copies_of_one_source_stay_on_one_side(count, copies, seed):
    sources = list(range(count)) * copies
    fitting, held, groups = split(sources, seed)
    assert sorted(fitting + held) == sorted(sources) and set(fitting).isdisjoint(held)
    assert 0 < len(held) <= len(sources) / 3
    assert len(set(zip(fitting, groups, strict=True))) == len(set(fitting)) == len(set(groups))


def test_unrelated_samples_form_no_groups_and_the_seed_picks_a_quarter():
    (_, held, groups), (_, other, _) = (split(range(16), seed) for seed in (0, 1))
    assert len(held) == len(other) == 4 and held != other and not groups


def test_a_mode_that_holds_much_of_the_data_is_not_held_out_whole():
    fitting, held, groups = split([0] * 10 + list(range(1, 11)))
    assert 0 in fitting and len(held) == 5 and not groups


def test_too_few_samples_are_all_fitted_on():
    assert split([0, 1, 2]) == ([0, 1, 2], [], ())
