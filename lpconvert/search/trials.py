"""Give the search what it asks for: lower a plan, run it, and measure it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, model_time
from lpconvert.errors import SampleError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import Measurement, MetricSettings
from lpconvert.evaluate.session import open_faithfully
from lpconvert.passes.emulate_half import runnable
from lpconvert.plan import Decision, FallbackGroup, Plan
from lpconvert.precisions.base import Context, Recipe, WeightTrials
from lpconvert.progress import advance, remark
from lpconvert.results import SearchResult
from lpconvert.runtime import Session
from lpconvert.samples import Samples
from lpconvert.samples.run import spread_samples
from lpconvert.search import greedy
from lpconvert.search.borders import Levels
from lpconvert.search.gains import explained, fallbacks_of
from lpconvert.search.partial_trials import PartialTrials
from lpconvert.search.reference_cache import ReferenceOutputs, recorded, within_token_limit
from lpconvert.search.worth import NEGLIGIBLE_SHARE, Worth, file_size, worth_of
from lpconvert.settings.effort import NORMAL, Effort

# Limits on one trial, which keep the search's time and memory independent of the sample count.
_RANKING_MULTIPLY_ADDS, _MAX_RANKING_SAMPLES = 4e9, 32
_RANKING_TOKENS = 192
# Of the allowed size, for what a level does not count, such as names and alignment.
_SLACK = 0.002
_STEPS_PER_SAMPLE = 8
# Each worker loads the baseline for itself, which a few trials do not repay.
_LEAST_SHARED_TRIALS = 8
SEARCHING = "Searching"

_Result = TypeVar("_Result")


class FileSizes(NamedTuple):
    """In bytes."""

    original: float = math.inf
    """No safety margin takes the file above this."""
    allowed: float = math.inf


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C came after a model that is worth having had met the budget."""

    def __init__(self, model: ir.Model, outcome: greedy.Outcome) -> None:
        super().__init__()
        self.model, self.outcome = model, outcome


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
    ranking: PartialTrials | None = None
    hardest: tuple[ReferenceOutputs, Measurement] | None = None
    best: tuple[Levels, greedy.Outcome] | None = None
    """The cheapest that holds or, until one does, the nearest."""
    _last_lowered: dict[object, tuple[Plan, ir.Model]] = field(default_factory=dict)

    @cached_property
    def shapes(self) -> Shapes:
        return self.context.shapes(runnable(self.recipe.model))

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
        self._last_lowered.clear()  # a large model's ranking needs the room
        self.ranking = self.ranking or self._prepare_ranking()
        ranking, executor = self.ranking, self.context.executor
        noises: Iterable[float]
        if self.fed_weights is not None:
            (_, feed), session = self.fed_weights
            lowest = ({x.name for at, x in enumerate(self.groups) if not y.get(at)} for y in trials)
            noises = (ranking.noise_of(session.with_inputs(feed(x))) for x in lowest)
        elif executor.workers == 1 or len(trials) < _LEAST_SHARED_TRIALS:
            noises = (noise for x in trials for noise in ranking.noises([self.choices(x)]))
        else:
            choices = [self.choices(levels) for levels in trials]
            size = math.ceil(len(choices) / executor.workers)
            batches = [choices[start : start + size] for start in range(0, len(choices), size)]
            noises = chain.from_iterable(executor.map(PartialTrials.noises, ranking, batches))
        return [self._counted(noise) for noise in noises]

    def confirm(self, levels: Levels) -> greedy.Outcome:
        vars(self).pop("fed_weights", None)  # the ranking is over, and its session holds memory
        outcome = self._counted(self._outcome(levels))
        if self.best is None or self._standing(levels, outcome) < self._standing(*self.best):
            self.best = levels, outcome
            verdict = "meets" if outcome.holds else "misses"
            remark(SEARCHING, f"the best so far {verdict} the budget{outcome.figure}")
        return outcome

    def interruption(self) -> KeyboardInterrupt:
        if self.best is None or not self.best[1].holds:
            return KeyboardInterrupt("No model had met the budget yet, so none was written.")
        levels, outcome = self.best
        if levels and self.worth(levels).is_negligible(self.worth({})):
            return KeyboardInterrupt(
                "No model worth having had met the budget, so none was written."
            )
        return SearchInterrupted(self.lowered(levels)[1], outcome)

    def _counted(self, result: _Result) -> _Result:
        self.count += 1
        advance(SEARCHING, self.count, None)
        return result

    def _standing(self, levels: Levels, outcome: greedy.Outcome) -> tuple[bool, float]:
        cost = sum(self.groups[index].levels[level].cost for index, level in levels.items())
        return not outcome.holds, cost if outcome.holds else outcome.excess

    def _outcome(self, levels: Levels) -> greedy.Outcome:
        _, model = self.lowered(levels)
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
        # Near-duplicates agree with each other, so the error is that of their few sources. A plan
        # that the search has raised needs no such floor, as it goes on to buy a margin in any case.
        sources = len(set(self.context.groups))
        least_factor = 1 + 1 / math.sqrt(sources) if sources and not levels else 1.0
        return greedy.Outcome(
            holds=all(map(self.budget.holds, results)),
            holds_with_margin=all(self.budget.holds(x, with_margin=True) for x in results),
            excess=excess,
            noise=max(result.noise_ratio for result in results),
            error_factor=max(upper / excess if 0 < excess < math.inf else 1.0, least_factor),
            outlier_ratio=max(x.outlier_ratio for result in results for x in result.outputs),
            kl=self.budget.kl_of(results[hardest]),
        )

    def worth(self, levels: Levels) -> Worth:
        return worth_of(self.recipe.model, *self.lowered(levels), self.shapes, self.largest_size)

    def lowered(self, levels: Levels) -> tuple[Plan, ir.Model]:
        """The last one is kept, since a plan's worth and its outcome are asked for together."""
        if (key := frozenset(levels.items())) not in self._last_lowered:
            self._last_lowered.clear()
            plan = self.recipe.replan(self.choices(levels))
            self._last_lowered[key] = plan, self.recipe.lower(plan)
        return self._last_lowered[key]

    def _prepare_ranking(self) -> PartialTrials:
        """Few samples can be afforded, so take those that the first plan did worst on."""
        reference, measurement = self.hardest or (self.references[0], None)
        samples, metrics = reference.samples, replace(self.metrics, metric=None)
        if metrics.kinds.next_token:
            count = len(within_token_limit(samples, metrics, _RANKING_TOKENS))
        else:
            time = model_time(self.recipe.model, self.shapes)
            limit = len(samples) if samples.state else _MAX_RANKING_SAMPLES
            count = min(math.ceil(_RANKING_MULTIPLY_ADDS / time), limit)
        if measurement is None or samples.state or metrics.kinds.next_token:
            reference = reference.first(count)
        else:
            reference = reference.at(measurement.noisiest_samples()[:count])
        highest = self.choices({at: len(x.levels) - 1 for at, x in enumerate(self.groups)})
        leaders, context = {group.name for group in self.groups}, self.context
        return PartialTrials(
            self.recipe, context.runtime, context.target, metrics, reference, highest, leaders
        )


