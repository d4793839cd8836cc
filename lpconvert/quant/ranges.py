"""Choose the range that a tensor is quantized over, from its histogram."""

import numpy as np

from lpconvert.quant.observers import Histogram

_SHRINKS = np.geomspace(1.0, 1 / 16, 48)
# Clipping errs in one direction, and on the values that matter most, so it counts for more
# than rounding noise of the same power.
CLIPPING_WEIGHT = 4.0
_ENTROPY_BINS = 2048

Bounds = tuple[float, float]


def choose_range(
    histogram: Histogram, method: str, percentile: float, *, symmetric: bool
) -> Bounds:
    seen = min(histogram.range.low, 0.0), max(histogram.range.high, 0.0)
    if method == "minmax" or seen == (0.0, 0.0):
        return seen
    left, right, counts = histogram.bins()
    if method == "percentile":
        return _percentile(left, right, counts, percentile)
    # Exact zeros cost nothing at any scale. After a Relu they would swamp everything else.
    counts = np.where(np.maximum(-left, right) < 1e-38, 0, counts)
    if method == "entropy":
        return _least_divergence(left, right, counts, seen)
    values = (left + right) / 2
    if method == "mse":
        return _least_error(values, counts, seen, 1.0, symmetric)
    # The next sample may pass the largest seen by as much as that passed the runner-up.
    lows, highs = histogram.range.lows, histogram.range.highs
    unseen = max(2 * lows[0] - lows[-1], 2 * seen[0]), min(2 * highs[0] - highs[-1], 2 * seen[1])
    unseen = min(unseen[0], 0.0), max(unseen[1], 0.0)
    values, counts = np.append(values, unseen), np.append(counts, [0.5, 0.5])
    return _least_error(values, counts, unseen, CLIPPING_WEIGHT, symmetric)


def _percentile(
    left: np.ndarray, right: np.ndarray, counts: np.ndarray, percentile: float
) -> Bounds:
    is_two_sided = left[0] < 0 < right[-1]
    tail = counts.sum() * (1 - percentile / 100) / (2 if is_two_sided else 1)
    low = left[np.searchsorted(np.cumsum(counts), tail, side="right")]
    high = right[::-1][np.searchsorted(np.cumsum(counts[::-1]), tail, side="right")]
    return min(float(low), 0.0), max(float(high), 0.0)


def _least_error(
    values: np.ndarray, counts: np.ndarray, widest: Bounds, clipping_weight: float, symmetric: bool
) -> Bounds:
    """Minimise rounding plus clipping error over both ends at once."""
    lows, highs = widest[0] * _SHRINKS, widest[1] * _SHRINKS
    below = np.square(np.maximum(lows[:, None] - values, 0)) @ counts
    above = np.square(np.maximum(values - highs[:, None], 0)) @ counts
    steps = np.maximum(-lows[:, None], highs) / 127 if symmetric else (highs - lows[:, None]) / 255
    # A value that is much smaller than a step errs by its own size, not by a step's.
    order = np.argsort(np.abs(values))
    sizes, weights = np.abs(values[order]), counts[order]
    small = np.searchsorted(sizes, steps / np.sqrt(12))
    small_power = np.append(0, np.cumsum(weights * sizes**2))[small]
    rounding = (
        small_power + (weights.sum() - np.append(0, np.cumsum(weights))[small]) * steps**2 / 12
    )
    errors = rounding + clipping_weight * (below[:, None] + above)
    low, high = np.unravel_index(np.argmin(errors), errors.shape)
    return float(lows[low]), float(highs[high])


def _least_divergence(
    left: np.ndarray, right: np.ndarray, counts: np.ndarray, seen: Bounds
) -> Bounds:
    """The magnitude at which clipping and merging bins lose least information (Migacz, 2017)."""
    peak, levels = max(-seen[0], seen[1]), 256 if 0 in seen else 128
    edges = np.linspace(0, peak, _ENTROPY_BINS + 1)
    totals = np.cumsum(counts)
    knots, below = np.ravel([left, right], "F"), np.ravel([totals - counts, totals], "F")
    mass = np.diff(np.interp(edges, knots, below) - np.interp(-edges, knots, below))
    mass[-1] += totals[-1] - mass.sum()
    mass = np.maximum(mass, 0)

    def divergence(end: int) -> float:
        clipped = mass[:end].copy()
        clipped[-1] += mass[end:].sum()
        level, occupied = np.arange(end) * levels // end, clipped > 0
        merged = np.bincount(level, mass[:end]) / np.maximum(np.bincount(level, occupied), 1)
        p, q = clipped[occupied], np.maximum(merged[level][occupied], 1e-9)
        return float(np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum()))))

    # With few values most bins are empty, and divergence would favour clipping nearly all.
    shortest = max(levels, int(np.searchsorted(np.cumsum(mass), 0.999 * mass.sum())))
    limit = float(edges[min(range(_ENTROPY_BINS, shortest - 1, -16), key=divergence)])
    return max(seen[0], -limit), min(seen[1], limit)
