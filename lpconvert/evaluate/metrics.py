"""The error of one output, pooled over samples as they stream past."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lpconvert.results import OutputResult

EXACT_DB = 150.0
_STREAM_PARTS = 8
_MANY_SAMPLES, _DOMINANT_SHARE = 24, 1 / 3
_TIE = (0.5 * 0.5) ** 2
# Below this a 16-bit probability has too few digits for its logarithm to mean much.
_SMALLEST_PROBABILITY = 1e-6


def sqnr_db(signal: float, noise: float) -> float | None:
    """None where the reference is all zero and the result is not."""
    if noise == 0:
        return EXACT_DB
    return min(10 * math.log10(signal / noise), EXACT_DB) if signal > 0 else None


@dataclass
class ErrorAccumulator:
    name: str
    class_axis: int | None = None
    """The axis over which the output holds class scores, if it does."""
    tolerance: tuple[float, float] | None = None
    """atol and rtol."""
    is_stream: bool = False

    floats: int = 0
    others: int = 0
    equal: int = 0
    predictions: int = 0
    same_predictions: int = 0
    new_non_finite: int = 0
    shape_mismatches: int = 0
    masked_samples: int = 0
    max_abs_error: float = 0.0
    tolerance_used: float = 0.0
    """The largest error as a multiple of what the tolerance allows there."""
    product: float = 0.0
    # For probabilities: the squared errors of the leading pair's log odds, and how close races are.
    odds_error: float = 0.0
    races: int = 0
    closeness: float = 0.0
    sample_noises: list[float] = field(default_factory=list)
    """Each sample's noise power; infinite where its result is broken outright."""
    # Signal and noise power: by part of the stream, and their second moments over samples.
    power: np.ndarray = field(default_factory=lambda: np.zeros((_STREAM_PARTS, 2)))
    moments: np.ndarray = field(default_factory=lambda: np.zeros((2, 2)))

    def add(self, expected: Any, actual: Any, mask: np.ndarray | None, position: float) -> float:
        """Returns this sample's own noise ratio."""
        wanted, found = list(_arrays(expected)), list(_arrays(actual))
        if [x.shape for x in wanted] != [x.shape for x in found]:
            self.shape_mismatches += 1
            self.sample_noises.append(math.inf)
            return math.inf
        power, non_finite = np.zeros(2), self.new_non_finite
        for want, got in zip(wanted, found, strict=True):
            if self.class_axis is not None and want.ndim:
                want, got = (np.moveaxis(x, self.class_axis, -1) for x in (want, got))
            if mask is not None and want.shape[: mask.ndim] == mask.shape:
                want, got = want[mask != 0], got[mask != 0]
                self.masked_samples += 1
            if want.dtype.kind == "f":
                self._count_predictions(want, got)
                self._add_odds(want, got)
                power += self._add_floats(want.astype(np.float64), got.astype(np.float64))
            else:
                self._add_others(want, got)
        self.power[int(position * _STREAM_PARTS)] += power
        self.moments += np.outer(power, power)
        self.sample_noises.append(math.inf if self.new_non_finite > non_finite else float(power[1]))
        return self.sample_noises[-1] / float(power[0] or 1)

    @property
    def noise_ratio(self) -> float:
        """Noise power over signal power; infinite for an output that is broken outright."""
        signal, noise = self.power.sum(axis=0)
        if self.new_non_finite or self.shape_mismatches or (noise and not signal):
            return math.inf
        if self.others:
            return 1 - self.equal / self.others
        return float(noise / signal) if noise else 0.0

    @property
    def cautious_noise_ratio(self) -> float:
        """`noise_ratio`, or for probabilities what other samples may show, if that is more.

        A probability moves only in a close race between two classes, so a few samples say little.
        The error in their log odds is steadier, and is charged to every race seen and to one tie.
        """
        signal = self.power[:, 0].sum()
        if not (self.races and signal):
            return self.noise_ratio
        expected = 2 * self.odds_error / self.races * (self.closeness + _TIE)
        return max(self.noise_ratio, float(expected / signal))

    @property
    def outlier_ratio(self) -> float:
        """If one sample of many holds much of the noise, its multiple of the mean; else 1."""
        noises = [noise for noise in self.sample_noises if math.isfinite(noise)]
        share = max(noises, default=0.0) / (sum(noises) or 1.0)
        has_outlier = len(noises) >= _MANY_SAMPLES and share >= _DOMINANT_SHARE
        return share * len(noises) if has_outlier else 1.0

    @property
    def relative_standard_error(self) -> float:
        """How far `noise_ratio` may be off, as a share of itself, for want of more samples.

        A handful of samples that agree may all have missed the rare bad one, hence the floor.
        """
        signal, noise = self.power.sum(axis=0)
        if not (signal and noise):
            return 0.0
        residual = np.array([-noise / signal, 1.0])
        seen = math.sqrt(max(residual @ self.moments @ residual, 0.0)) / noise
        return max(seen, 1 / len(self.sample_noises))

    def result(self) -> OutputResult:
        signal, noise = self.power.sum(axis=0).tolist()
        intact = self.floats > 0 and not (self.new_non_finite or self.shape_mismatches)
        energy = noise - signal + 2 * self.product
        cosine = self.product / math.sqrt(signal * energy) if signal > 0 and energy > 0 else None
        by_step = [sqnr_db(*part) for part in self.power.tolist() if any(part)]
        return OutputResult(
            self.name,
            sqnr_db=sqnr_db(signal, noise) if intact else None,
            cosine=(1.0 if noise == 0 else cosine and min(cosine, 1.0)) if intact else None,
            max_abs_error=self.max_abs_error if intact else None,
            top1_agreement=self.same_predictions / self.predictions if self.predictions else None,
            equal_share=self.equal / self.others if self.others else None,
            new_non_finite=self.new_non_finite,
            shape_mismatches=self.shape_mismatches,
            sqnr_db_by_step=by_step if self.is_stream and intact else None,
        )

    def _count_predictions(self, want: np.ndarray, got: np.ndarray) -> None:
        if self.class_axis is not None and want.size and want.ndim and want.shape[-1] > 1:
            same = want.argmax(-1) == got.argmax(-1)
            self.predictions += same.size
            self.same_predictions += int(same.sum())

    def _add_odds(self, want: np.ndarray, got: np.ndarray) -> None:
        if not (want.size and want.ndim and want.shape[-1] > 1 and want.min() >= 0):
            return
        if not np.allclose(want.sum(-1), 1, atol=1e-3):
            return
        leaders = np.argpartition(want, -2, axis=-1)[..., -2:]
        pairs = [np.take_along_axis(x, leaders, -1).reshape(-1, 2) for x in (want, got)]
        before, after = np.array(pairs, np.float64)
        usable = (np.minimum(before, after) > _SMALLEST_PROBABILITY).all(-1)
        self.odds_error += float(np.square(np.diff(np.log(after[usable] / before[usable]))).sum())
        self.races += int(usable.sum())
        self.closeness += float(np.square(before.prod(-1)).sum())

    def _add_floats(self, want: np.ndarray, got: np.ndarray) -> tuple[float, float]:
        self.floats += want.size
        was_finite, is_finite = np.isfinite(want), np.isfinite(got)
        broken = (was_finite & ~is_finite) | (np.isinf(want) & np.isnan(got))
        self.new_non_finite += int(broken.sum())
        want, got = want[was_finite & is_finite], got[was_finite & is_finite]
        error = np.abs(want - got)
        self.max_abs_error = max(self.max_abs_error, float(error.max(initial=0.0)))
        self._check_tolerance(want, error)
        self.product += float((want * got).sum())
        return float(np.square(want).sum()), float(np.square(error).sum())

    def _add_others(self, want: np.ndarray, got: np.ndarray) -> None:
        self.others += want.size
        self.equal += int(np.sum(want == got))
        if want.dtype.kind in "iub":
            wide = want.astype(np.float64)
            self._check_tolerance(wide, np.abs(wide - got))

    def _check_tolerance(self, want: np.ndarray, error: np.ndarray) -> None:
        if self.tolerance is not None:
            allowed = np.maximum(self.tolerance[0] + self.tolerance[1] * np.abs(want), 1e-100)
            self.tolerance_used = max(self.tolerance_used, float((error / allowed).max(initial=0)))


def _arrays(output: Any) -> Iterator[np.ndarray]:
    """The tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(output, Mapping):
        yield np.array([output[key] for key in sorted(output)])
    elif isinstance(output, list):
        for item in output:
            yield from _arrays(item)
    elif output is not None:
        yield np.asarray(output)
