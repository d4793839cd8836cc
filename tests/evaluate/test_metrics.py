import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.errors import ConfigError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import Measurement
from lpconvert.evaluate.metrics import ErrorAccumulator
from lpconvert.plan import Precision
from lpconvert.settings.options import Settings
from tests.helpers import sqnr_db


def metered(*pairs, mask=None, **options):
    accumulator = ErrorAccumulator("y", **options)
    for want, got in pairs:
        accumulator.add(want, got, mask, 0.0)
    return accumulator


def failures(accumulator, **settings):
    budget = Budget.from_options(Settings(**settings), Precision.FP16)
    return [
        check.limit_name
        for check in budget.checks(Measurement((accumulator,), 1))
        if not check.passed
    ]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@given(st.integers(0, 999), st.integers(1, 5))
def test_metrics_pool_over_samples(seed, count):
    want, error = np.random.default_rng(seed).normal(size=(2, count, 7))
    got = want + 0.1 * error
    result = metered(*zip(want, got, strict=True), class_axis=-1).result()
    assert result.sqnr_db == pytest.approx(sqnr_db(want, got))
    assert result.cosine == pytest.approx(
        np.vdot(want, got) / np.linalg.norm(want) / np.linalg.norm(got)
    )
    assert result.max_abs_error == pytest.approx(np.abs(want - got).max())
    assert result.top1_agreement == np.mean(want.argmax(-1) == got.argmax(-1))


def test_exact_is_150_db_and_noise_on_silence_has_no_figure():
    ones, zeros = np.ones(3), np.zeros(3)
    assert metered((ones, ones)).result().sqnr_db == metered((zeros, zeros)).result().sqnr_db == 150
    assert metered((zeros, ones)).result().sqnr_db is None
    assert failures(metered((zeros, ones))) == ["min_sqnr"]


def test_only_new_non_finite_values_fail_and_they_fail_any_budget():
    had = np.array([1, np.nan, -np.inf])
    assert failures(metered((had, had))) == []
    assert "finite" in failures(metered((np.ones(3), had), tolerance=(1e9, 0)), atol=1e9)


def test_a_changed_shape_fails():
    accumulator = metered((np.ones(3), np.ones(4)))
    assert "shape" in failures(accumulator) and accumulator.noise_ratio == math.inf


def test_integers_are_reported_by_their_share_of_equal_values():
    accumulator = metered((np.arange(4), np.array([0, 1, 2, 9])))
    assert (accumulator.result().equal_share, accumulator.result().sqnr_db) == (0.75, None)
    assert failures(accumulator) == ["min_equal"] and failures(accumulator, min_top1=0.7) == []
    assert failures(accumulator, min_top1=0.8) == ["min_top1"]
    with pytest.raises(ConfigError, match="--min-sqnr applies to none"):
        Budget.from_options(Settings(min_sqnr=9), Precision.FP16).require_measurable(
            Measurement((metered((np.arange(4), np.arange(4))),), 1)
        )


def test_a_mask_leaves_padding_out_and_maps_are_compared_by_value():
    want, got = np.ones((1, 2, 3)), np.array([[[1.0] * 3, [9.0] * 3]])
    assert metered((want, got), mask=np.array([[1, 0]])).result().sqnr_db == 150
    assert metered(
        ([{"a": 1.0, "b": 0.0}], [{"b": 0.1, "a": 1.0}])
    ).result().sqnr_db == pytest.approx(20)


def test_confident_probabilities_do_not_hide_an_error_in_their_logits():
    logits = np.array([[12.0, 0.0]])
    accumulator = metered((softmax(logits), softmax(logits + np.array([0.5, 0]))))
    tie_error = 2 * (softmax(np.array([0.5, 0]))[0] - 0.5) ** 2
    assert accumulator.noise_ratio < 1e-10
    assert accumulator.cautious_noise_ratio == pytest.approx(tie_error, rel=0.1)


def test_one_dominant_sample_makes_a_model_fragile():
    even = [(np.ones(2), np.full(2, 1.01))] * 31
    assert metered(*even).outlier_ratio == 1
    assert metered(*even, (np.ones(2), np.full(2, 2.0))).outlier_ratio == pytest.approx(
        32, rel=0.01
    )


def test_samples_are_ranked_by_their_share_of_the_noise_and_broken_ones_first():
    one = np.ones(2)
    pairs = [(one, one + 0.1), (one / 100, one / 20), (one, one * np.inf), (one, one + 0.3)]
    assert Measurement((metered(*pairs),), 4).noisiest_samples() == [2, 3, 0, 1]


def test_two_samples_that_agree_still_leave_doubt():
    assert metered(*[(np.ones(2), np.full(2, 1.1))] * 2).relative_standard_error == 0.5
