"""Feeds like one sample, but with other masks, another batch, other lengths and a filled cache.

They are guesses: the caller keeps those that the original model runs.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lpconvert.graph.walk import name_of
from lpconvert.samples import Feed
from lpconvert.samples.input_roles import input_roles

# Odd and unlike each other, so that no two axes can be mistaken and no alignment is met.
_BATCH, _LENGTH, _PAST = 3, 7, 5
_MAX_BATCHED_ELEMENTS = 100_000


def variations(model: ir.Model, feed: Feed, *, is_costly: bool = False) -> Iterator[Feed]:
    """A costly feed is shortened before it is batched."""
    roles = input_roles(model)
    arrays = {x: y for x in roles if isinstance(y := feed.get(name_of(x)), np.ndarray) and y.ndim}
    masks = [x for x in arrays if roles[x].is_mask]
    # Without a mask input, a model takes the id 0 for padding.
    padded = masks or [x for x in arrays if roles[x].limit and arrays[x].ndim == 2]
    batch = _BATCH if sum(x.size for x in arrays.values()) < _MAX_BATCHED_ELEMENTS else 2
    seen = set()
    # The batch, the length, and the length of an empty cache; None stays as it is.
    batched = batch, _LENGTH if is_costly else None, 0
    for sizes in ((None, None, 0), batched, (batch, _LENGTH, _PAST), (None, 1, _PAST)):
        resized = {x: _resized(x, array, *sizes) for x, array in arrays.items()}
        if any(0 in arrays[x].shape and 0 not in resized[x].shape for x in arrays):
            resized |= {x: _cycled(resized[x], -1, resized[x].shape[-1] + _PAST) for x in masks}
        shapes = tuple(x.shape for x in resized.values())
        if shapes not in seen and (padded or any(x is not None for x in sizes[:2])):
            seen.add(shapes)
            resized |= {x: _with_padding(resized[x], is_mask=x in masks) for x in padded}
            yield feed | {name_of(x): array for x, array in resized.items()}


def _resized(
    value: ir.Value, array: np.ndarray, batch: int | None, length: int | None, past: int
) -> np.ndarray:
    """Only dynamic axes change. One of length 1 is taken for the batch, and of 0 for a cache."""
    for axis, (declared, size) in enumerate(zip(value.shape or (), array.shape, strict=False)):
        if isinstance(declared, int):
            continue
        if size == 0 and past:
            shape = (*array.shape[:axis], past, *array.shape[axis + 1 :])
            array = np.random.default_rng(0).standard_normal(shape).astype(array.dtype)
        elif size == 1 and batch and axis < 2:
            array = np.concatenate([np.roll(array, row) for row in range(batch)], axis)
            batch = None
        elif size > _LENGTH and length:
            array = _cycled(array, axis, length)
    return array


def _cycled(array: np.ndarray, axis: int, length: int) -> np.ndarray:
    return array.take(np.arange(length), axis, mode="wrap") if array.size else array


def _with_padding(array: np.ndarray, *, is_mask: bool) -> np.ndarray:
    """Rows take turns: padding on the left with holes, on the right, and throughout."""
    length = array.shape[-1]
    places = np.arange(length)
    patterns = [(places >= length // 3) & (places % 4 != 2), places <= length // 2, places < 0]
    kept = np.resize(patterns, array.shape)
    if is_mask and array.dtype.kind == "f" and not (array > 0).any():  # one that is added
        fill = array.min(initial=0) or np.finfo(array.dtype).min
        return np.where(kept, 0, fill).astype(array.dtype)
    return (kept if is_mask else np.where(kept, array, 0)).astype(array.dtype)
