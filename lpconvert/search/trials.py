"""Give the search what it asks for: lower a plan, run it, and measure it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lpconvert.analysis.cost import Shapes, model_time
from lpconvert.calibrate import observe_shapes
from lpconvert.errors import SampleError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import Measurement, MetricSettings
from lpconvert.evaluate.session import open_faithfully
from lpconvert.passes.emulate_half import runnable
from lpconvert.plan import Decision, FallbackGroup, Plan
from lpconvert.precisions.base import Context, Recipe, WeightTrials
from lpconvert.progress import advance, track
from lpconvert.results import SearchResult
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Samples
from lpconvert.search import greedy
from lpconvert.search.borders import Levels
from lpconvert.search.gains import explained, fallbacks_of
from lpconvert.search.reference_cache import ReferenceOutputs, recorded, within_token_limit
from lpconvert.search.worth import NEGLIGIBLE_SHARE, Worth, file_size, worth_of
from lpconvert.target import Target

# Limits on one trial, which keep the search's time and memory independent of the sample count.
_RANKING_MULTIPLY_ADDS, _MAX_RANKING_SAMPLES = 4e9, 32
_RANKING_TOKENS = 192
# Of the allowed size, for what a level does not count, such as names and alignment.
_SLACK = 0.002
_MAX_CONFIRMING_SAMPLES, _MAX_CONFIRMING_STEPS = 64, 512


class FileSizes(NamedTuple):
    """In bytes."""

    original: float = math.inf
    """No safety margin takes the file above this."""
    allowed: float = math.inf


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
        noises.append(_noise(ranking, open_faithfully(model, ranking.runtime, ranking.target)))
    return noises


def _noise(ranking: _Ranking, session: Session) -> float:
    try:
        return ranking.reference.measure(session, ranking.metrics).ranking_noise
    except SampleError:  # the original ran on these samples, so rounding broke a shape or index
        return math.inf


@dataclass
class _ModelTrials:
    recipe: Recipe
    groups: Sequence[FallbackGroup]
    context: Context
    budget: Budget
    metrics: MetricSettings
    references: list[ReferenceOutputs]
    largest_size: float
    count: int = 0
    ranking: _Ranking | None = None
    hardest: tuple[ReferenceOutputs, Measurement] | None = None

    @cached_property
    def shapes(self) -> Shapes:
        model = runnable(self.recipe.model)
        return observe_shapes(model, self.references[0].samples, self.context.runtime)

    @cached_property
    def fed_weights(self) -> tuple[WeightTrials, Session] | None:
        trials = self.recipe.weight_trials()
        return trials and (trials, open_faithfully(trials.model, self.context.runtime))

    def choices(self, levels: Levels) -> dict[str, Decision]:
        return {
            node: decision
            for index, group in enumerate(self.groups)
            for node, decision in group.levels[levels.get(index, 0)].decisions.items()
        }

    def noises(self, trials: Sequence[Levels]) -> list[float]:
        self.ranking = self.ranking or self._prepare_ranking()
        self.count += len(trials)
        if self.fed_weights is not None:
            advance("Searching", self.count, self.count + 1)
            (_, feed), session = self.fed_weights
            lowest = ({x.name for at, x in enumerate(self.groups) if not y.get(at)} for y in trials)
            return [_noise(self.ranking, session.with_inputs(feed(x))) for x in lowest]
        executor, choices = self.context.executor, [self.choices(levels) for levels in trials]
        if len(choices) == 1:
            return _noises(self.ranking, choices)
        # Each batch carries the whole recipe to a worker, so workers get few and large ones.
        size = 1 if executor.workers == 1 else math.ceil(len(choices) / executor.workers)
        batches = [choices[start : start + size] for start in range(0, len(choices), size)]
        results = executor.map(_noises, self.ranking, batches)
        return [noise for x in track(results, "Ranking nodes", len(batches)) for noise in x]

    def confirm(self, levels: Levels) -> greedy.Outcome:
        self.count += 1
        vars(self).pop("fed_weights", None)  # the ranking is over, and its session holds memory
        advance("Searching", self.count, self.count + 1)
        model = self.recipe.lower(self.recipe.replan(self.choices(levels)))
        session, results = open_faithfully(model, self.context.runtime, self.context.target), []
        for reference in self.references:
            try:
                results.append(reference.measure(session, self.metrics))
            except SampleError:
                return greedy.Outcome(False, False, math.inf, math.inf)
            if not self.budget.holds(results[-1]):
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
            kl=self.budget.kl_of(results[hardest]),
        )

    def worth(self, levels: Levels) -> Worth:
        plan = self.recipe.replan(self.choices(levels))
        lowered = self.recipe.lower(plan)
        return worth_of(self.recipe.model, plan, lowered, self.shapes, self.largest_size)

    def _prepare_ranking(self) -> _Ranking:
        """Few samples can be afforded, so take those that the first plan did worst on."""
        reference, measurement = self.hardest or (self.references[0], None)
        runtime, target = self.context.runtime, self.context.target
        metrics = replace(self.metrics, metric=None)
        if metrics.kinds.next_token:
            count = len(within_token_limit(reference.samples, metrics, _RANKING_TOKENS))
            return _Ranking(self.recipe, runtime, target, metrics, reference.first(count))
        affordable = math.ceil(_RANKING_MULTIPLY_ADDS / model_time(self.recipe.model, self.shapes))
        limit = _MAX_CONFIRMING_STEPS if reference.samples.state else _MAX_RANKING_SAMPLES
        count = min(affordable, limit)
        if measurement is None or reference.samples.state:
            reference = reference.first(count)
        else:
            reference = reference.at(measurement.noisiest_samples()[:count])
        return _Ranking(self.recipe, runtime, target, metrics, reference)


def confirming_limit(samples: Samples) -> int:
    """How many of a set's samples a plan is confirmed on."""
    return _MAX_CONFIRMING_STEPS if samples.state else _MAX_CONFIRMING_SAMPLES


