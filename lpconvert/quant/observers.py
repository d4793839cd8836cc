"""Per-tensor statistics of fixed size, which merge in any order.

Counts, extremes and histograms merge exactly. Sums in float64 have digits to spare for any order.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

# A histogram bin is the top of a float32's bit pattern: sign, exponent and five mantissa bits.
# Bins that depend on no observed range need no first pass, and any two histograms add up.
_DROPPED_BITS = 18
HISTOGRAM_BINS = 1 << (32 - _DROPPED_BITS)
_VALUES_IN_CACHE = 1 << 16


class Observer(Protocol):
    def observe(self, array: np.ndarray, sample: int) -> None: ...

    def merge(self, other: Self) -> None: ...


Watches = Mapping[Any, tuple[str, Observer]]
"""Under any key: a value's name, and an empty observer for it."""
Observe = Callable[[Watches, str], dict[Any, Any]]
"""Runs the samples under a progress label, and returns the filled observers by key."""


def finite_part(array: np.ndarray) -> np.ndarray:
    """The array itself if it is all finite, else its finite values, flattened."""
    if array.size == 0 or math.isfinite(float(array.min()) + float(array.max())):
        return array
    return array[np.isfinite(array)]


@dataclass
class Range:
    """The finite extremes of a tensor, and the runners-up from other samples."""

    lows: tuple[float, ...] = ()
    highs: tuple[float, ...] = ()
    count: int = 0
    non_finite: int = 0

    @property
    def low(self) -> float:
        return self.lows[0] if self.lows else 0.0

    @property
    def high(self) -> float:
        return self.highs[0] if self.highs else 0.0

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    def observe(self, array: np.ndarray, sample: int) -> None:
        self.observe_finite(array)

    def observe_finite(self, array: np.ndarray) -> np.ndarray:
        """Observe it, and return its finite part."""
        if array.size == 0:
            return array
        low, high = float(array.min()), float(array.max())
        if math.isfinite(low) and math.isfinite(high):
            self.merge(type(self)((low,), (high,), array.size))
            return array
        finite = array[np.isfinite(array)]
        self.non_finite += array.size - finite.size
        return self.observe_finite(finite)

    def merge(self, other: Self) -> None:
        self.lows = tuple(sorted({*self.lows, *other.lows})[:2])
        self.highs = tuple(sorted({*self.highs, *other.highs}, reverse=True)[:2])
        self.count += other.count
        self.non_finite += other.non_finite


@dataclass
class Histogram:
    range: Range = field(default_factory=Range)
    counts: np.ndarray = field(default_factory=lambda: np.zeros(HISTOGRAM_BINS, np.int64))

    def observe(self, array: np.ndarray, sample: int) -> None:
        finite = self.range.observe_finite(array)
        bits = np.ascontiguousarray(finite, np.float32).reshape(-1).view(np.uint32)
        for start in range(0, bits.size, _VALUES_IN_CACHE):
            bins = bits[start : start + _VALUES_IN_CACHE] >> _DROPPED_BITS
            self.counts += np.bincount(bins, minlength=HISTOGRAM_BINS)

    def merge(self, other: Self) -> None:
        self.range.merge(other.range)
        self.counts += other.counts

    def bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The left edges, right edges and counts of the occupied bins, from left to right."""
        index = np.flatnonzero(self.counts).astype(np.uint32)
        inner = (index << _DROPPED_BITS).view(np.float32).astype(np.float64)
        outer = (((index + 1) << _DROPPED_BITS) - 1).view(np.float32).astype(np.float64)
        edges = np.clip(np.sort([inner, outer], axis=0), self.range.low, self.range.high)
        order = np.argsort(inner + outer)
        return edges[0][order], edges[1][order], self.counts[index][order]


@dataclass
class LargestShape:
    shape: tuple[int, ...] | None = None

    def observe(self, array: np.ndarray, sample: int) -> None:
        self.merge(type(self)(array.shape))

    def merge(self, other: Self) -> None:
        seen = [shape for shape in (self.shape, other.shape) if shape is not None]
        self.shape = max(seen, key=lambda shape: (math.prod(shape), shape), default=None)


@dataclass
class ProductPeaks:
    """The largest magnitude in each channel of a tensor's rows times [groups, K, channels]."""

    matrices: np.ndarray
    peaks: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.peaks = np.zeros_like(self.matrices[:, 0])

    def observe(self, array: np.ndarray, sample: int) -> None:
        products = array.reshape(-1, self.matrices.shape[1]) @ self.matrices
        self.peaks = np.fmax(self.peaks, np.abs(products).max(axis=1, initial=0))

    def merge(self, other: Self) -> None:
        self.peaks = np.maximum(self.peaks, other.peaks)
