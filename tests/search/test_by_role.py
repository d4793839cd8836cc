"""The search over many matrices that know their own noise, against a simulated model."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.plan import FallbackGroup, Level
from lpconvert.search import by_role, greedy
from lpconvert.search.worth import Worth

SEEDS = st.integers(0, 999)


class Simulated:
    """Each matrix goes from 4 bits to 8 and to float. Its role says how much it is amplified."""

    def __init__(self, seed, depth=30, roles=7, share=0.5):
        rng = np.random.default_rng(seed)
        sizes, gains = rng.integers(1, 9, roles), rng.lognormal(0, 1.5, roles)
        total, self.groups, self.gains = depth * sizes.sum(), [], np.tile(gains, depth)
        for index, own in enumerate(rng.lognormal(0, 0.5, depth * roles)):
            size = sizes[index % roles]
            steps = (0, own), (size, own / 200), (6 * size, 0)
            levels = tuple(Level({}, added / total, added, noise) for added, noise in steps)
            self.groups.append(FallbackGroup(str(index), levels, role=("role", index % roles)))
        self.allowed, self.trials, self.confirmations = share * self.noise({}), 0, 0

    def chosen(self, levels):
        return [x.levels[levels.get(index, 0)] for index, x in enumerate(self.groups)]

    def noise(self, levels):
        return float(self.gains @ [x.weight_noise for x in self.chosen(levels)])

    def added_bytes(self, levels):
        return sum(x.added_bytes for x in self.chosen(levels))

    def noises(self, trials):
        self.trials += len(trials)
        return [self.noise(levels) for levels in trials]

    def confirm(self, levels):
        self.confirmations += 1
        excess = self.noise(levels) / self.allowed
        return greedy.Outcome(excess <= 1, excess <= 1, excess, self.noise(levels))

    def worth(self, levels):
        return Worth(1.0, 1.0)

    def search(self, room=math.inf):
        return greedy.search(self.groups, self, greedy.Thrift(resolution=0.03, room=room))


@given(SEEDS, st.integers(1, 40), st.integers(1, 7))
def test_few_trials_give_every_level_of_every_matrix(seed, depth, roles):
    model = Simulated(seed, depth, roles)
    raised = dict.fromkeys(range(len(model.groups)), 2)

    def alone(spans):
        return model.noises([raised | dict.fromkeys(span, 0) for span in spans])

    known = by_role.level_noises(model.groups, alone, 40)
    assert model.trials <= 40
    for noises, gain, group in zip(known, model.gains, model.groups, strict=True):
        assert [*noises.values()] == pytest.approx([gain * x.weight_noise for x in group.levels])


@given(SEEDS, st.floats(0.1, 0.95))
def test_the_budget_is_met_in_eight_bits_with_few_whole_runs(seed, share):
    model = Simulated(seed, share=share)
    found = model.search()
    assert found.after.holds and set(found.levels.values()) == {1}
    assert model.confirmations <= 10


def test_float_comes_once_eight_bits_are_not_enough():
    found = Simulated(0, share=0.002).search()
    assert found.after.holds and 2 in found.levels.values()


@given(SEEDS, st.floats(0, 2))
def test_no_plan_adds_more_than_there_is_room_for(seed, share):
    model = Simulated(seed)
    room = share * model.added_bytes(model.search().levels)
    found = model.search(room)
    assert model.added_bytes(found.levels) <= room
    assert found.after.holds or (share < 1 and not found.promotions)
