"""Round weights to int8 or fp8 with one scale per output channel.

Given the second moments of a layer's inputs, each weight's rounding error is made up for by the
weights that are not yet rounded (GPTQ, Frantar et al. 2022). This is its LDL form (Chee et al.
2023), which needs one Cholesky factor and no inverse.

Without VNNI, x86 multiplies uint8 by int8 in neighbouring pairs and saturates each pair's sum at
16 bits. Halving every weight avoids that, and costs 6 dB. It is enough that no two neighbours of
the same sign add up to more than 128, since 255 * 128 fits; few pairs come near that limit.
"""

from dataclasses import dataclass

import numpy as np

from lpconvert.quant.fp8 import E4M3, PEAK, nearest_fp8
from lpconvert.quant.symmetric import cholesky_in_place

_PAIR_LIMIT = 128
_SHRINKS = (1.0, 0.92, 0.84, 0.76, 0.68, 0.6)
_BLOCK = 128
_COLUMN_ELEMENTS = 1 << 20
_MIN_SCALE = 1e-12
# Rounding a scale of this many of fp16's least steps upwards costs at most 0.5 dB.
_LEAST_HALF_STEPS = 16


@dataclass(frozen=True)
class WeightLimits:
    peak: int = 127
    pairs: bool = False
    """Keep the sum of each pair of neighbours along K from saturating."""
    is_fp8: bool = False
    half_scales: bool = False
    """The scales will be stored in fp16, and so are chosen from its numbers."""
    shared_by_directions: bool = False
    """Both directions of a recurrent weight take one set of scales."""

    @property
    def dtype(self) -> type[np.generic]:
        return E4M3 if self.is_fp8 else np.int8

    def nearest(self, steps: np.ndarray) -> np.ndarray:
        if self.is_fp8:
            return nearest_fp8(steps).astype(np.float32)
        return np.minimum(np.maximum(np.rint(steps), -self.peak), self.peak)

    def allow(self, matrices: np.ndarray) -> bool:
        """Whether integers of [groups, K, channels] that were rounded elsewhere are safe."""
        integers = matrices.astype(np.int16)
        if self.pairs and np.abs(_pair_sums(integers)).max(initial=0) > _PAIR_LIMIT:
            return False
        # The default peak only keeps the range symmetric, so -128 does no harm there.
        return self.peak == WeightLimits.peak or bool(np.abs(integers).max() <= self.peak)


SEVEN_BITS = WeightLimits(peak=64)
FP8_WEIGHTS = WeightLimits(peak=PEAK, is_fp8=True)


