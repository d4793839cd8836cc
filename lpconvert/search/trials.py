"""Give the search what it asks for: lower a plan, run it, and measure it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from lpconvert.analysis.cost import model_time
from lpconvert.calibrate import observe_shapes
from lpconvert.errors import SampleError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import Measurement, Yardstick, open_faithfully
from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.plan import Decision, Ladder, Plan, Reason
from lpconvert.precisions.base import Context, Recipe
from lpconvert.progress import advance, track
from lpconvert.results import Concession, SearchResult
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Samples
from lpconvert.search import greedy
from lpconvert.search.reference_cache import Bench, recorded

# Limits on one trial, which keep the search's time and memory independent of the sample count.
_RANKING_MULTIPLY_ADDS, _MAX_RANKING_SAMPLES = 4e9, 32
_MAX_CONFIRMING_SAMPLES, _MAX_CONFIRMING_STEPS = 64, 512


@dataclass(frozen=True)
class _Ranking:
    """All that a worker needs for a quick trial."""

    recipe: Recipe
    runtime: Runtime
    yardstick: Yardstick
    bench: Bench


def _noises(ranking: _Ranking, batch: Sequence[dict[str, Decision]]) -> list[float]:
    noises = []
    for choices in batch:
        model = ranking.recipe.lower(ranking.recipe.replan(choices))
        try:
            session = open_faithfully(model, ranking.runtime)
            noises.append(ranking.bench.measure(session, ranking.yardstick).cautious_noise_ratio)
        except SampleError:  # the original ran on these samples, so rounding broke a shape or index
            noises.append(math.inf)
    return noises


class _Trials:
    def __init__(
        self,
        recipe: Recipe,
        context: Context,
        budget: Budget,
        yardstick: Yardstick,
        benches: list[Bench],
    ) -> None:
        self.ladders = recipe.ladders()
        self.count = 0
        self._recipe, self._context, self._budget = recipe, context, budget
        self._yardstick, self._benches = yardstick, benches
        self._ranking: _Ranking | None = None
        self._hardest: tuple[Bench, Measurement] | None = None

    def choices(self, heights: greedy.Heights) -> dict[str, Decision]:
        return {
            node: decision
            for index, ladder in enumerate(self.ladders)
            for node, decision in ladder.rungs[heights.get(index, 0)].decisions.items()
        }

    def noises(self, trials: Sequence[greedy.Heights]) -> list[float]:
        executor, choices = self._context.executor, [self.choices(heights) for heights in trials]
        self._ranking = self._ranking or self._prepare_ranking()
        self.count += len(choices)
        if len(choices) == 1:
            return _noises(self._ranking, choices)
        # Each batch carries the whole recipe to a worker, so workers get few and large ones.
        size = 1 if executor.workers == 1 else math.ceil(len(choices) / executor.workers)
        batches = [choices[start : start + size] for start in range(0, len(choices), size)]
        results = track(
            executor.map(_noises, self._ranking, batches), "Ranking nodes", len(batches)
        )
        return [noise for batch in results for noise in batch]

    def confirm(self, heights: greedy.Heights) -> greedy.Outcome:
        self.count += 1
        advance("Searching", self.count, self.count + 1)
        model = self._recipe.lower(self._recipe.replan(self.choices(heights)))
        session, results = open_faithfully(model, self._context.runtime), []
        for bench in self._benches:
            try:
                results.append(bench.measure(session, self._yardstick))
            except SampleError:
                return greedy.Outcome(False, False, math.inf, math.inf)
            if not self._budget.holds(results[-1], with_margin=True):
                break
        hardest = max(range(len(results)), key=lambda index: self._budget.excess(results[index]))
        self._hardest = self._hardest or (self._benches[hardest], results[hardest])
        excess = self._budget.excess(results[hardest])
        doubted = max(self._budget.excess(result, with_doubt=True) for result in results)
        return greedy.Outcome(
            holds=all(map(self._budget.holds, results)),
            holds_with_margin=all(self._budget.holds(x, with_margin=True) for x in results),
            excess=excess,
            noise=max(result.noise_ratio for result in results),
            doubt=doubted / excess if 0 < excess < math.inf else 1.0,
            fragility=max(meter.fragility for result in results for meter in result.meters),
        )

    def _prepare_ranking(self) -> _Ranking:
        """Few samples can be afforded, so take those that the first plan did worst on."""
        bench, measurement = self._hardest or (self._benches[0], None)
        runtime = self._context.runtime
        shapes = observe_shapes(self._recipe.model, bench.samples, runtime)
        affordable = math.ceil(_RANKING_MULTIPLY_ADDS / model_time(self._recipe.model, shapes))
        limit = _MAX_CONFIRMING_STEPS if bench.samples.state else _MAX_RANKING_SAMPLES
        count = min(affordable, limit)
        if measurement is None or bench.samples.state:
            bench = bench.first(count)
        else:
            bench = bench.at(measurement.noisiest_samples()[:count])
        return _Ranking(self._recipe, runtime, replace(self._yardstick, metric=None), bench)


def meet_budget(
    recipe: Recipe,
    context: Context,
    budget: Budget,
    yardstick: Yardstick,
    original: Session,
    sample_sets: Sequence[Samples],
    spare_cost: float,
) -> tuple[Plan, SearchResult, bool]:
    """The cheapest plan found that holds on every set, and whether there is one."""
    limit = _MAX_CONFIRMING_STEPS if sample_sets[0].state else _MAX_CONFIRMING_SAMPLES
    with ExitStack() as stack:
        stack.callback(advance, "Searching", 1, 1)
        benches = [stack.enter_context(recorded(original, x, limit)) for x in sample_sets]
        trials = _Trials(recipe, context, budget, yardstick, benches)
        found = greedy.search(trials.ladders, trials, spare_cost)
    kept = _concessions(found, trials.ladders)
    choices = trials.choices(found.heights)
    for concession in kept:
        detail = f"Kept by the search, which gained about {concession.gain_db:.1f} dB."
        for node in concession.nodes:
            choices[node] = replace(choices[node], reason=Reason.BUDGET, detail=detail)
    result = SearchResult(trials.count, _decibels(found.before), _decibels(found.after), kept)
    return recipe.replan(choices) if kept else recipe.plan, result, found.after.holds


def _decibels(outcome: greedy.Outcome) -> float | None:
    return sqnr_db(1.0, outcome.noise) if math.isfinite(outcome.noise) else None


def _concessions(found: greedy.Found, ladders: Sequence[Ladder]) -> list[Concession]:
    """Share the measured improvement out among the ladders, by the noise that each removed."""
    gains: dict[int, float] = {}
    for move in found.moves:
        gains[move.ladder] = gains.get(move.ladder, 0.0) + max(move.gain, 0.0)
    removed = min(found.before.noise, 1e6) - found.after.noise
    scale = max(removed, 0.0) / (sum(gains.values()) or 1.0)
    noise, concessions = max(found.after.noise, 1e-15), []
    for index, gain in sorted(gains.items(), key=lambda item: item[1]):
        lowest, rung = ladders[index].rungs[0], ladders[index].rungs[found.heights[index]]
        moved = {
            node: decision
            for node, decision in rung.decisions.items()
            if (decision.precision, decision.storage)
            != (lowest.decisions[node].precision, lowest.decisions[node].storage)
        }
        if moved:
            first = next(iter(moved.values()))
            gain_db = 10 * math.log10(1 + gain * scale / noise)
            concessions.append(Concession(list(moved), first.precision, first.storage, gain_db))
        noise += gain * scale
    return concessions[::-1]
