"""Find the cheapest set of nodes to keep in a higher precision so that a budget holds.

The ranking predicts which promotions are worth most. The search confirms on the whole model how
many are needed, takes back those that were not, and adds a safety margin where that is cheap.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.plan import FallbackGroup
from lpconvert.search.borders import Borders, Levels
from lpconvert.search.ranking import Promotion, rank
from lpconvert.search.worth import Worth
from lpconvert.settings.effort import NORMAL, Effort

# A plan that was cut to fit the samples does worse on others: by 2.5 dB on basic-pitch. So it buys
# up to 6 dB more, if it can get 1 dB or more at a price of 30 dB for the whole spare cost.
_AMPLE_EXCESS, _LEAST_BARGAIN, _BARGAIN_DB = 0.25, 1.26, 30.0

_Promotions = tuple[Promotion, ...]


@dataclass(frozen=True)
class Thrift:
    """What the search may spend, in the units of `Level.cost`."""

    spare_cost: float = 0.0
    """The most beyond need, against what new data may bring."""
    resolution: float = 0.0
    """No trial is run to save less than this."""
    room: float = math.inf
    """The bytes that may be added to the first plan."""
    effort: Effort = NORMAL


class Outcome(NamedTuple):
    """A whole model's result."""

    holds: bool
    holds_with_margin: bool
    excess: float
    """Noise as a multiple of what the budget allows; 0 where the budget cannot be put that way."""
    noise: float
    error_factor: float = 1.0
    """How many times larger `excess` is with one standard error added."""
    outlier_ratio: float = 1.0
    """Where one sample holds much of the noise, its multiple of the mean."""
    kl: float | None = None
    """Where the budget is one on KL divergence. The ranking's noises are then divergences too."""

    @property
    def sqnr_db(self) -> float | None:
        return sqnr_db(1.0, self.noise) if math.isfinite(self.noise) else None

    @property
    def figure(self) -> str:
        """For the end of a sentence."""
        if self.kl is not None:
            return f", at a KL divergence of {self.kl:.3g}"
        return "" if self.sqnr_db is None else f", at {self.sqnr_db:.1f} dB"

    def meets(self, with_margin: bool) -> bool:
        return self.holds_with_margin if with_margin else self.holds


class Trials(Protocol):
    def noises(self, trials: Sequence[Levels]) -> list[float]:
        """The noise-to-signal ratio at the outputs, measured quickly."""

    def confirm(self, levels: Levels) -> Outcome: ...

    def worth(self, levels: Levels) -> Worth: ...


@dataclass(frozen=True)
class Found:
    promotions: _Promotions
    """In the order taken. Empty if the budget held at once, or if no plan worth having meets it."""
    before: Outcome
    after: Outcome
    refused: Worth | None = None
    """What the best plan that meets the budget converts, if that is too little."""

    @property
    def levels(self) -> Levels:
        return _levels(self.promotions)


def search(groups: Sequence[FallbackGroup], trials: Trials, thrift: Thrift) -> Found:
    before = trials.confirm({})
    if (before.holds_with_margin and before.excess * before.error_factor <= 1) or not groups:
        return Found((), before, before)
    ranked = rank(groups, trials.noises, thrift.effort, thrift.room)
    path = _Path(*ranked, Borders(groups), trials, before, thrift)
    first, found = path.worth(()), path.cheapest(with_margin=True)
    if found is None:
        found = path.cheapest(with_margin=False)
    elif (worth := path.worth(found.promotions)).undoes(first):
        bare = path.cheapest(with_margin=False)
        if bare is not None and worth.undoes(path.worth(bare.promotions)):
            found = bare
    if found is None:
        return Found((), before, before)
    if found.promotions and (worth := path.worth(found.promotions)).is_negligible(first):
        return Found((), before, before, worth)
    return path.with_safety_margin(found)


def _cost(promotions: Sequence[Promotion]) -> float:
    return sum(promotion.cost for promotion in promotions)


def _levels(promotions: Sequence[Promotion]) -> dict[int, int]:
    return {promotion.group: promotion.level for promotion in promotions}


def _without(promotions: _Promotions, dropped: Sequence[Promotion]) -> _Promotions:
    return tuple(promotion for promotion in promotions if promotion not in dropped)


