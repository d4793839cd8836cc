import numpy as np
import pytest

from lpconvert import measure


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(measure, "_TIMING_SECONDS", 0.0)
