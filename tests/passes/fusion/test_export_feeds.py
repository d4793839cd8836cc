"""The exported transformers are fit to test with: every feed runs, and masks matter."""

import numpy as np
import pytest

from tests import judge
from tests.passes.fusion.exports.feeds import EXPORTS, MASKS, make_feed


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_runs_at_any_size_and_heeds_its_mask(name):
    session = judge.session(str(EXPORTS[name]), optimise=False)
    for batch, length, past in [(1, 1, 0), (3, 9, 0), (1, 1, 6), (3, 4, 2)]:
        y = session.run(None, make_feed(name, batch, length, past))[0]
        assert y.shape[:2] == (batch, length) and np.isfinite(y).all()
    results = {session.run(None, make_feed(name, mask=mask))[0].tobytes() for mask in MASKS}
    has_mask = any("mask" in x.name for x in session.get_inputs())
    assert len(results) == (len(MASKS) if has_mask else 1)
