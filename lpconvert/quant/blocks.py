"""Weights in blocks: each run of neighbours along K has its own scale and zero point."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    block_size: int
    has_zero_points: bool = True
    """Without them, the middle of the range stands for zero."""
    has_half_scales: bool = False
    """Whether each scale is exact in fp16."""

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def blocks(self, k: int) -> int:
        return -(-k // self.block_size)

    def stored_bytes(self, channels: int, k: int) -> float:
        beside = (2 if self.has_half_scales else 4) + self.has_zero_points * self.bits / 8
        return channels * self.blocks(k) * (self.block_size * self.bits / 8 + beside)


@dataclass(frozen=True, eq=False)
class BlockWeight:
    """A matrix of [channels, K], as `(integers - zero_points) * scales`."""

    format: BlockFormat
    k: int
    packed: np.ndarray
    """uint8 [channels, blocks, bytes in a block], as `pack` writes it. The padding means zero."""
    scales: np.ndarray
    """float32 [channels, blocks], all positive."""
    zero_points: np.ndarray | None = None
    """uint8 [channels, blocks]."""
    noise: float = 0.0
    """The power of the error in a row of the result. Without samples, inputs count as white."""

    @property
    def channels(self) -> int:
        return len(self.packed)

    def integers(self) -> np.ndarray:
        """uint8 [channels, blocks, block size]."""
        if self.format.bits == 8:
            return self.packed
        pairs = np.stack([self.packed & 15, self.packed >> 4], axis=-1)
        return pairs.reshape(*self.scales.shape, -1)

    def dequantized(self) -> np.ndarray:
        """float32 [channels, K]."""
        values = self.integers().astype(np.float32)
        values -= self.format.middle if self.zero_points is None else self.zero_points[..., None]
        values *= self.scales[..., None]
        return values.reshape(self.channels, -1)[:, : self.k]


def pack(integers: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned integers as bytes along the last axis, the first of a pair in the low half."""
    integers = integers.astype(np.uint8, order="C", copy=False)
    if bits == 8:
        return integers
    packed = integers[..., ::2].copy()
    packed[..., : integers.shape[-1] // 2] |= integers[..., 1::2] << 4
    return packed
