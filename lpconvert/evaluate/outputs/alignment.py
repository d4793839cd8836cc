"""Put the rows that two models chose side by side, so that they can be compared like any array."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lpconvert.evaluate.outputs.row_matching import MAX_ROWS, pair_rows
from lpconvert.evaluate.outputs.rows import Selection


class Compared(NamedTuple):
    """One output on one sample."""

    want: Any
    got: Any
    parts: np.ndarray | None = None
    """The part number of each value in `want`."""
    is_label: np.ndarray | bool = False
    rows: tuple[int, int] | None = None
    """How many rows were paired, and how many lost or gained."""


def aligned(selection: Selection, outputs: Mapping[str, Compared]) -> dict[str, Compared]:
    """The selection's outputs as `[paired rows, columns]`. One whose shape is off is left out."""
    groups: dict[tuple[int, ...], dict[str, int]] = defaultdict(dict)
    for name, axis in selection.axes.items():
        want, got = (np.shape(x) for x in outputs[name][:2])
        if len(want) == len(got) > axis and _without(want, axis) == _without(got, axis):
            groups[math.prod(want[:axis]), want[axis], got[axis]][name] = axis
    found = dict(_counts(selection, outputs))
    for (lanes, *counts), axes in groups.items():
        if max(counts) <= MAX_ROWS:
            found |= _align(lanes, axes, outputs)
    return found


def _align(
    lanes: int, axes: Mapping[str, int], outputs: Mapping[str, Compared]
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
    pairings = [pair_rows(want, got, np.concatenate(labels)) for want, got in rows]
    lane = np.repeat(np.arange(lanes), [len(x.wanted) for x in pairings])
    wanted = np.array([place for x in pairings for place in x.wanted], np.int64)
    found = np.array([place for x in pairings for place in x.found], np.int64)
    counts = len(lane), sum(x.misses for x in pairings)
    return {
        name: Compared(
            want[lane, wanted],
            got[lane, found],
            None if parts is None else parts[lane, wanted],
            rows=counts,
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
            rows = int(np.minimum(want, got).clip(0).sum()), int(np.abs(want - got).sum())
            yield name, Compared(None, None, rows=rows)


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
