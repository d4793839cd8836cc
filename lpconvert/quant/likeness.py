"""Find the samples that are near-duplicates, such as crops of one photo, from what layers read."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from lpconvert.quant.moments import channel_rows

_SKETCH_SIZE = 64
# A share of the median squared distance. Crops of one photo are 0.01 to 0.1 from their nearest
# neighbour, and unrelated sentences, recordings and lines of text 0.25 to 0.8.
_NEAR = 0.2
_MAX_ANCHORS = 1024


@functools.lru_cache(maxsize=32)
def _projection(channels: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((channels, _SKETCH_SIZE), np.float32)


@dataclass
class Sketches:
    """By sample, a random projection of a value's channel means, which keeps their distances."""

    axis: int
    by_sample: dict[int, np.ndarray] = field(default_factory=dict)

    def observe(self, array: np.ndarray, sample: int) -> None:
        if array.size and array.ndim >= -self.axis:
            means = channel_rows(array, self.axis).mean((0, 2), dtype=np.float64)
            self.by_sample[sample] = means @ _projection(means.size)

    def merge(self, other: Self) -> None:
        self.by_sample |= other.by_sample

    def mean(self, samples: Sequence[int]) -> np.ndarray:
        seen = [self.by_sample[sample] for sample in samples if sample in self.by_sample]
        return np.mean(seen, axis=0) if seen else np.zeros(_SKETCH_SIZE)


def near_duplicates(views: Sequence[np.ndarray]) -> np.ndarray:
    """For each row, the number of a row that stands for its group. All views count alike."""
    centred = [view - view.mean(axis=0) for view in views]
    points = np.concatenate([x / (np.linalg.norm(x) or 1.0) for x in centred], axis=1)
    # Groups form among a bounded number of rows, and the other rows join them.
    anchors = np.sort(np.random.default_rng(0).permutation(len(points))[:_MAX_ANCHORS])
    distances = _squared_distances(points[anchors], points[anchors])
    limit = _NEAR * np.median(distances[np.triu_indices(len(anchors), 1)])
    of_anchors, groups = anchors[_components(distances < limit)], np.arange(len(points))
    for rows in np.array_split(groups.copy(), len(points) // _MAX_ANCHORS + 1):
        distances = _squared_distances(points[rows], points[anchors])
        is_near = distances.min(axis=1) < limit
        groups[rows[is_near]] = of_anchors[distances.argmin(axis=1)[is_near]]
    return groups


def _squared_distances(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    return (
        np.square(rows).sum(axis=1)[:, None] + np.square(others).sum(axis=1) - 2 * rows @ others.T
    )


def _components(is_linked: np.ndarray) -> np.ndarray:
    """For each vertex, the first of its connected component."""
    first = np.arange(len(is_linked))
    while ((lower := np.where(is_linked, first, first[:, None]).min(axis=1)) < first).any():
        first = np.minimum(first, lower)[lower]
    return first
