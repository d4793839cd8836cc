"""Pair the rows of two selections, which may differ in order and in number."""

from typing import NamedTuple

import numpy as np

# Distances are root mean squares of errors, each as a share of its column's size. Two rows are the
# same row unless they are much further apart than the others, or too far apart in any case.
_NEAR, _FAR, _OUTLIER = 0.01, 0.25, 8.0
# A row this many typical errors from the last place may lose it.
_CLOSE_CALL = 4.0
MAX_ROWS = 4096


class Pairing(NamedTuple):
    wanted: np.ndarray
    found: np.ndarray
    """The places of the paired rows, on each side."""
    misses: int
    """The rows that were lost or those that were gained, whichever are more."""


def pair_rows(want: np.ndarray, got: np.ndarray, is_label: np.ndarray) -> Pairing:
    """Rows are `[count, columns]` of floats. In the columns that `is_label` they must be equal."""
    is_fixed = len(want) == len(got) and not is_label.all()
    if is_fixed:
        want, got = _without_padding(want), _without_padding(got)
    distances = _distances(want, got, is_label)
    wanted, found = _mutually_nearest(distances)
    if len(wanted):
        apart = distances[wanted, found]
        is_same = apart <= max(_OUTLIER * float(np.median(apart)), _NEAR)
        wanted, found = wanted[is_same], found[is_same]
    lost, gained = np.delete(want, wanted, 0), np.delete(got, found, 0)
    if is_fixed and len(wanted) and (score := _score_column(want, got, is_label)) is not None:
        error = np.sqrt(np.square(want[wanted, score] - got[found, score]).mean())
        lost = lost[np.abs(lost[:, score] - got[-1, score]) > _CLOSE_CALL * error]
        gained = gained[np.abs(gained[:, score] - want[-1, score]) > _CLOSE_CALL * error]
    return Pairing(wanted, found, max(len(lost), len(gained)))


def _without_padding(rows: np.ndarray) -> np.ndarray:
    """Rows that only fill a fixed number would always agree. One of them is kept."""
    differing = np.flatnonzero((rows != rows[-1:]).any(axis=1))
    return rows[: differing.max(initial=-1) + 2]


def _distances(want: np.ndarray, got: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    """Infinite between rows that cannot be the same."""
    a, b = want[:, ~is_label], got[:, ~is_label]
    sizes = np.sqrt(np.square(a).sum(axis=0) / max(len(a), 1))
    # In a column of nearly nothing, as at the edge of a mask, rounding is no small share.
    floor = 1e-6 * sizes.max(initial=0.0) or 1.0
    a, b = a / np.maximum(sizes, floor), b / np.maximum(sizes, floor)
    squares = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * a @ b.T
    distances = np.sqrt(np.maximum(squares, 0) / max(a.shape[1], 1))
    if is_label.any():
        labels = np.concatenate([want[:, is_label], got[:, is_label]])
        kinds = np.unique(labels, axis=0, return_inverse=True)[1].reshape(-1)
        distances[kinds[: len(want), None] != kinds[len(want) :]] = np.inf
    return np.where(distances <= _FAR, distances, np.inf)


def _mutually_nearest(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = np.arange(distances.shape[0]), np.arange(distances.shape[1])
    costs = distances + 1e-9 * np.abs(rows[:, None] - columns)  # equal rows keep their order
    pairs = [np.zeros((2, 0), np.int64)]
    while costs.size:
        nearest, places = costs.argmin(axis=1), np.arange(len(rows))
        is_mutual = (costs.argmin(axis=0)[nearest] == places) & np.isfinite(costs[places, nearest])
        if not is_mutual.any():
            break
        pairs.append(np.stack([rows[is_mutual], columns[nearest[is_mutual]]]))
        rows, columns = rows[~is_mutual], np.delete(columns, nearest[is_mutual])
        costs = np.delete(costs[~is_mutual], nearest[is_mutual], axis=1)
    wanted, found = np.concatenate(pairs, axis=1)
    return wanted, found


def _score_column(want: np.ndarray, got: np.ndarray, is_label: np.ndarray) -> int | None:
    """The column by which both sides are sorted."""
    steps = np.concatenate([np.diff(want, axis=0), np.diff(got, axis=0)])
    is_sorted = ((steps <= 0).all(axis=0) | (steps >= 0).all(axis=0)) & steps.any(axis=0)
    return next(map(int, np.flatnonzero(is_sorted & ~is_label)), None)
