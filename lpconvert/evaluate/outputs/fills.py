"""Signal and noise by magnitude, so that mask fills can be told from signal in the end.

A fill is a large number that stands for infinity. Size alone does not show one, since a model may
predict -10,000. But no other value comes near fills, and they are negative or nearly equal.
"""

from dataclasses import dataclass, field

import numpy as np

from lpconvert.analysis.masks import MASK

# Band 0 holds all below 2**9, which leaves room for a logit on top of a fill of -1,000. Each of the
# others is an octave, and the last has no end.
_FIRST_OCTAVE, BANDS = 9, 20
ORDINARY = 2.0**_FIRST_OCTAVE
_GAP, _SPREAD = 10.0, 1.1
# A fill beyond MASK still masks at this, to which some converters clip it.
_SATURATED = -9.9e3


@dataclass
class MagnitudeBands:
    smallest: np.ndarray = field(default_factory=lambda: np.full(BANDS, np.inf))
    largest: np.ndarray = field(default_factory=lambda: np.zeros(BANDS))
    has_positive: np.ndarray = field(default_factory=lambda: np.zeros(BANDS, bool))
    abs_error: np.ndarray = field(default_factory=lambda: np.zeros(BANDS))
    relative_error: np.ndarray = field(default_factory=lambda: np.zeros(BANDS))

    def add(self, want: np.ndarray, got: np.ndarray) -> np.ndarray:
        """Take finite values. Return each band's signal power, noise power and dot product."""
        sums, sizes = np.zeros((BANDS, 3)), np.abs(want)
        if sizes.max(initial=0.0) >= ORDINARY:
            bands = np.clip(np.frexp(sizes)[1] - _FIRST_OCTAVE, 0, BANDS - 1)
            for band in np.unique(bands):
                sums[band] = self._add_to(band, want[bands == band], got[bands == band])
        elif want.size:
            sums[0] = self._add_to(0, want, got)
        return sums

    def add_ordinary(self, want: np.ndarray, got: np.ndarray) -> list[float] | None:
        """As `add`, for float32 values of band 0, in a few passes. None if there are others."""
        with np.errstate(all="ignore"):
            want, errors = want.ravel(), (got - want).ravel()
        largest = max(-want.min(initial=0), want.max(initial=0))
        worst = max(-errors.min(initial=0), errors.max(initial=0))
        if not (largest < ORDINARY and worst < ORDINARY):
            return None
        self.largest[0] = max(self.largest[0], largest)
        self.abs_error[0] = max(self.abs_error[0], worst)
        signal = float(want @ want)
        return [signal, float(errors @ errors), signal + float(want @ errors)]

    def _add_to(self, band: int, want: np.ndarray, got: np.ndarray) -> list[float]:
        size, error = np.abs(want), np.abs(want - got)
        self.smallest[band] = min(self.smallest[band], size.min())
        self.largest[band] = max(self.largest[band], size.max())
        self.has_positive[band] |= want.max() > 0
        self.abs_error[band] = max(self.abs_error[band], error.max())
        if band:
            self.relative_error[band] = max(self.relative_error[band], (error / size).max())
        return [np.square(size).sum(), np.square(error).sum(), (want * got).sum()]

    @property
    def signal_bands(self) -> int:
        """How many bands hold signal. Those above them hold fills, or nothing."""
        if not self.largest[1:].any():
            return BANDS
        may_fill = ~self.has_positive | (self.largest <= self.smallest * _SPREAD)
        for band in range(1, BANDS):
            gap_is_wide = 0 < self.largest[:band].max() * _GAP <= self.smallest[band:].min()
            if gap_is_wide and may_fill[band:].all():
                return band
        return BANDS


def lost_masks(want: np.ndarray, got: np.ndarray) -> int:
    """Of values that are no signal by size alone, how many did not stay what they were."""
    changed = np.where(np.isfinite(want), (want <= -MASK) & (got > _SATURATED), got != want)
    return int((changed & ~np.isnan(got)).sum())  # a new NaN is counted as that
