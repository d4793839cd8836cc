"""What two language models write after the same prompts, each taking its likeliest token."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lpconvert.errors import RunError, SampleError
from lpconvert.evaluate.outputs.next_token import NextToken
from lpconvert.results import Continuation
from lpconvert.runtime import Session
from lpconvert.samples import Feed, Samples
from lpconvert.samples.decoder import Calls

_PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 3, 12, 24
_MAX_SAMPLES_TRIED = 16


@dataclass(frozen=True)
class _Prompt:
    """The start of one text of a sample.

    New tokens take the places of the text's own, so that its mask and positions still hold.
    """

    kind: NextToken
    sample: int
    feed: Feed
    calls: Calls | None
    """None for a model without a cache, which reads the whole text for each token."""
    row: int
    given: range
    new: range


def continuations(
    original: Session, converted: Session, samples: Samples, kind: NextToken
) -> Iterator[Continuation]:
    """Raises SampleError where only the original runs."""

    def shown(ids: np.ndarray) -> str:
        if samples.tokenizer is None:
            return " ".join(map(str, ids))
        return str(samples.tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    for prompt in _prompts(samples, kind):
        try:
            before = _continued(original, prompt)
        except RunError:  # such as one with an input that must be as long as the whole text
            return
        try:
            after = _continued(converted, prompt)
        except RunError as error:
            raise SampleError(f"the start of {samples.label(prompt.sample)}: {error}") from error
        given, new = prompt.given, prompt.new
        same = int(np.cumprod(before[new] == after[new]).sum())
        texts = map(shown, (before[given], before[new], after[new]))
        yield Continuation(next(texts), next(texts), next(texts), len(new), same)


def _prompts(samples: Samples, kind: NextToken) -> list[_Prompt]:
    """Those with the most room after them. Without a cache each token is costly, so only one."""
    found = (_prompt(samples, x[0], kind) for x in samples.streams[:_MAX_SAMPLES_TRIED])
    ranked = sorted(filter(None, found), key=lambda x: -len(x.new))
    return ranked[: _PROMPTS if samples.state else 1]


def _prompt(samples: Samples, index: int, kind: NextToken) -> _Prompt | None:
    """None unless the model can be given one more token id."""
    calls = samples.calls(index) if samples.are_passages and samples.state else None
    each = calls.decoder.tokens_in_a_call if calls else kind.tokens.fixed_length
    if each not in (None, 1) or (samples.state and not calls):
        return None
    feed = calls.passage if calls else samples[index]
    real = kind.real(feed, None)
    if kind.ids(feed) is None or real.sum(1).max(initial=0) < 2:
        return None
    places = np.flatnonzero(real[row := int(real.sum(1).argmax())])
    given = range(places[0], places[0] + min(_PROMPT_TOKENS, len(places) // 2))
    new = range(given.stop, min(given.stop + _NEW_TOKENS, places[-1] + 1))
    if calls is not None:
        calls = calls.ending_at(range(each or new.start, new.stop))
    return _Prompt(kind, index, feed, calls, row, given, new)


def _continued(session: Session, prompt: _Prompt) -> np.ndarray:
    """The ids of the prompt's text, with the model's own in the new places."""
    kind, calls, tokens = prompt.kind, prompt.calls, prompt.kind.tokens
    ids = prompt.feed[tokens.ids.name].copy()
    text, start, cache = kind.by_batch(ids)[prompt.row], 0, Feed()
    for number, end in enumerate(calls.ends if calls else prompt.new):
        feed = calls.feed(number) | cache if calls else _first_tokens(prompt, end)
        feed[tokens.ids.name] = ids.take(range(start, end), tokens.axis)
        outputs = session.run(feed)
        if (rows := kind.rows(outputs[kind.output], feed)) is None:
            raise RunError(f"{kind.output} has the shape {outputs[kind.output].shape}.")
        if end in prompt.new:
            text[end] = rows[prompt.row, -1].argmax()
            if not np.isfinite(rows[prompt.row, -1, text[end]]):
                raise RunError(f"{kind.output} is not finite after {end} tokens.")
        if calls:
            start, cache = end, calls.decoder.carried(feed, outputs)
    return np.asarray(text)


def _first_tokens(prompt: _Prompt, count: int) -> Feed:
    feed, tokens = prompt.feed, prompt.kind.tokens
    names = (x.name for x in tokens.derived if x.name in feed)
    alike = (x for x in names if feed[x].shape == feed[tokens.ids.name].shape)
    return feed | {x: feed[x].take(range(count), tokens.axis) for x in alike}
