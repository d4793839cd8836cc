"""Find the cheapest set of nodes to keep in a higher precision so that a budget holds.

Rounding errors from different nodes are close to independent, so their powers add at the outputs.
The search measures each fallback group's share with that group alone lowered, orders the possible
promotions by noise removed per unit of cost, and confirms on the whole model how many are needed.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lpconvert.plan import FallbackGroup

MAX_RANKING_TRIALS = 64
MAX_LEVEL_TRIALS = 32
MAX_CONFIRMATIONS = 14
MAX_MARGIN_STEPS = 3
_FIRST_SPANS = 16
_BROKEN = 1e6  # stands for infinite noise, so that differences stay defined
_UNMEASURED_LEVEL_GAIN = 4.0
_MIN_COST = 1e-6

Levels = Mapping[int, int]
"""The level of each fallback group, by the group's index. One that is left out is at level 0."""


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


class Trials(Protocol):
    def noises(self, trials: Sequence[Levels]) -> list[float]:
        """The noise-to-signal ratio at the outputs, measured quickly."""

    def confirm(self, levels: Levels) -> Outcome: ...


class Promotion(NamedTuple):
    group: int
    level: int
    gain: float
    cost: float


@dataclass(frozen=True)
class Found:
    promotions: tuple[Promotion, ...]
    """In the order taken. Empty if the budget held at once, or if no lowered model meets it."""
    before: Outcome
    after: Outcome

    @property
    def levels(self) -> Levels:
        return _levels(self.promotions)


def search(groups: Sequence[FallbackGroup], trials: Trials, spare_cost: float = 0.0) -> Found:
    """`spare_cost` is the most that may be spent beyond need, against what new data may bring."""
    before = trials.confirm({})
    if (before.holds_with_margin and before.excess * before.error_factor <= 1) or not groups:
        return Found((), before, before)
    noises = _lowest_level_noises(groups, trials)
    untouched = _only(groups, {})
    path = _Path(_best_promotions(groups, noises, trials), sum(noises), trials, before, untouched)
    found = path.shortest_that_holds()
    if found is None:
        return Found((), before, before)
    return path.with_safety_margin(path.pruned(found), spare_cost)


def _cost(promotions: Sequence[Promotion]) -> float:
    return sum(promotion.cost for promotion in promotions)


def _levels(promotions: Sequence[Promotion]) -> dict[int, int]:
    return {promotion.group: promotion.level for promotion in promotions}


def _only(groups: Sequence[FallbackGroup], lowered: Levels) -> Levels:
    return {index: len(group.levels) - 1 for index, group in enumerate(groups)} | dict(lowered)