class _Path:
    """The models that result from taking the first n promotions, confirmed as they are needed."""

    def __init__(
        self,
        promotions: Iterator[Promotion],
        noise: float,
        borders: Borders,
        trials: Trials,
        start: Outcome,
        thrift: Thrift,
    ) -> None:
        self._borders, self._thrift = borders, thrift
        self._source, self._trials, self._start = promotions, trials, start
        self._promotions: list[Promotion] = []
        self._predicted = [noise]
        self._outcomes = {0: start}
        self._confirmed: dict[frozenset[tuple[int, int]], Outcome] = {frozenset(): start}
        self._worths: dict[_Promotions, Worth] = {}

    def worth(self, promotions: _Promotions) -> Worth:
        if promotions not in self._worths:
            self._worths[promotions] = self._trials.worth(_levels(promotions))
        return self._worths[promotions]

    def cheapest(self, *, with_margin: bool) -> Found | None:
        length = self._shortest(with_margin)
        if length is None:
            return None
        promotions = self._pruned(tuple(self._promotions[:length]), with_margin)
        return Found(promotions, self._start, self._confirm(promotions))

    def with_safety_margin(self, needed: Found) -> Found:
        """Go on, while it is cheap, until the budget would hold on less kind samples too.

        The promotions so far cure the outliers that were seen. New data will bring others.
        """
        found, promotions, outcome = needed, needed.promotions, needed.after
        limit = _cost(promotions) + self._thrift.spare_cost
        for _ in range(self._thrift.effort.margin_steps):
            risk = outcome.excess * outcome.error_factor * self._start.outlier_ratio
            longer = self._lengthened(promotions, self._remaining(promotions) / max(risk, 1), limit)
            if longer == promotions and promotions and outcome.excess > _AMPLE_EXCESS:
                longer = self._with_bargains(promotions, outcome.excess, limit)
            if longer == promotions:
                break
            worth = self.worth(longer)
            if worth.undoes(self.worth(needed.promotions)) or worth.is_negligible(self.worth(())):
                limit = (_cost(promotions) + _cost(longer)) / 2
                continue
            promotions, outcome = longer, self._confirm(longer)
            if outcome.holds and outcome.excess < found.after.excess:
                found = Found(promotions, self._start, outcome)
        return found

    def _shortest(self, with_margin: bool) -> int | None:
        """How many promotions meet the budget. It starts from what has been confirmed already."""
        outcomes = self._outcomes
        holding = min((n for n, x in outcomes.items() if x.meets(with_margin)), default=None)
        failing = max((n for n in outcomes if holding is None or n < holding), default=0)
        for step in range(self._thrift.effort.path_trials):
            if holding is None:
                length = self._guess(failing, step)
            elif self._is_trifle(self._promotions[failing:holding]):
                break
            else:
                length = self._between(failing, holding, with_margin)
            if length in (failing, holding):
                break
            outcomes[length] = self._confirm(self._promotions[:length])
            if outcomes[length].meets(with_margin):
                holding = length
            else:
                failing = length
        return holding

    def _pruned(self, promotions: _Promotions, with_margin: bool) -> _Promotions:
        """Take back what the last promotion made needless, or what never helped.

        All that the prediction can spare goes at once. Where it is wrong, as when errors do not
        add up or a limit is not one on noise, bisection finds the promotion that has to stay.
        """
        needed = set(promotions[-1:])
        limit = len(self._confirmed) + self._thrift.effort.pruning_trials

        def can_drop(batch: Sequence[Promotion]) -> bool:
            is_affordable = len(self._confirmed) < limit
            return is_affordable and self._confirm(_without(promotions, batch)).meets(with_margin)

        while len(self._confirmed) < limit and (batch := self._needless(promotions, needed)):
            if self._is_trifle(batch):
                break
            if can_drop(batch):
                promotions = _without(promotions, batch)
                continue
            while (half := batch[: len(batch) // 2]) and not self._is_trifle(batch):
                if can_drop(half):
                    promotions, batch = _without(promotions, half), batch[len(half) :]
                else:
                    batch = half
            needed.update(batch)
        return promotions

    def _needless(self, promotions: _Promotions, needed: set[Promotion]) -> list[Promotion]:
        """Promotions whose noise the budget has room for, those of the costliest groups first."""
        excess = self._confirm(promotions).excess
        start = self._start
        known = [(excess, self._remaining(promotions)), (start.excess, start.kl or start.noise)]
        excess_per_noise = min((x / y for x, y in known if 0 < x < math.inf and y), default=0.0)
        by_group: dict[int, list[Promotion]] = {}
        for promotion in promotions:
            by_group.setdefault(promotion.group, []).append(promotion)
        batch: list[Promotion] = []
        for steps in sorted(by_group.values(), key=_cost, reverse=True):
            for promotion in reversed(steps):  # a group comes down from its highest level
                added = promotion.gain * excess_per_noise
                if promotion in needed or excess + added > 1:
                    break
                left = _levels(_without(promotions, [*batch, promotion]))
                if self._borders.step_cost(left, promotion.group, promotion.level) < 0:
                    break  # among raised neighbours it would be slower without
                excess += added
                batch.append(promotion)
        return batch

    def _lengthened(self, promotions: _Promotions, goal: float, limit: float) -> _Promotions:
        """With the best of the other promotions, until the predicted noise is down to `goal`."""
        others = self._affordable(promotions, limit)
        while self._remaining(promotions) > goal and (promotion := next(others, None)):
            promotions = (*promotions, promotion)
        return promotions

    def _with_bargains(self, promotions: _Promotions, excess: float, limit: float) -> _Promotions:
        """With the other promotions that remove much of the remaining noise for very little."""
        longer, start = promotions, self._remaining(promotions)
        for promotion in self._affordable(promotions, limit):
            noise = self._remaining(longer)
            price_db = _BARGAIN_DB * promotion.cost / self._thrift.spare_cost
            worth_its_cost = noise * (1 - 0.1 ** (price_db / 10))
            if noise * excess <= start * _AMPLE_EXCESS or promotion.gain < worth_its_cost:
                break
            longer = (*longer, promotion)
        return longer if self._remaining(longer) * _LEAST_BARGAIN <= start else promotions

    def _affordable(self, promotions: _Promotions, limit: float) -> Iterator[Promotion]:
        """The promotions not yet taken, best first, until the whole cost would pass `limit`."""
        taken, cost, length = set(promotions), _cost(promotions), 0
        while self._extend(length := length + 1):
            if (promotion := self._promotions[length - 1]) not in taken:
                if (cost := cost + promotion.cost) > limit:
                    return
                yield promotion

    def _is_trifle(self, promotions: Sequence[Promotion]) -> bool:
        return _cost(promotions) < self._thrift.resolution

    def _remaining(self, promotions: Sequence[Promotion]) -> float:
        return max(self._predicted[0] - sum(promotion.gain for promotion in promotions), 0.0)

    def _confirm(self, promotions: Sequence[Promotion]) -> Outcome:
        levels = _levels(promotions)
        if (key := frozenset(levels.items())) not in self._confirmed:
            self._confirmed[key] = self._trials.confirm(levels)
        return self._confirmed[key]

    def _guess(self, failing: int, misses: int) -> int:
        """Where the prediction says that the budget holds. Each miss makes the next step bolder."""
        excess = self._outcomes[failing].excess
        excess = excess if 1 < excess < math.inf else 2.0
        goal = self._predicted[failing] / excess
        least = failing + 2 ** max(misses - 1, 0)
        length = failing
        while (
            length < least
            or self._predicted[length] > goal
            or self._is_trifle(self._promotions[failing : length + 1])
        ) and self._extend(length + 1):
            length += 1
        return length

    def _between(self, failing: int, holding: int, with_margin: bool) -> int:
        """Halve the gap, but skip the lengths at which the prediction rules the margin out."""
        excess = self._outcomes[holding].excess if with_margin else 0.0
        lengths = range((failing + holding) // 2, holding)
        likely = (n for n in lengths if self._predicted[n] * excess <= self._predicted[holding])
        return next(likely, holding)

    def _extend(self, length: int) -> bool:
        if length > len(self._promotions) and (promotion := next(self._source, None)) is not None:
            self._promotions.append(promotion)
            self._predicted.append(max(self._predicted[-1] - promotion.gain, 0.0))
        return length <= len(self._promotions)