def round_weights(
    matrices: np.ndarray,
    limits: WeightLimits,
    moments: np.ndarray | None = None,
    min_scales: np.ndarray | None = None,
    *,
    is_recurrent: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Quantized values of [groups, K, channels] and scales of [groups, channels].

    `moments` is [groups, K, K] and positive definite, or [blocks * groups, K / blocks, K / blocks]
    for the blocks on its diagonal. A recurrent weight's groups are directions.
    """
    matrices = np.asarray(matrices, np.float32)
    groups, k, channels = matrices.shape
    blocks = [] if moments is None else np.split(moments, len(moments) // groups)
    importance = np.hstack([np.einsum("gkk->gk", x) for x in blocks]) if blocks else None
    width = max(_COLUMN_ELEMENTS // (groups * k), 1)
    columns = [slice(start, start + width) for start in range(0, channels, width)]
    scales = np.concatenate(
        [_scales(matrices[..., c], limits, importance) for c in columns], axis=1
    )
    scales = np.maximum(
        scales, _MIN_SCALE if min_scales is None else np.maximum(min_scales, _MIN_SCALE)
    )
    if is_recurrent and limits.shared_by_directions:
        scales = np.broadcast_to(scales.max(axis=0), scales.shape)
    scales = (_up_to_fp16(scales) if limits.half_scales else scales).astype(np.float32)
    if blocks:
        parts = zip(np.split(matrices / scales[:, None], len(blocks), 1), blocks, strict=True)
        return np.concatenate([_compensated(x, limits, y) for x, y in parts], axis=1), scales
    integers = [_nearest(matrices[..., c] / scales[:, None, c], limits) for c in columns]
    return np.concatenate(integers, axis=2), scales


def _up_to_fp16(scales: np.ndarray) -> np.ndarray:
    """Upwards, so that nothing is clipped. A weight too small or large for fp16 keeps its own."""
    half = np.finfo(np.float16)
    if not half.smallest_subnormal * _LEAST_HALF_STEPS <= scales.max() < half.max:
        return scales
    nearest = scales.astype(np.float16)
    return np.where(nearest < scales, np.nextafter(nearest, half.max), nearest)


def _pair_sums(matrices: np.ndarray) -> np.ndarray:
    return matrices[:, :-1:2] + matrices[:, 1::2]


def _scales(
    matrices: np.ndarray, limits: WeightLimits, importance: np.ndarray | None
) -> np.ndarray:
    """The step with the least expected error. Clipping a few weights refines all the others."""
    sizes = np.abs(matrices)
    widest = sizes.max(axis=1) / limits.peak
    sums = np.abs(_pair_sums(matrices)) if limits.pairs else sizes[:, :0]
    widest = np.maximum(widest, sums.max(axis=1, initial=0) / _PAIR_LIMIT)
    # With no way to tell which weights matter, clip none. In fp8 it would refine nothing.
    if importance is None or limits.is_fp8:
        return widest
    weights = (importance / importance.mean(axis=1, keepdims=True)).astype(np.float32)[:, None]
    pair_weights = _pair_sums(weights.swapaxes(1, 2)).swapaxes(1, 2)[..., : sums.shape[1]] / 4

    def error(step: np.ndarray) -> np.ndarray:
        clipped = np.square(np.maximum(sizes - limits.peak * step[:, None], 0))
        saturated = np.square(np.maximum(sums - _PAIR_LIMIT * step[:, None], 0))
        rounding = sizes.shape[1] * step**2 / 12
        return rounding + 2 * (weights @ clipped + pair_weights @ saturated)[:, 0]

    best = np.argmin([error(widest * shrink) for shrink in _SHRINKS], axis=0)
    return widest * np.array(_SHRINKS, np.float32)[best]


def _nearest(steps: np.ndarray, limits: WeightLimits) -> np.ndarray:
    integers = limits.nearest(steps)
    if limits.pairs:
        integers[:, 1::2] = _beside(integers[:, 1::2], integers[:, :-1:2])
    return integers.astype(limits.dtype)


def _beside(integers: np.ndarray, partners: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(integers, -_PAIR_LIMIT - partners), _PAIR_LIMIT - partners)


def _compensated(steps: np.ndarray, limits: WeightLimits, moments: np.ndarray) -> np.ndarray:
    k = steps.shape[1]
    importance = np.diagonal(moments, axis1=1, axis2=2)
    # The inputs that matter most go first, while many weights are still free to make up for them.
    order = np.argsort(
        -(importance / importance.mean(axis=1, keepdims=True)).mean(axis=0), kind="stable"
    )
    feedback, _ = feedback_of(moments, order)
    steps, place = np.ascontiguousarray(steps[:, order]), np.argsort(order)
    integers, errors = np.empty_like(steps), np.empty_like(steps)
    for start in range(0, k, _BLOCK):
        end = min(start + _BLOCK, k)
        targets = steps[:, start:end] + feedback[:, start:end, :start] @ errors[:, :start]
        for row in range(start, end):
            target = targets[:, row - start]
            target += (feedback[:, row : row + 1, start:row] @ errors[:, start:row])[:, 0]
            integer = limits.nearest(target)
            partner = order[row] ^ 1
            if limits.pairs and partner < k and place[partner] < row:
                integer = _beside(integer, integers[:, place[partner]])
            integers[:, row], errors[:, row] = integer, steps[:, row] - integer
    return integers.astype(limits.dtype)[:, place]


def feedback_of(moments: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[g, k, j] is the share of row j's error that the later row k takes over.

    With it comes [g, j], what a unit of row j's error costs once the later rows have done so.
    """
    backwards = order[::-1]
    factor = moments.take(backwards, axis=1).take(backwards, axis=2)
    cholesky_in_place(factor)
    diagonal = np.diagonal(factor, axis1=1, axis2=2).copy()
    factor /= diagonal[:, None]
    feedback = np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2), np.float32)
    return feedback, np.square(diagonal[:, ::-1])
