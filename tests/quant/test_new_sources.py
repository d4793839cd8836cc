"""Fitting on many near-duplicates of few sources, judged on sources that it never saw."""

import numpy as np
import pytest

from lpconvert.quant.gptq import WeightLimits, round_weights
from lpconvert.quant.moments import ChannelStats, Gram
from lpconvert.quant.smoothquant import Reader, best_smoothing
from tests.helpers import sqnr_db


@pytest.mark.parametrize("seed", range(3))
def test_smoothing_leaves_room_for_channels_that_a_new_source_wakes(seed):
    rng = np.random.default_rng(seed)
    loudness = np.where(rng.random((24, 1, 128)) < 0.3, 1.0, 0.1)
    sources = np.repeat(np.arange(4), 4)
    fitted, new = (
        np.float32(rng.normal(size=(len(x), 64, 128)) * x)
        for x in (loudness[sources], loudness[4:])
    )

    def on_new_sources(halves):
        stats = ChannelStats(-1, 128, halves)
        for index, sample in enumerate(fitted):
            stats.observe(sample, index)
        best = best_smoothing(
            [Reader(stats, np.ones(128))], scale=True, shift=False, symmetric=True
        )
        steps = np.abs(fitted / best.scale).max() * best.headroom / 127 * best.scale
        return sqnr_db(new, np.clip(np.rint(new / steps), -127, 127) * steps)

    by_source, by_sample = on_new_sources(bytes(map(int, sources % 2))), on_new_sources(())
    assert by_source > 30 and by_source > by_sample


@pytest.mark.parametrize("seed", range(3))
def test_rounding_trusts_the_correlations_of_few_sources_less(seed):
    rng = np.random.default_rng(seed)
    bases, weight = rng.normal(size=(24, 16, 128)), rng.normal(size=(128, 64))
    rows, gram = np.float32(rng.normal(size=(24, 2000, 16)) @ bases), Gram()
    for index in range(4):
        gram.observe(rows[index], index)

    def on_new_sources(**known):
        moments = gram.moments(centred=False, **known)
        integers, scales = round_weights(weight[None], WeightLimits(), moments)
        return sqnr_db(rows[4:] @ weight, rows[4:] @ (integers[0] * scales))

    assert on_new_sources(sources=4) > on_new_sources() + 0.3
