"""Samples that are read when they are asked for."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lpconvert.results import SamplesRead
from lpconvert.samples.decoder import Calls, Decoder
from lpconvert.samples.inputs import Feed
from lpconvert.samples.passages import PassageStore
from lpconvert.samples.store import Store


class Samples:
    """Feeds that fit a model. They can be read many times, in any order and by any process.

    With `state`, each of the `streams` is a run of steps, and every feed holds zeros for the
    state inputs. Without it, each sample is a stream of its own. A decoder has a stream for each
    passage: a prompt, then single tokens. Only `run_samples` gives those their cache.
    """

    def __init__(
        self,
        store: Store | PassageStore,
        state: tuple[tuple[str, str], ...],
        indices: Sequence[int],
        stream_starts: Sequence[int],
    ) -> None:
        self._store, self._indices, self._stream_starts = store, indices, stream_starts
        self.state = state
        self.notes: list[str] = []
        """Warnings about their source, for the report."""
        self.origin: SamplesRead | None = None
        """What they were read from, if that was files."""
        self.tokenizer: Any = None
        """Ready to encode and decode, if the model has one. Workers do not get it."""

    @classmethod
    def of_passages(cls, passages: Store, decoder: Decoder) -> "Samples":
        calls = PassageStore(passages, decoder)
        state = decoder.cache.pairs if len(calls) > len(passages) else ()
        return cls(calls, state, range(len(calls)), calls.stream_starts())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tokenizer": None}

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Feed:
        return self._store.read(self._indices[index])

    def __iter__(self) -> Iterator[Feed]:
        return map(self._store.read, self._indices)

    def label(self, index: int) -> str:
        """Where a sample comes from, for messages."""
        return self._store.label(self._indices[index])

    @functools.cached_property
    def streams(self) -> tuple[range, ...]:
        bounds = itertools.pairwise([*self._stream_starts, len(self)])
        return tuple(itertools.starmap(range, bounds))

    @property
    def are_passages(self) -> bool:
        """Whether each stream is one of the user's samples, which a decoder takes in steps."""
        return isinstance(self._store, PassageStore)

    @property
    def count(self) -> int:
        """How many samples the user would say that these are: passages, and not their steps."""
        return len(self.streams) if self.are_passages else len(self)

    @functools.cached_property
    def cache_outputs(self) -> frozenset[str]:
        """The outputs of a decoder's cache that are read back, after a prompt and after a step."""
        if not isinstance(self._store, PassageStore):
            return frozenset()
        starts = (self[stream[0]] for stream in self.streams if len(stream) > 2)
        return self._store.decoder.read_back(starts)

    @property
    def leaves_cache_untried(self) -> bool:
        """Whether a decoder reads neither a cache that its own steps wrote, nor a recorded one."""
        if not isinstance(self._store, PassageStore) or max(map(len, self.streams)) > 2:
            return False
        decoder = self._store.decoder
        return decoder.grows and not any(decoder.past_length(self[x[0]]) for x in self.streams)

    def carried(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        """The state that a step leaves for the next one."""
        if self.state and isinstance(self._store, PassageStore):
            return self._store.decoder.carried(feed, outputs)
        return {name: outputs[source] for name, source in self.state}

    def calls(self, index: int) -> Calls:
        """How the passage that this sample is a call of is run."""
        assert isinstance(self._store, PassageStore)
        return self._store.calls(self._indices[index])

    def in_calls_of(self, tokens: int) -> "Samples":
        """All the source's passages, with this many tokens in each call."""
        assert isinstance(self._store, PassageStore)
        decoder = dataclasses.replace(self._store.decoder, tokens_in_a_call=tokens)
        return self._alike(Samples.of_passages(self._store.passages, decoder))

    def select(self, streams: Iterable[Sequence[int]]) -> "Samples":
        """The samples at these indices, numbered afresh, with each run of them as a stream."""
        indices: list[int] = []
        starts = []
        for stream in filter(len, streams):
            starts.append(len(indices))
            indices += (self._indices[index] for index in stream)
        return self._alike(Samples(self._store, self.state, indices, starts))

    def _alike(self, other: "Samples") -> "Samples":
        other.tokenizer = self.tokenizer
        return other
