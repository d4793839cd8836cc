"""The outputs of a decoder's cache, which are compared as one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lpconvert.evaluate.metrics import ErrorAccumulator, SampleNoise
from lpconvert.samples.run import SampleResult


def add_cache(
    errors: ErrorAccumulator, want: SampleResult, got: Mapping[str, Any], pasts: Mapping[str, str]
) -> None:
    """`pasts` names the input of each output. What a call only copies from it is not compared."""
    errors.samples.append(sample := SampleNoise(want.position))
    misshapen = False
    for name, past in pasts.items():
        expected, actual = want.outputs[name], got[name]
        if isinstance(expected, np.ndarray):
            expected, actual = [expected], [actual]
        if list(map(np.shape, expected)) != list(map(np.shape, actual)):
            misshapen = True
            continue
        for before, after in zip(expected, actual, strict=True):
            new = _new_positions(before, want.feed.get(past))
            errors.add_quickly(
                before[new].astype(np.float32), after[new].astype(np.float32), sample
            )
    errors.shape_mismatches += misshapen
    sample.is_broken |= misshapen


def _new_positions(present: np.ndarray, past: Any) -> tuple[slice, ...]:
    if not isinstance(past, np.ndarray) or past.ndim != present.ndim:
        return ()
    sizes = zip(past.shape, present.shape, strict=True)
    return tuple(slice(old if old < new else 0, None) for old, new in sizes)
