"""Find the cheapest set of nodes to keep in a higher precision so that a budget holds.

Rounding errors from different nodes are close to independent, so their powers add at the outputs.
The search measures each ladder's share with that ladder alone lowered, orders the possible steps
up by noise removed per unit of cost, and confirms on the whole model how many steps are needed.
It knows plans and ladders, and nothing about any one precision.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lpconvert.plan import Ladder

MAX_RANKING_TRIALS = 64
MAX_RUNG_TRIALS = 32
MAX_CONFIRMATIONS = 14
_MAX_INSURING_STEPS = 3
_FIRST_GROUPS = 16
_BROKEN = 1e6  # stands for infinite noise, so that differences stay defined
_UNMEASURED_RUNG_GAIN = 4.0
_MIN_COST = 1e-6

Heights = Mapping[int, int]
"""The rung of each ladder, by the ladder's index. A ladder that is left out is on rung 0."""


class Outcome(NamedTuple):
    """A whole model's result."""

    holds: bool
    holds_with_margin: bool
    excess: float
    """Noise as a multiple of what the budget allows; 0 where the budget cannot be put that way."""
    noise: float
    fragility: float = 1.0
    """Where one sample holds much of the noise, its multiple of the mean."""


class Trials(Protocol):
    def noises(self, trials: Sequence[Heights]) -> list[float]:
        """The noise-to-signal ratio at the outputs, measured quickly."""

    def confirm(self, heights: Heights) -> Outcome: ...


class Move(NamedTuple):
    ladder: int
    rung: int
    gain: float
    cost: float


@dataclass(frozen=True)
class Found:
    moves: tuple[Move, ...]
    """In the order taken. Empty if the budget held at once, or if no lowered model meets it."""
    before: Outcome
    after: Outcome

    @property
    def heights(self) -> Heights:
        return _heights(self.moves)


def search(ladders: Sequence[Ladder], trials: Trials, spare_cost: float = 0.0) -> Found:
    """`spare_cost` is the most that may be spent beyond need on a fragile model."""
    before = trials.confirm({})
    if before.holds_with_margin or not ladders:
        return Found((), before, before)
    noises = _lowest_rung_noises(ladders, trials)
    path = _Path(_best_moves(ladders, noises, trials), sum(noises), trials, before)
    untouched = {index: len(ladder.rungs) - 1 for index, ladder in enumerate(ladders)}
    moves = path.shortest_that_holds(untouched)
    if moves is None:
        return Found((), before, before)
    if before.fragility > 1 and (safer := path.insured(len(moves), spare_cost, untouched)):
        return Found(tuple(safer), before, path.outcome(safer))
    return Found(*path.pruned(moves, before))


def _heights(moves: Sequence[Move]) -> dict[int, int]:
    return {move.ladder: move.rung for move in moves}


def _only(ladders: Sequence[Ladder], lowered: Heights) -> Heights:
    return {index: len(ladder.rungs) - 1 for index, ladder in enumerate(ladders)} | dict(lowered)


