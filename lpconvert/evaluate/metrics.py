"""The error of one output, or of one part of it, pooled over samples as they stream past."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lpconvert.analysis.masks import is_signal
from lpconvert.evaluate.outputs.classes import ClassCounts
from lpconvert.evaluate.outputs.fills import BANDS, ORDINARY, MagnitudeBands, lost_masks
from lpconvert.results import OutputResult

EXACT_DB = 150.0
_STREAM_PARTS = 8
_VALUES_AT_ONCE = 1 << 18  # in float64, with several temporaries
_MANY_SAMPLES, _DOMINANT_SHARE = 24, 1 / 3
_TIE = (0.5 * 0.5) ** 2
# Below this a 16-bit probability has too few digits for its logarithm to mean much.
_SMALLEST_PROBABILITY = 1e-6


def sqnr_db(signal: float, noise: float) -> float | None:
    """None where the reference is all zero and the result is not."""
    if noise == 0:
        return EXACT_DB
    return min(10 * math.log10(signal / noise), EXACT_DB) if signal > 0 else None


def standard_error(signals: np.ndarray, noises: np.ndarray) -> float:
    """How far the ratio of their sums may be off, as a share of itself, for want of more samples.

    A handful of samples that agree may all have missed the rare bad one, hence the floor.
    """
    if not (signals.any() and noises.any()):
        return 0.0
    residuals = noises - signals * noises.sum() / signals.sum()
    return max(float(np.linalg.norm(residuals) / noises.sum()), 1 / len(noises))


def outlier_ratio(noises: list[float]) -> float:
    """If one sample of many holds much of the noise, its multiple of the mean; else 1."""
    noises = [noise for noise in noises if math.isfinite(noise)]
    share = max(noises, default=0.0) / (sum(noises) or 1.0)
    return share * len(noises) if len(noises) >= _MANY_SAMPLES and share >= _DOMINANT_SHARE else 1.0


@dataclass
class SampleNoise:
    position: float
    sums: np.ndarray = field(default_factory=lambda: np.zeros((BANDS, 3)))
    """Signal power, noise power and dot product, for each band of magnitudes."""
    misses: float = 0
    """Labels that changed, and rows that were lost or gained."""
    is_broken: bool = False


@dataclass
class ErrorAccumulator:
    name: str
    class_axis: int | None = None
    """The axis over which the output holds class scores, if it does."""
    tolerance: tuple[float, float] | None = None
    """atol and rtol."""
    is_stream: bool = False
    part: str | None = None
    has_parts: bool = False
    """Then they hold the limits on error, and the whole is only reported."""
    is_label: bool = False
    """Its floats stand for classes, and so must be equal."""
    is_quantity: bool = False
    """Its integers were rounded from floats, as pixels are, and so may be near instead of equal."""

    is_text: bool = False
    floats: int = 0
    others: int = 0
    equal: int = 0
    rows: float = 0
    paired_rows: int = 0
    predictions: int = 0
    same_predictions: int = 0
    new_non_finite: int = 0
    lost_masks: int = 0
    shape_mismatches: int = 0
    masked_samples: int = 0
    tolerance_used: float = 0.0
    """The largest error as a multiple of what the tolerance allows there."""
    # For probabilities: the squared errors of the leading pair's log odds, and how close races are.
    odds_error: float = 0.0
    races: int = 0
    closeness: float = 0.0
    bands: MagnitudeBands = field(default_factory=MagnitudeBands)
    classes: ClassCounts = field(default_factory=ClassCounts)
    samples: list[SampleNoise] = field(default_factory=list)

    def add(
        self,
        expected: Any,
        actual: Any,
        mask: np.ndarray | None,
        position: float,
        *,
        lost: np.ndarray | None = None,
    ) -> None:
        """`lost` holds the original's values in rows that the result lacks."""
        self.samples.append(sample := SampleNoise(position))
        wanted, found = list(_arrays(expected)), list(_arrays(actual))
        if [x.shape for x in wanted] != [x.shape for x in found] or _keys(expected) != _keys(
            actual
        ):
            self.shape_mismatches += 1
            sample.is_broken = True
            return
        for want, got in zip(wanted, found, strict=True):
            if self.class_axis is not None and want.ndim:
                want, got = (np.moveaxis(x, self.class_axis, -1) for x in (want, got))
            if applies_to(mask, want):
                want, got = want[mask != 0], got[mask != 0]
                self.masked_samples += 1
            is_exact = self.is_label or want.dtype.kind != "f"
            if is_exact:
                self._add_others(want, got, sample)
                self._count_classes(want, got, lost)
            else:
                self._count_predictions(want, got)
                self._add_odds(want, got)
            if self.is_quantity or not is_exact:
                cuts = range(_VALUES_AT_ONCE, want.size, _VALUES_AT_ONCE)
                for pair in zip(*(np.split(x.ravel(), cuts) for x in (want, got)), strict=True):
                    self._add_floats(pair[0].astype(np.float64), pair[1].astype(np.float64), sample)

    def add_quickly(self, want: np.ndarray, got: np.ndarray, sample: SampleNoise) -> bool:
        """Add float32 arrays in float32. False if some values were too large, or not finite."""
        if (sums := self.bands.add_ordinary(want, got)) is None:
            with np.errstate(all="ignore"):
                odd = ~((np.abs(want) < ORDINARY) & (np.abs(got - want) < ORDINARY))
            self._add_floats(want[odd].astype(np.float64), got[odd].astype(np.float64), sample)
            self.add_quickly(want[~odd], got[~odd], sample)
            return False
        self.floats += want.size
        sample.sums[0] += sums
        if self.tolerance is not None:
            self._check_tolerance(want.astype(np.float64), got)
        return True

    def add_non_finite(self, want: np.ndarray, got: np.ndarray, sample: SampleNoise) -> None:
        count = int(
            ((np.isfinite(want) & ~np.isfinite(got)) | (np.isinf(want) & np.isnan(got))).sum()
        )
        self.new_non_finite += count
        sample.is_broken |= bool(count)

    def add_rows(self, paired: int, misses: float) -> None:
        """For the sample that was added last."""
        self.rows += paired + misses
        self.paired_rows += paired
        self.samples[-1].misses += misses

    @property
    def title(self) -> str:
        return self.part or self.name

    @property
    def is_broken(self) -> bool:
        return bool(self.new_non_finite or self.lost_masks or self.shape_mismatches)

    @property
    def is_measured(self) -> bool:
        """False where the samples gave nothing but masks, or nothing at all."""
        return bool(self.floats or self.others or self.rows)

    @property
    def noise_ratio(self) -> float:
        """Noise power over signal power; infinite for an output that is broken outright."""
        signal, noise, _ = self._sums().sum(axis=0)
        if self.is_broken or (noise and not signal):
            return math.inf
        if not self.floats:
            misses = sum(sample.misses for sample in self.samples)
            return misses / (self.others + self.rows - self.paired_rows or 1)
        return float(noise / signal) if noise else 0.0

    @property
    def fill_error(self) -> float:
        """The largest change of a mask fill, as a share of it."""
        return float(self.bands.relative_error[self.bands.signal_bands :].max(initial=0.0))

    @property
    def cautious_noise_ratio(self) -> float:
        """`noise_ratio`, or for probabilities what other samples may show, if that is more.

        A probability moves only in a close race between two classes, so a few samples say little.
        The error in their log odds is steadier, and is charged to every race seen and to one tie.
        """
        signal = self._sums()[:, 0].sum()
        if not (self.races and signal):
            return self.noise_ratio
        expected = 2 * self.odds_error / self.races * (self.closeness + _TIE)
        return max(self.noise_ratio, float(expected / signal))

    @property
    def ranking_noise(self) -> float:
        """One figure for every kind of error. Labels change in step with the noise's amplitude."""
        if self.is_broken:
            return math.inf
        noise = self.cautious_noise_ratio if self.floats else self.noise_ratio**2
        return max(0.0 if self.has_parts else noise, self.fill_error**2)

    @property
    def sample_noises(self) -> list[float]:
        """What each sample adds to the error; infinite where its result is broken outright."""
        noises = self._sums()[:, 1].tolist() if self.floats else [x.misses for x in self.samples]
        return [math.inf if x.is_broken else y for x, y in zip(self.samples, noises, strict=True)]

    @property
    def outlier_ratio(self) -> float:
        return outlier_ratio(self.sample_noises) if self.floats else 1.0

    @property
    def relative_standard_error(self) -> float:
        signals, noises, _ = self._sums().T
        return standard_error(signals, noises)

    def worst_sample(self) -> tuple[float, int]:
        """The highest noise ratio of one sample, and its place in the order of running."""
        signals, noises = self._sums()[:, 0], np.array(self.sample_noises, np.float64)
        ratios = np.divide(noises, signals, out=np.zeros_like(noises), where=signals > 0)
        ratios[np.isinf(noises)] = math.inf
        return float(ratios.max()), int(ratios.argmax())

    def result(self) -> OutputResult:
        sums = self._sums()
        signal, noise, product = sums.sum(axis=0).tolist()
        intact = self.floats > 0 and not self.is_broken
        energy = noise - signal + 2 * product
        cosine = product / math.sqrt(signal * energy) if signal > 0 and energy > 0 else None
        max_abs_error = float(self.bands.abs_error[: self.bands.signal_bands].max())
        return OutputResult(
            self.title,
            sqnr_db=sqnr_db(signal, noise) if intact else None,
            cosine=(1.0 if noise == 0 else cosine and min(cosine, 1.0)) if intact else None,
            max_abs_error=max_abs_error if intact else None,
            top1_agreement=self.same_predictions / self.predictions if self.predictions else None,
            equal_share=self.equal / self.others if self.others else None,
            new_non_finite=self.new_non_finite,
            shape_mismatches=self.shape_mismatches,
            sqnr_db_by_step=self._by_step(sums) if self.is_stream and intact else None,
            worst_sample_sqnr_db=sqnr_db(1, self.worst_sample()[0]) if intact and signal else None,
            lost_masks=self.lost_masks,
            paired_rows=self.paired_rows / self.rows if self.rows else None,
        )

    def _sums(self) -> np.ndarray:
        """Each sample's signal power, noise power and dot product, without the fills."""
        by_band = np.array([sample.sums for sample in self.samples]).reshape(-1, BANDS, 3)
        return by_band[:, : self.bands.signal_bands].sum(axis=1)

    def _by_step(self, sums: np.ndarray) -> list[float | None]:
        stretches = np.zeros((_STREAM_PARTS, 2))
        np.add.at(stretches, [int(x.position * _STREAM_PARTS) for x in self.samples], sums[:, :2])
        return [sqnr_db(*stretch) for stretch in stretches.tolist() if any(stretch)]

    def _count_predictions(self, want: np.ndarray, got: np.ndarray) -> None:
        if self.class_axis is not None and want.size and want.ndim and want.shape[-1] > 1:
            same = (want.argmax(-1) == got.argmax(-1))[is_signal(want).any(-1)]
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

    def _add_floats(self, want: np.ndarray, got: np.ndarray, sample: SampleNoise) -> None:
        counts, is_finite = is_signal(want), np.isfinite(got)
        self.add_non_finite(want, got, sample)
        lost = lost_masks(want[~counts], got[~counts])
        self.lost_masks += lost
        sample.is_broken |= bool(lost)
        self.floats += int(counts.sum())
        want, got = want[counts & is_finite], got[counts & is_finite]
        self._check_tolerance(want, got)
        sample.sums += self.bands.add(want, got)

    def _add_others(self, want: np.ndarray, got: np.ndarray, sample: SampleNoise) -> None:
        equal = int(np.sum(want == got))
        self.others += want.size
        self.equal += equal
        sample.misses += want.size - equal
        self.is_text = want.dtype.kind not in "iubf"
        if not self.is_text:
            self._check_tolerance(want.astype(np.float64), got)

    def _count_classes(self, want: np.ndarray, got: np.ndarray, lost: np.ndarray | None) -> None:
        if not (self.is_quantity or self.has_parts):
            labels = want.ravel() if lost is None else np.append(want, lost)
            is_kept = np.pad(np.ravel(want == got), (0, labels.size - want.size))
            self.classes.add(labels, is_kept)

    def _check_tolerance(self, want: np.ndarray, got: np.ndarray) -> None:
        if self.tolerance is not None:
            allowed = np.maximum(self.tolerance[0] + self.tolerance[1] * np.abs(want), 1e-100)
            used = float((np.abs(want - got) / allowed).max(initial=0))
            self.tolerance_used = max(self.tolerance_used, used)


def applies_to(mask: np.ndarray | None, output: np.ndarray) -> bool:
    return mask is not None and output.shape[: mask.ndim] == mask.shape


def _keys(output: Any) -> list[list[Any]]:
    items = output if isinstance(output, list) else [output]
    return [sorted(item) for item in items if isinstance(item, Mapping)]


def _arrays(output: Any) -> Iterator[np.ndarray]:
    """The tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(output, Mapping):
        yield np.array([output[key] for key in sorted(output)])
    elif isinstance(output, list):
        for item in output:
            yield from _arrays(item)
    elif output is not None:
        yield np.asarray(output)
