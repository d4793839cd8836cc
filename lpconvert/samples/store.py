"""The samples of a source, cut from its records when they are asked for."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lpconvert.errors import SampleError
from lpconvert.samples.cutting import Cutting, cut_record
from lpconvert.samples.decoder import Decoder
from lpconvert.samples.inputs import Feed, Input, describe
from lpconvert.samples.state import initial_state
from lpconvert.samples.stored import MAX_SAMPLES, Record, reading


class Store:
    """Every sample of a source, by number. Only the record in use is open."""

    def __init__(
        self,
        records: Sequence[Record],
        inputs: Sequence[Input],
        state: Sequence[Input],
        batch_size: int | None,
        keep_alive: object,
        decoder: Decoder | None = None,
    ) -> None:
        self._records, self._inputs, self._state = records, inputs, state
        self._batch_size, self._keep_alive, self._decoder = batch_size, keep_alive, decoder
        # With a batch size, an input that is fixed at it may get its rows from several records.
        self._loose_inputs = [_with_free_batch(spec, batch_size) for spec in inputs]
        self._open: tuple[int, Cutting] | None = None
        self._starts, are_rows = [0], True
        for number in range(len(records)):
            cutting = self._cutting(number)
            self._starts.append(self._starts[-1] + cutting.count)
            are_rows = are_rows and _is_one_row(cutting)
        self._gathered = batch_size if batch_size and are_rows and not state else 1
        if len(self) > MAX_SAMPLES:
            raise SampleError(
                f"{records[0].label}: there are more samples than the limit of {MAX_SAMPLES:,}. "
                "Use fewer, or a larger --batch-size."
            )

    def __len__(self) -> int:
        return -(-self._starts[-1] // self._gathered)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None, "_keep_alive": None}

    def stream_starts(self) -> list[int]:
        streams = [record.stream for record in self._records]
        pairs = itertools.pairwise([None, *streams])
        return [self._starts[at] for at, (before, now) in enumerate(pairs) if before != now]

    def label(self, index: int) -> str:
        if self._gathered > 1:
            return f"the batch that starts with {self._records[index * self._gathered].label}"
        number, part = self._locate(index)
        label = self._records[number].label
        is_stack = self._starts[number + 1] - self._starts[number] > 1
        return f"{label}[{part}]" if is_stack else label

    def shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        """Of the inputs that a sample holds, but for the batch, without reading any values."""
        number = index * self._gathered if self._gathered > 1 else self._locate(index)[0]
        return {cut.spec.name: cut.shape for cut in self._cutting(number).cuts}

    def read(self, index: int) -> Feed:
        label = self.label(index)
        if self._gathered > 1:
            return self._checked(self._gather(index * self._gathered), label)
        number, part = self._locate(index)
        with reading(label):
            cutting = self._cutting(number)
            feed = self._checked(cutting.read(part, label), label)
            for spec in self._state:
                feed[spec.name] = initial_state(
                    spec, self._inputs, feed, cutting.arrays, self._decoder
                )
        return feed

    def _locate(self, index: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def _cutting(self, number: int) -> Cutting:
        opened = self._open
        if opened is None or opened[0] != number:
            record = self._records[number]
            cutting = cut_record(record.open(), self._loose_inputs, self._batch_size, record.label)
            opened = self._open = number, cutting
        return opened[1]

    def _gather(self, first: int) -> dict[str, Any]:
        """One batch, from records that hold a row each."""
        rows = []
        for number in range(first, min(first + self._gathered, len(self._records))):
            label = self._records[number].label
            with reading(label):
                rows.append((label, self._cutting(number).read(0, label)))
        given = [spec for spec in self._loose_inputs if any(spec.name in row for _, row in rows)]
        return {spec.name: _joined(spec, rows) for spec in given}

    def _checked(self, feed: dict[str, Any], label: str) -> dict[str, Any]:
        for spec in self._inputs:
            array = feed.get(spec.name)
            if isinstance(array, np.ndarray) and not spec.accepts(array.shape):
                fix = f"The number of rows must be a multiple of {spec.fixed_batch}."
                raise spec.mismatch(label, describe(array.dtype, array.shape), fix)
        return feed


def _joined(spec: Input, rows: list[tuple[str, Feed]]) -> np.ndarray:
    """An input's rows as one batch. An input without a batch axis must be the same in each."""
    is_shared = spec.dims == () or spec.fixed_batch is not None
    parts: list[np.ndarray] = []
    for label, row in rows:
        part = row.get(spec.name)
        first = parts[0] if parts else part
        if (
            part is None
            or first is None
            or not (np.array_equal(part, first) if is_shared else part.shape == first.shape)
        ):
            raise SampleError(
                f"{label} cannot share a batch: its input '{spec.name}' differs from that of "
                "the other samples. Leave out --batch-size, or make them alike."
            )
        parts.append(part)
    return parts[0] if is_shared else np.concatenate(parts, spec.batch_axis)


def _with_free_batch(spec: Input, batch_size: int | None) -> Input:
    if spec.dims is None or batch_size in (None, 1) or spec.fixed_batch != batch_size:
        return spec
    dims = tuple(None if at == spec.batch_axis else size for at, size in enumerate(spec.dims))
    return dataclasses.replace(spec, dims=dims)


def _is_one_row(cutting: Cutting) -> bool:
    batched = [cut for cut in cutting.cuts if cut.shape and cut.spec.fixed_batch is None]
    is_single = cutting.count == 1 and bool(batched) and not cutting.sequences
    return is_single and all(cut.shape[cut.spec.batch_axis] == 1 for cut in batched)
