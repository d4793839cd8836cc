"""Blocked products and factors, against numpy's own in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.quant.gptq import WeightLimits, round_weights
from lpconvert.quant.moments import Gram, block_count
from lpconvert.quant.symmetric import add_lower_products, cholesky_in_place, mirror_lower


@given(st.integers(1, 2), st.sampled_from([1, 7, 127, 128, 129, 400]), st.integers(1, 40))
def test_products_and_their_factor_match_numpys(groups, k, count):
    rows = np.random.default_rng(count).standard_normal((groups, count, k), np.float32)
    matrices = np.tile(np.eye(k, dtype=np.float32), (groups, 1, 1))
    expected = matrices + rows.swapaxes(1, 2).astype(float) @ rows
    add_lower_products(matrices, rows)
    mirror_lower(matrices)
    np.testing.assert_allclose(matrices, expected, atol=1e-4)
    cholesky_in_place(matrices)
    np.testing.assert_allclose(matrices, np.linalg.cholesky(expected), atol=1e-3)


def test_a_matrix_without_a_factor_is_refused():
    with pytest.raises(np.linalg.LinAlgError):
        cholesky_in_place(np.diag(np.float32([1] * 299 + [-1]))[None])


@given(st.integers(1, 9000), st.sampled_from([512, 1536]))
def test_blocks_are_alike_and_split_no_pair(k, longest):
    count = block_count(k, longest)
    assert count == 1 or (k % (2 * count) == 0 and k // count <= longest < k)


def test_rounding_in_blocks_still_makes_up_for_errors_and_never_saturates(rng):
    inputs = (rng.normal(size=(500, 6)) @ rng.normal(size=(6, 96))).astype(np.float32)
    weight, limits, errors = rng.normal(size=(1, 96, 20)), WeightLimits(pairs=True), []
    for blocks in (1, 3, None):
        (gram := Gram(blocks=blocks or 1)).observe(inputs, 0)
        values, scales = round_weights(weight, limits, blocks and gram.moments(centred=False))
        assert limits.allow(values)
        errors.append(np.square(inputs @ (weight - values * scales)).mean())
    assert errors[0] < errors[1] < errors[2] / 2
