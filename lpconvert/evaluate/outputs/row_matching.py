"""Pair the rows of two selections, which may differ in order and in number."""

from typing import NamedTuple

import numpy as np

# Distances are root mean squares of errors, each as a share of its column's size. Two rows are the
# same row unless they are much further apart than the others, or too far apart in any case.
_NEAR, _FAR, _OUTLIER = 0.01, 0.25, 8.0
# A row this many typical errors from the last place may lose it.
_CLOSE_CALL = 4.0
# These bound the memory, which grows with the square of the rows that are compared at once.
_BLOCK_ROWS, _MAX_DIFFERENCES, _MAX_RANKED_ROWS = 2048, 10_000_000, 1024


class Pairing(NamedTuple):
    wanted: np.ndarray
    found: np.ndarray
    """The places of the paired rows, on each side."""
    lost: np.ndarray
    """The places of the original's rows that are missing."""
    misses: float
    """The rows that were lost, gained or out of rank, whichever are most."""


class _Rows(NamedTuple):
    places: np.ndarray
    values: np.ndarray
    """The columns that are no labels, each as a share of its size."""
    kinds: np.ndarray
    """Equal for rows with the same labels."""

    def at(self, index: np.ndarray) -> "_Rows":
        return _Rows(*(x[index] for x in self))

    def without(self, places: np.ndarray) -> "_Rows":
        return self.at(~np.isin(self.places, places))


def pair_rows(
    want: np.ndarray, got: np.ndarray, is_label: np.ndarray, *, is_ranked: bool = False
) -> Pairing:
    """Rows are `[count, columns]` of floats. In the columns that `is_label` they must be equal."""
    is_fixed = len(want) == len(got) and not is_label.all()
    if is_fixed:
        want, got = _without_padding(want), _without_padding(got)
    wanted, found = _pairs(*_as_rows(want, got, is_label), has_labels=bool(is_label.any()))
    lost, gained = np.delete(np.arange(len(want)), wanted), np.delete(np.arange(len(got)), found)
    score = _score_column(want, got, is_label) if is_fixed and len(wanted) else None
    if score is not None:
        error = np.sqrt(np.square(want[wanted, score] - got[found, score]).mean())
        lost = lost[np.abs(want[lost, score] - got[-1, score]) > _CLOSE_CALL * error]
        gained = gained[np.abs(got[gained, score] - want[-1, score]) > _CLOSE_CALL * error]
    # Without its scores, the order is all that shows of a ranking.
    out_of_rank = _discordance(wanted, found) * len(wanted) if is_ranked and score is None else 0
    return Pairing(wanted, found, lost, max(len(lost), len(gained), out_of_rank))


def _without_padding(rows: np.ndarray) -> np.ndarray:
    """Rows that only fill a fixed number would always agree. One of them is kept."""
    differing = np.flatnonzero((rows != rows[-1:]).any(axis=1))
    return rows[: differing.max(initial=-1) + 2]


def _as_rows(want: np.ndarray, got: np.ndarray, is_label: np.ndarray) -> tuple[_Rows, _Rows]:
    both, count = np.concatenate([want, got]), len(want)
    sizes = np.sqrt(np.square(want[:, ~is_label]).sum(axis=0) / max(count, 1))
    # In a column of nearly nothing, as at the edge of a mask, rounding is no small share.
    values = both[:, ~is_label] / np.maximum(sizes, 1e-6 * sizes.max(initial=0.0) or 1.0)
    kinds = np.zeros(len(both), np.int64)
    if is_label.any():
        kinds = np.unique(both[:, is_label], axis=0, return_inverse=True)[1].reshape(-1)
    return (
        _Rows(np.arange(count), values[:count], kinds[:count]),
        _Rows(np.arange(len(got)), values[count:], kinds[count:]),
    )


def _turns(kinds: np.ndarray) -> np.ndarray:
    """For each row, how many of its kind come before it."""
    places = np.argsort(np.argsort(kinds, kind="stable"))
    return places - np.searchsorted(np.sort(kinds), kinds)


