"""KL divergence, top-1 agreement and perplexity, against their formulas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.divergence import NextTokenErrors
from lpconvert.evaluate.measure import Measurement
from lpconvert.evaluate.outputs.next_token import NextToken
from lpconvert.plan import Precision
from lpconvert.samples.inputs import inputs_of
from lpconvert.samples.run import SampleResult
from lpconvert.samples.token_inputs import find_token_inputs
from lpconvert.settings.options import BudgetOptions
from tests.decoders import decoder, loaded

KIND = NextToken("logits", find_token_inputs(inputs_of(loaded(decoder(cache=False, layers=1)))))


def measured(want, got, ids=None, mask=None, ends=None):
    """One passage, in calls that end after these many tokens."""
    ids = np.zeros(want.shape[:2], int) if ids is None else ids
    mask, ends = np.ones_like(ids) if mask is None else mask, ends or [ids.shape[1]]
    errors = NextTokenErrors("logits", -1, None, True, kind=KIND)
    for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        feed = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        step = SampleResult(number, number / len(ends), feed, {"logits": want[:, start:end]})
        errors.add_call(step, got[:, start:end], None)
    return errors


def missed(errors, **limits):
    budget = Budget.from_options(BudgetOptions(**limits), Precision.INT4)
    return {x.limit_name for x in budget.checks(Measurement((errors,), 1)) if not x.passed}


def logits(length=8, vocabulary=32, rows=1, seed=0):
    return np.random.default_rng(seed).normal(0, 3, (rows, length, vocabulary)).astype(np.float32)


def log_softmax(x):
    x = x.astype(np.float64)
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


@given(
    seed=st.integers(0, 1000),
    lengths=st.lists(st.integers(2, 9), min_size=1, max_size=3),
    vocabulary=st.sampled_from([2, 50, 20_000]),
    noise=st.sampled_from([0, 0.01, 1, 10]),
    offset=st.sampled_from([0, -100, 3000]),
    steps=st.integers(0, 8),
    pads_left=st.booleans(),
)
def test_the_figures_follow_their_formulas_however_a_text_is_cut_into_calls(
    seed, lengths, vocabulary, noise, offset, steps, pads_left
):
    rng, length = np.random.default_rng(seed), max(lengths)
    want = logits(length, vocabulary, len(lengths), seed) + offset
    got = (want + rng.normal(0, noise, want.shape) - offset / 2).astype(np.float32)
    ids = rng.integers(0, vocabulary, want.shape[:2])
    real = (np.arange(length) < np.array(lengths)[:, None])[:, :: -1 if pads_left else 1]
    prompt = max(length - steps, 1)
    result = measured(want, got, ids, real.astype(int), range(prompt, length + 1)).result()

    before, after = log_softmax(want), log_softmax(got)
    kl = (np.exp(before) * (before - after)).sum(-1)
    assert result.tokens == sum(lengths)
    assert result.kl == pytest.approx(kl[real].mean(), rel=1e-3, abs=1e-5)
    if prompt < length:
        in_steps = kl[:, prompt:][real[:, prompt:]].mean()
        assert result.step_kl == pytest.approx(in_steps, rel=1e-3, abs=1e-5)
    assert result.top1_agreement == (want.argmax(-1) == got.argmax(-1))[real].mean()
    for found, rows in (result.original_perplexity, before), (result.perplexity, after):
        true = np.take_along_axis(rows[:, :-1], ids[:, 1:, None], -1)[real[:, :-1] & real[:, 1:]]
        assert found == pytest.approx(math.exp(-true.mean()), rel=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [(0, 0, 3), (0, 7, 3), (0, 7), (0,)])
def test_a_logit_that_is_not_finite_fails_any_budget(value, where):
    got = (want := logits()).copy()
    got[where] = value
    errors = measured(want, got, ends=[6, 7, 8])
    assert "finite" in missed(errors, max_kl=1e9) & missed(errors, min_top1=0.0)
    assert errors.result().kl is None


@pytest.mark.parametrize("spoil", [lambda x: x * 1e30, lambda x: x + 1e30, lambda x: x * 0])
def test_huge_or_flat_logits_fail(spoil):
    assert "max_kl" in missed(measured(logits(), spoil(logits())))


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
def test_a_token_that_the_original_rules_out_must_stay_out(fill):
    unmasked = (want := logits()).copy()
    want[..., 5] = fill
    assert measured(want, want).kl == 0 and not missed(measured(want, want))
    assert "mask" in missed(measured(want, unmasked), max_kl=1e9)


def test_logits_of_another_shape_fail():
    assert "shape" in missed(measured(logits(), logits()[..., :-1]))


@pytest.mark.parametrize("limits", [{}, {"max_kl": 0.1}, {"min_top1": 0.9}, {"min_sqnr": 15}])
def test_long_prompts_do_not_hide_wrong_steps(limits):
    got = (want := logits(500)).copy()
    got[:, -4:] = logits(4, seed=1)
    assert missed(measured(want, got, ends=range(496, 501)), **limits) == {"step_kl"}


@given(seed=st.integers(0, 10_000), noise=st.floats(0.01, 2))
def test_steps_as_noisy_as_their_prompt_are_no_fault(seed, noise):
    got = (want := logits(100, seed=seed)) + logits(100, seed=seed + 1) * np.float32(noise / 3)
    assert not missed(measured(want, got, ends=range(96, 101)), min_top1=0.0)
