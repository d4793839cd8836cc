"""Order the steps up in precision by the noise that each removes for its cost.

Rounding errors from different nodes are close to independent, so their powers add at the outputs,
and a fallback group's share can be measured with that group alone lowered.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lpconvert.plan import FallbackGroup
from lpconvert.search.borders import Borders, Levels
from lpconvert.search.by_role import level_noises
from lpconvert.settings.effort import Effort

_FIRST_SPANS = 16
_BY_ROLE_SHARE = 5 / 8  # one trial speaks for many groups there
_BROKEN = 1e6  # stands for infinite noise, so that differences stay defined
_UNMEASURED_LEVEL_GAIN = 4.0
_MIN_COST = 1e-6

Noises = Callable[[Sequence[Levels]], list[float]]


class Promotion(NamedTuple):
    group: int
    level: int
    gain: float
    cost: float


def rank(
    groups: Sequence[FallbackGroup], measure: Noises, effort: Effort, room: float = math.inf
) -> tuple[Iterator[Promotion], float]:
    """The promotions, best value first, and the noise that is predicted before any is taken.

    Together they add no more than `room` bytes.
    """
    highest = {index: len(group.levels) - 1 for index, group in enumerate(groups)}
    # What no group causes, such as the target's TF32 or a 16-bit interface, is in every trial.
    floor = min(measure([highest])[0], _BROKEN)

    def alone(trials: Sequence[Levels]) -> list[float]:
        noises = measure([highest | dict(lowered) for lowered in trials])
        return [max(min(noise, _BROKEN) - floor, 0.0) for noise in noises]

    if all(group.role for group in groups):
        most = effort.ranking_trials * _BY_ROLE_SHARE
        known = level_noises(groups, lambda x: alone([dict.fromkeys(y, 0) for y in x]), int(most))
    else:
        lowest = _lowest_level_noises(len(groups), alone, effort.ranking_trials)
        known = [{0: noise, highest[index]: 0.0} for index, noise in enumerate(lowest)]
    promotions = _best_promotions(groups, known, alone, room, effort.level_trials)
    return promotions, floor + sum(x[0] for x in known)


def _lowest_level_noises(count: int, alone: Noises, most_trials: int) -> list[float]:
    """Each group's noise. With too many to try singly, the noisiest spans of them are halved."""
    parts = count if count <= most_trials else _FIRST_SPANS
    pending = [range(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    spans: dict[range, float] = {}
    spent = 0
    while pending and spent + len(pending) <= most_trials:
        results = alone([dict.fromkeys(span, 0) for span in pending])
        spans.update(zip(pending, results, strict=True))
        spent += len(pending)
        worst = max((span for span in spans if len(span) > 1), key=spans.__getitem__, default=None)
        pending = [worst[: len(worst) // 2], worst[len(worst) // 2 :]] if worst else []
        if worst and spent + 2 <= most_trials:
            del spans[worst]
    noises = [0.0] * count
    for span, noise in spans.items():
        for index in span:
            noises[index] = noise / len(span)
    return noises


def _best_promotions(
    groups: Sequence[FallbackGroup],
    known: Sequence[dict[int, float]],
    alone: Noises,
    room: float,
    most_trials: int,
) -> Iterator[Promotion]:
    """Best value first. A level is measured only once it might be the best."""
    levels, borders, spent = dict[int, int](), Borders(groups), 0

    offers: dict[int, tuple[float, Promotion]] = {}
    queue: list[tuple[float, Promotion]] = []

    def added_bytes(index: int, level: int) -> float:
        options = groups[index].levels
        return options[level].added_bytes - options[levels.get(index, 0)].added_bytes

    def offer_best(index: int) -> None:
        now, promotions = levels.get(index, 0), []
        for level in range(now + 1, len(groups[index].levels)):
            if added_bytes(index, level) <= room:
                gain = known[index][now] - known[index].get(level, 0.0)
                cost = max(borders.step_cost(levels, index, level), _MIN_COST)
                promotions.append(Promotion(index, level, gain, cost))
        offers.pop(index, None)
        if promotions:
            offers[index] = min((-x.gain / x.cost, x) for x in promotions)
            heapq.heappush(queue, offers[index])

    for index in range(len(groups)):
        offer_best(index)
    while queue:
        _, promotion = offer = heapq.heappop(queue)
        if offers.get(promotion.group) != offer:  # a neighbour has since changed its cost
            continue
        index, level = promotion.group, promotion.level
        if added_bytes(index, level) > room:
            pass
        elif level in known[index]:
            room -= added_bytes(index, level)
            levels[index] = level
            yield promotion
        elif spent < most_trials:
            spent += 1
            known[index][level] = alone([{index: level}])[0]
        else:
            known[index][level] = known[index][0] / _UNMEASURED_LEVEL_GAIN**level
        for other in (index, *borders.neighbours(index)):
            offer_best(other)
