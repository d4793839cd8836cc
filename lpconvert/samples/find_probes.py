"""Try synthetic probes on a model until some run."""

import contextlib
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.kv_cache import find_cache
from lpconvert.errors import SampleError
from lpconvert.runtime import Session
from lpconvert.samples import Feed, Samples, open_feeds, open_samples
from lpconvert.samples.decoder import find_decoder
from lpconvert.samples.run import run_samples
from lpconvert.samples.synthetic import probe_candidates
from lpconvert.settings.options import SampleOptions

# An output may hold NaN whatever the inputs are, so the search for better ones is short.
_TRIES_AFTER_NAN = 2


def find_probes(model: ir.Model, session: Session, seed: int) -> Samples:
    """A decoder's are passages where it takes them, so that it reads a cache of its own."""
    if (decoder := find_decoder(model, find_cache(model))) and decoder.grows:
        made = decoder.made_inputs

        def as_passages(feeds: list[Feed]) -> Samples:
            given = [{name: x for name, x in feed.items() if name not in made} for feed in feeds]
            return open_samples(given, model, SampleOptions())

        with contextlib.suppress(SampleError):
            return _first_running(model, session, seed, as_passages)
    return _first_running(model, session, seed, lambda feeds: open_feeds(feeds, model))


def _first_running(
    model: ir.Model, session: Session, seed: int, opened: Callable[[list[Feed]], Samples]
) -> Samples:
    """The first that run, or milder ones if those give NaN."""
    candidates, failure = probe_candidates(model, seed), ""
    for feeds in candidates:
        try:
            if _gives_numbers(session, probes := opened(feeds)):
                return probes
        except SampleError as error:
            failure = str(error.__cause__ or error)
            continue
        for milder in islice(candidates, _TRIES_AFTER_NAN):
            with contextlib.suppress(SampleError):
                if _gives_numbers(session, others := opened(milder)):
                    return others
        return probes
    raise SampleError(failure)


def _gives_numbers(session: Session, probes: Samples) -> bool:
    has_nan = [any(map(_holds_nan, x.outputs.values())) for x in run_samples(session, probes)]
    return not any(has_nan)


def _holds_nan(output: Any) -> bool:
    is_floats = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    return is_floats and bool(np.isnan(output).any())
