"""The search, against a simulated model whose nodes' noises simply add up."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.plan import Border, Decision, FallbackGroup, Level, Precision, Reason
from lpconvert.search import greedy
from lpconvert.search.borders import Borders
from lpconvert.search.worth import Worth
from lpconvert.settings.effort import NORMAL


class Simulated:
    def __init__(self, nodes, allowed, error_factor=1.0, outlier_ratio=1.0):
        """Each node is a list of (noise, cost), from its lowest level to the one below fp32."""
        self.nodes = [[*options, (0.0, options[-1][1] + 1)] for options in nodes]
        self.groups = [
            FallbackGroup(str(i), tuple(Level({}, cost) for _, cost in x))
            for i, x in enumerate(self.nodes)
        ]
        self.allowed, self.risks, self.evaluations = allowed, (error_factor, outlier_ratio), 0

    def noise(self, levels):
        return sum(options[levels.get(i, 0)][0] for i, options in enumerate(self.nodes))

    def noises(self, trials):
        self.evaluations += len(trials)
        return [self.noise(levels) for levels in trials]

    def confirm(self, levels):
        (noise,) = self.noises([levels])
        holds = noise <= self.allowed
        return greedy.Outcome(holds, holds, noise / self.allowed, noise, *self.risks)

    def worth(self, levels):
        """Every node is an equal share of the model."""
        lowered = [levels.get(i, 0) < len(options) - 1 for i, options in enumerate(self.nodes)]
        return Worth(sum(lowered) / len(lowered), 0.0)

    def search(self, spare_cost=0.0):
        return greedy.search(self.groups, self, greedy.Thrift(spare_cost))


def test_a_budget_that_holds_costs_one_evaluation():
    model = Simulated([[(1, 0)]] * 5, allowed=10)
    assert model.search().promotions == () and model.evaluations == 1


def test_the_cheaper_of_two_cures_is_chosen():
    model = Simulated([[(5, 0), (0.1, 0.5)], [(5, 0), (0.1, 0.01)], [(1, 0)]], allowed=7)
    assert model.search().levels == {1: 1}


def test_a_level_that_does_not_help_is_passed():
    assert Simulated([[(9, 0), (9, 0.1)], [(1, 0)]], allowed=2).search().levels == {0: 2}


def test_cheap_steps_that_a_large_one_makes_needless_are_taken_back():
    model = Simulated([[(1, 0), (0, 0.001)], [(50, 0), (0, 0.5)], [(1, 0)]], allowed=5)
    assert model.search().levels == {1: 1}


def test_one_broken_node_among_thousands_is_found():
    nodes = [[(1e-6, 0)]] * 3000
    nodes[1234] = [(math.inf, 0)]
    assert Simulated(nodes, allowed=1).search().levels == {1234: 1}


def test_the_untouched_model_is_not_an_answer():
    found = Simulated([[(1, 0)], [(2, 0)]], allowed=0.5).search()
    assert found.promotions == () and not found.after.holds


@pytest.mark.parametrize(
    "risks", [{"error_factor": 2, "outlier_ratio": 3.5}, {"outlier_ratio": 7}, {"error_factor": 7}]
)
def test_an_uncertain_result_gets_a_margin_up_to_the_spare_cost(risks):
    def kept(spare_cost):
        nodes = [[(2.0**-i, 0), (0, 0.1)] for i in range(10)]
        return len(Simulated(nodes, allowed=1, **risks).search(spare_cost).levels)

    assert [kept(0.0), kept(0.15), kept(9.0)] == [1, 2, 4]


def test_a_budget_that_holds_only_within_a_standard_error_buys_no_costly_margin():
    def kept(cost):
        model = Simulated([[(5, 0), (0, cost)], [(4, 0), (0, 1)]], allowed=10, error_factor=2)
        return model.search(spare_cost=0.05).levels

    assert (kept(0.01), kept(0.2)) == ({0: 1}, {})


@given(
    st.lists(
        st.tuples(st.floats(1e-3, 1e3), st.floats(0, 1), st.floats(0.01, 1)),
        min_size=2,
        max_size=150,
    ),
    st.floats(0.01, 1),
)
def test_the_answer_holds_and_the_work_is_bounded(nodes, share):
    noises = [noise for noise, _, _ in nodes]
    allowed = max(share * sum(noises), 1.01 * max(noises))
    model = Simulated([[(noise, 0), (noise * left, cost)] for noise, left, cost in nodes], allowed)
    found = model.search()
    assert found.after.holds or found.refused.share < 0.05
    assert found.refused or model.noise(found.levels) <= allowed
    ranking_trials = 1 + NORMAL.ranking_trials + NORMAL.level_trials
    confirmations = 1 + 2 * (NORMAL.path_trials + NORMAL.pruning_trials)
    assert model.evaluations <= ranking_trials + confirmations


class Weighted(Simulated):
    """Each node is (noise, share of the model), and has fp32 as its only other level."""

    def __init__(self, nodes, allowed, larger_below=0.0, **risks):
        super().__init__([[(noise, 0)] for noise, _ in nodes], allowed, **risks)
        self.shares, self.larger_below = [share for _, share in nodes], larger_below
        self.groups = [FallbackGroup("", (Level({}, 0), Level({}, x))) for x in self.shares]

    def confirm(self, levels):
        outcome = super().confirm(levels)
        excess = outcome.excess * 1.06
        return outcome._replace(excess=excess, holds_with_margin=excess <= 1)

    def worth(self, levels):
        share = sum(x for i, x in enumerate(self.shares) if not levels.get(i))
        return Worth(share, share, share < self.larger_below)


def test_a_result_that_converts_next_to_nothing_is_refused():
    found = Weighted([(9, 0.98), (0.01, 0.02)], allowed=1).search()
    assert found.promotions == () and not found.after.holds and found.refused.share == 0.02
    assert Weighted([(9, 0.9), (0.01, 0.1)], allowed=1).search().levels == {0: 1}


def test_little_to_convert_is_not_held_against_the_search():
    assert Weighted([(9, 0.01), (0.01, 0.03)], allowed=1).search().levels == {0: 1}


@pytest.mark.parametrize("broken", [[], [(50, 0.01)]])
@pytest.mark.parametrize(("share", "larger_below"), [(0.97, 0), (0.7, 0), (0.3, 0.8)])
@pytest.mark.parametrize(
    ("noise", "risks"),
    [(0.98, {}), (0.8, {"error_factor": 2}), (0.8, {"error_factor": 2, "outlier_ratio": 9})],
)
def test_no_margin_undoes_the_conversion(broken, share, larger_below, noise, risks):
    model = Weighted([(noise, share), (1e-6, 0.99 - share), *broken], 1, larger_below, **risks)
    found = model.search(spare_cost=9.0)
    assert found.after.holds and 0 not in found.levels


def test_a_margin_that_costs_little_is_kept():
    assert Weighted([(0.98, 0.2), (1e-6, 0.8)], allowed=1).search().levels == {0: 1}


@pytest.mark.parametrize(("cost", "kept"), [(0.01, {0, 1}), (0.2, {0})])
def test_a_plan_cut_to_fit_the_samples_buys_a_margin_where_it_is_a_bargain(cost, kept):
    model = Weighted([(90, 0.01), (0.8, cost), (0.05, 0.01), (0.01, 0.7)], allowed=1)
    assert model.search(spare_cost=0.5).levels.keys() == kept


def test_noise_that_no_group_causes_is_credited_to_none():
    class OnTf32(Weighted):
        def noise(self, levels):
            return 5 + super().noise(levels)

    found = OnTf32([(0.01, 0.01)] * 20 + [(9, 0.3), (0.5, 0.5)], allowed=7).search()
    assert [(x.group, x.gain) for x in found.promotions] == [(20, pytest.approx(9))]


@pytest.mark.parametrize("excess", [None, math.inf])
@pytest.mark.parametrize("culprits", [{3}, {39}, {7, 8}, {0, 25}])
def test_a_limit_that_the_ranking_cannot_see_is_met_by_bisection(culprits, excess):
    class Labelled(Weighted):
        """Its labels, or its shape, change unless the culprits are all in fp32."""

        def confirm(self, levels):
            outcome = super().confirm(levels)
            if culprits <= levels.keys():
                return outcome
            return greedy.Outcome(False, False, excess or outcome.excess, excess or outcome.noise)

    nodes = [(0 if i in culprits else 1e-3 * (1 + i % 7), 1 / 40) for i in range(40)]
    assert Labelled(nodes, allowed=1).search().levels.keys() == culprits


def chained(noises, allowed, border):
    """Nodes in a row that starts in float, with this cost for each change of precision."""
    model = Simulated([[(noise, 0)] for noise in noises], allowed)
    borders = [Border(frozenset(map(str, (i - 1, i))), border) for i in range(len(noises))]
    forms = Decision(Precision.INT8, Reason.ALLOW, ""), Decision(Precision.FP32, Reason.BUDGET, "")
    model.groups = [
        FallbackGroup(
            str(i),
            tuple(Level({str(i): form}, cost) for cost, form in enumerate(forms)),
            tuple(borders[i : i + 2]),
        )
        for i in range(len(noises))
    ]
    return model


def test_raised_nodes_stay_together_where_changes_of_precision_cost():
    noises = [2, 2, 0, 3, 0, 3, 0, 0]
    assert set(chained(noises, 6.5, border=0).search().levels) == {3, 5}
    assert set(chained(noises, 6.5, border=1).search().levels) == {0, 1}


@given(st.lists(st.floats(0.01, 9), min_size=2, max_size=12), st.floats(0, 3))
def test_the_costs_of_steps_add_up_to_that_of_the_plan(noises, border):
    borders, levels, total = Borders(chained(noises, 1, border).groups), {}, 0.0
    for index in sorted(range(len(noises)), key=noises.__getitem__):
        total += borders.step_cost(levels, index, 1)
        levels[index] = 1
        row = [1, *(levels.get(i, 0) for i in range(len(noises)))]
        changes = sum(a != b for a, b in pairwise(row))
        assert total == pytest.approx(len(levels) + border * (changes - 1))
