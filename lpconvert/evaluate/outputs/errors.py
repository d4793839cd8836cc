"""The error of an output as a whole, in each of its parts, and in each channel."""

import numpy as np

from lpconvert.evaluate.metrics import ErrorAccumulator, applies_to
from lpconvert.evaluate.outputs.alignment import Compared
from lpconvert.evaluate.outputs.audio import may_be_waveform
from lpconvert.evaluate.outputs.channels import ChannelErrors
from lpconvert.evaluate.outputs.parts import span_of
from lpconvert.evaluate.outputs.tracing import Part


class OutputErrors:
    def __init__(
        self,
        whole: ErrorAccumulator,
        parts: list[Part],
        channels: ChannelErrors | None,
        *,
        is_tuple: bool = False,
    ) -> None:
        """A tuple is a sequence that the graph lists item by item. Its items are its parts."""
        self.whole, self.channels, self._known_parts = whole, channels, parts
        self._is_tuple = is_tuple
        self._parts: dict[int, ErrorAccumulator] = {}
        self.may_be_audio = False

    @property
    def accumulators(self) -> list[ErrorAccumulator]:
        return [self.whole, *self._parts.values()]

    def add(self, sample: Compared, mask: np.ndarray | None, position: float) -> None:
        want, got, rows = sample.want, sample.got, sample.rows
        mask = None if rows else mask
        self.whole.add(want, got, mask, position, lost=rows.lost if rows else None)
        if rows:
            self.whole.add_rows(rows.paired, rows.misses)
        fed = set()
        if self._is_tuple:
            for number, items in enumerate(zip(want, got, strict=False)):
                self._part(number).add(*items, mask, position)
                self._part(number).part = f"{self.whole.name}[{number}]"
                fed.add(number)
        elif isinstance(want, np.ndarray) and want.shape == np.shape(got):
            counts = np.ones((), bool)
            if mask is not None and applies_to(mask, want):
                counts = (mask != 0).reshape(mask.shape + (1,) * (want.ndim - mask.ndim))
            if self.channels is not None and want.dtype.kind == "f":
                self.channels.add(want, got, counts)
                self.may_be_audio = self.may_be_audio or may_be_waveform(want)
            for number in () if sample.parts is None else np.unique(sample.parts).tolist():
                inside = (sample.parts == number) & counts
                lost = rows.lost[rows.lost_parts == number] if rows else None
                self._part(number).add(want[inside], got[inside], None, position, lost=lost)
                fed.add(number)
        for number in self._parts.keys() - fed:
            self._parts[number].add(None, None, None, position)

    def name_parts(self, numbers: np.ndarray) -> None:
        """After the place that each has in a sample, where it is first seen."""
        for number, errors in self._parts.items():
            if errors.part is None:
                span = span_of(numbers == number)
                place = f"{self.whole.name}{span}" if span else f"part of {self.whole.name}"
                errors.part = f"{place} ({self._known_parts[number].name})"

    def _part(self, number: int) -> ErrorAccumulator:
        if number not in self._parts:
            whole, is_label = self.whole, not self._is_tuple and self._known_parts[number].is_label
            self._parts[number] = errors = ErrorAccumulator(
                whole.name,
                tolerance=whole.tolerance,
                is_stream=whole.is_stream,
                is_label=is_label,
                is_quantity=whole.is_quantity and not is_label,
            )
            for earlier in whole.samples[:-1]:  # so that every accumulator counts samples alike
                errors.add(None, None, None, earlier.position)
        return self._parts[number]
