import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.quant.gptq import WeightLimits, round_weights
from lpconvert.quant.layout import Layout
from lpconvert.quant.moments import ChannelStats, Gram, Window
from lpconvert.quant.observers import Histogram
from lpconvert.quant.qparams import QuantParams
from lpconvert.quant.ranges import choose_range
from lpconvert.quant.smoothquant import Reader, best_smoothing
from tests.helpers import prepared, run, sqnr_db

seeds = st.integers(0, 2**16)


def observed(observer, arrays):
    for index, array in enumerate(arrays):
        observer.observe(np.float32(array), index)
    return observer


def correlated_rows(rng, count, k):
    return rng.normal(size=(count, 6)) @ rng.normal(size=(6, k)) + rng.normal(0, 0.1, (count, k))


@given(st.floats(-1e6, 1e6), st.floats(0, 1e6), st.booleans())
def test_a_grid_covers_its_range_and_zero(low, width, symmetric):
    qparams = QuantParams.covering(low, low + width, symmetric=symmetric)
    assert 0 < qparams.scale < np.inf and 0 <= qparams.zero_point <= 255
    assert (
        qparams.low <= min(low, 0) + qparams.scale
        and qparams.high >= max(low + width, 0) - qparams.scale
    )


@given(seeds, st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_paired_codes_cannot_saturate(seed, k, groups, compensated):
    rng = np.random.default_rng(seed)
    matrices = rng.normal(1, 1, (groups, k, 5))
    moments = observed(Gram(), [correlated_rows(rng, 200, k)]).moments(centred=False)
    moments = np.repeat(moments, groups, 0) if compensated else None
    integers, scales = round_weights(matrices, WeightLimits(pairs=True), moments)
    wide = integers.astype(int)
    assert np.abs(wide[:, :-1:2] + wide[:, 1::2]).max(initial=0) <= 128
    assert sqnr_db(matrices, integers * scales[:, None]) > 20


def test_paired_codes_are_exact_in_the_runtime_and_beat_seven_bits(rng):
    matrices = rng.standard_t(5, (1, 256, 64))
    (paired, scales), (narrow, narrow_scales) = (
        round_weights(matrices, limits)
        for limits in (WeightLimits(pairs=True), WeightLimits(peak=64))
    )
    model = prepared(
        "g(uint8[8,256] x) => (int32[8,64] y) { y = MatMulInteger(x, w) }", w=paired[0]
    )
    x = np.full((8, 256), 255, np.uint8)
    assert np.array_equal(run(model, x=x)["y"], x.astype(int) @ paired[0])
    assert sqnr_db(matrices, paired * scales) > sqnr_db(matrices, narrow * narrow_scales) + 4


def test_compensation_lowers_the_error_on_rows_it_never_saw(rng):
    rows, matrices = correlated_rows(rng, 1024, 200), rng.normal(size=(1, 200, 16))
    moments = observed(Gram(), [rows[:512]]).moments(centred=False)
    nearest, compensated = (
        sqnr_db(rows[512:] @ matrices[0], rows[512:] @ (integers * scales)[0])
        for integers, scales in (
            round_weights(matrices, WeightLimits(), x) for x in (None, moments)
        )
    )
    assert compensated > nearest + 6


@given(st.permutations(range(3)), st.permutations(range(3)))
def test_a_layout_survives_a_round_trip_and_a_transpose(order, perm):
    source = np.arange(24).reshape(2, 3, 4)
    array = source.transpose(perm)
    layout = Layout(array.shape, tuple(order))
    assert np.array_equal(layout.from_matrices(layout.to_matrices(array)), array)
    assert np.array_equal(
        layout.before_transpose(tuple(perm)).to_matrices(source), layout.to_matrices(array)
    )


@given(
    seeds,
    st.integers(1, 3),
    st.integers(1, 2),
    st.sampled_from(["NOTSET", "SAME_UPPER", "SAME_LOWER"]),
    st.sampled_from([1, 2]),
)
def test_patches_times_the_weight_are_the_convolution(seed, size, stride, auto_pad, groups):
    rng = np.random.default_rng(seed)
    x, w = (
        np.float32(rng.normal(size=(2, 4, 7, 6))),
        np.float32(rng.normal(size=(6, 4 // groups, size, 2))),
    )
    pads, dilation = ((1, 0, 2, 1), 2) if auto_pad == "NOTSET" else ((0,) * 4, 1)
    padding = f"pads={list(pads)}" if auto_pad == "NOTSET" else f'auto_pad="{auto_pad}"'
    model = prepared(
        f"""g(float[2,4,7,6] x) => (float[2,6,h,w] y) {{
            y = Conv<strides=[{stride},1], dilations=[{dilation},1],
                     group={groups}, {padding}>(x, k) }}""",
        k=w,
    )
    rows = Window((size, 2), (stride, 1), (dilation, 1), pads, auto_pad, groups).rows(x, 10**6, rng)
    product = rows @ Layout(w.shape, (0, 2, 3, 1), groups=groups).to_matrices(w)
    expected = run(model, x=x)["y"].transpose(0, 2, 3, 1).reshape(-1, 6)
    assert sqnr_db(expected, np.concatenate(product, axis=1)) > 100


@pytest.mark.parametrize("method", ["percentile", "entropy", "mse", "auto"])
def test_methods_clip_a_long_tail_but_keep_the_bulk(rng, method):
    arrays = [rng.laplace(size=250_000) for _ in range(16)]
    arrays[0][0] = arrays[1][0] = 30
    histogram = observed(Histogram(), arrays)
    low, high = choose_range(histogram, method, 99.999, symmetric=False)
    assert 5 < high < 29 and -18 < low < -5
    assert choose_range(histogram, "minmax", 99.999, symmetric=False)[1] == 30


def test_auto_leaves_room_when_samples_are_few(rng):
    histogram = observed(Histogram(), [[-1, 0.5, 1], [-1.2, 0.1, 1.5]])
    assert choose_range(histogram, "auto", 0, symmetric=False)[1] > 1.5


@given(
    st.lists(st.floats(width=32), max_size=20),
    st.sampled_from(["minmax", "percentile", "entropy", "mse", "auto"]),
)
def test_any_values_give_a_finite_range_around_zero(values, method):
    histogram = observed(Histogram(), [values[::2], values[1::2]])
    low, high = choose_range(histogram, method, 99.9, symmetric=False)
    assert -np.inf < low <= 0 <= high < np.inf


def test_smoothing_tames_a_loud_channel_and_shifts_an_offset_one(rng):
    spread, offset = np.ones(32), np.zeros(32)
    spread[3], offset[7] = 100, 500
    stats = observed(ChannelStats(-1, 32), rng.normal(size=(8, 64, 32)) * spread + offset)
    readers = [Reader(stats, 1 / spread**2)]
    plain = best_smoothing(readers, scale=False, shift=False, symmetric=False)
    best = best_smoothing(readers, scale=True, shift=True, symmetric=False)
    assert best.scale.argmax() == 3 and best.shift[7] == pytest.approx(500, abs=2)
    assert best.error < plain.error / 100
