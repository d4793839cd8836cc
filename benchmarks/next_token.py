"""Score a converted language model by its next-token distributions, with no code of lpconvert's."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.corpus import CorpusModel
from benchmarks.results import Result, invalid
from tests import judge

PROMPT, STEPS = 96, 16
_PAST, _PRESENT = "past_key_values", "present"


def score(model: CorpusModel, converted: Path) -> Result:
    reference = judge.session(str(model.path), optimise=True)
    try:
        scores = compare(reference, judge.session(str(converted), optimise=True), model.feeds)
    except Exception as error:  # ONNX Runtime's errors share no base class
        return invalid(error)
    return scores | {
        "megabytes": judge.stored_bytes(converted) / 1e6,
        "fp32_megabytes": judge.stored_bytes(model.path) / 1e6,
    }


def compare(reference: Any, candidate: Any, feeds: list[dict[str, np.ndarray]]) -> Result:
    """Mean KL divergence and top-1 agreement, given the true text, and median speed-ups."""
    divergences, agreements, prompts, tokens = [], [], [], []
    for feed in feeds:
        turns = zip(_calls(reference, feed), _calls(candidate, feed), strict=True)
        for step, ((want, before), (got, after)) in enumerate(turns):
            if not np.isfinite(got).all():
                raise ValueError("the logits are not finite")
            p, q = _log_softmax(want), _log_softmax(got)
            divergences.extend((np.exp(p) * (p - q)).sum(-1))
            agreements.extend(p.argmax(-1) == q.argmax(-1))
            (tokens if step else prompts).append(before / after)
    return {
        "kl": float(np.mean(divergences)),
        "top1": float(np.mean(agreements)),
        "prompt_speedup": statistics.median(prompts),
        "token_speedup": statistics.median(tokens),
    }


def _calls(session: Any, feed: dict[str, np.ndarray]) -> Iterator[tuple[np.ndarray, float]]:
    """Logits and seconds for a prompt, then for single tokens on the model's own cache."""
    names = [output.name for output in session.get_outputs()]
    cache = {name: x for name, x in feed.items() if name.startswith(_PAST)}
    for start, stop in [(0, PROMPT), *((at, at + 1) for at in range(PROMPT, PROMPT + STEPS))]:
        step = {name: x[:, start:stop] for name, x in feed.items() if name not in cache} | cache
        step["attention_mask"] = feed["attention_mask"][:, :stop]
        began = time.thread_time()
        result = dict(zip(names, session.run(None, step), strict=True))
        yield result["logits"][0], time.thread_time() - began
        cache = {name: result[name.replace(_PAST, _PRESENT)] for name in cache}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
