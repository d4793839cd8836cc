"""Put the rows that two models chose side by side, so that they can be compared like any array."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lpconvert.evaluate.outputs.row_matching import pair_rows
from lpconvert.evaluate.outputs.rows import Selection


class RowChanges(NamedTuple):
    paired: int
    misses: float
    """Lost, gained or out of rank."""
    lost: np.ndarray = np.zeros(0)
    """The original's rows that are missing."""
    lost_parts: np.ndarray | None = None


class Compared(NamedTuple):
    """One output on one sample."""

    want: Any
    got: Any
    parts: np.ndarray | None = None
    """The part number of each value in `want`."""
    is_label: np.ndarray | bool = False
    rows: RowChanges | None = None


def aligned(selection: Selection, outputs: Mapping[str, Compared]) -> dict[str, Compared]:
    """The selection's outputs as `[paired rows, columns]`. One whose shape is off is left out."""
    groups: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)
    for name, axis in selection.axes.items():
        want, got = (np.shape(x) for x in outputs[name][:2])
        if len(want) == len(got) > axis and _without(want, axis) == _without(got, axis):
            groups[math.prod(want[:axis]), want[axis], got[axis]][name] = axis
    found = dict(_counts(selection, outputs))
    for (lanes, *_), axes in groups.items():
        found |= _align(lanes, axes, outputs, is_ranked=selection.is_ranked)
    return found


def _align(
    lanes: int, axes: Mapping[str, int], outputs: Mapping[str, Compared], *, is_ranked: bool
) -> dict[str, Compared]:
    """A row spans the outputs, so a box keeps its score and label. Each image has its own lane."""
    tables, wants, gots, labels = {}, [], [], []
    for name, axis in axes.items():
        output = outputs[name]
        want, got = _table(output.want, axis), _table(output.got, axis)
        tables[name] = want, got, None if output.parts is None else _table(output.parts, axis)
        as_floats = _as_floats(want, got)
        wants.append(as_floats[0])
        gots.append(as_floats[1])
        is_label = _table(np.broadcast_to(output.is_label, output.want.shape), axis)
        labels.append(is_label.any(axis=(0, 1)) | (want.dtype.kind not in "iuf"))
    rows = zip(np.concatenate(wants, -1), np.concatenate(gots, -1), strict=True)
    pairings = [pair_rows(*x, np.concatenate(labels), is_ranked=is_ranked) for x in rows]

    def index(places: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        lane = np.repeat(np.arange(lanes), [len(x) for x in places])
        return lane, np.concatenate([np.zeros(0, np.int64), *places])

    wanted, found = index([x.wanted for x in pairings]), index([x.found for x in pairings])
    lost = index([x.lost for x in pairings])
    counts = len(wanted[0]), sum(x.misses for x in pairings)
    return {
        name: Compared(
            want[wanted],
            got[found],
            None if parts is None else parts[wanted],
            rows=RowChanges(*counts, want[lost], None if parts is None else parts[lost]),
        )
        for name, (want, got, parts) in tables.items()
    }


def _counts(
    selection: Selection, outputs: Mapping[str, Compared]
) -> Iterator[tuple[str, Compared]]:
    """A number of rows may be off by as many as the rows themselves."""
    for name in selection.counts:
        want, got = (np.nan_to_num(x).astype(np.int64) for x in outputs[name][:2])
        if want.shape == got.shape:
            paired, misses = np.minimum(want, got).clip(0).sum(), np.abs(want - got).sum()
            yield name, Compared(None, None, rows=RowChanges(int(paired), int(misses)))


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _table(array: np.ndarray, axis: int) -> np.ndarray:
    shape = array.shape
    return array.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _as_floats(want: np.ndarray, got: np.ndarray) -> list[np.ndarray]:
    """Text becomes its rank. What is not finite pairs as 0, and is then compared as it is."""
    if want.dtype.kind not in "iufb":
        words = np.unique(np.concatenate([want.ravel(), got.ravel()]).astype(str))
        want, got = (np.searchsorted(words, x.astype(str)) for x in (want, got))
    return [np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (want, got)]