def meet_budget(
    recipe: Recipe,
    context: Context,
    budget: Budget,
    metrics: MetricSettings,
    original: Session,
    sample_sets: Sequence[Samples],
    thrift: greedy.Thrift,
    sizes: FileSizes,
) -> tuple[Plan, SearchResult, list[str]]:
    """The cheapest plan found that holds on every set. Failing that, the first plan and why."""
    limit = confirming_limit(sample_sets[0])
    groups = recipe.fallback_groups()
    if sizes.allowed < math.inf and any(group.levels[-1].added_bytes for group in groups):
        room = sizes.allowed - file_size(recipe.lower(recipe.plan))
        thrift = replace(thrift, room=max(room - _SLACK * sizes.allowed, 0))
    with ExitStack() as stack:
        stack.callback(advance, "Searching", 1, 1)
        references = [
            stack.enter_context(recorded(original, x, limit, metrics)) for x in sample_sets
        ]
        trials = _ModelTrials(recipe, groups, context, budget, metrics, references, min(sizes))
        found = greedy.search(groups, trials, thrift)
    plan = recipe.replan(trials.choices(found.levels)) if found.promotions else recipe.plan
    kept = fallbacks_of(found, groups, plan, recipe.lower(plan)) if found.promotions else []
    before, after = found.before, found.after
    result = SearchResult(trials.count, before.sqnr_db, after.sqnr_db, kept, before.kl, after.kl)
    return explained(plan, result), result, [] if after.holds else [_why_none(found, thrift)]


def _why_none(found: greedy.Found, thrift: greedy.Thrift) -> str:
    failure, worth = "The search found no lowered model that meets the budget", found.refused
    failure += " within --max-size" * (thrift.room < math.inf)
    if worth is None or not worth.share:
        return f"{failure}."
    return (
        f"{failure} and is worth having: the best converts {worth.work:.1%} of the work and "
        f"{worth.weights:.1%} of the weights, and one of them must reach {NEGLIGIBLE_SHARE:.0%}."
    )
