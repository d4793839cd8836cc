"""Recognise a language model's logits: a row over its vocabulary for the token that comes next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.kv_cache import find_cache
from lpconvert.analysis.masks import is_signal
from lpconvert.errors import RunError
from lpconvert.evaluate.session import open_faithfully
from lpconvert.graph.edit import remove_unused
from lpconvert.graph.flow import Flow
from lpconvert.graph.op_traits import PRODUCTS, RECURRENT, SHAPE_READERS
from lpconvert.graph.walk import is_op, name_of, op_name
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Feed, Samples
from lpconvert.samples.input_roles import input_roles
from lpconvert.samples.inputs import inputs_of
from lpconvert.samples.token_inputs import TokenInputs, find_token_inputs

# An output layer may be padded to a round size, or lack the rows of a few special tokens.
_VOCABULARY_SLACK = 0.05
# Masked attention gives later tokens a weight of exactly 0, so this only allows for rounding.
_LARGEST_LEAK = 1e-5
_MAX_SAMPLES_TRIED = 8
_PICKS = ("Gather", "GatherElements", "GatherND", "Slice")


@dataclass(frozen=True)
class NextToken:
    output: str
    tokens: TokenInputs
    is_normalised: bool = False
    """The logits are logarithms of probabilities, so an offset is an error too."""

    def by_batch(self, array: np.ndarray) -> np.ndarray:
        """An array that is laid out like the tokens, with the axes [batch, length, ...]."""
        if len(self.tokens.ids.dims or ()) == 1:
            return array[None]
        return np.moveaxis(array, self.tokens.ids.batch_axis, 0)

    def ids(self, feed: Feed) -> np.ndarray | None:
        """None where the model takes embeddings."""
        ids = feed[self.tokens.ids.name]
        return self.by_batch(ids) if ids.dtype.kind in "iu" else None

    def shape(self, feed: Feed) -> tuple[int, int]:
        return self.tokens.rows_and_length(feed[self.tokens.ids.name].shape)

    def real(self, feed: Feed, mask: str | None) -> np.ndarray:
        """Which of a call's tokens are not padding. A mask may cover the cache's tokens too."""
        rows, length = shape = self.shape(feed)
        real = np.ones(shape, bool)
        own = self.tokens.mask
        # A mask of floats may be one that is added to the scores, where zero marks a real token.
        if own is not None and np.min(feed.get(own.name, 0), initial=0) < 0:
            own = None
        for name in filter(None, [mask, own.name if own else None]):
            if np.ndim(feed.get(name, 0)) == len(self.tokens.ids.dims or shape[:2]):
                given = self.by_batch(feed[name])
                if given.ndim == 2 and len(given) == rows and given.shape[1] >= length:
                    real &= given[:, given.shape[1] - length :] != 0
        return real

    def rows(self, logits: np.ndarray, feed: Feed) -> np.ndarray | None:
        """As [batch, positions, vocabulary], for all positions or the last few; else None."""
        batch, length = self.shape(feed)
        if logits.ndim == 3 and len(self.tokens.ids.dims or ()) != 1:
            logits = self.by_batch(logits)
        elif logits.ndim == 2 and len(logits) == batch * length and self.tokens.axis == 0:
            logits = logits.reshape(length, batch, logits.shape[-1]).swapaxes(0, 1)
        elif logits.ndim in (1, 2) and logits.size and logits[..., 0].size % max(batch, 1) == 0:
            logits = logits.reshape(batch, -1, logits.shape[-1])
        fits = logits.ndim == 3 and len(logits) == batch and 0 < logits.shape[1] <= length
        return logits if fits and logits.size else None


def find_next_token(
    model: ir.Model, runtime: Runtime, original: Session, samples: Samples
) -> NextToken | None:
    """The first output that scores the vocabulary of a token input, and sees no later token."""
    has_memory = bool(samples.state) or find_cache(model) is not None
    for tokens, vocabulary in _token_inputs(model, has_memory=has_memory):
        starts = (samples[stream[0]] for stream in samples.streams[:_MAX_SAMPLES_TRIED])
        blank = NextToken("", tokens)
        feed = max(starts, key=lambda x: min(blank.real(x, None).sum(1).max(initial=0), 3))
        try:
            outputs = original.run(feed)
            for value in model.graph.outputs:
                found, logits = NextToken(name_of(value), tokens), outputs[name_of(value)]
                if not _scores_vocabulary(logits, vocabulary) or _is_hidden_state(model, value):
                    continue
                if (rows := found.rows(logits, feed)) is None:
                    continue
                if has_memory or _is_causal(model, runtime, original, found, feed, rows):
                    with np.errstate(all="ignore"):
                        sums = np.exp(rows[:, -1], dtype=np.float64).sum(-1)
                    return NextToken(found.output, tokens, np.allclose(sums, 1, atol=5e-3))
        except RunError:  # a sample that does not run is reported where it is used
            continue
    return None


def _token_inputs(model: ir.Model, *, has_memory: bool) -> Iterator[tuple[TokenInputs, int | None]]:
    """Each input that may hold the tokens, and the rows of the table that it indexes."""
    tables = {name_of(x): role.limit for x, role in input_roles(model).items() if role.limit}
    cache = find_cache(model)
    inputs = [x for x in inputs_of(model) if not (cache and x.name in cache.names)]
    inputs = [x for x in inputs if "encoder" not in x.name]
    if any(x.name.startswith("decoder_") for x in inputs):  # the others are then an encoder's
        inputs = [x for x in inputs if x.name.startswith("decoder_")]
    if (named := find_token_inputs(inputs)) and (has_memory or named.ids.name in tables):
        yield named, tables.get(named.ids.name)
        return
    for spec in inputs:
        if spec.name in tables and len(spec.dims or ()) in (1, 2) and not spec.is_optional:
            yield TokenInputs(spec, None, (), None), tables[spec.name]


def _scores_vocabulary(output: object, vocabulary: int | None) -> bool:
    """Probabilities do not count: they are judged as any classifier's are."""
    if not (isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size):
        return False
    if output.ndim == 0 or output.shape[-1] < 2 or 0 <= output.min() <= output.max() <= 1:
        return False
    return not vocabulary or abs(output.shape[-1] - vocabulary) <= _VOCABULARY_SLACK * vocabulary


