"""Try synthetic probes on a model until some run."""

import contextlib
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.errors import RunError, SampleError
from lpconvert.runtime import Session
from lpconvert.samples import Feed
from lpconvert.samples.synthetic import probe_candidates

# An output may hold NaN whatever the inputs are, so the search for better ones is short.
_TRIES_AFTER_NAN = 2


def find_probes(model: ir.Model, session: Session, seed: int) -> list[Feed]:
    """The first that run, or milder ones if those give NaN."""
    candidates, failure = probe_candidates(model, seed), ""
    for feeds in candidates:
        try:
            if _gives_numbers(session, feeds):
                return feeds
        except RunError as error:
            failure = str(error)
            continue
        for milder in islice(candidates, _TRIES_AFTER_NAN):
            with contextlib.suppress(RunError):
                if _gives_numbers(session, milder):
                    return milder
        return feeds
    raise SampleError(failure)


def _gives_numbers(session: Session, feeds: list[Feed]) -> bool:
    outputs = [output for feed in feeds for output in session.run(feed).values()]
    return not any(map(_holds_nan, outputs))


def _holds_nan(output: Any) -> bool:
    is_floats = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    return is_floats and bool(np.isnan(output).any())