def confirming_limit(samples: Samples, effort: Effort = NORMAL) -> int:
    """How many of a set's samples a plan is confirmed on."""
    return effort.confirming_samples * (_STEPS_PER_SAMPLE if samples.state else 1)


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
    limit = confirming_limit(sample_sets[0], thrift.effort)
    groups = recipe.fallback_groups()
    if sizes.allowed < math.inf and any(group.levels[-1].added_bytes for group in groups):
        room = sizes.allowed - file_size(recipe.lower(recipe.plan))
        thrift = replace(thrift, room=max(room - _SLACK * sizes.allowed, 0))
    first, *others = sample_sets
    if others:
        time = model_time(recipe.model, context.shapes(runnable(recipe.model)))
        affordable = max(min(thrift.effort.confirming_work / time, limit), len(first))
        others = [
            spread_samples(x, math.ceil(affordable / len(x) * len(x.streams))) for x in others
        ]
    with ExitStack() as stack:
        references = [
            stack.enter_context(recorded(original, x, limit, metrics)) for x in (first, *others)
        ]
        trials = _ModelTrials(recipe, groups, context, budget, metrics, references, min(sizes))
        try:
            found = greedy.search(groups, trials, thrift)
        except KeyboardInterrupt:
            raise trials.interruption() from None
    plan, kept = recipe.plan, []
    if found.promotions:
        plan, lowered = trials.lowered(found.levels)
        kept = fallbacks_of(found, groups, plan, lowered)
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