def _is_hidden_state(model: ir.Model, output: ir.Value) -> bool:
    """Whether a norm, a state or the embeddings reach it with no output layer in between."""

    def passes(node: ir.Node) -> bool:
        return not (is_op(node, *PRODUCTS, *SHAPE_READERS) or "MatMul" in op_name(node))

    def is_float(value: ir.Value) -> bool:
        return not is_constant(value) and (value.dtype is None or value.dtype.is_floating_point())

    for value in Flow(model.graph).upstream([output], passes, is_float):
        if (node := value.producer()) is None:
            if value in model.graph.inputs:
                return True
        elif (
            "Norm" in node.op_type
            or is_op(node, "ReduceMean", *RECURRENT)
            or (node.op_type.startswith("Gather") and is_constant(node.inputs[0]))
        ):
            return True
    return False


def _is_causal(
    model: ir.Model,
    runtime: Runtime,
    session: Session,
    found: NextToken,
    feed: Feed,
    rows: np.ndarray,
) -> bool:
    """A text's last token must change its own row alone, and the token before it that row too."""
    ids, real = found.ids(feed), found.real(feed, None)
    if ids is None or real.sum(1).max() < 2:
        return False
    name, before = found.output, rows
    if rows.shape[1] < ids.shape[1]:  # look at the value from which the last rows were picked
        model = model.clone()
        if (source := _before_pick([x for x in model.graph.outputs if x.name == name])) is None:
            return False
        model.graph.outputs[:] = [source]
        remove_unused(model)
        session, name = open_faithfully(model, runtime), name_of(source)
        whole = found.rows(session.run(feed)[name], feed)
        if whole is None or whole.shape[1] < ids.shape[1]:
            return False
        before = whole
    text = int(real.sum(1).argmax())
    *earlier, last = np.flatnonzero(real[text]).tolist()

    def changes(at: int) -> np.ndarray:
        """In each row, when this token is another."""
        changed = feed | {found.tokens.ids.name: feed[found.tokens.ids.name].copy()}
        found.by_batch(changed[found.tokens.ids.name])[text, at] = abs(int(ids[text, at]) - 1)
        after = found.rows(session.run(changed)[name], changed)
        if after is None or after.shape != before.shape:
            return np.zeros(before.shape[1])
        with np.errstate(all="ignore"):
            return np.where(is_signal(before[text]), np.abs(after[text] - before[text]), 0).max(-1)

    by_last = changes(last)
    rounding = _LARGEST_LEAK * by_last[last]
    return bool(by_last[earlier].max() < rounding < changes(earlier[-1])[last])


def _before_pick(values: Sequence[ir.Value]) -> ir.Value | None:
    """Back along a chain of nodes, to the data of the first that picks positions."""
    while len(values) == 1 and (node := values[0].producer()) and "Reduce" not in node.op_type:
        computed = (x for x in node.inputs if x is not None and not is_constant(x))
        values = [x for x in computed if x.dtype is not None and x.dtype.is_floating_point()]
        if is_op(node, *_PICKS):
            return next(iter(values), None)
    return None
