"""A scale for each row, up to its own peak. It suits values that reach little below zero.

One range for a whole tensor, found at run time, would let one row of a batch spoil the others.
"""

from collections.abc import Sequence

import numpy as np

from lpconvert.quant.moments import Excerpt

# A row's range reaches this share of its peak below zero. After a Gelu that holds all negative
# values in rows whose peak is 1 or more, and quieter rows count as that loud.
SHARE_BELOW_ZERO = 1 / 6
_QUIETEST_ROW = 1e-3


def least_peak(low: np.ndarray, high: np.ndarray) -> float:
    """The floor under a row's peak at which its range holds every channel's `low`."""
    return float(max(-low.min() / SHARE_BELOW_ZERO, _QUIETEST_ROW * high.max())) or 1.0


def typical_width(excerpts: Sequence[Excerpt], scale: np.ndarray, shift: np.ndarray) -> float:
    """The root mean square of the range's width, for `(x - shift) / scale`."""
    if not excerpts:
        return np.inf
    lows, highs, rows = ((np.vstack(x) - shift) / scale for x in zip(*excerpts, strict=True))
    widths = np.maximum(rows.max(axis=1), least_peak(lows, highs)) * (1 + SHARE_BELOW_ZERO)
    return float(np.sqrt(np.mean(widths**2)))
