"""The outputs of a decoder's cache, which are compared as one."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.evaluate.metrics import ErrorAccumulator, SampleNoise
from lpconvert.graph.flow import Flow
from lpconvert.graph.op_traits import SHAPE_READERS
from lpconvert.graph.walk import is_op, name_of
from lpconvert.samples.run import SampleResult


def unseen_states(model: ir.Model, pasts: Mapping[str, str], ungated: Collection[str]) -> set[str]:
    """The outputs whose errors, once they are read back, show in no other gated output."""
    others = [x for x in model.graph.outputs if x.name not in pasts and x.name not in ungated]
    reaching = Flow(model.graph).upstream(
        others, lambda node: not is_op(node, *SHAPE_READERS), lambda _: True
    )
    names = set(map(name_of, reaching))
    return {name for name, past in pasts.items() if past not in names and name not in ungated}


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
