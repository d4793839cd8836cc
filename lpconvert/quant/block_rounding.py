"""Round a matrix in blocks: search each block's scale, and make up for its errors as GPTQ does.

Blocks go by falling mean square of their inputs, and each stays together. Its scale is then chosen
for the values that earlier errors have left it, and no kernel needs a table of the order.
"""

from dataclasses import dataclass

import numpy as np

from lpconvert.quant.blocks import BlockFormat, BlockWeight, pack
from lpconvert.quant.gptq import feedback_of

# Shares of the scale that just covers a block. On SmolLM2's layers, three times as many over a
# wider span lower the error by under 1%.
_SHRINKS = np.linspace(0.85, 1.05, 8, dtype=np.float32)
# Few enough for a block's rows to stay in the processor's cache, and for memory to stay small.
_CHANNELS_AT_ONCE = 2048
_ROWS_PER_PRODUCT = 128
# Few rows show correlations that are not there, so K / rows is added to this. On text unlike the
# samples, at K / rows = 0.2, a damping of 0.3 left 3% less error than 0.1, and 8% less than 0.03.
_LEAST_DAMPING = 0.1
_MIN_SCALE, _MIN_HALF_SCALE = 1e-30, 2.0**-24


@dataclass(frozen=True)
class Compensation:
    """What a layer's inputs say about rounding its weights. K is padded to whole blocks."""

    order: np.ndarray
    feedback: np.ndarray
    """[k, j] is the share of the error at place j that the later place k takes over."""
    importance: np.ndarray
    """What a unit of error at each place costs, after the later ones have made up for it."""

    @classmethod
    def for_moments(cls, moments: np.ndarray, rows: int, block_size: int) -> "Compensation | None":
        """`moments` is [K, K], from this many rows, and is used up. None if it says nothing."""
        k, padding = len(moments), -len(moments) % block_size
        powers = damped(moments.diagonal(), _LEAST_DAMPING + k / rows)
        if powers is None:
            return None
        moments = np.pad(moments, (0, padding)) if padding else moments
        powers = np.pad(powers, (0, padding), mode="minimum")
        np.fill_diagonal(moments, powers)
        powers = powers.reshape(-1, block_size)
        places = np.argsort(-powers, kind="stable") + np.arange(0, powers.size, block_size)[:, None]
        order = places[np.argsort(-powers.mean(axis=1), kind="stable")].ravel()
        feedback, importance = feedback_of(moments[None], order)
        return cls(order, feedback[0], importance[0].astype(np.float32))


def damped(powers: np.ndarray, damping: float = _LEAST_DAMPING) -> np.ndarray | None:
    """The inputs' mean squares, plus a share of a typical one, since any may matter on new data."""
    if not np.isfinite(powers).all() or powers.max() < _MIN_SCALE:
        return None
    typical = np.median(powers[powers > 0])
    # The share of each one covers float32's error, where large inputs move together.
    return powers * (1 + 1e-4) + max(damping * typical, 1e-12 * powers.max())


