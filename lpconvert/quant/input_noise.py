"""How much a dense layer loses if its input is rounded to 8 bits as it runs."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lpconvert.quant.observers import finite_part

_ROWS_PER_SAMPLE = 48


@dataclass
class InputNoise:
    """Noise over signal at the layer's result, for each row, and then averaged.

    A language model's first token can be a thousand times larger than the others, and would hide
    their error in a pooled figure. Inputs are taken to be uncorrelated.
    """

    gains: np.ndarray
    """For each input channel, the sum of its weights' squares."""
    block_size: int
    rows: int = 0
    _sums: np.ndarray = field(default_factory=lambda: np.zeros(3))
    _squares: np.ndarray = field(default_factory=lambda: np.zeros(1))

    def observe(self, array: np.ndarray, sample: int) -> None:
        if array.size == 0 or finite_part(array) is not array:
            return
        rows = array.reshape(-1, len(self.gains))
        stride = math.ceil(len(rows) / _ROWS_PER_SAMPLE)
        squares = np.square(rows[sample % stride :: stride], dtype=np.float64)
        signals = squares @ self.gains
        squares, signals = squares[signals > 0], signals[signals > 0]
        starts = np.arange(0, len(self.gains), self.block_size)
        block_steps = np.maximum.reduceat(squares, starts, axis=1) / 127**2
        in_blocks = block_steps @ np.add.reduceat(self.gains, starts) / 12
        step = (max(float(array.max()), 0) - min(float(array.min()), 0)) / 255
        # What is smaller than a step is lost, and no more than that.
        whole = np.minimum(squares, step**2 / 12) @ self.gains
        self._sums += [(x / signals).sum() for x in (whole, in_blocks, 1)]
        self._squares = self._squares + squares.sum(axis=0)
        self.rows += len(signals)

    def merge(self, other: Self) -> None:
        self._sums += other._sums
        self._squares = self._squares + other._squares
        self.rows += other.rows

    @property
    def powers(self) -> np.ndarray:
        """Each input channel's mean square."""
        return self._squares / self.rows

    @property
    def with_one_scale(self) -> float:
        return float(self._sums[0] / self.rows)

    @property
    def in_blocks(self) -> float:
        return float(self._sums[1] / self.rows)

    @property
    def signal(self) -> float:
        """The power of a row of the result, as a harmonic mean."""
        return float(self.rows / self._sums[2])
