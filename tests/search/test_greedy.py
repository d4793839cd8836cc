"""The search, against a simulated model whose nodes' noises simply add up."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.plan import FallbackGroup, Level
from lpconvert.search import greedy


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

    def search(self, spare_cost=0.0):
        return greedy.search(self.groups, self, spare_cost)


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
    assert found.after.holds and model.noise(found.levels) <= allowed
    assert (
        model.evaluations
        <= 1 + greedy.MAX_RANKING_TRIALS + greedy.MAX_LEVEL_TRIALS + greedy.MAX_CONFIRMATIONS
    )
