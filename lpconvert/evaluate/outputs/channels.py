"""The error along each axis of an output, which may hold parts that its graph does not show."""

from typing import NamedTuple

import numpy as np

from lpconvert.analysis.masks import is_signal

# With fewer values, a channel may be near zero by chance.
_MIN_VALUES = 8
_MAX_CHANNELS = 1 << 18


class Channel(NamedTuple):
    axis: int
    position: int
    signal: float
    noise: float


class ChannelErrors:
    """Any axis whose size is the same in every sample may be the channels'."""

    def __init__(self) -> None:
        self._sums: dict[int, np.ndarray] | None = None

    def add(self, want: np.ndarray, got: np.ndarray, counts: np.ndarray | bool = True) -> None:
        """`counts` says which values do, and broadcasts to them."""
        if self._sums is None:
            sizes = enumerate(want.shape)
            self._sums = {axis: np.zeros((3, n)) for axis, n in sizes if 1 < n <= _MAX_CHANNELS}
        counted = is_signal(want) & np.isfinite(got) & counts
        want, got = (np.where(counted, x, 0).astype(np.float64) for x in (want, got))
        terms = counted, np.square(want), np.square(want - got)
        for axis, sums in list(self._sums.items()):
            if want.shape[axis : axis + 1] == sums.shape[1:]:
                others = tuple(x for x in range(want.ndim) if x != axis)
                sums += [term.sum(others) for term in terms]
            else:
                del self._sums[axis]

    def worst(self) -> Channel | None:
        found = []
        for axis, (count, signal, noise) in (self._sums or {}).items():
            usable = (count >= _MIN_VALUES) & (signal > 0)
            if usable.any():
                at = int(np.divide(noise, signal, out=-np.ones_like(noise), where=usable).argmax())
                found.append(Channel(axis, at, float(signal[at]), float(noise[at])))
        return max(found, key=lambda x: x.noise / x.signal, default=None)
