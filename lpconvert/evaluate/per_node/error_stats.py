"""What is seen at one pair of values, pooled over samples."""

import math
from dataclasses import dataclass, field

import numpy as np

from lpconvert.analysis.masks import MASK, is_signal
from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.evaluate.per_node.formats import IntegerFormat, NumberFormat
from lpconvert.results import Evidence

# Error power is estimated from about this many elements of a tensor. Ranges and counts use all.
_MOST_ELEMENTS = 1 << 17
_STRIDE_FACTORS = 2 * 3 * 5 * 7


@dataclass
class ErrorStats:
    signal: float = 0.0
    noise: float = 0.0
    count: int = 0
    infinities: int = 0
    nans: int = 0
    """Both where the reference is finite and no mask."""
    infinite_masks: int = 0

    @property
    def is_broken(self) -> bool:
        return bool(self.infinities or self.nans)

    @property
    def sqnr_db(self) -> float | None:
        if self.is_broken or not self.count:
            return None
        value = sqnr_db(self.signal, self.noise)
        return None if value is None else round(value, 2)

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        if not _is_finite(actual):
            counts = is_signal(expected)
            self.infinities += int(np.count_nonzero(np.isinf(actual) & counts))
            self.nans += int(np.count_nonzero(np.isnan(actual) & counts))
            is_mask = np.isfinite(expected) & ~counts
            self.infinite_masks += int(np.count_nonzero(np.isinf(actual) & is_mask))
        want, got = _thinned(expected), _thinned(actual)
        usable = is_signal(want) & np.isfinite(got)
        if not usable.all():
            want, got = want[usable], got[usable]
        error = want - got
        self.signal += float(np.einsum("i,i", want, want))
        self.noise += float(np.einsum("i,i", error, error))
        self.count += want.size


@dataclass
class ValueStats:
    format: NumberFormat
    low: float = math.inf
    high: float = -math.inf
    overflows: int = 0
    underflows: int = 0
    own: ErrorStats = field(default_factory=ErrorStats)
    accumulated: ErrorStats = field(default_factory=ErrorStats)

    def add_reference(self, array: np.ndarray) -> np.ndarray:
        """Note an exact value, and return it as its readers would get it from a perfect node."""
        if array.size == 0:
            return array
        low, high = float(array.min()), float(array.max())
        is_ordinary = low > -MASK and high < math.inf
        if not is_ordinary:
            ordinary = array[is_signal(array)]
            low, high = float(ordinary.min(initial=np.inf)), float(ordinary.max(initial=-np.inf))
        self.low, self.high = min(self.low, low), max(self.high, high)
        rounded = self.format.round(array)
        if rounded is array:
            return array
        self.underflows += int(np.count_nonzero(rounded == 0) - np.count_nonzero(array == 0))
        floor, ceiling = self.format.limits
        if is_ordinary and floor <= low and high <= ceiling:
            return rounded
        if isinstance(self.format, IntegerFormat):
            clipped = ((array < floor) | (array > ceiling)) & is_signal(array)
            self.overflows += int(np.count_nonzero(clipped))
            return rounded
        # An infinity would make every reader look guilty, so what does not fit goes on as it is.
        return np.where(np.isinf(rounded), array, rounded)

    def add_overflows(self, expected: np.ndarray, results: list[np.ndarray]) -> None:
        """Count the infinities that the value's own size explains, and no inherited ones."""
        broken = [~np.isfinite(result) for result in results if not _is_finite(result)]
        if broken and not isinstance(self.format, IntegerFormat):
            is_large = is_signal(expected) & (np.abs(expected) > self.format.limits[1] / 2)
            self.overflows += int(np.count_nonzero(np.any(broken, axis=0) & is_large))

    def evidence(self) -> Evidence:
        seen = self.low <= self.high
        floor, ceiling = self.format.limits
        sides = ((floor, min(self.low, 0)), (ceiling, max(self.high, 0)))
        headroom = min((limit / peak for limit, peak in sides if peak), default=None)
        return Evidence(
            low=_short(self.low) if seen else None,
            high=_short(self.high) if seen else None,
            headroom=None if headroom is None else _short(headroom),
            overflows=self.overflows,
            underflows=self.underflows,
            own_sqnr_db=self.own.sqnr_db,
            accumulated_sqnr_db=self.accumulated.sqnr_db,
        )


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all())


def _thinned(array: np.ndarray) -> np.ndarray:
    """Evenly spaced elements, at a stride that shares no factor with the usual channel counts."""
    stride = max(array.size // _MOST_ELEMENTS, 1)
    while math.gcd(stride, _STRIDE_FACTORS * array.size) != 1:
        stride += 1
    return array.reshape(-1)[::stride].astype(np.float64)


def _short(value: float) -> float:
    return float(f"{value:.5g}")
