import pickle
import resource

import numpy as np
import pytest

from lpconvert.errors import ResourceError
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.search.reference_cache import recorded
from lpconvert.settings.options import SampleOptions
from tests.helpers import prepared


def _negation(size, count):
    model = prepared(f"g(float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}")
    feeds = [{"x": np.full(size, index, np.float32)} for index in range(count)]
    return Runtime().open(model), open_samples(feeds, model, SampleOptions())


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_a_recording_replays_whole_or_in_part_from_memory_or_from_disk(size):
    session, samples = _negation(size, 6)
    with recorded(session, samples, 5, MetricSettings()) as reference:
        parts = [reference, reference.first(2), reference.at([4, 1])]
        seen = [[-step.outputs["y"][-1] for step in part.results] for part in parts]
        assert seen == [[0, 1, 2, 3, 4], [0, 1], [4, 1]]
        assert all(part.measure(session, MetricSettings({})).noise_ratio == 0 for part in parts)
    assert len(pickle.loads(pickle.dumps(parts[2].results))) == 2


@pytest.mark.parametrize(("size", "count"), [(256, 3000), (1 << 18, 6)])
def test_a_full_temporary_folder_is_named(size, count):
    session, samples = _negation(size, count)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, before[1]))
    try:
        with (
            pytest.raises(ResourceError, match="the temporary folder"),
            recorded(session, samples, count, MetricSettings()),
        ):
            pass
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
