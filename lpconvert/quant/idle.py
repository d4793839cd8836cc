"""Inputs that stood still in calibration, such as unseen categories and neurons that never fired.

The samples say nothing of them, so fitting takes them to be like the others and not to be unused.
"""

import numpy as np

# Against a high quantile, since most inputs may be idle and a few may be far above all the rest.
_BUSY_QUANTILE, _SHARE_OF_BUSY = 0.95, 1 / 32
_SHARE_OF_LARGEST = 1e-4


def is_idle(spreads: np.ndarray) -> np.ndarray:
    """Which are next to nothing beside the others along the last axis."""
    busy = np.quantile(spreads, _BUSY_QUANTILE, axis=-1, keepdims=True)
    largest = spreads.max(axis=-1, keepdims=True)
    return spreads <= np.maximum(_SHARE_OF_BUSY * busy, _SHARE_OF_LARGEST * largest)
