"""A decoder takes each passage as a prompt and single steps, on a cache that starts empty."""

import numpy as np
import pytest

from lpconvert.graph.serde import from_proto
from lpconvert.passes.prepare import prepare
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.samples.run import run_samples
from lpconvert.settings.options import SampleOptions
from tests.decoders import decoder, write_decoder


def loaded(proto):
    model = from_proto(proto)
    prepare(model)
    return model


def logits_of(model, samples):
    """Each passage's, joined from its calls."""
    steps = list(run_samples(Runtime().open(model, threads=1), samples))
    return [np.concatenate([steps[at].outputs["logits"] for at in x], 1) for x in samples.streams]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gemm": True},
        {"merged": True},
        {"builder": True},
        {"builder": True, "head_size": "kv_cache_dim"},
        {"ids": np.int32},
        {"length": 1},
        {"length": 5},
        {"cache": False, "length": 40},
    ],
    ids=str,
)
def test_steps_give_the_logits_of_one_call(tmp_path, options):
    path, results = write_decoder(tmp_path, passages=3), []
    for model in map(loaded, (decoder(cache=False), decoder(**options))):
        samples = open_samples(tmp_path / "calib.txt", model, SampleOptions(), path)
        results.append(logits_of(model, samples))
    assert samples.count == 3
    assert len(samples.cache_outputs) == len(model.graph.outputs) - 1
    for whole, joined in zip(*results, strict=True):
        np.testing.assert_allclose(joined[:, : whole.shape[1]], whole, atol=1e-4)