def _pairs(want: _Rows, got: _Rows, *, has_labels: bool) -> np.ndarray:
    """`[2, pairs]` of places."""
    if not want.values.shape[1]:  # rows of nothing but labels pair in turn
        keys = (x.kinds << 32 | _turns(x.kinds) for x in (want, got))
        return np.stack(np.intersect1d(next(keys), next(keys), return_indices=True)[1:])
    pairs, apart = _pairs_by_block(want, got, _FAR)
    limit = min(max(_OUTLIER * float(np.median(apart)), _NEAR), _FAR) if len(apart) else _NEAR
    pairs = pairs[:, apart <= limit]
    # Those that the edge of a block parted.
    more = _pairs_by_block(want.without(pairs[0]), got.without(pairs[1]), limit)[0]
    pairs = np.concatenate([pairs, more], axis=1)
    # A row that is off in one value alone, such as its score, is the same row with a large error.
    want, got, columns = want.without(pairs[0]), got.without(pairs[1]), want.values.shape[1]
    if columns + has_labels > 1 and 0 < want.values.size * len(got.places) <= _MAX_DIFFERENCES:
        squares = np.square(want.values[:, None] - got.values)
        rest = np.sqrt((squares.sum(-1) - squares.max(-1)) / max(columns - 1, 1))
        pairs = np.concatenate([pairs, _nearest(want, got, rest, limit)[0]], axis=1)
    return pairs


def _pairs_by_block(want: _Rows, got: _Rows, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs and their distances. Sorting puts a row and its partner in one block."""
    both, count = _Rows(*map(np.concatenate, zip(want, got, strict=True))), len(want.places)
    order = np.lexsort((both.values.sum(axis=1), both.kinds))
    pairs, distances = [np.zeros((2, 0), np.int64)], [np.zeros(0)]
    for start in range(0, len(order), _BLOCK_ROWS):
        block = order[start : start + _BLOCK_ROWS]
        a, b = both.at(block[block < count]), both.at(block[block >= count])
        squares = np.square(a.values).sum(axis=1)[:, None] + np.square(b.values).sum(axis=1)
        squares = np.maximum(squares - 2 * a.values @ b.values.T, 0)
        found, apart = _nearest(a, b, np.sqrt(squares / a.values.shape[1]), limit)
        pairs.append(found)
        distances.append(apart)
    return np.concatenate(pairs, axis=1), np.concatenate(distances)


def _nearest(
    want: _Rows, got: _Rows, distances: np.ndarray, limit: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pair the rows that are nearest to each other, then the rest in the same way."""
    may_pair = (distances <= limit) & (want.kinds[:, None] == got.kinds)
    moves = 1e-9 * np.abs(want.places[:, None] - got.places)  # equal rows keep their order
    costs = np.where(may_pair, distances + moves, np.inf)
    rows, columns = np.arange(len(want.places)), np.arange(len(got.places))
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
    return np.stack([want.places[wanted], got.places[found]]), distances[wanted, found]


def _score_column(want: np.ndarray, got: np.ndarray, is_label: np.ndarray) -> int | None:
    """The column by which both sides are sorted."""
    steps = np.concatenate([np.diff(want, axis=0), np.diff(got, axis=0)])
    is_sorted = ((steps <= 0).all(axis=0) | (steps >= 0).all(axis=0)) & steps.any(axis=0)
    return next(map(int, np.flatnonzero(is_sorted & ~is_label)), None)


def _discordance(wanted: np.ndarray, found: np.ndarray) -> float:
    """Of all the ways to take two rows, the share in which they have changed places."""
    places = found[np.argsort(wanted)][:: len(found) // _MAX_RANKED_ROWS + 1]
    swapped = np.triu(places[:, None] > places).sum()
    return float(2 * swapped / max(len(places) * (len(places) - 1), 1))
