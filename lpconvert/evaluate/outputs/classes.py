"""How each class of label fares. A rare one can vanish while nearly all labels stay equal."""

from typing import Any, NamedTuple

import numpy as np

# A close call goes either way, so it takes many of them, in several samples, to lose a class.
_MIN_LABELS, _MIN_SAMPLES, LEAST_KEPT = 16, 3, 0.2
# More are positions or counts.
_MAX_CLASSES = 4096


class LostClass(NamedTuple):
    label: Any
    seen: int
    kept: int


class ClassCounts:
    def __init__(self) -> None:
        self._counts: dict[Any, tuple[int, int, int]] = {}

    def add(self, labels: np.ndarray, is_kept: np.ndarray) -> None:
        """One sample's."""
        classes, inverse, seen = np.unique(labels, return_inverse=True, return_counts=True)
        if len(classes) <= _MAX_CLASSES:
            kept = np.bincount(inverse.ravel()[is_kept.ravel()], minlength=len(classes))
            for label, more, same in zip(*(x.tolist() for x in (classes, seen, kept)), strict=True):
                before = self._counts.get(label, (0, 0, 0))
                self._counts[label] = before[0] + more, before[1] + same, before[2] + 1

    def lost(self) -> LostClass | None:
        """The commonest of those that next to none of the original's labels keep."""
        lost = (
            LostClass(label, seen, kept)
            for label, (seen, kept, samples) in self._counts.items()
            if seen >= _MIN_LABELS and samples >= _MIN_SAMPLES and kept < LEAST_KEPT * seen
        )
        return max(lost, key=lambda x: x.seen, default=None)
