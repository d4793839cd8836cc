"""Deciding how the arrays of one record make one sample, or several."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpconvert.errors import SampleError, suggestion
from lpconvert.samples.inputs import Input, describe, size_in_memory
from lpconvert.samples.stored import MAX_SAMPLE_BYTES, UNNAMED, Arrays, Stored
from lpconvert.wording import counted

_MAX_LISTED = 8


@dataclass(frozen=True)
class Cut:
    """How one array gives each sample its value."""

    spec: Input
    array: Stored
    # Each sample takes `step` rows along this axis. Without one, each takes the whole array.
    axis: int | None = None
    step: int = 1
    # The axis only counts the samples, so no sample keeps it.
    drops_axis: bool = False
    # Where the array lacks an axis of size 1.
    adds_axis: int | None = None

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.array.shape[self.axis]

    @property
    def count(self) -> int:
        return -(-self.rows // self.step)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the first sample."""
        shape = list(self.array.shape)
        if self.axis is not None:
            shape[self.axis : self.axis + 1] = (
                [] if self.drops_axis else [min(self.step, self.rows)]
            )
        if self.adds_axis is not None:
            shape.insert(self.adds_axis, 1)
        return tuple(shape)

    def read(self, number: int, label: str) -> np.ndarray:
        if self.axis is None or self.count == 1:
            array = self.array.read().reshape(self.shape)
        else:
            rows = (
                number if self.drops_axis else slice(number * self.step, (number + 1) * self.step)
            )
            array = self.array.read((*[slice(None)] * self.axis, rows))
            array = array if self.adds_axis is None else np.expand_dims(array, self.adds_axis)
        return self.spec.convert(array, label)


@dataclass(frozen=True)
class SequenceCut:
    """The value of a sequence input, which is never split among samples."""

    spec: Input
    elements: Stored | list[Stored]

    def read(self, number: int, label: str) -> list[np.ndarray]:
        stored = self.elements
        arrays = [x.read() for x in stored] if isinstance(stored, list) else list(stored.read())
        return [self.spec.convert(np.asarray(array), label) for array in arrays]


@dataclass(frozen=True)
class Cutting:
    """The samples of one record."""

    arrays: Arrays
    cuts: list[Cut]
    sequences: list[SequenceCut]
    count: int

    def read(self, number: int, label: str) -> dict[str, Any]:
        parts: list[Cut | SequenceCut] = [*self.cuts, *self.sequences]
        return {part.spec.name: part.read(number, label) for part in parts}


def cut_record(
    arrays: Arrays, inputs: Sequence[Input], batch_size: int | None, label: str
) -> Cutting:
    """Match arrays to inputs by name, and work out from their shapes what they hold."""
    cuts, sequences, size = [], [], 0
    for spec in inputs:
        stored = _array_for(spec, arrays, inputs, label)
        if stored is None:
            continue
        if spec.is_sequence:
            sequences.append(_sequence(spec, stored, label))
            parts = stored if isinstance(stored, list) else [stored]
            size += sum(size_in_memory(spec, part.dtype, part.shape) for part in parts)
        elif isinstance(stored, list):
            raise spec.mismatch(label, "a list whose items differ in shape")
        else:
            cuts.append(_cut(spec, stored, batch_size, label))
            size += size_in_memory(spec, stored.dtype, cuts[-1].shape)
    if size > MAX_SAMPLE_BYTES:
        raise SampleError(
            f"{label}: one sample expands to {size:,} bytes, past the limit of "
            f"{MAX_SAMPLE_BYTES >> 30} GiB. Split it with --batch-size."
        )
    return Cutting(arrays, cuts, sequences, _common_count(cuts, label))


def _array_for(
    spec: Input, arrays: Arrays, inputs: Sequence[Input], label: str
) -> Stored | list[Stored] | None:
    if spec.name in arrays or spec.is_optional:
        return arrays.get(spec.name)
    needed = [other.name for other in inputs if not other.is_optional]
    unnamed = [key for key in arrays if re.fullmatch(r"arr_\d+", key)]
    if len(needed) == 1 and UNNAMED in unnamed:
        # The others are labels, unless they could be samples too.
        shapes = [getattr(arrays[key], "shape", ()) for key in sorted(unnamed)]
        if not any(len(x) == len(shapes[0]) and x[1:] == shapes[0][1:] for x in shapes[1:]):
            return arrays[UNNAMED]
    keys = [f"'{key}'" for key in list(arrays)[:_MAX_LISTED]] + ["..."] * (
        len(arrays) > _MAX_LISTED
    )
    if unnamed:
        fix = " Name the arrays after the inputs that they feed."
    else:
        fix = suggestion(spec.name, set(arrays) - {other.name for other in inputs})
        fix = f"{fix} Each array must have its input's name."
    raise SampleError(
        f"{label} has no array for the input '{spec.name}', which expects {spec.describe()}. "
        f"It holds {', '.join(keys) or 'no arrays'}.{fix}"
    )


