"""Settings that change with a model's size, and must change nothing else."""

import gc

import numpy as np
import pytest

from lpconvert import runtime
from lpconvert.graph.gc_threshold import collecting_in_step_with
from tests.helpers import prepared, sqnr_db

NODES = 40


@pytest.fixture
def chain():
    steps = " ".join(f"x{index + 1} = Neg(x{index})" for index in range(NODES))
    return prepared(f"g(float[2] x0) => (float[2] x{NODES}) {{ {steps} }}")


@pytest.mark.parametrize(("before", "during"), [(10, NODES), (700, 700), (0, 0)])
def test_collections_are_spaced_by_size_and_the_callers_setting_returns(chain, before, during):
    original = gc.get_threshold()
    gc.set_threshold(before)
    try:
        with pytest.raises(KeyboardInterrupt), collecting_in_step_with(chain):
            assert gc.get_threshold() == (during, *original[1:])
            raise KeyboardInterrupt
        assert gc.get_threshold() == (before, *original[1:])
    finally:
        gc.set_threshold(*original)


def test_large_weights_are_packed_only_for_timing(monkeypatch):
    monkeypatch.setattr(runtime.loading, "_MOST_PACKED_BYTES", 0)
    x, w = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    model = prepared("g(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=w)
    measuring, timing = (runtime.Runtime().open(model, threads=n) for n in (0, 1))

    def setting(session):
        return session.native.get_session_options().get_session_config_entry(
            runtime.loading._NO_PACKING
        )

    assert setting(measuring) == "1"
    with pytest.raises(RuntimeError, match="does not have"):
        setting(timing)
    assert sqnr_db(x @ w, measuring.run({"x": x})["y"]) > 100
