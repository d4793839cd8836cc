"""How far a language model's next-token distributions differ, pooled as the calls stream past."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lpconvert.analysis.masks import MASK, is_signal
from lpconvert.evaluate.metrics import ErrorAccumulator, SampleNoise, outlier_ratio, standard_error
from lpconvert.evaluate.outputs.next_token import NextToken
from lpconvert.results import OutputResult
from lpconvert.samples.run import SampleResult

# A few float32 arrays of this many values fit in a processor's second cache.
_CHUNK_VALUES = 1 << 16


class Divergence(NamedTuple):
    total: float
    tokens: int

    @property
    def mean(self) -> float | None:
        return max(self.total / self.tokens, 0.0) if self.tokens else None


@dataclass
class NextTokenErrors(ErrorAccumulator):
    """With the KL divergence and the perplexities, beside any output's figures."""

    kind: NextToken = field(kw_only=True)
    divergences: list[float] = field(default_factory=list)
    """For each sample, the sum over its positions."""
    positions: list[int] = field(default_factory=list)
    targets: int = 0
    log_likelihoods: np.ndarray = field(default_factory=lambda: np.zeros(2))
    """Of the true next tokens: the original's, and the converted model's."""
    _last_rows: dict[int, np.ndarray] = field(default_factory=dict)
    """For each text of a batch, both models' log-probabilities for the next call's first token."""

    def add_call(self, step: SampleResult, actual: Any, mask: str | None) -> None:
        """`step` is the original's, and `mask` names an input that the user gave as one."""
        expected, waiting, self._last_rows = step.outputs[self.name], self._last_rows, {}
        self.divergences.append(0.0)
        self.positions.append(0)
        want = self.kind.rows(expected, step.feed)
        if want is None or not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
            self.add(expected, actual, None, step.position)
            return
        got = self.kind.rows(actual, step.feed)
        assert got is not None
        self.samples.append(sample := SampleNoise(step.position))
        ids, real = self.kind.ids(step.feed), self.kind.real(step.feed, mask)
        self.masked_samples += mask is not None and real.shape[0] == len(step.feed[mask])
        skipped = real.shape[1] - want.shape[1]
        targets = np.full((len(real), real.shape[1] + 1), -1)
        if ids is not None:
            targets[:, :-1] = np.where(real & (ids < want.shape[2]), ids, -1)
        size = max(_CHUNK_VALUES // want.shape[2], 1)
        for text in range(len(want)):
            if step.position and text in waiting and targets[text, 0] >= 0:
                self._add_targets(waiting[text][:, targets[text, :1]])
            places = np.flatnonzero(counts := real[text, skipped:])
            if mask is None:  # a NaN at a padded position can still spread through what reads it
                self.add_non_finite(want[text, ~counts], got[text, ~counts], sample)
            for start in range(0, len(places), size):
                at = places[start : start + size]
                pair = np.stack([want[text, at], got[text, at]], dtype=np.float32, casting="unsafe")
                last = self._add_rows(pair, targets[text, at + skipped + 1], sample)
                if last is not None and at[-1] == len(counts) - 1:
                    self._last_rows[text] = last

    def _add_rows(
        self, pair: np.ndarray, targets: np.ndarray, sample: SampleNoise
    ) -> np.ndarray | None:
        """`pair` is [2, rows, vocabulary], and is overwritten. Return its last log-probabilities.

        The terms of the divergence are small differences, so float32 resolves it to about 1e-7.
        """
        is_whole = True
        if not self.add_quickly(pair[0], pair[1], sample):
            usable = is_signal(pair[0]).any(-1) & (pair[0] < np.inf).all(-1)
            pair, targets, is_whole = pair[:, usable], targets[usable], usable[-1]
            pair = np.clip(np.nan_to_num(pair, nan=-MASK), -MASK, MASK)
        leaders = pair.argmax(-1)
        tops = np.take_along_axis(pair, leaders[..., None], -1)
        pair -= tops
        weights = np.exp(pair)
        totals = weights.sum(-1).astype(np.float64)
        logs = np.log(totals)
        gaps = (weights[0, :, None] @ (pair[0] - pair[1])[..., None]).ravel()
        divergences = gaps / totals[0] - logs[0] + logs[1]
        if self.kind.is_normalised:  # the generalised divergence, for rows that do not add up to 1
            offsets = np.minimum(np.diff(logs + tops[..., 0], axis=0)[0], 100)
            divergences += np.expm1(offsets) - offsets
        self.divergences[-1] += float(divergences.sum())
        self.positions[-1] += len(targets)
        self.predictions += len(targets)
        self.same_predictions += int((leaders[0] == leaders[1]).sum())
        known = np.flatnonzero(targets >= 0)
        self._add_targets(pair[:, known, targets[known]] - logs[:, known])
        is_wanted = is_whole and self.is_stream and targets[-1] < 0
        return pair[:, -1] - logs[:, -1:] if is_wanted else None

    def _add_targets(self, log_probabilities: np.ndarray) -> None:
        """A token that the original rules out says nothing of the conversion."""
        possible = log_probabilities[:, log_probabilities[0] > -MASK / 2]
        self.log_likelihoods += possible.sum(1)
        self.targets += possible.shape[1]

    @property
    def kl(self) -> float | None:
        """The mean over positions, in nats; infinite for an output that is broken outright."""
        if self.is_broken:
            return math.inf
        return Divergence(sum(self.divergences), sum(self.positions)).mean

    def of_calls(self, *, steps: bool) -> Divergence:
        """That of the prompts, or of the calls after them, which read the model's own cache."""
        chosen = [at for at, x in enumerate(self.samples) if (x.position > 0) == steps]
        total = sum(self.divergences[at] for at in chosen)
        return Divergence(total, sum(self.positions[at] for at in chosen))

    @property
    def relative_standard_error(self) -> float:
        return standard_error(*self._by_passage())

    @property
    def outlier_ratio(self) -> float:
        return outlier_ratio(self._by_passage()[1].tolist())

    def _by_passage(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions and the divergence of each. Its steps are not independent samples."""
        passages = np.cumsum([sample.position == 0 for sample in self.samples], dtype=int) - 1
        divergences = np.bincount(passages, self.divergences)
        return np.bincount(passages, self.positions), np.maximum(divergences, 0)

    def result(self) -> OutputResult:
        result = replace(super().result(), sqnr_db_by_step=None, tokens=sum(self.positions))
        if self.is_broken:
            return result
        if self.targets:
            with np.errstate(over="ignore"):
                before, after = np.exp(-self.log_likelihoods / self.targets).tolist()
            result = replace(result, original_perplexity=before, perplexity=after)
        return replace(result, kl=self.kl, step_kl=self.of_calls(steps=True).mean)