def _cut(spec: Input, array: Stored, batch_size: int | None, label: str) -> Cut:
    """The first reading of an array's shape that the input accepts."""
    rank, axis = len(array.shape), spec.batch_axis
    wanted_rank = rank if spec.dims is None else len(spec.dims)
    readings = []
    if rank == wanted_rank:
        step = batch_size if spec.fixed_batch is None else spec.fixed_batch
        # A vector of twice the length is a mistake more often than it is two samples.
        may_split = batch_size or rank > 1 or step == 1
        if rank and step and may_split and array.shape[axis] > step:
            readings.append(Cut(spec, array, axis, step))
        readings.append(Cut(spec, array))
    elif rank == wanted_rank + 1:
        readings.append(Cut(spec, array, axis=0, drops_axis=True))
    elif rank == wanted_rank - 1:
        readings.append(Cut(spec, array, adds_axis=axis))
        # An input such as [batch, 1, 28, 28] or [time, 1, 80] says where the axis belongs.
        for at in (at for at, size in enumerate(spec.dims or ()) if size == 1 and at > 0):
            if rank and batch_size and spec.fixed_batch is None and axis == 0:
                readings.append(Cut(spec, array, 0, batch_size, adds_axis=at))
            readings.append(Cut(spec, array, adds_axis=at))
    cut = next((cut for cut in readings if spec.accepts(cut.shape)), None)
    found = describe(array.dtype, array.shape)
    if cut is None:
        raise spec.mismatch(label, found, _shape_hint(spec, array.shape))
    if spec.fixed_batch and not cut.drops_axis and cut.rows % cut.step:
        raise spec.mismatch(label, found, f"Save a multiple of {cut.step} rows.")
    if cut.rows == 0:
        raise spec.mismatch(label, f"{found}, which holds no samples")
    return cut


def _shape_hint(spec: Input, shape: tuple[int, ...]) -> str:
    if len(shape) >= 3:
        lead, (a, b, c) = shape[:-3] or (1,), shape[-3:]
        if spec.accepts((*lead, c, a, b)) or spec.accepts((*lead, b, c, a)):
            return "The channels seem to be on another axis: transpose the array."
    return ""


def _sequence(spec: Input, stored: Stored | list[Stored], label: str) -> SequenceCut:
    if isinstance(stored, list):
        for element in stored:
            if not spec.accepts(element.shape):
                raise spec.mismatch(label, f"the element {describe(element.dtype, element.shape)}")
    elif stored.shape != (0,) and not (stored.shape and spec.accepts(stored.shape[1:])):
        found = describe(stored.dtype, stored.shape)
        raise spec.mismatch(label, found, "Its first axis must count the elements.")
    return SequenceCut(spec, stored)


def _common_count(cuts: list[Cut], label: str) -> int:
    """Stacked inputs must agree. Any other input is the same in every sample."""
    leader = max(cuts, key=lambda cut: cut.count, default=None)
    if leader is None or leader.count == 1:
        return 1
    for cut in cuts:
        found = describe(cut.array.dtype, cut.array.shape)
        beside = f"{found}, while '{leader.spec.name}' holds {counted(leader.rows, 'row')}"
        if cut.count > 1 or cut.drops_axis:
            both_sliced = cut.step == leader.step
            if cut.count != leader.count or (both_sliced and cut.rows != leader.rows):
                raise cut.spec.mismatch(label, beside, "Stack the same number for every input.")
        elif cut.shape and cut.spec.fixed_batch is None:
            rows = cut.shape[cut.spec.batch_axis]
            if rows == leader.rows:
                fix = "Say how to split it with --batch-size, or stack every input the same way."
                raise cut.spec.mismatch(label, f"{beside}, so it may be one batch or many", fix)
    return leader.count
