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
MAX_INSURING_STEPS = 3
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
    doubt: float = 1.0
    """How many times `excess` may be too low, for want of more samples."""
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
    """`spare_cost` is the most that may be spent beyond need, against what new data may bring."""
    before = trials.confirm({})
    if (before.holds_with_margin and before.excess * before.doubt <= 1) or not ladders:
        return Found((), before, before)
    noises = _lowest_rung_noises(ladders, trials)
    untouched = {index: len(ladder.rungs) - 1 for index, ladder in enumerate(ladders)}
    path = _Path(_best_moves(ladders, noises, trials), sum(noises), trials, before, untouched)
    found = path.shortest_that_holds()
    if found is None:
        return Found((), before, before)
    return path.insured(path.pruned(found), spare_cost)


def _cost(moves: Sequence[Move]) -> float:
    return sum(move.cost for move in moves)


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

    def __init__(
        self,
        moves: Iterator[Move],
        noise: float,
        trials: Trials,
        start: Outcome,
        untouched: Heights,
    ) -> None:
        self._source, self._trials, self._untouched = moves, trials, untouched
        self._moves: list[Move] = []
        self._predicted = [noise]
        self._outcomes = {0: start}
        self._confirmations = 0
        self._confirmed: dict[frozenset[tuple[int, int]], Outcome] = {}

    def shortest_that_holds(self) -> Found | None:
        failing, holding = 0, 0 if self._outcomes[0].holds_with_margin else None
        while self._confirmations < MAX_CONFIRMATIONS - 2:
            length = (
                self._next_guess(failing) if holding is None else self._between(failing, holding)
            )
            if length in (failing, holding):
                break
            if _heights(self._moves[:length]) == self._untouched:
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
        if holding is None:
            return None
        return Found(tuple(self._moves[:holding]), self._outcomes[0], self._outcomes[holding])

    def pruned(self, found: Found) -> Found:
        """The last move may overshoot, and make earlier ones needless."""
        for move in sorted(found.moves[:-1], key=lambda move: -move.cost):
            remaining = self._remaining(found.moves)
            fits = (remaining + move.gain) * found.after.excess <= remaining
            if not fits or found.heights[move.ladder] != move.rung:
                continue
            if self._confirmations >= MAX_CONFIRMATIONS:
                break
            fewer = tuple(kept for kept in found.moves if kept != move)
            if (outcome := self._confirm(fewer)).holds_with_margin:
                found = Found(fewer, found.before, outcome)
        return found

    def insured(self, found: Found, spare_cost: float) -> Found:
        """Go on, while it is cheap, until the budget would hold on less kind samples too.

        The moves so far cure the outliers that were seen. New data will bring others.
        """
        moves, outcome, limit = found.moves, found.after, _cost(found.moves) + spare_cost
        for _ in range(MAX_INSURING_STEPS):
            risk = outcome.excess * outcome.doubt * found.before.fragility
            longer = self._lengthened(moves, self._remaining(moves) / max(risk, 1), limit)
            if longer == moves:
                break
            moves, outcome = longer, self._confirm(longer)
            if outcome.holds and outcome.excess < found.after.excess:
                found = Found(moves, found.before, outcome)
        return found

    def _lengthened(self, moves: tuple[Move, ...], goal: float, limit: float) -> tuple[Move, ...]:
        """With the best of the other moves, until the predicted noise is down to `goal`."""
        taken, length = set(moves), 0
        while self._remaining(moves) > goal and self._extend(length := length + 1):
            if (move := self._moves[length - 1]) not in taken:
                longer = (*moves, move)
                if _cost(longer) > limit or _heights(longer) == self._untouched:
                    break
                moves = longer
        return moves

    def _remaining(self, moves: Sequence[Move]) -> float:
        return max(self._predicted[0] - sum(move.gain for move in moves), 0.0)

    def _confirm(self, moves: Sequence[Move]) -> Outcome:
        self._confirmations += 1
        heights = _heights(moves)
        if (key := frozenset(heights.items())) not in self._confirmed:
            self._confirmed[key] = self._trials.confirm(heights)
        return self._confirmed[key]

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
