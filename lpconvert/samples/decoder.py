"""How a decoder with a cache is called: first with a prompt, then with one token at a time."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.kv_cache import KeyValueCache, head_shape
from lpconvert.errors import SampleError
from lpconvert.graph.walk import ENDLESS, name_of
from lpconvert.samples.inputs import Feed, Input, inputs_of
from lpconvert.samples.token_inputs import TokenInputs, find_token_inputs

# Enough to read back what single steps wrote. Each costs a run, and gives one token to judge.
_STEPS = 4
_LENGTH_NAME = re.compile(r"past|seq|len|time", re.IGNORECASE)
# An input that counts tokens in a way of its own, so that steps cannot keep it true.
_COUNTER_NAME = re.compile(r"len|pos|past|step|offset|index|mask", re.IGNORECASE)


@dataclass(frozen=True)
class Decoder:
    inputs: tuple[Input, ...]
    tokens: TokenInputs
    cache: KeyValueCache
    past: tuple[Input, ...]
    """The inputs that outputs feed, with the sizes that the graph implies."""
    tokens_in_a_call: int | None
    """None for a prompt of any length, and then single tokens."""

    @property
    def grows(self) -> bool:
        """Whether the cache gets longer with each token."""
        return any(length_axis(spec) is not None for spec in self.own_past)

    @property
    def own_past(self) -> list[Input]:
        return [spec for spec in self.past if spec.name not in self.cache.of_encoder]

    @property
    def made_inputs(self) -> set[str]:
        """Those that a passage may leave out."""
        made = {x.name for x in self.tokens.derived if len(x.dims or ()) <= 2}
        return made | {x.name for x in self.past} | set(filter(None, [self.cache.switch]))

    def passage_inputs(self, *, needs_ids: bool = True) -> list[Input]:
        """What a whole passage must hold. It may be longer than one call takes."""
        loosened, made = [], self.made_inputs | (set() if needs_ids else {self.tokens.ids.name})
        for spec in self.inputs:
            dims, axis = spec.dims, self.token_axis(spec)
            if dims and axis is not None:
                dims = tuple(None if at == axis % len(dims) else x for at, x in enumerate(dims))
            is_optional = spec.is_optional or spec.name in made
            loosened.append(dataclasses.replace(spec, dims=dims, is_optional=is_optional))
        return loosened

    def call_ends(self, length: int) -> Sequence[int]:
        """After how many of a passage's tokens each call ends."""
        if each := self.tokens_in_a_call:
            return [*range(each, length, each), length]
        return range(length - min(_STEPS, length // 2), length + 1)

    def calls(self, passage: Feed, label: str) -> "Calls":
        rows, length = self.tokens.rows_and_length(passage[self.tokens.ids.name].shape)
        given = [x.name for x in self.own_past if x.name in passage]
        if missing := given and [x.name for x in self.own_past if x.name not in passage]:
            raise SampleError(
                f"{label} holds '{given[0]}', but not '{missing[0]}'. "
                "Give the whole cache, or leave it out."
            )
        feed = passage | {
            x.name: _empty(x, rows, label) for x in self.past if x.name not in passage
        }
        past = self.past_length(feed)
        if (switch := self.cache.switch) is not None:
            spec = next(x for x in self.inputs if x.name == switch)
            feed.setdefault(switch, np.full([1] * len(spec.dims or ()), past > 0, spec.dtype))
            past *= bool(feed[switch].any())
        feed = self.tokens.completed(feed, past)
        return Calls(self, feed, self._without_end_padding(feed, length), length)

    def past_length(self, feed: Feed) -> int:
        lengths = (feed[x.name].shape[at] for x in self.own_past if (at := length_axis(x)))
        return max(lengths, default=0)

    def cached_tokens(self, feed: Feed) -> int | None:
        """How many tokens a call's mask says that the cache holds."""
        ids, mask = self.tokens.ids, self.tokens.mask
        if mask is None or mask.name not in feed:
            return None
        return max(feed[mask.name].shape[-1] - feed[ids.name].shape[self.tokens.axis], 0)

    def _without_end_padding(self, feed: Feed, length: int) -> Sequence[int]:
        """As many calls, but with steps that take real tokens."""
        ends = self.call_ends(length)
        mask = feed.get(self.tokens.mask.name) if self.tokens.mask else None
        if mask is None or mask.ndim != 2 or self.tokens_in_a_call:
            return ends
        spare = min(int(np.argmax((mask[:, ::-1] == 1).any(0))), ends[0] - 1) if mask.size else 0
        return [end - spare for end in ends] if len(ends) > 1 else ends

    def carried(self, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        """The cache for the next call. A merged decoder computes its encoder's only once."""
        kept = self._kept(feed)
        return {x: feed[x] if x in kept else outputs[source] for x, source in self.cache.pairs}

    def read_back(self, first_feeds: Iterable[Feed]) -> frozenset[str]:
        """The outputs that the calls after these take their cache from."""
        unread = set(dict(self.cache.pairs))
        for feed in first_feeds:
            if not (unread := unread & self._kept(feed)):
                break
        return frozenset(source for name, source in self.cache.pairs if name not in unread)

    def _kept(self, feed: Feed) -> frozenset[str]:
        is_step = self.cache.switch is not None and feed[self.cache.switch].any()
        return self.cache.of_encoder if is_step else frozenset()

    def token_axis(self, spec: Input) -> int | None:
        """Along which an input has one entry for each token of a call."""
        tokens = self.tokens
        if spec is tokens.ids:
            return tokens.axis
        if spec in tokens.derived:
            return 0 if len(spec.dims or ()) == 2 and spec.batch_axis == 1 else -1
        name = tokens.ids.dims[tokens.axis] if tokens.ids.dims else None
        is_own = spec.name not in self.cache.names and "encoder" not in spec.name
        is_alike = is_own and isinstance(name, str) and name in (spec.dims or ())
        return spec.dims.index(name) if spec.dims and is_alike and not spec.is_sequence else None


@dataclass(frozen=True)
class Calls:
    """The calls that run one passage."""

    decoder: Decoder
    passage: Feed
    ends: Sequence[int]
    length: int

    def ending_at(self, ends: Sequence[int]) -> "Calls":
        return dataclasses.replace(self, ends=ends)

    def shortened(self, prompt: int) -> "Calls":
        """With as many steps, after at most this many real tokens."""
        mask = self.decoder.tokens.mask
        if self.decoder.tokens_in_a_call or len(self.ends) < 2:
            return self
        if mask and (given := self.passage.get(mask.name)) is not None and given.ndim == 2:
            prompt += int(np.argmax((given[:, -self.length :] == 1).any(0)))
        return self.ending_at([end - max(self.ends[0] - prompt, 0) for end in self.ends])

    def feed(self, number: int) -> Feed:
        """Each holds the cache that the passage starts with, for the caller to replace."""
        decoder, feed = self.decoder, dict(self.passage)
        start, end = self.ends[number - 1] if number else 0, self.ends[number]
        for spec in decoder.inputs if end - start < self.length else ():
            if spec.name not in feed or (axis := decoder.token_axis(spec)) is None:
                continue
            array = feed[spec.name]
            if spec is decoder.tokens.mask and decoder.grows:  # it covers the cache too
                array = array.take(range(array.shape[axis] - self.length + end), axis)
                has_queries = array.ndim > 2 and array.shape[-2] == self.length
                feed[spec.name] = array.take(range(start, end), -2) if has_queries else array
            elif array.shape[axis] == self.length:
                feed[spec.name] = array.take(range(start, end), axis)
        if number and (switch := decoder.cache.switch) is not None:
            feed[switch] = np.ones_like(feed[switch])
        return feed


def find_decoder(model: ir.Model, cache: KeyValueCache | None) -> Decoder | None:
    if cache is None:
        return None
    inputs, fed_back = inputs_of(model), dict(cache.pairs)
    others = [x for x in inputs if x.name not in cache.names and "encoder" not in x.name]
    if (tokens := find_token_inputs(others)) is None:
        return None
    values = {name_of(value): value for value in model.graph.inputs}
    past = tuple(_with_heads(x, values[x.name]) for x in inputs if x.name in fed_back)
    unknown = (x for x in others if x not in (tokens.ids, *tokens.derived))
    has_counter = any(x.dtype.kind in "iu" and _COUNTER_NAME.search(x.name) for x in unknown)
    # One that cannot fill the encoder's cache is exported for single steps alone.
    usual = tokens.fixed_length or (1 if cache.of_encoder - fed_back.keys() else None)
    return Decoder(inputs, tokens, cache, past, ENDLESS if has_counter else usual)


def _with_heads(spec: Input, value: ir.Value) -> Input:
    if spec.dims and len(spec.dims) == 4 and (heads := head_shape(value)):
        return dataclasses.replace(spec, dims=(spec.dims[0], heads[0], spec.dims[2], heads[1]))
    return spec


def length_axis(spec: Input) -> int | None:
    """Of a cache that grows."""
    sizes = enumerate(() if spec.is_sequence else spec.dims or ())
    free = {at: size or "" for at, size in sizes if not isinstance(size, int)}
    free.pop(spec.batch_axis, None)
    named = [at for at, name in free.items() if _LENGTH_NAME.search(name)]
    return next(iter(named or free), None)


def _empty(spec: Input, rows: int, label: str) -> Any:
    """A cache without tokens. A state of a fixed size holds zeros."""
    if spec.is_sequence:
        return []
    known = {spec.batch_axis: rows, length_axis(spec): 0}
    shape = [x if isinstance(x, int) else known.get(at) for at, x in enumerate(spec.dims or ())]
    if spec.dims is None or None in shape:
        raise SampleError(
            f"{label}: the model does not say what size an empty '{spec.name}' has: it is "
            f"{spec.describe()}. Give samples as arrays, each with an empty cache."
        )
    return np.zeros([size or 0 for size in shape], spec.dtype)