def round_blocks(
    matrix: np.ndarray, form: BlockFormat, inputs: Compensation | np.ndarray | None = None
) -> BlockWeight:
    """`matrix` is [channels, K]. `inputs` may be just their mean squares, to weigh the search."""
    channels, k = matrix.shape
    blocks, size = form.blocks(k), form.block_size
    packed = np.empty((channels, blocks, size * form.bits // 8), np.uint8)
    scales = np.empty((channels, blocks), np.float32)
    zero_points, noise = np.empty((channels, blocks), np.uint8), 0.0
    for start in range(0, channels, _CHANNELS_AT_ONCE):
        part = slice(start, start + _CHANNELS_AT_ONCE)
        rows = np.zeros((blocks * size, len(packed[part])), np.float32)
        rows[:k] = matrix[part].T
        if isinstance(inputs, Compensation):
            noise += _round_compensated(rows, form, scales[part].T, zero_points[part].T, inputs)
        else:
            powers = np.ones(k) if inputs is None else inputs
            powers = np.pad(powers.astype(np.float32), (0, len(rows) - k))
            noise += _round_nearest(rows, form, scales[part].T, zero_points[part].T, powers)
        packed[part] = pack(rows.astype(np.uint8).T.reshape(-1, blocks, size), form.bits)
    zeros = zero_points if form.has_zero_points else None
    return BlockWeight(form, k, packed, scales, zeros, noise)


def _round_nearest(
    rows: np.ndarray,
    form: BlockFormat,
    scales: np.ndarray,
    zero_points: np.ndarray,
    powers: np.ndarray,
) -> float:
    """Turn `rows` of [K, channels] into integers, and fill in the scales and zero points."""
    noise = 0.0
    for number, importance in enumerate(np.split(powers, len(scales))):
        block = rows[number * form.block_size :][: form.block_size]
        scale, zero = scales[number], zero_points[number] = _search(block, importance, form)
        steps = _nearest(block / scale, -zero, form.top - zero)
        noise += float(importance @ np.square(block - steps * scale).sum(axis=1))
        block[:] = steps + zero
    return noise


def _round_compensated(
    rows: np.ndarray,
    form: BlockFormat,
    scales: np.ndarray,
    zero_points: np.ndarray,
    compensation: Compensation,
) -> float:
    """As `_round_nearest`."""
    order, feedback, importance = compensation.order, compensation.feedback, compensation.importance
    errors, noise, size = rows[order], 0.0, form.block_size
    stride = max(_ROWS_PER_PRODUCT, size)
    for start in range(0, len(rows), size):
        if start % stride == 0:  # one large product is faster than several thin ones
            first, stretch = start, slice(start, start + stride)
            ahead = errors[stretch] + feedback[stretch, :start] @ errors[:start]
        block, number = slice(start, start + size), order[start] // size
        targets = ahead[start - first :][:size] + feedback[block, first:start] @ errors[first:start]
        scale, zero = scales[number], zero_points[number] = _search(
            targets, importance[block], form
        )
        low, high = -zero, form.top - zero
        for place, target in enumerate(targets, start):
            target += feedback[place, start:place] @ errors[start:place]
            steps = _nearest(target / scale, low, high)
            rows[order[place]] = steps + zero
            steps *= scale
            errors[place] -= steps
            target -= steps
        noise += float(importance[block] @ np.square(targets).sum(axis=1))
    return noise


def _search(
    block: np.ndarray, importance: np.ndarray, form: BlockFormat
) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's scale and zero point with the least weighted error."""
    low, high = np.minimum(block.min(axis=0), 0), np.maximum(block.max(axis=0), 0)
    if form.has_zero_points:
        covering = (high - low) / form.top
    else:
        covering = np.maximum(high / (form.middle - 1), -low / form.middle)
    covering = np.maximum(covering, _MIN_SCALE)
    if form.bits == 8 and not form.has_zero_points:  # so fine that a search gains next to nothing
        return _storable(covering, form), np.full_like(covering, form.middle)
    tried = covering * _SHRINKS[:, None]
    zeros = np.full_like(tried, form.middle)
    if form.has_zero_points:
        zeros = _nearest(form.top / 2 - (high + low) / 2 / tried, 0, form.top)
    products, powers = np.empty_like(tried), np.empty_like(tried)
    block, importance = block / covering, importance / importance.max()
    for at, (shrink, zero) in enumerate(zip(_SHRINKS, zeros, strict=True)):
        steps = _nearest(block * (1 / shrink), -zero, form.top - zero)
        products[at], powers[at] = importance @ (steps * block), importance @ (steps * steps)
    # For given integers, least squares gives the best scale and the power that it explains.
    fitted = np.divide(products, powers, out=np.ones_like(tried), where=powers > 0)
    best = (fitted * products).argmax(axis=0), np.arange(len(covering))
    return _storable(covering * fitted[best], form), zeros[best]


def _nearest(steps: np.ndarray, low: np.ndarray | int, high: np.ndarray | int) -> np.ndarray:
    """In place."""
    np.rint(steps, out=steps)
    return np.minimum(np.maximum(steps, low, out=steps), high, out=steps)


def _storable(scales: np.ndarray, form: BlockFormat) -> np.ndarray:
    if not form.has_half_scales:
        return scales
    return np.maximum(scales, _MIN_HALF_SCALE).astype(np.float16).astype(np.float32)
