"""Accuracy under masks that the samples, which are padded on the right, do not have."""

from typing import Any

import numpy as np

from benchmarks.results import Result
from tests.judge import EXACT_DB

Feed = dict[str, np.ndarray]
_MASK = "attention_mask"
_SAMPLES = 8


def _padded_left(feed: Feed) -> Feed:
    return {name: np.roll(x, (feed[_MASK] == 0).sum(), axis=1) for name, x in feed.items()}


def _with_holes(feed: Feed) -> Feed:
    return feed | {_MASK: feed[_MASK] * (np.arange(feed[_MASK].shape[1]) % 4 != 2)}


MASKS = {"left_padding_db": _padded_left, "holes_db": _with_holes}


def score(reference: Any, candidate: Any, feeds: list[Feed]) -> Result:
    """The first output's SQNR at the positions that each mask keeps, or None if not finite."""
    scores: Result = {}
    for key, change in MASKS.items() if _MASK in feeds[0] else ():
        changed = [change(feed) for feed in feeds[:_SAMPLES]]
        want, got = (np.concatenate([_kept(x, f) for f in changed]) for x in (reference, candidate))
        signal, noise = np.square(want).sum(), np.square(want - got).sum()
        decibels = float(10 * np.log10(signal / noise)) if noise else EXACT_DB
        scores[key] = round(decibels, 1) if np.isfinite(got).all() else None
    return scores


def _kept(session: Any, feed: Feed) -> np.ndarray:
    y, mask = session.run(None, feed)[0].astype(np.float64), feed[_MASK]
    return y[mask > 0] if y.shape[:2] == mask.shape else y
