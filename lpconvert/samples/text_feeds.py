"""Turning passages of text into feeds for one model."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.position_limit import position_limit
from lpconvert.errors import SampleError, brief
from lpconvert.graph.walk import name_of
from lpconvert.samples.decoder import Decoder
from lpconvert.samples.input_roles import input_roles
from lpconvert.samples.inputs import Feed, inputs_of
from lpconvert.samples.texts import Passage
from lpconvert.samples.token_inputs import TokenInputs, find_token_inputs, laid_out
from lpconvert.samples.tokenizer import Encoded, TextTokenizer
from lpconvert.settings.options import SampleOptions
from lpconvert.wording import counted

# Attention's memory grows with the square of the length, and that of logits with the vocabulary.
_DEFAULT_LENGTH = 512
# RoBERTa keeps its first rows for padding, so its table has this many beyond a power of two.
_RESERVED_POSITIONS = 2
# A table is padded to a round size by a few percent at most.
_LEAST_ROWS_USED = 0.9
_MOST_UNKNOWN = 0.25
# A line of 80 columns has about 15. On those, distilgpt2 in int4 shows under half its usual KL.
_SHORT_TOKENS = 20


def text_inputs(model: ir.Model, decoder: Decoder | None, source: object) -> TokenInputs:
    """The inputs that text fills, which must be all that the model needs."""
    inputs = inputs_of(model)
    tokens = decoder.tokens if decoder else find_token_inputs(inputs)
    filled = set(decoder.made_inputs if decoder else ())
    if tokens and "embeds" not in tokens.ids.name:
        filled |= {x.name for x in (tokens.ids, *tokens.derived) if len(x.dims or ()) <= 2}
    if decoder and not decoder.grows and (mask := decoder.tokens.mask) and mask.dims:
        # Whether the tokens of a fixed cache lie at its start or at its end is not written down.
        is_of_cache = mask.dims[-1] not in (decoder.tokens.ids.dims or ())[decoder.tokens.axis :]
        filled -= {mask.name} if is_of_cache else set()
    unfilled = [x for x in inputs if x.name not in filled and not x.is_optional]
    if unfilled or tokens is None:
        spec = (unfilled or inputs)[0]
        hint = " If an output feeds it, add --state." if tokens and not decoder else ""
        raise SampleError(
            f"{source} holds text, which cannot fill the input '{spec.name}', {spec.describe()}. "
            f"Give samples as arrays, or read the file with --loader.{hint}"
        )
    return tokens


class TextFeeds:
    """Ids, masks, token types and positions, within the model's lengths and tables."""

    def __init__(
        self,
        model: ir.Model,
        tokens: TokenInputs,
        tokenizer: TextTokenizer,
        options: SampleOptions,
        *,
        has_cache: bool,
    ) -> None:
        self._tokens, self._tokenizer = tokens, tokenizer
        rows = {name_of(value): role.limit for value, role in input_roles(model).items()}
        self._vocabulary = rows[tokens.ids.name]
        tables = [rows[x.name] for x in tokens.positions if not has_cache]
        has_reserved = any(x and (x - _RESERVED_POSITIONS).bit_count() == 1 for x in tables)
        self._first_position = _RESERVED_POSITIONS * has_reserved
        positions = position_limit(model, [x.name for x in tokens.positions])
        # With a cache, a fixed length is that of one call, and a passage may take several.
        if positions and has_cache:
            positions -= positions % (tokens.fixed_length or 1)
        fixed = None if has_cache else tokens.fixed_length
        limits = {
            "as --max-length asks": options.max_length,
            "the model's fixed length": fixed,
            "all that the model has positions for": positions and positions - self._first_position,
            "the default of --max-length": None if options.max_length or fixed else _DEFAULT_LENGTH,
        }
        given = ((why, limit) for why, limit in limits.items() if limit)
        self._why, self._limit = min(given, key=lambda x: x[1])
        is_batched = len(tokens.ids.dims or "??") > 1
        self._fixed_rows = tokens.ids.fixed_batch if is_batched else 1
        self._rows = self._fixed_rows or options.batch_size or 1
        self._is_asked = self._limit == options.max_length
        self._cut: list[str] = []
        self._count = self._unknown = self._passages = 0
        self._takes_long_texts = has_cache and self._limit >= 4 * _SHORT_TOKENS

    def notes(self) -> Iterator[str]:
        """Once the feeds have been read."""
        if self._cut and not self._is_asked:
            more = f" and {len(self._cut) - 1:,} more were" if len(self._cut) > 1 else " was"
            yield f"{self._cut[0]}{more} cut to {self._limit:,} tokens, {self._why}."
        if self._takes_long_texts and (mean := self._count / self._passages) < _SHORT_TOKENS:
            yield (
                f"The passages of text average {counted(round(mean), 'token')}, and longer ones "
                "may have more error. Each line of a .txt file is a passage, so join wrapped lines."
            )
        path, size = self._tokenizer.path, self._tokenizer.compiled.get_vocab_size()
        fix = "If it is not the model's own, add --tokenizer PATH."
        if self._vocabulary and size < _LEAST_ROWS_USED * self._vocabulary:
            yield f"{path} has {size:,} tokens, and the model {self._vocabulary:,}. {fix}"
        elif (share := self._unknown / self._count) > _MOST_UNKNOWN:
            yield f"{path} does not know {share:.0%} of the text's tokens. {fix}"

    def feeds(self, passages: Iterable[Passage]) -> Iterator[tuple[str, Feed]]:
        """Each batch, with its label."""
        self._check_id(self._tokenizer.largest_ordinary_id(), "it has")
        encoded = ((x.label, row) for x in passages if (row := self._encoded(x)).ids)
        while batch := list(itertools.islice(encoded, self._rows)):
            label = "the batch that starts with " * (len(batch) > 1) + batch[0][0]
            rows = itertools.cycle(encoding for _, encoding in batch)
            yield label, self._feed(list(itertools.islice(rows, self._fixed_rows or len(batch))))

    def _encoded(self, passage: Passage) -> Encoded:
        try:
            encoding = self._tokenizer.encode(passage.text, self._limit)
        except Exception as error:  # the library raises no class of its own
            path = self._tokenizer.path
            raise SampleError(f"{path} cannot encode {passage.label}: {brief(error)}") from error
        if len(encoding.ids) > self._limit:
            raise SampleError(
                f"a length of {self._limit} leaves no room for text in {passage.label}."
            )
        self._cut += [passage.label] * encoding.is_cut
        self._passages += 1
        self._count += len(encoding.ids)
        self._unknown += sum(x == self._tokenizer.unknown_id for x in encoding.ids)
        self._check_id(max(encoding.ids, default=0), f"{passage.label} gets")
        return encoding

    def _check_id(self, largest: int, what: str) -> None:
        if self._vocabulary is not None and largest >= self._vocabulary:
            raise SampleError(
                f"{self._tokenizer.path} does not fit the model: {what} the id {largest:,}, but "
                f"the model's table has {self._vocabulary:,} rows. Add --tokenizer with its own."
            )

    def _feed(self, encodings: list[Encoded]) -> Feed:
        """Rows are padded on the right, where a causal model's real tokens never look."""
        tokens, each = self._tokens, self._tokens.fixed_length or 1
        shape = len(encodings), -(-max(len(x.ids) for x in encodings) // each) * each
        padding = self._tokenizer.padding_id
        ids = np.full(shape, padding if padding < (self._vocabulary or np.inf) else 0)
        mask, types = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for row, encoding in enumerate(encodings):
            real = row, slice(len(encoding.ids))
            ids[real], mask[real], types[real] = encoding.ids, 1, encoding.types
        given = (tokens.ids, ids), (tokens.mask, mask), (tokens.types, types)
        feed = {spec.name: laid_out(array, spec) for spec, array in given if spec is not None}
        return tokens.completed(feed, first_position=self._first_position)
