import pickle

import numpy as np
import pytest

from lpconvert.measure import Yardstick
from lpconvert.recording import recorded
from lpconvert.runtime import Runtime
from lpconvert.sample_options import SampleOptions
from lpconvert.samples import open_samples
from tests.helpers import prepared


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_a_recording_replays_whole_or_in_part_from_memory_or_from_disk(size):
    model = prepared(f"g(float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}")
    feeds = [{"x": np.full(size, index, np.float32)} for index in range(6)]
    session, samples = Runtime().open(model), open_samples(feeds, model, SampleOptions())
    with recorded(session, samples, 5) as bench:
        parts = [bench, bench.first(2), bench.at([4, 1])]
        seen = [[-step.outputs["y"][-1] for step in part.reference] for part in parts]
        assert seen == [[0, 1, 2, 3, 4], [0, 1], [4, 1]]
        assert all(part.measure(session, Yardstick({})).noise_ratio == 0 for part in parts)
    assert len(pickle.loads(pickle.dumps(parts[2].reference))) == 2
