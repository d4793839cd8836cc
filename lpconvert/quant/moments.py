"""Statistics of a layer's inputs: by channel for smoothing, and jointly for rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from lpconvert.quant.idle import is_idle
from lpconvert.quant.symmetric import add_lower_products, mirror_lower

_ROWS_PER_SAMPLE, _LEAST_ROWS_PER_SAMPLE = 512, 64
# Fewer inputs than this are cheap, and get as many rows as this many would.
_LEAST_K_FOR_ROWS = 512
_ROWS_PER_UPDATE = 1024
_EXCERPTS_PER_HALF, _ROWS_PER_EXCERPT = 16, 16
_MIN_DAMPING = 0.005
# On DINOv2, fitted to four photos, a damping of 0.1 did about 1 dB better on other photos.
_DAMPING_FOR_ONE_SOURCE = 0.4


def _finite(array: np.ndarray) -> np.ndarray:
    is_finite = math.isfinite(float(array.min()) + float(array.max()))
    return array if is_finite else np.nan_to_num(array, nan=0, posinf=0, neginf=0)


def channel_rows(array: np.ndarray, axis: int) -> np.ndarray:
    """As [positions before, channels, positions after], and finite. `axis` is negative."""
    return _finite(array).reshape(-1, array.shape[axis], math.prod(array.shape[axis:][1:]))


class Excerpt(NamedTuple):
    """One sample's extremes in each channel, and a few of its rows."""

    lows: np.ndarray
    highs: np.ndarray
    rows: np.ndarray


@dataclass
class ChannelStats:
    """Two halves of the samples are kept apart, so that each can test the other."""

    axis: int
    channels: int
    halves: Sequence[int] = ()
    """Each sample's half. By default they take turns."""
    keeps_excerpts: bool = False
    """It needs `halves`, and channels on the last axis."""
    _excerpts: dict[int, Excerpt] = field(default_factory=dict)
    rows: np.ndarray = field(init=False)
    lows: np.ndarray = field(init=False)
    highs: np.ndarray = field(init=False)
    sums: np.ndarray = field(init=False)
    """Of the values, their squares, and the count of those that are not zero."""

    def __post_init__(self) -> None:
        self.rows = np.zeros(2, np.int64)
        self.lows = np.full((2, self.channels), np.inf)
        self.highs = np.full((2, self.channels), -np.inf)
        self.sums = np.zeros((2, 3, self.channels))

    def observe(self, array: np.ndarray, sample: int) -> None:
        if array.size == 0 or array.ndim == 0 or array.shape[self.axis] != self.channels:
            return
        rows = channel_rows(array, self.axis)
        half, axes = self.halves[sample] if self.halves else sample % 2, (0, 2)
        lows, highs = rows.min(axes), rows.max(axes)
        self.lows[half] = np.minimum(self.lows[half], lows)
        self.highs[half] = np.maximum(self.highs[half], highs)
        if self.keeps_excerpts and self.halves[:sample].count(half) < _EXCERPTS_PER_HALF:
            chosen = _choose(len(rows), _ROWS_PER_EXCERPT, np.random.default_rng(sample))
            self._excerpts[sample] = Excerpt(lows, highs, rows[chosen, :, 0])
        with np.errstate(over="ignore"):
            self.sums[half] += [
                rows.sum(axes),
                np.einsum("ncs,ncs->c", rows, rows),
                (rows != 0).sum(axes),
            ]
        self.rows[half] += array.size // self.channels

    def merge(self, other: Self) -> None:
        self.lows, self.highs = (
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
        )
        self.sums += other.sums
        self._excerpts |= other._excerpts
        self.rows += other.rows

    def masked(self, is_kept: np.ndarray) -> "ChannelStats":
        """As though the other channels had always been zero."""
        masked = ChannelStats(self.axis, self.channels, self.halves)
        masked.rows = self.rows
        for sample, excerpt in self._excerpts.items():
            masked._excerpts[sample] = Excerpt(*(x * is_kept for x in excerpt))
        masked.lows, masked.highs, masked.sums = (
            x * is_kept for x in (self.lows, self.highs, self.sums)
        )
        return masked

    @property
    def is_usable(self) -> bool:
        return all(np.isfinite(x).all() for x in (self.lows, self.highs, self.sums))

    @property
    def mean(self) -> np.ndarray:
        return self.sums[:, 0].sum(axis=0) / self.rows.sum()

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.sums[:, 1].sum(axis=0) / self.rows.sum() - self.mean**2, 0)

    @property
    def nonzero_share(self) -> np.ndarray:
        return self.sums[:, 2].sum(axis=0) / self.rows.sum()

    def extremes(self, halves: list[int]) -> tuple[np.ndarray, np.ndarray]:
        return self.lows[halves].min(axis=0), self.highs[halves].max(axis=0)

    def excerpts(self, half: int) -> list[Excerpt]:
        return [x for sample, x in self._excerpts.items() if self.halves[sample] == half]

    def squares_about(self, centre: np.ndarray, half: int) -> np.ndarray:
        """The sum of one half's squared distances from `centre`."""
        values, squares, _ = self.sums[half]
        return np.maximum(squares - 2 * centre * values + self.rows[half] * centre**2, 0)