def _lowest_level_noises(groups: Sequence[FallbackGroup], trials: Trials) -> list[float]:
    """Each group's noise. With too many to try singly, the noisiest spans of them are halved."""
    count = len(groups)
    parts = count if count <= MAX_RANKING_TRIALS else _FIRST_SPANS
    pending = [range(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    spans: dict[range, float] = {}
    spent = 0
    while pending and spent + len(pending) <= MAX_RANKING_TRIALS:
        results = trials.noises([_only(groups, dict.fromkeys(span, 0)) for span in pending])
        spans |= {span: min(noise, _BROKEN) for span, noise in zip(pending, results, strict=True)}
        spent += len(pending)
        worst = max((span for span in spans if len(span) > 1), key=spans.__getitem__, default=None)
        pending = [worst[: len(worst) // 2], worst[len(worst) // 2 :]] if worst else []
        if worst and spent + 2 <= MAX_RANKING_TRIALS:
            del spans[worst]
    noises = [0.0] * count
    for span, noise in spans.items():
        for index in span:
            noises[index] = noise / len(span)
    return noises


def _best_promotions(
    groups: Sequence[FallbackGroup], noises: Sequence[float], trials: Trials
) -> Iterator[Promotion]:
    """Best value first. A level is measured only once it might be the best."""
    known = [{0: noise, len(x.levels) - 1: 0.0} for x, noise in zip(groups, noises, strict=True)]
    levels, spent = [0] * len(groups), 0

    def best_from(index: int) -> tuple[float, Promotion]:
        options, now = groups[index].levels, levels[index]
        promotions = []
        for level in range(now + 1, len(options)):
            gain = known[index][now] - known[index].get(level, 0.0)
            cost = max(options[level].cost - options[now].cost, _MIN_COST)
            promotions.append(Promotion(index, level, gain, cost))
        return min((-promotion.gain / promotion.cost, promotion) for promotion in promotions)

    queue = [best_from(index) for index, group in enumerate(groups) if len(group.levels) > 1]
    heapq.heapify(queue)
    while queue:
        _, promotion = heapq.heappop(queue)
        index, level = promotion.group, promotion.level
        if level in known[index]:
            levels[index] = level
            yield promotion
        elif spent < MAX_LEVEL_TRIALS:
            spent += 1
            noise = trials.noises([_only(groups, {index: level})])[0]
            known[index][level] = min(noise, _BROKEN)
        else:
            known[index][level] = known[index][0] / _UNMEASURED_LEVEL_GAIN**level
        if levels[index] < len(groups[index].levels) - 1:
            heapq.heappush(queue, best_from(index))


class _Path:
    """The models that result from taking the first n promotions, confirmed as they are needed."""

    def __init__(
        self,
        promotions: Iterator[Promotion],
        noise: float,
        trials: Trials,
        start: Outcome,
        untouched: Levels,
    ) -> None:
        self._source, self._trials, self._untouched = promotions, trials, untouched
        self._promotions: list[Promotion] = []
        self._predicted = [noise]
        self._outcomes = {0: start}
        self._confirmations = 0
        self._confirmed: dict[frozenset[tuple[int, int]], Outcome] = {}

    def shortest_that_holds(self) -> Found | None:
        failing, holding = 0, 0 if self._outcomes[0].holds_with_margin else None
        while self._confirmations < MAX_CONFIRMATIONS - 2:
            length = self._guess(failing) if holding is None else self._between(failing, holding)
            if length in (failing, holding):
                break
            if _levels(self._promotions[:length]) == self._untouched:
                holding = length
                continue
            self._outcomes[length] = self._confirm(self._promotions[:length])
            if self._outcomes[length].holds_with_margin:
                holding = length
            else:
                failing = length
        if holding not in self._outcomes:  # the margin is out of reach, so settle for the budget
            holding = max((n for n, x in self._outcomes.items() if x.holds), default=None)
        if holding is None:
            return None
        return Found(tuple(self._promotions[:holding]), self._outcomes[0], self._outcomes[holding])

    def pruned(self, found: Found) -> Found:
        """The last promotion may overshoot, and make earlier ones needless."""
        for promotion in sorted(found.promotions[:-1], key=lambda promotion: -promotion.cost):
            remaining = self._remaining(found.promotions)
            fits = (remaining + promotion.gain) * found.after.excess <= remaining
            if not fits or found.levels[promotion.group] != promotion.level:
                continue
            if self._confirmations >= MAX_CONFIRMATIONS:
                break
            fewer = tuple(kept for kept in found.promotions if kept != promotion)
            if (outcome := self._confirm(fewer)).holds_with_margin:
                found = Found(fewer, found.before, outcome)
        return found

    def with_safety_margin(self, found: Found, spare_cost: float) -> Found:
        """Go on, while it is cheap, until the budget would hold on less kind samples too.

        The promotions so far cure the outliers that were seen. New data will bring others.
        """
        promotions, outcome = found.promotions, found.after
        limit = _cost(promotions) + spare_cost
        for _ in range(MAX_MARGIN_STEPS):
            risk = outcome.excess * outcome.error_factor * found.before.outlier_ratio
            longer = self._lengthened(promotions, self._remaining(promotions) / max(risk, 1), limit)
            if longer == promotions:
                break
            promotions, outcome = longer, self._confirm(longer)
            if outcome.holds and outcome.excess < found.after.excess:
                found = Found(promotions, found.before, outcome)
        return found

    def _lengthened(
        self, promotions: tuple[Promotion, ...], goal: float, limit: float
    ) -> tuple[Promotion, ...]:
        """With the best of the other promotions, until the predicted noise is down to `goal`."""
        taken, length = set(promotions), 0
        while self._remaining(promotions) > goal and self._extend(length := length + 1):
            if (promotion := self._promotions[length - 1]) not in taken:
                longer = (*promotions, promotion)
                if _cost(longer) > limit or _levels(longer) == self._untouched:
                    break
                promotions = longer
        return promotions

    def _remaining(self, promotions: Sequence[Promotion]) -> float:
        return max(self._predicted[0] - sum(promotion.gain for promotion in promotions), 0.0)

    def _confirm(self, promotions: Sequence[Promotion]) -> Outcome:
        self._confirmations += 1
        levels = _levels(promotions)
        if (key := frozenset(levels.items())) not in self._confirmed:
            self._confirmed[key] = self._trials.confirm(levels)
        return self._confirmed[key]

    def _guess(self, failing: int) -> int:
        """Where the prediction says that the budget holds. Each miss makes the next step bolder."""
        excess = self._outcomes[failing].excess
        excess = excess if 1 < excess < math.inf else 2.0
        goal = self._predicted[failing] / excess
        least = failing + 2 ** max(self._confirmations - 1, 0)
        length = failing
        while (length < least or self._predicted[length] > goal) and self._extend(length + 1):
            length += 1
        return length

    def _between(self, failing: int, holding: int) -> int:
        """Halve the gap, but skip the lengths that the prediction already rules out."""
        excess = self._outcomes[holding].excess if holding in self._outcomes else 0.0
        lengths = range((failing + holding) // 2, holding)
        likely = (n for n in lengths if self._predicted[n] * excess <= self._predicted[holding])
        return next(likely, holding)

    def _extend(self, length: int) -> bool:
        if length > len(self._promotions) and (promotion := next(self._source, None)) is not None:
            self._promotions.append(promotion)
            self._predicted.append(max(self._predicted[-1] - promotion.gain, 0.0))
        return length <= len(self._promotions)
