"""Token ids for a sample that holds only an encoder's output: what the original writes for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from lpconvert.errors import RunError, SampleError
from lpconvert.graph.walk import name_of
from lpconvert.runtime import Session
from lpconvert.samples.decoder import Decoder
from lpconvert.samples.inputs import Feed
from lpconvert.samples.stored import reading
from lpconvert.samples.token_inputs import laid_out
from lpconvert.samples.tokenizer import file_beside

_MOST_TOKENS = 32
_LOGITS, _START, _END = "logits", "decoder_start_token_id", "eos_token_id"


def generation_file(model: Path | None) -> Path | None:
    return file_beside(model, "generation_config.json") or file_beside(model, "config.json")


def can_write(model: ir.Model, decoder: Decoder) -> bool:
    takes_ids = decoder.tokens.ids.dtype.kind in "iu" and decoder.tokens_in_a_call in (None, 1)
    has_logits = _LOGITS in map(name_of, model.graph.outputs)
    return takes_ids and has_logits and bool(decoder.cache.of_encoder)


@dataclass(frozen=True)
class GreedyWriter:
    decoder: Decoder
    config: Path | None
    original: Callable[[], Session]

    def completed(self, sample: Feed, label: str) -> Feed:
        """With ids from the start token to the end token, if it has none."""
        decoder, tokens = self.decoder, self.decoder.tokens
        if tokens.ids.name in sample:
            return sample
        first, last = self._start_and_ends(label)
        own = (*tokens.derived, *decoder.own_past)
        if given := [x.name for x in own if x.name in sample]:
            raise SampleError(f"{label} holds '{given[0]}', but not '{tokens.ids.name}'.")
        batched = (x for x in decoder.inputs if "encoder" in x.name and x.name in sample)
        rows = next((sample[x.name].shape[x.batch_axis] for x in batched), 1)
        text = np.full((rows, _MOST_TOKENS), first, tokens.ids.dtype)
        calls = decoder.calls(sample | {tokens.ids.name: laid_out(text, tokens.ids)}, label)
        calls, cache = calls.ending_at(range(1, _MOST_TOKENS)), Feed()
        for at, end in enumerate(calls.ends):
            feed = calls.feed(at) | cache | {tokens.ids.name: laid_out(text[:, at:end], tokens.ids)}
            try:
                outputs = self.original().run(feed)
            except RunError as error:
                raise SampleError(f"{label}: {error}") from error
            text[:, end] = outputs[_LOGITS].reshape(rows, -1).argmax(1)
            if np.isin(text[:, 1 : end + 1], last).any(1).all():
                break
            cache = decoder.carried(feed, outputs)
        return sample | {tokens.ids.name: laid_out(text[:, : end + 1], tokens.ids)}

    def _start_and_ends(self, label: str) -> tuple[int, list[int]]:
        if self.config is not None:
            with reading(self.config):
                saved = json.loads(self.config.read_bytes())
            if isinstance(saved, dict) and isinstance(saved.get(_START), int):
                return saved[_START], np.ravel(saved.get(_END, [])).tolist()
        raise SampleError(
            f"{label} has no array for the input '{self.decoder.tokens.ids.name}'. Add one, or "
            f"put a generation_config.json with a {_START} beside the model."
        )
