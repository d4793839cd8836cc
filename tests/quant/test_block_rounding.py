"""Rounding in blocks, against plain rounding and against the error that it claims."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.quant.block_rounding import Compensation, damped, round_blocks
from lpconvert.quant.blocks import BlockFormat
from lpconvert.quant.input_noise import InputNoise

FORMATS = st.builds(
    BlockFormat,
    st.sampled_from([4, 8]),
    st.sampled_from([16, 32, 256]),
    st.booleans(),
    st.booleans(),
)
SEEDS = st.integers(0, 999)


def inputs(rng, k, rows):
    """Two sets of rows from one source, whose channels are correlated and unlike in size."""
    mixing = rng.standard_normal((k, k)) * np.arange(1, k + 1)[:, None] ** -0.8
    mixing *= rng.lognormal(0, 0.8, k)
    return (rng.standard_normal((2, rows, k)) @ mixing).astype(np.float32)


def compensation_for(rows, block_size):
    return Compensation.for_moments(rows.T @ rows / len(rows), len(rows), block_size)


def to_nearest(matrix, block_size):
    blocks = matrix.reshape(len(matrix), -1, block_size)
    low, high = blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)
    scale = (high - low) / 15
    zero = np.rint(-low / scale)
    return ((np.clip(np.rint(blocks / scale) + zero, 0, 15) - zero) * scale).reshape(matrix.shape)


def error(rows, matrix, rounded):
    return np.square(rows @ (matrix - rounded).T).sum(1).mean()


@given(FORMATS, st.integers(1, 5), st.integers(16, 300), st.integers(-12, 3), st.booleans(), SEEDS)
def test_any_matrix_comes_back_close_in_a_form_that_can_be_stored(
    form, channels, k, magnitude, is_compensated, seed
):
    rng = np.random.default_rng(seed)
    magnitude = max(magnitude, -2) if form.has_half_scales else magnitude
    matrix = (rng.standard_normal((channels, k)) * 10.0**magnitude).astype(np.float32)
    rows = rng.standard_normal((4 * k, k), np.float32)
    weight = round_blocks(
        matrix, form, compensation_for(rows, form.block_size) if is_compensated else None
    )
    allowed = 0.25 if form.bits == 4 else 0.02
    assert np.linalg.norm(weight.dequantized() - matrix) < allowed * np.linalg.norm(matrix)
    assert (weight.scales > 0).all() and (weight.zero_points is not None) == form.has_zero_points
    if form.has_half_scales:
        assert np.array_equal(weight.scales.astype(np.float16), weight.scales)
    zeros = form.middle if weight.zero_points is None else weight.zero_points[..., None]
    steps = (weight.integers().astype(int) - zeros).reshape(channels, -1)
    assert not steps[:, k:].any()


@given(FORMATS, st.sampled_from([0.0, 1.5, -1.5]))
def test_a_constant_block_keeps_its_value(form, value):
    matrix = np.full((3, 256), value, np.float32)
    np.testing.assert_allclose(round_blocks(matrix, form).dequantized(), matrix, rtol=2e-3)


@given(SEEDS)
def test_each_thing_known_of_the_inputs_lowers_the_error_on_new_ones(seed):
    rng, form = np.random.default_rng(seed), BlockFormat(4, 32)
    matrix = rng.standard_normal((48, 96), np.float32)
    seen, new = inputs(rng, 96, 1000)
    known = damped(np.square(seen).mean(0)), compensation_for(seen, 32)
    by_power, by_gptq = (
        error(new, matrix, round_blocks(matrix, form, x).dequantized()) for x in known
    )
    assert by_gptq < 0.5 * by_power and by_power < 0.9 * error(new, matrix, to_nearest(matrix, 32))


@given(SEEDS)
def test_with_nothing_known_it_still_beats_rounding_to_nearest(seed):
    matrix = np.random.default_rng(seed).standard_normal((48, 96), np.float32)
    weight = round_blocks(matrix, BlockFormat(4, 32))
    assert weight.noise == pytest.approx(np.square(weight.dequantized() - matrix).sum(), rel=1e-3)
    assert weight.noise < 0.95 * np.square(to_nearest(matrix, 32) - matrix).sum()


def test_an_input_that_was_always_zero_keeps_its_weights(rng):
    matrix, rows = rng.standard_normal((32, 64), np.float32), inputs(rng, 64, 500)[0]
    rows[:, :8] = 0
    rounded = round_blocks(matrix, BlockFormat(4, 32), compensation_for(rows, 32)).dequantized()
    assert np.abs(rounded - matrix)[:, :8].mean() < 0.15


@pytest.mark.parametrize("value", [0.0, np.inf])
def test_inputs_that_say_nothing_are_not_used(value):
    assert Compensation.for_moments(np.full((32, 32), value, np.float32), 10, 32) is None


def test_one_huge_token_spoils_one_scale_and_not_blocks(rng):
    rows = rng.standard_normal((40, 64), np.float32)
    plain, with_outlier = InputNoise(np.ones(64), 32), InputNoise(np.ones(64), 32)
    plain.observe(rows, 0)
    step = np.ptp(rows) / 255
    actual = np.square(np.rint(rows / step) * step - rows).sum(1) / np.square(rows).sum(1)
    assert plain.with_one_scale == pytest.approx(actual.mean(), rel=0.1)
    rows[0] *= 1000
    with_outlier.observe(rows, 0)
    assert with_outlier.with_one_scale > 0.5
    assert with_outlier.in_blocks == pytest.approx(plain.in_blocks)
