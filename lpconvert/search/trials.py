"""Give the search what it asks for: lower a plan, run it, and measure it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from lpconvert.analysis.cost import model_time
from lpconvert.calibrate import observe_shapes
from lpconvert.errors import SampleError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import Measurement, MetricSettings
from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.evaluate.session import open_faithfully
from lpconvert.plan import Decision, FallbackGroup, Plan, Reason
from lpconvert.precisions.base import Context, Recipe
from lpconvert.progress import advance, track
from lpconvert.results import Fallback, SearchResult
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Samples
from lpconvert.search import greedy
from lpconvert.search.reference_cache import ReferenceOutputs, recorded
from lpconvert.target import Target

# Limits on one trial, which keep the search's time and memory independent of the sample count.
_RANKING_MULTIPLY_ADDS, _MAX_RANKING_SAMPLES = 4e9, 32
_MAX_CONFIRMING_SAMPLES, _MAX_CONFIRMING_STEPS = 64, 512


@dataclass(frozen=True)
class _Ranking:
    """All that a worker needs for a quick trial."""

    recipe: Recipe
    runtime: Runtime
    target: Target
    metrics: MetricSettings
    reference: ReferenceOutputs


def _noises(ranking: _Ranking, batch: Sequence[dict[str, Decision]]) -> list[float]:
    noises = []
    for choices in batch:
        model = ranking.recipe.lower(ranking.recipe.replan(choices))
        try:
            session = open_faithfully(model, ranking.runtime, ranking.target)
            noises.append(ranking.reference.measure(session, ranking.metrics).cautious_noise_ratio)
        except SampleError:  # the original ran on these samples, so rounding broke a shape or index
            noises.append(math.inf)
    return noises


@dataclass
class _ModelTrials:
    recipe: Recipe
    groups: Sequence[FallbackGroup]
    context: Context
    budget: Budget
    metrics: MetricSettings
    references: list[ReferenceOutputs]
    count: int = 0
    ranking: _Ranking | None = None
    hardest: tuple[ReferenceOutputs, Measurement] | None = None

    def choices(self, levels: greedy.Levels) -> dict[str, Decision]:
        return {
            node: decision
            for index, group in enumerate(self.groups)
            for node, decision in group.levels[levels.get(index, 0)].decisions.items()
        }

    def noises(self, trials: Sequence[greedy.Levels]) -> list[float]:
        executor, choices = self.context.executor, [self.choices(levels) for levels in trials]
        self.ranking = self.ranking or self._prepare_ranking()
        self.count += len(choices)
        if len(choices) == 1:
            return _noises(self.ranking, choices)
        # Each batch carries the whole recipe to a worker, so workers get few and large ones.
        size = 1 if executor.workers == 1 else math.ceil(len(choices) / executor.workers)
        batches = [choices[start : start + size] for start in range(0, len(choices), size)]
        results = executor.map(_noises, self.ranking, batches)
        return [noise for x in track(results, "Ranking nodes", len(batches)) for noise in x]

    def confirm(self, levels: greedy.Levels) -> greedy.Outcome:
        self.count += 1
        advance("Searching", self.count, self.count + 1)
        model = self.recipe.lower(self.recipe.replan(self.choices(levels)))
        session, results = open_faithfully(model, self.context.runtime, self.context.target), []
        for reference in self.references:
            try:
                results.append(reference.measure(session, self.metrics))
            except SampleError:
                return greedy.Outcome(False, False, math.inf, math.inf)
            if not self.budget.holds(results[-1], with_margin=True):
                break
        hardest = max(range(len(results)), key=lambda index: self.budget.excess(results[index]))
        self.hardest = self.hardest or (self.references[hardest], results[hardest])
        excess = self.budget.excess(results[hardest])
        upper = max(self.budget.excess(result, with_standard_error=True) for result in results)
        return greedy.Outcome(
            holds=all(map(self.budget.holds, results)),
            holds_with_margin=all(self.budget.holds(x, with_margin=True) for x in results),
            excess=excess,
            noise=max(result.noise_ratio for result in results),
            error_factor=upper / excess if 0 < excess < math.inf else 1.0,
            outlier_ratio=max(x.outlier_ratio for result in results for x in result.outputs),
        )

    def _prepare_ranking(self) -> _Ranking:
        """Few samples can be afforded, so take those that the first plan did worst on."""
        reference, measurement = self.hardest or (self.references[0], None)
        runtime = self.context.runtime
        shapes = observe_shapes(self.recipe.model, reference.samples, runtime)
        affordable = math.ceil(_RANKING_MULTIPLY_ADDS / model_time(self.recipe.model, shapes))
        limit = _MAX_CONFIRMING_STEPS if reference.samples.state else _MAX_RANKING_SAMPLES
        count = min(affordable, limit)
        if measurement is None or reference.samples.state:
            reference = reference.first(count)
        else:
            reference = reference.at(measurement.noisiest_samples()[:count])
        metrics = replace(self.metrics, metric=None)
        return _Ranking(self.recipe, runtime, self.context.target, metrics, reference)


def meet_budget(
    recipe: Recipe,
    context: Context,
    budget: Budget,
    metrics: MetricSettings,
    original: Session,
    sample_sets: Sequence[Samples],
    spare_cost: float,
) -> tuple[Plan, SearchResult, list[str]]:
    """The cheapest plan found that holds on every set, and warnings if there is none."""
    limit = _MAX_CONFIRMING_STEPS if sample_sets[0].state else _MAX_CONFIRMING_SAMPLES
    with ExitStack() as stack:
        stack.callback(advance, "Searching", 1, 1)
        references = [stack.enter_context(recorded(original, x, limit)) for x in sample_sets]
        trials = _ModelTrials(
            recipe, recipe.fallback_groups(), context, budget, metrics, references
        )
        found = greedy.search(trials.groups, trials, spare_cost)
    kept = _fallbacks(found, trials.groups)
    choices = trials.choices(found.levels)
    for fallback in kept:
        detail = f"Kept by the search, which gained about {fallback.gain_db:.1f} dB."
        for node in fallback.nodes:
            choices[node] = replace(choices[node], reason=Reason.BUDGET, detail=detail)
    result = SearchResult(trials.count, _decibels(found.before), _decibels(found.after), kept)
    notes = (
        [] if found.after.holds else ["The search found no lowered model that meets the budget."]
    )
    return recipe.replan(choices) if kept else recipe.plan, result, notes


def _decibels(outcome: greedy.Outcome) -> float | None:
    return sqnr_db(1.0, outcome.noise) if math.isfinite(outcome.noise) else None


def _fallbacks(found: greedy.Found, groups: Sequence[FallbackGroup]) -> list[Fallback]:
    """Share the measured improvement out among the groups, by the noise that each removed."""
    gains: dict[int, float] = {}
    for promotion in found.promotions:
        gains[promotion.group] = gains.get(promotion.group, 0.0) + max(promotion.gain, 0.0)
    removed = min(found.before.noise, 1e6) - found.after.noise
    scale = max(removed, 0.0) / (sum(gains.values()) or 1.0)
    noise, fallbacks = max(found.after.noise, 1e-15), []
    for index, gain in sorted(gains.items(), key=lambda item: item[1]):
        lowest, level = groups[index].levels[0], groups[index].levels[found.levels[index]]
        moved = {x: y for x, y in level.decisions.items() if y.form != lowest.decisions[x].form}
        if moved:
            first = next(iter(moved.values()))
            gain_db = 10 * math.log10(1 + gain * scale / noise)
            fallbacks.append(Fallback(list(moved), first.precision, first.storage, gain_db))
        noise += gain * scale
    return fallbacks[::-1]
