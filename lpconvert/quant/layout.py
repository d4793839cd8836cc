"""See a weight of any rank as matrices of [groups, K, output channels], summed over K."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """The output channel axes, then the summed axes in the order in which a kernel walks them."""
    channel_rank: int = 1
    groups: int = 1

    @classmethod
    def along(cls, shape: tuple[int, ...], axis: int) -> "Layout":
        axis %= len(shape)
        return cls(shape, (axis, *(other for other in range(len(shape)) if other != axis)))

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """The shape in which one value per channel broadcasts against the weight."""
        channel_axes = self.order[: self.channel_rank]
        return tuple(size if axis in channel_axes else 1 for axis, size in enumerate(self.shape))

    @property
    def channels(self) -> int:
        return math.prod(self.channel_shape)

    @property
    def k(self) -> int:
        return math.prod(self.shape) // max(self.channels, 1)

    def to_matrices(self, weight: np.ndarray) -> np.ndarray:
        return weight.transpose(self.order).reshape(self.groups, -1, self.k).swapaxes(1, 2)

    def from_matrices(self, matrices: np.ndarray) -> np.ndarray:
        ordered = matrices.swapaxes(1, 2).reshape([self.shape[axis] for axis in self.order])
        return np.ascontiguousarray(ordered.transpose(np.argsort(self.order)))

    def before_transpose(self, perm: tuple[int, ...]) -> "Layout":
        """The same view, for the array that `perm` turned into this one."""
        shape = tuple(self.shape[axis] for axis in np.argsort(perm))
        return Layout(
            shape, tuple(perm[axis] for axis in self.order), self.channel_rank, self.groups
        )
