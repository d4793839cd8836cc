"""Choose a scale and a shift for each channel, so that one quantization range suits them all.

    y = x W + b = ((x - shift) / scale) (scale W) + (b + shift W)

This is SmoothQuant (Xiao et al. 2022) with shifting, and channel equalisation (Nagel et al. 2019)
is the same thing for convolutions. Candidates are scored by the error that they would leave in the
readers' outputs. Each is fitted on half of the samples and scored on the other half, because a
scale that fits every channel's observed range tightly clips the next sample.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from lpconvert.quant.idle import is_idle
from lpconvert.quant.moments import ChannelStats
from lpconvert.quant.ranges import CLIPPING_WEIGHT
from lpconvert.quant.row_scales import least_peak, typical_width

_HEADROOMS = np.array([1.0, 1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0])
_MAX_SCALE_RATIO = 1e4
# A weight errs the same way at every position, so later ops cannot average its error out.
_WEIGHT_ERROR_EMPHASIS = 1.5

_Extremes = tuple[np.ndarray, np.ndarray]


class _Formula(NamedTuple):
    """scale = (the channel's range) ** of_range / (the size of its weights) ** of_weights"""

    of_range: float
    of_weights: float = 0.0
    floor: float = 0.25
    """As a share of the median. A quieter channel may only have been unlucky in calibration."""


_UNSCALED = _Formula(0.0)
_FORMULAS = [
    *map(_Formula, (0.25, 0.5, 0.75, 0.9, 1.0)),
    _Formula(0.5, 0.5),
    _Formula(0.75, 0.25),
    _Formula(0.5, 0.5, floor=0.0),
    _Formula(0.9, floor=0.0),
    # These only turn the loud channels down, and leave the quiet ones room to wake.
    *(
        _Formula(*powers, floor=floor)
        for powers in ((1.0, 0.0), (0.75, 0.0), (0.75, 0.25), (0.5, 0.5))
        for floor in (1.0, 2.0)
    ),
]


@dataclass(frozen=True)
class Reader:
    """Something that reads a quantized tensor."""

    stats: ChannelStats
    gains: np.ndarray
    """For each channel, how much of its error power reaches the reader's output."""
    peaks: np.ndarray | None = None
    """[channels, outputs]: weight magnitudes, where all channels share each output's scale."""
    kernel_positions: int = 1
    outlier_signal: float = 0.0
    """The signal power that reaches the output without being quantized."""

    @cached_property
    def variance(self) -> np.ndarray:
        return self.stats.variance

    @cached_property
    def signal(self) -> float:
        """Each reader's error counts as a share of its own output's spread."""
        spread = self.variance + 0.01 * self.stats.mean**2
        return float(self.gains @ spread) + self.outlier_signal or 1.0

    def idle(self, halves: list[int]) -> np.ndarray:
        """A narrow channel with weights to match is at work, and is what smoothing is for."""
        low, high = self.stats.extremes(halves)
        if self.peaks is None:  # channels stay apart, and a later layer may raise a narrow one
            return high == low
        return is_idle(high - low) & is_idle((high - low) * np.sqrt(self.gains))

    def without(self, channels: np.ndarray) -> "Reader":
        is_kept = ~np.isin(np.arange(self.stats.channels), channels)
        peaks = None if self.peaks is None else self.peaks * is_kept[:, None]
        rest = Reader(
            self.stats.masked(is_kept), self.gains * is_kept, peaks, self.kernel_positions
        )
        return replace(rest, outlier_signal=self.signal - rest.signal)


@dataclass(frozen=True)
class Smoothing:
    scale: np.ndarray
    shift: np.ndarray | None
    headroom: float
    """How much wider than the observed range the quantization range should be."""
    error: float
    """It includes the price of a scale for each row."""
    least_peak: float | None
    """The floor under each row's own peak. None if all rows have one range."""


def best_smoothing(
    readers: Sequence[Reader],
    *,
    scale: bool,
    shift: bool,
    symmetric: bool,
    row_price_db: float | None = None,
) -> Smoothing:
    """With neither `scale` nor `shift`, this scores leaving the channels as they are.

    `row_price_db` offers a scale for each row, found at run time, and says what it must gain.
    """
    by_row = [] if row_price_db is None else [10 ** (row_price_db / 10)]
    penalties = np.append(np.ones(len(_HEADROOMS)), by_row)
    best: tuple[float, int, _Formula] | None = None
    by_half = [_expected_extremes(readers, [half]) for half in (0, 1)]
    transforms = [_transform(readers, [half], x, shift) for half, x in enumerate(by_half)]
    for formula in [_UNSCALED, *(_FORMULAS if scale else [])]:
        errors = np.zeros(len(penalties))
        for half, expected in enumerate(by_half):
            trial = transforms[half](formula)
            for reader, extremes in zip(readers, expected, strict=True):
                static = _activation_error(reader, extremes, 1 - half, *trial, symmetric)
                others = [_error_by_row(reader, 1 - half, *trial) for _ in by_row]
                errors += np.append(static, others) / 2
        errors += sum(_weight_error(reader, trial[0]) for reader in readers)
        errors *= penalties
        candidate = float(errors.min()), int(errors.argmin()), formula
        best = min(best or candidate, candidate)
    assert best is not None
    error, choice, formula = best
    expected = _expected_extremes(readers, [0, 1])
    scales, shifts = _transform(readers, [0, 1], expected, shift)(formula)
    if choice == len(_HEADROOMS):
        floor = least_peak(*((x - shifts) / scales for x in readers[0].stats.extremes([0, 1])))
        return Smoothing(scales, shifts if shift else None, 1.0, error, floor)
    # All the samples reach further than half of them did, so less headroom is left to add.
    headroom = float(_HEADROOMS[choice]) ** 0.75
    return Smoothing(scales, shifts if shift else None, headroom, error, None)


def centring(readers: Sequence[Reader], *, shift: bool) -> Smoothing:
    """For a float format, whose error grows with each value's size: take away the means, or not.

    The error is in units of the format's own relative one, and holds the weights' as a constant.
    """
    stats = readers[0].stats
    power = stats.variance + (0 if shift else stats.mean**2)
    error = sum(float(x.gains @ (power + stats.variance / 2)) / x.signal for x in readers)
    return Smoothing(np.ones(stats.channels), stats.mean if shift else None, 1.0, error, None)


def widest_channels(readers: Sequence[Reader], count: int) -> np.ndarray:
    """Those that are large both in the value and in the weights, which no scale can even out."""
    low, high = _expected_extremes(readers, [0, 1])[0]
    gains = sum(reader.gains / reader.signal for reader in readers)
    return np.sort(np.argsort(-((high - low) ** 2) * gains, kind="stable")[:count])


def _expected_extremes(readers: Sequence[Reader], halves: list[int]) -> list[_Extremes]:
    """As seen, but a channel that is idle for every reader gets the usual range round its own."""
    idle = np.all([reader.idle(halves) for reader in readers], axis=0)

    def widened(reader: Reader) -> _Extremes:
        low, high = reader.stats.extremes(halves)
        if idle.all():
            return low, high
        usual_low, usual_high = np.median(low[~idle]), np.median(high[~idle])
        offset = np.maximum(high - usual_high, 0) + np.minimum(low - usual_low, 0)
        grows = idle & (reader.gains > 0) & (high - low < usual_high - usual_low)
        return np.where(grows, usual_low + offset, low), np.where(grows, usual_high + offset, high)

    return list(map(widened, readers))


def _transform(
    readers: Sequence[Reader], halves: list[int], extremes: list[_Extremes], shift: bool
) -> Callable[[_Formula], tuple[np.ndarray, np.ndarray]]:
    """Each formula's scale and shift. What they all share is worked out once."""
    centre = np.mean(extremes[0], axis=0) if shift else np.zeros(readers[0].stats.channels)
    reaches, seen_reaches = (
        [np.maximum(high - centre, centre - low) for low, high in bounds]
        for bounds in (extremes, [x.stats.extremes(halves) for x in readers])
    )
    widest = np.max([x / (x.max() or 1.0) for x in reaches], axis=0)
    weights = np.sqrt(sum(r.gains / (r.gains.mean() or 1.0) for r in readers))
    reach, weight = (cache(partial(_floored, x)) for x in (widest, weights))

    def of(formula: _Formula) -> tuple[np.ndarray, np.ndarray]:
        scale = reach(formula.floor) ** formula.of_range
        scale = scale / weight(formula.floor) ** formula.of_weights
        for seen_reach, expected in zip(seen_reaches, reaches, strict=True):
            # The range will be calibrated on what was seen, and must hold the idle channels too.
            if seen := (seen_reach / scale).max():
                scale = np.maximum(scale, expected / seen)
        return scale / np.exp(np.log(scale).mean()), centre

    return of


def _floored(sizes: np.ndarray, share: float) -> np.ndarray:
    if not sizes.any():
        return np.ones_like(sizes)
    median = np.median(sizes[sizes > 0])
    floor = max(share * median, sizes.max() / _MAX_SCALE_RATIO)
    return np.where(sizes > 0, np.maximum(sizes, floor), _UNSCALED.floor * median)


def _activation_error(
    reader: Reader,
    fitted: _Extremes,
    other: int,
    scale: np.ndarray,
    shift: np.ndarray,
    symmetric: bool,
) -> np.ndarray:
    """For each headroom: rounding noise, and clipping of the other half's extremes."""
    stats = reader.stats
    low, high, other_low, other_high = (
        (x - shift) / scale for x in (*fitted, *stats.extremes([other]))
    )
    bottom, top = min(low.min(), 0.0), max(high.max(), 0.0)
    if symmetric:
        bottom, top = min(bottom, -top), max(top, -bottom)
    gains, headrooms = reader.gains * scale**2, _HEADROOMS[:, None]
    rounding = ((top - bottom) * _HEADROOMS) ** 2 * _rounding_noise(reader, scale, shift)
    above, below = np.maximum(other_high, 0), np.maximum(-other_low, 0)
    counts = stats.squares_about(shift, other) / scale**2 / (above**2 + below**2 + 1e-30)
    beyond = _clipped(above, top * headrooms, counts) + _clipped(below, -bottom * headrooms, counts)
    return (rounding + CLIPPING_WEIGHT * beyond @ gains / stats.rows[other]) / reader.signal


def _error_by_row(reader: Reader, other: int, scale: np.ndarray, shift: np.ndarray) -> float:
    """Rounding noise on the other half, since such a range clips nothing."""
    width = typical_width(reader.stats.excerpts(other), scale, shift)
    noise = _rounding_noise(reader, scale, shift)
    return width**2 * noise / reader.signal if noise else 0.0


def _rounding_noise(reader: Reader, scale: np.ndarray, shift: np.ndarray) -> float:
    """At the reader's output, from a range of width 1."""
    rounded = reader.stats.nonzero_share if not shift.any() else 1.0  # an exact zero has no error
    return float(np.sum(reader.gains * scale**2 * rounded)) / 255**2 / 12


def _clipped(peaks: np.ndarray, limit: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The squared error of clipping channels whose power is that of `counts` values at `peaks`.

    A limit of zero loses all that power, and one just under the peak clips a single value. In
    between the tail is taken to be exponential.
    """
    excess = np.maximum(peaks - limit, 0)
    return excess**2 * np.maximum(counts, 1) ** (excess / (peaks + 1e-30))


def _weight_error(reader: Reader, scale: np.ndarray) -> float:
    if reader.peaks is None:
        return 0.0
    steps = (reader.peaks * scale.astype(np.float32)[:, None]).max(axis=0) / 127
    spread = reader.kernel_positions * np.sum(reader.variance / scale**2)
    return (
        _WEIGHT_ERROR_EMPHASIS
        * float(np.sum(steps.astype(np.float64) ** 2) / 12 * spread)
        / reader.signal
    )