def _lowest_rung_noises(ladders: Sequence[Ladder], trials: Trials) -> list[float]:
    """Each ladder's noise. With too many to try singly, the noisiest groups are halved."""
    count = len(ladders)
    parts = count if count <= MAX_RANKING_TRIALS else _FIRST_GROUPS
    pending = [range(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
    groups: dict[range, float] = {}
    spent = 0
    while pending and spent + len(pending) <= MAX_RANKING_TRIALS:
        results = trials.noises([_only(ladders, dict.fromkeys(group, 0)) for group in pending])
        groups |= {
            group: min(noise, _BROKEN) for group, noise in zip(pending, results, strict=True)
        }
        spent += len(pending)
        worst = max(
            (group for group in groups if len(group) > 1), key=groups.__getitem__, default=None
        )
        pending = [worst[: len(worst) // 2], worst[len(worst) // 2 :]] if worst else []
        if worst and spent + 2 <= MAX_RANKING_TRIALS:
            del groups[worst]
    noises = [0.0] * count
    for group, noise in groups.items():
        for index in group:
            noises[index] = noise / len(group)
    return noises


def _best_moves(
    ladders: Sequence[Ladder], noises: Sequence[float], trials: Trials
) -> Iterator[Move]:
    """Steps up, best value first. A rung is measured only once it might be the best step."""
    known = [
        {0: noise, len(ladder.rungs) - 1: 0.0}
        for ladder, noise in zip(ladders, noises, strict=True)
    ]
    heights, spent = [0] * len(ladders), 0

    def best_from(index: int) -> tuple[float, Move]:
        rungs, now = ladders[index].rungs, heights[index]
        moves = [
            Move(
                index,
                rung,
                known[index][now] - known[index].get(rung, 0.0),
                max(rungs[rung].cost - rungs[now].cost, _MIN_COST),
            )
            for rung in range(now + 1, len(rungs))
        ]
        return min((-move.gain / move.cost, move) for move in moves)

    queue = [best_from(index) for index, ladder in enumerate(ladders) if len(ladder.rungs) > 1]
    heapq.heapify(queue)
    while queue:
        _, move = heapq.heappop(queue)
        index = move.ladder
        if move.rung in known[index]:
            heights[index] = move.rung
            yield move
        elif spent < MAX_RUNG_TRIALS:
            spent += 1
            noise = trials.noises([_only(ladders, {index: move.rung})])[0]
            known[index][move.rung] = min(noise, _BROKEN)
        else:
            known[index][move.rung] = known[index][0] / _UNMEASURED_RUNG_GAIN**move.rung
        if heights[index] < len(ladders[index].rungs) - 1:
            heapq.heappush(queue, best_from(index))


class _Path:
    """The models that result from taking the first n moves, confirmed as they are needed."""

    def __init__(self, moves: Iterator[Move], noise: float, trials: Trials, start: Outcome) -> None:
        self._source, self._trials = moves, trials
        self._moves: list[Move] = []
        self._predicted = [noise]
        self._outcomes = {0: start}
        self._confirmations = 0

    def shortest_that_holds(self, untouched: Heights) -> list[Move] | None:
        failing, holding = 0, None
        while self._confirmations < MAX_CONFIRMATIONS - 2:
            length = (
                self._next_guess(failing) if holding is None else self._between(failing, holding)
            )
            if length in (failing, holding):
                break
            if _heights(self._moves[:length]) == untouched:
                holding = length
                continue
            self._outcomes[length] = self._confirm(self._moves[:length])
            if self._outcomes[length].holds_with_margin:
                holding = length
            else:
                failing = length
        if holding not in self._outcomes:  # the margin is out of reach, so settle for the budget
            holding = max(
                (n for n, outcome in self._outcomes.items() if outcome.holds), default=None
            )
        return None if holding is None else self._moves[:holding]

    def insured(self, needed: int, spare_cost: float, untouched: Heights) -> list[Move] | None:
        """Go on until the budget would hold even if every sample were like the worst.

        The steps taken so far cure the outliers that were seen. New data will bring others.
        """
        fragility, best, length = self._outcomes[0].fragility, needed, needed
        limit = spare_cost + sum(move.cost for move in self._moves[:length])
        for _ in range(_MAX_INSURING_STEPS):
            goal, start = (
                self._predicted[length] / (self._outcomes[length].excess * fragility or 1),
                length,
            )
            while self._predicted[length] > goal and self._extend(length + 1):
                longer = self._moves[: length + 1]
                if sum(move.cost for move in longer) > limit or _heights(longer) == untouched:
                    break
                length += 1
            if length == start:
                break
            self._outcomes[length] = outcome = self._confirm(self._moves[:length])
            if outcome.holds and outcome.excess < self._outcomes[best].excess:
                best = length
        return self._moves[:best] if best > needed else None

    def outcome(self, moves: Sequence[Move]) -> Outcome:
        return self._outcomes[len(moves)]

    def pruned(
        self, moves: list[Move], before: Outcome
    ) -> tuple[tuple[Move, ...], Outcome, Outcome]:
        """The last move may overshoot, and make earlier ones needless."""
        outcome = self._outcomes[len(moves)]
        for move in sorted(moves[:-1], key=lambda move: -move.cost):
            remaining = self._predicted[0] - sum(kept.gain for kept in moves)
            fits = (remaining + move.gain) * outcome.excess <= remaining
            if not fits or _heights(moves)[move.ladder] != move.rung:
                continue
            if self._confirmations >= MAX_CONFIRMATIONS:
                break
            fewer = [kept for kept in moves if kept != move]
            if (result := self._confirm(fewer)).holds_with_margin:
                moves, outcome = fewer, result
        return tuple(moves), before, outcome

    def _confirm(self, moves: Sequence[Move]) -> Outcome:
        self._confirmations += 1
        return self._trials.confirm(_heights(moves))

    def _next_guess(self, failing: int) -> int:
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
        return next(
            (n for n in lengths if self._predicted[n] * excess <= self._predicted[holding]), holding
        )

    def _extend(self, length: int) -> bool:
        if length > len(self._moves) and (move := next(self._source, None)) is not None:
            self._moves.append(move)
            self._predicted.append(max(self._predicted[-1] - move.gain, 0.0))
        return length <= len(self._moves)
