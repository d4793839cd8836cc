"""From a fused fp32 model to a lowered one: calibrate, plan, search and lower."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from lpconvert.analysis.kv_cache import find_cache
from lpconvert.analysis.left_out import LEFT_OUT
from lpconvert.analysis.runtime_versions import may_be_too_old
from lpconvert.cluster import Executor, open_executor
from lpconvert.commands.old_versions import require_runtime
from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.commands.tf32_check import search_target
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.passes.exact_block_products import has_block_products
from lpconvert.plan import Plan, Precision, Reason
from lpconvert.precisions.base import Context, Recipe
from lpconvert.precisions.blockwise.options import asks_for_blocks, suits_blocks
from lpconvert.precisions.blockwise.recipe import blockwise_recipe
from lpconvert.precisions.half.recipe import half_recipe
from lpconvert.precisions.int8.dynamic_notes import batch_notes, unreached_notes
from lpconvert.precisions.int8.prepare import check_replay, weight_limits
from lpconvert.precisions.int8.scales_file import read_scales
from lpconvert.precisions.int8.split import split_samples
from lpconvert.precisions.int8.stages import int8_recipe
from lpconvert.precisions.plan_file import replayable
from lpconvert.precisions.with_fp16 import WithFp16Remainder, with_fp16_remainder
from lpconvert.progress import stage
from lpconvert.results import SearchResult
from lpconvert.runtime import Session
from lpconvert.samples import Samples
from lpconvert.samples.decoder import find_decoder
from lpconvert.samples.run import first_samples, run_samples, spread_samples
from lpconvert.samples.state import state_pairs
from lpconvert.search.greedy import Thrift
from lpconvert.search.trials import SEARCHING, FileSizes, meet_budget
from lpconvert.settings.effort import EFFORTS, Effort
from lpconvert.settings.options import QuantizationOptions, Settings
from lpconvert.settings.policy import Policy
from lpconvert.target import Target

# The coarser the format, the more its user wants speed and size over margin.
_SPARE_COST, _QUANTIZED_SPARE_COST = {Precision.FP16: 0.5, Precision.BF16: 0.1}, 0.05
# There are hundreds of matrices, each a tiny share of the whole.
_BLOCKS_RESOLUTION = 0.03


@dataclass
class Lowered:
    model: ir.Model
    fp32: ir.Model
    """The fp32 model whose inner values correspond to `model`'s."""
    plan: Plan | None = None
    recipe: Recipe | None = None
    search: SearchResult | None = None
    held_out: Samples | None = None
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Why the search has nothing to offer."""
    explained: Plan | None = None
    """For the report, where `plan` alone does not say why each node has its precision."""


@dataclass(frozen=True)
class LoweringStages:
    reference: ReferenceModel
    precision: Precision
    target: Target
    settings: Settings
    policy: Policy
    budget: Budget
    metrics: MetricSettings

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.settings.effort]

    def lower(self, model: ir.Model, saved: Plan | None) -> Lowered:
        reference, settings, precision = self.reference, self.settings, self.precision
        if precision is Precision.FP32:
            return Lowered(model, model)
        with open_executor(settings.jobs, settings.scheduler) as executor:
            fitting, held_out, groups = self._split(model, executor)
            policy, runtime, probes = self.policy, reference.runtime, reference.probes
            pairs = state_pairs(settings.state, model)
            context = Context(
                policy, self.target, runtime, executor, fitting, probes, groups, pairs, self.effort
            )
            recipe = self._recipe(model, context, saved, has_held_out=held_out is not None)
            plan, search, notes, failures = recipe.plan, None, list(recipe.notes), list[str]()
            if saved:
                choices, refusals = replayable(saved, plan)
                notes = [note for note in notes if not note.startswith(LEFT_OUT)] + refusals
                plan = recipe.replan(choices)
            elif settings.search and fitting and self._misses_budget_by_itself(fitting):
                notes.append("No search ran, since the original misses the budget against itself.")
            elif settings.search and fitting and reference.session and plan.changes_model:
                if may_be_too_old():  # or the search's first trial would fail, and not say why
                    require_runtime(recipe.lower(plan), "the result", runtime, self.target)
                sets = [x for x in (held_out, fitting) if x is not None]
                # A passage holds many tokens, so the held-out ones are enough, and a run is slow.
                sets = sets[:1] if self.metrics.kinds.next_token else sets
                target = search_target(reference, self.budget, self.metrics, self.target)
                context = replace(context, target=target)
                plan, search, failures = self._search(recipe, context, reference.session, sets)
                if search.kept and target.tf32 != self.target.tf32:
                    notes.append("The search's figures are without TF32, which left it no room.")
            notes += self._effort_notes(fitting)
            if plan.is_dynamic and fitting is None and reference.session is not None:
                judged = replace(context, samples=reference.eval)
                notes += unreached_notes(recipe.model, plan, partial(judged.observe, recipe.model))
        if not plan.changes_model and settings.keep_io_types:
            is_done = precision.is_quantized and has_block_products(model)
            why = " Its weights are in blocks already." * is_done
            notes.append(f"No node was eligible for {precision}.{why}")
            return Lowered(model, model, plan, notes=notes)
        notes += self._padding_notes(plan, fitting)
        with stage("Lowering"):
            if isinstance(recipe, WithFp16Remainder):
                result, explained = recipe.lower_explained(plan)
            else:
                result, explained = recipe.lower(plan), None
        return Lowered(
            result, recipe.model, plan, recipe, search, held_out, notes, failures, explained
        )

    def _misses_budget_by_itself(self, samples: Samples) -> bool:
        """A search would then spend minutes on ranking random numbers."""
        original = self.reference.session
        if original is None or not self.reference.own_noise:
            return False
        first_run = list(run_samples(original, few := first_samples(samples, 2)))
        return not self.budget.holds(self.metrics.measure(first_run, original, few))

    def _effort_notes(self, fitting: Samples | None) -> list[str]:
        most, calib = self.effort.fitting_samples, self.reference.calib
        is_cut = fitting and calib and most and len(calib.streams) > most
        if not (is_cut and self.precision.is_quantized):
            return []
        return [f"--effort {self.settings.effort} used only {most} of the calibration samples."]

    def _padding_notes(self, plan: Plan, samples: Samples | None) -> list[str]:
        """A mask hides padding from attention, but not from a scale that is found at run time."""
        logits = self.metrics.kinds.next_token
        count = sum(x.reason is Reason.DYNAMIC for x in plan.decisions.values())
        if count and plan.is_dynamic:
            return batch_notes(self.reference.model, count)
        if not (count and samples and logits and logits.tokens.mask):
            return []
        if not all(logits.real(feed, None).all() for feed in samples):
            return []
        return [
            f"No sample holds padding, which can coarsen the input scale of {count} of the layers. "
            "If you pad, calibrate with --batch-size 4, or add --block-size 32."
        ]

    def _split(
        self, model: ir.Model, executor: Executor
    ) -> tuple[Samples | None, Samples | None, Sequence[int]]:
        """Only quantizing fits anything to the samples, and so needs some to check the fit on."""
        samples = self.reference.calib if self.settings.verify else None
        if samples is None or not self.precision.is_quantized:
            return samples, None, ()
        if (most := self.effort.fitting_samples) and len(samples.streams) > most:
            samples = spread_samples(samples, most)
        return split_samples(model, samples, self.settings.seed, self.reference.runtime, executor)

    @stage(SEARCHING)
    def _search(
        self, recipe: Recipe, context: Context, original: Session, sets: list[Samples]
    ) -> tuple[Plan, SearchResult, list[str]]:
        size, share = self.reference.file.size, self.settings.max_size
        sizes = FileSizes(size, math.inf if share is None else share * size)
        least = _BLOCKS_RESOLUTION if self._is_in_blocks(recipe.model, None) else 0.0
        spare_cost = _SPARE_COST.get(self.precision, _QUANTIZED_SPARE_COST)
        resolution = max(self.effort.resolution, least) if self.precision.is_quantized else 0.0
        thrift = Thrift(spare_cost, resolution, effort=self.effort)
        return meet_budget(
            recipe, context, self.budget, self.metrics, original, sets, thrift, sizes
        )

    def _is_in_blocks(self, model: ir.Model, replayed: Plan | None) -> bool:
        options = self.settings.only(QuantizationOptions)
        if asks_for_blocks(options) or (replayed and replayed.is_blockwise):
            return True
        is_open = self.precision is Precision.INT8 and replayed is None
        is_decoder = self.metrics.kinds.next_token is not None
        if options.dynamic and self.reference.session is None:  # only a run shows its logits
            is_decoder = find_decoder(model, find_cache(model)) is not None
        return is_open and is_decoder and suits_blocks(model, self.target, options)

    @stage("Planning")
    def _recipe(
        self, model: ir.Model, context: Context, replayed: Plan | None, *, has_held_out: bool
    ) -> Recipe:
        settings, precision = self.settings, self.precision
        if not precision.is_quantized:
            return half_recipe(
                model,
                precision,
                context,
                keep_io_types=settings.keep_io_types,
                keep_cache_types=settings.keep_cache_types,
            )
        options = settings.only(QuantizationOptions)
        keeps_cache = settings.keep_cache_types
        if replayed is not None:
            check_replay(replayed, options)
        if self._is_in_blocks(model, replayed):
            limits = weight_limits(self.target, options, may_run=settings.verify)
            recipe: Recipe = blockwise_recipe(
                model, context, options, limits, replayed, has_held_out=has_held_out
            )
            if self.target.blocks.fp16_remainder:
                recipe = with_fp16_remainder(recipe, context, keep_cache_types=keeps_cache)
            return recipe
        saved = read_scales(options.scales, self.reference.file.digest) if options.scales else None
        return int8_recipe(
            model,
            context,
            options,
            saved,
            may_run=settings.verify,
            replayed=replayed,
            keep_cache_types=keeps_cache,
        )
