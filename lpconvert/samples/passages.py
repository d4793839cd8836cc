"""Passages of tokens, read as the calls that run them."""

import bisect
import itertools
from typing import Any

from lpconvert.samples.decoder import Calls, Decoder
from lpconvert.samples.inputs import Feed, describe
from lpconvert.samples.store import Store
from lpconvert.samples.stored import reading


class PassageStore:
    """Every call of every passage, by number."""

    def __init__(self, passages: Store, decoder: Decoder) -> None:
        self.passages, self.decoder = passages, decoder
        self._open: tuple[int, Calls] | None = None
        tokens = decoder.tokens
        shapes = (passages.shapes(at)[tokens.ids.name] for at in range(len(passages)))
        counts = (len(decoder.call_ends(x[tokens.axis])) for x in shapes)
        self._starts = [0, *itertools.accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def stream_starts(self) -> list[int]:
        return self._starts[:-1]

    def label(self, index: int) -> str:
        number, call = self._locate(index)
        return self.passages.label(number) + f", step {call}" * (call > 0)

    def calls(self, index: int) -> Calls:
        """All those of the passage that this call belongs to."""
        number, opened = self._locate(index)[0], self._open
        if opened is None or opened[0] != number:
            calls = self.decoder.calls(self.passages.read(number), self.passages.label(number))
            opened = self._open = number, calls
        return opened[1]

    def read(self, index: int) -> Feed:
        number, call = self._locate(index)
        with reading(label := self.passages.label(number)):
            feed = self.calls(index).feed(call)
        for spec in self.decoder.inputs:
            if spec.name in feed and not spec.is_sequence:
                array = feed[spec.name]
                if not spec.accepts(array.shape):
                    raise spec.mismatch(label, describe(array.dtype, array.shape))
        return feed

    def _locate(self, index: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]