@dataclass(frozen=True)
class Window:
    """How a convolution cuts its input into the rows of a matrix product."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str
    groups: int

    def rows(self, array: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
        """Up to `limit` patches, as [groups, patches, kernel positions * channels of a group]."""
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        spatial = tuple(range(2, array.ndim))
        pads = self._pads(array.shape[2:], spans)
        padded = np.pad(array, [(0, 0), (0, 0), *pads]) if np.any(pads) else array
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, spatial)
        steps = [slice(None, None, step) for step in (*self.strides, *self.dilations)]
        windows = np.moveaxis(windows[:, :, *steps], 1, -1)
        positions = windows.shape[: 1 + len(spatial)]
        chosen = windows[np.unravel_index(_choose(math.prod(positions), limit, rng), positions)]
        by_group = chosen.reshape(len(chosen), math.prod(self.kernel), self.groups, -1)
        return by_group.transpose(2, 0, 1, 3).reshape(self.groups, len(chosen), -1)

    def _pads(self, sizes: tuple[int, ...], spans: list[int]) -> list[tuple[int, int]]:
        if not self.auto_pad.startswith("SAME"):
            return list(zip(self.pads[: len(sizes)], self.pads[len(sizes) :], strict=True))
        totals = [
            max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            for size, stride, span in zip(sizes, self.strides, spans, strict=True)
        ]
        pads = [(total // 2, total - total // 2) for total in totals]
        return pads if self.auto_pad == "SAME_UPPER" else [(end, start) for start, end in pads]


def _choose(count: int, limit: int, rng: np.random.Generator) -> np.ndarray:
    return np.arange(count) if count <= limit else np.sort(rng.choice(count, limit, replace=False))


def rows_per_sample(samples: int, rows_per_input: int, k: int) -> int:
    """So that all the samples give a layer about this many rows for each of its K inputs."""
    wanted = math.ceil(rows_per_input * max(k, _LEAST_K_FOR_ROWS) / max(samples, 1))
    return min(max(wanted, _LEAST_ROWS_PER_SAMPLE), _ROWS_PER_SAMPLE)


def block_count(k: int, longest: int) -> int:
    """The fewest like parts of K that are short enough. They keep each pair of neighbours whole."""
    counts = range(math.ceil(k / longest), 2 * math.ceil(k / longest) + 1)
    return next((x for x in counts if x == 1 or k % (2 * x) == 0), 1)


@dataclass
class Gram:
    """The mean and second moments of the rows that a weight multiplies."""

    window: Window | None = None
    rows_per_sample: int = _ROWS_PER_SAMPLE
    blocks: int = 1
    """Rows are cut into this many even parts, which count as groups. Each is rounded by itself."""
    rows: int = 0
    _sums: np.ndarray | None = None
    _products: np.ndarray | None = None
    # A large matrix is slow to update, so rows wait until there are enough of them.
    _waiting: list[np.ndarray] = field(default_factory=list)

    def observe(self, array: np.ndarray, sample: int) -> None:
        if array.size == 0:
            return
        rng = np.random.default_rng(sample)
        if self.window is None:
            flat = array.reshape(-1, array.shape[-1])
            rows = flat[_choose(len(flat), self.rows_per_sample, rng)][None]
        else:
            rows = self.window.rows(array, self.rows_per_sample, rng)
        if self.blocks > 1:
            rows = rows.reshape(rows.shape[1], self.blocks, -1).swapaxes(0, 1)
        self._waiting.append(_finite(rows))
        self.rows += rows.shape[1]
        if sum(part.shape[1] for part in self._waiting) >= min(
            _ROWS_PER_UPDATE, rows.shape[2] // 2
        ):
            self._update()

    def merge(self, other: Self) -> None:
        other._update()
        if other._sums is not None and other._products is not None:
            sums, products = self._totals(other._sums.shape)
            sums += other._sums
            products += other._products
            self.rows += other.rows

    @property
    def mean(self) -> np.ndarray:
        self._update()
        assert self._sums is not None
        return self._sums / self.rows

    def moments(self, *, centred: bool, sources: float = math.inf) -> np.ndarray | None:
        """Positive definite, or None if nothing usable was seen.

        Where a bias can take up the mean error, only the spread about the mean matters.
        `sources` counts the unlike samples, where the others are near-duplicates of those.
        """
        self._update()
        if self._products is None or not np.isfinite(self._products).all():
            return None
        moments, mean = self.plain_moments(), self.mean.astype(np.float32)
        diagonal = np.einsum("gkk->gk", moments)
        power = diagonal.copy()
        if centred:
            moments -= mean[:, :, None] * mean[:, None]
        spread = np.maximum(diagonal, 0)
        # Few rows for many inputs show correlations that are not there, so trust them less.
        damping = _MIN_DAMPING + 0.03 * moments.shape[1] / self.rows
        damping += _DAMPING_FOR_ONE_SOURCE / sources
        typical = np.median(spread, axis=1, keepdims=True) + 0.01 * spread.mean(
            axis=1, keepdims=True
        )
        # An idle input counts as an average one, or its weights would be spent on the others'.
        idle = is_idle(np.sqrt(spread))
        busy = np.maximum(np.sum(~idle, axis=1, keepdims=True), 1, dtype=np.float32)
        spread = np.where(
            idle, np.maximum(spread, spread.sum(axis=1, keepdims=True) / busy), spread
        )
        # The share of the power covers float32's error in subtracting a large mean.
        diagonal[:] = spread + damping * (spread + typical) / 2 + 1e-4 * power + 1e-30
        return moments

    def plain_moments(self) -> np.ndarray:
        """Neither centred nor damped."""
        self._update()
        assert self._products is not None
        mirror_lower(self._products)
        return self._products / np.float32(self.rows)

    def _update(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting, axis=1), []
            sums, products = self._totals((len(rows), rows.shape[2]))
            sums += rows.sum(axis=1, dtype=np.float64)
            with np.errstate(over="ignore", invalid="ignore"):
                add_lower_products(products, rows)

    def _totals(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        if self._sums is None or self._products is None:
            self._sums, self._products = np.zeros(shape), np.zeros((*shape, shape[1]), np.float32)
        return self._sums, self._products
