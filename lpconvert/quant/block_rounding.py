"""Round a matrix in blocks."""

import numpy as np

from lpconvert.quant.blocks import BlockFormat, BlockWeight, pack


def round_blocks(matrix: np.ndarray, form: BlockFormat) -> BlockWeight:
    """`matrix` is [channels, K]."""
    channels, k = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -k % form.block_size)))
    blocks = padded.reshape(channels, -1, form.block_size)
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    scales = (
        (high - low) / form.top
        if form.has_zero_points
        else np.maximum(high, -low) / (form.middle - 1)
    )
    scales = np.maximum(scales, 1e-7).astype(np.float16 if form.has_half_scales else np.float32)
    scales = scales.astype(np.float32)
    zeros = np.clip(np.rint(-low / scales), 0, form.top) if form.has_zero_points else None
    offsets = form.middle if zeros is None else zeros[..., None]
    integers = np.clip(np.rint(blocks / scales[..., None]) + offsets, 0, form.top)
    return BlockWeight(
        form,
        k,
        pack(integers, form.bits),
        scales,
        None if zeros is None else zeros.astype(np.uint8),
    )
