"""Which inputs of a language model take tokens, and which follow from the tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lpconvert.samples.inputs import Feed, Input

_TOKENS = r"(decoder_)?(input_ids|inputs_embeds)|input_(word_ids|tokens)|(token_)?ids|tokens|idx"
_MASK = r"(decoder_)?(attention|attn|input)_mask|mask"
_POSITIONS = r"(decoder_)?position_ids|positions|cache_position|input_pos"
_TYPES = r"(token_type|segment|input_type)_ids"


@dataclass(frozen=True)
class TokenInputs:
    ids: Input
    """Or their embeddings."""
    mask: Input | None
    positions: tuple[Input, ...]
    types: Input | None

    @property
    def axis(self) -> int:
        """Along which the tokens of `ids` follow each other."""
        return 0 if len(self.ids.dims or ()) == 1 else 1 - self.ids.batch_axis

    @property
    def fixed_length(self) -> int | None:
        size = self.ids.dims[self.axis] if self.ids.dims else None
        return size if isinstance(size, int) else None

    @property
    def derived(self) -> list[Input]:
        return [spec for spec in (self.mask, *self.positions, self.types) if spec is not None]

    def rows_and_length(self, shape: Sequence[int]) -> tuple[int, int]:
        return 1 if len(shape) == 1 else shape[self.ids.batch_axis], shape[self.axis]

    def completed(self, feed: Feed, past: int = 0, first_position: int = 0) -> Feed:
        """With the mask, positions and token types that it lacks, after `past` earlier tokens."""
        rows, length = self.rows_and_length(feed[self.ids.name].shape)
        mask = feed.get(self.mask.name) if self.mask else None
        if mask is None or mask.shape != (rows, past + length):
            mask = np.ones((rows, past + length), np.int64)
        counted = np.maximum(np.cumsum(mask != 0, -1) - 1, 0)[:, past:] + first_position
        made = {}
        for spec in self.derived:
            if spec.name in feed or len(spec.dims or ()) > 2:
                continue
            if spec is self.mask or spec is self.types:
                array = mask if spec is self.mask else np.zeros_like(counted)
            elif len(spec.dims or ()) == 1:  # places in the cache, which padding takes up too
                array = np.arange(past, past + length)[None] + first_position
            else:
                array = counted
            made[spec.name] = spec.convert(laid_out(array, spec), "text")
        return feed | made


def laid_out(rows: np.ndarray, spec: Input) -> np.ndarray:
    """An array of [batch, length], with its axes as an input has them."""
    return rows[0] if len(spec.dims or ()) == 1 else np.moveaxis(rows, 0, spec.batch_axis)


def find_token_inputs(inputs: Sequence[Input]) -> TokenInputs | None:
    """By their usual names. Failing that, the only input of integers takes the ids."""

    def named(pattern: str) -> list[Input]:
        found = [x for x in inputs if re.fullmatch(rf"(?:{pattern})(:0|\.\d+)?", x.name, re.I)]
        return [x for x in found if x.dims != () and not x.is_sequence]

    masks, positions, types = named(_MASK), named(_POSITIONS), named(_TYPES)
    others = [x for x in inputs if x not in (*masks, *positions, *types) and not x.is_sequence]
    integers = [x for x in others if x.dtype in (np.int32, np.int64) and len(x.dims or ()) == 2]
    ids = named(_TOKENS) or integers
    if len(ids) != 1 or len(masks) > 1 or ids[0].batch_axis > 1:
        return None
    return TokenInputs(ids[0], next(iter(masks), None), tuple(positions), next(iter(types), None))
