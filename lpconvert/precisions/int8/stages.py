"""The int8 stages in order. Each takes values and returns one.

prepare -> plan -> smooth -> calibrate -> choose patterns -> check kernels -> fp16 remainder
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, least_shapes
from lpconvert.analysis.left_out import left_out_warnings
from lpconvert.graph.walk import opset_of
from lpconvert.plan import Decision, Plan, Reason
from lpconvert.precisions.base import Context, Recipe
from lpconvert.precisions.int8 import planner
from lpconvert.precisions.int8.config_warnings import config_warnings, has_int8_form
from lpconvert.precisions.int8.dynamic_notes import float_convolution_notes
from lpconvert.precisions.int8.fit_qparams import calibrate_plan
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.import_qat import saturating_layers
from lpconvert.precisions.int8.kernel_check import integer_kernels, is_integer_kernel
from lpconvert.precisions.int8.lower import Int8Lowering
from lpconvert.precisions.int8.never_varied import (
    unvaried_inputs,
    unvaried_notes,
    unvaried_values,
    withdraw_unvaried,
)
from lpconvert.precisions.int8.prepare import idle_options, int8_form, weight_limits
from lpconvert.precisions.int8.recipe import Int8Recipe
from lpconvert.precisions.int8.rules import activations, dynamic, speed
from lpconvert.precisions.int8.rules.smoothing import SmoothingStep, choose_smoothing
from lpconvert.precisions.int8.scales_file import Scales
from lpconvert.precisions.int8.smooth import apply_smoothing
from lpconvert.precisions.with_fp16 import with_fp16_remainder
from lpconvert.quant.gptq import WeightLimits
from lpconvert.quant.quantized_weight import CalibrationResult
from lpconvert.runtime import Runtime
from lpconvert.samples import Samples
from lpconvert.settings.options import QuantizationOptions


def int8_recipe(
    model: ir.Model,
    context: Context,
    options: QuantizationOptions,
    saved: Scales | None = None,
    *,
    may_run: bool = True,
    replayed: Plan | None = None,
    keep_cache_types: bool = True,
) -> Recipe:
    target, conventions = context.target, context.target.int8
    limits = weight_limits(target, options, may_run=may_run)
    prepared, trained = int8_form(model, target, context.policy)
    graph = Int8Graph(prepared, context.policy, conventions)
    unheeded = config_warnings(graph)
    given = saved.qparams(conventions) if saved else {}
    fixed_inputs, unvaried = _unvaried(prepared, context.samples, saved)
    known = CalibrationResult(given, trained, unvaried=unvaried)
    qat = frozenset(x.name for x in graph.layers.values() for w in x.weights if w.key in trained)
    shapes = _shapes(prepared, context, saved, may_probe=options.dynamic)
    observe, survey = (partial(x.observe, prepared) for x in (context, context.surveying()))
    smooths = saved is None and context.samples is not None and not options.weights_only

    if replayed is not None:
        graph = graph.refusing(activations.refuse_as_saved(graph, replayed))
    if smooths and not options.dynamic:
        graph = graph.refusing(activations.refuse_unlike_channels(graph, survey))
    elif saved is not None and context.samples is None:
        graph = graph.refusing(activations.refuse_unscaled(graph, given))
    decisions = planner.plan_layers(
        graph,
        shapes,
        qat,
        weights_only=options.weights_only,
        ignore_speed=options.ignore_speed or options.dynamic,
        must_be_reached=context.samples is not None or not options.dynamic,
    )
    if options.dynamic:
        planned = {x for x, y in replayed.decisions.items() if y.is_lowered} if replayed else ()
        wanted = graph.layers if options.ignore_speed else planned
        decisions |= dynamic.decide_dynamic(graph, decisions, shapes, wanted)
        graph = graph.with_dynamic(decisions)
    decisions |= withdraw_unvaried(graph, decisions, known)
    # Before smoothing, which can then even out what such a Concat hands on.
    decisions |= planner.refuse_concats(graph, graph.plan(decisions), known.activations, survey)
    if conventions.microsoft_ops:
        im2col = speed.im2col_convolutions(graph, graph.plan(decisions), shapes)
        graph = replace(graph, im2col=graph.im2col | im2col)

    headrooms: Mapping[str, float] = {}
    plan, steps = graph.plan(decisions), list[SmoothingStep]()
    products = frozenset(graph.dynamic_inputs(plan))
    if smooths:
        allowed = conventions.cpu_kernels and (options.method == "auto" or options.dynamic)
        frozen = qat | {x for x, y in graph.dynamic_inputs(plan).items() if y.name in unvaried}
        steps = choose_smoothing(
            graph, plan, shapes, frozen, observe, context.groups, allows_row_scales=allowed
        )
    elif options.dynamic and conventions.cpu_kernels:
        steps = dynamic.row_scales_after_gelu(graph, plan, shapes)
    if smooths or steps:
        smoothed, headrooms, fixed = apply_smoothing(prepared, steps)
        known = replace(known, activations=fixed)
        by_row = (name for x in steps if x.smoothing.least_peak is not None for name in x.layers)
        decisions |= dict.fromkeys(by_row, planner.BY_ROW)
        graph = replace(graph, model=smoothed)
        shapes = context.shapes(smoothed) if smooths else shapes
        decisions = dict.fromkeys(graph.layers, planner.OUTLIER_PRODUCT) | decisions
        graph = graph.with_dynamic(decisions) if options.dynamic else graph

    plan = graph.plan(decisions)
    calibration = calibrate_plan(graph, plan, known, headrooms, options, limits, context)
    decisions |= withdraw_unvaried(graph, decisions, calibration)
    decisions |= planner.withdraw_uncalibrated(graph, decisions, calibration)

    notes = [
        *idle_options(options),
        *unheeded,
        *unvaried_notes(fixed_inputs),
        *_notes(model, graph, decisions, limits),
        *(float_convolution_notes(graph, decisions, shapes) if options.dynamic else ()),
    ]
    at_risk = graph.layers.values() if conventions.saturates else ()
    saturating = saturating_layers(at_risk, trained, limits)
    finders = frozenset(graph.dynamic_inputs(plan))
    lowering = Int8Lowering(
        conventions, graph.im2col | products, saturating, finders, graph.excluded_biases
    )
    recipe = Int8Recipe(graph, decisions, calibration, lowering, limits, shapes, qat, notes)
    if conventions.cpu_kernels:
        recipe = _choose_cpu_patterns(recipe)
    # What `--dynamic` lowers is written as its kernel, and cannot fall back to float.
    patterns = (y for x, y in graph.layers.items() if not (x in products or graph.is_dynamic(x)))
    may_fall_back = any(x.data_slots and decisions[x.name].is_lowered for x in patterns)
    if conventions.cpu_kernels and may_run and may_fall_back:
        keep = frozenset(graph.layers) if options.ignore_speed else qat
        recipe = _check_kernels(recipe, context.runtime, keep)
    left_out = left_out_warnings(recipe.model, recipe.plan, graph.precision, recipe.shapes)
    recipe = replace(recipe, notes=[*recipe.notes, *left_out])
    if not conventions.fp16_remainder:
        return recipe
    context = replace(context, runtime=replace(context.runtime, optimises=False))
    is_quantizable = partial(has_int8_form, graph=recipe.graph)
    return with_fp16_remainder(recipe, context, is_quantizable, keep_cache_types=keep_cache_types)


def _shapes(model: ir.Model, context: Context, saved: Scales | None, *, may_probe: bool) -> Shapes:
    if context.samples is None and saved:
        return saved.shapes
    if context.samples is None and may_probe:
        return {**least_shapes(model), **replace(context, samples=context.probes).shapes(model)}
    return context.shapes(model)


def _unvaried(
    model: ir.Model, samples: Samples | None, saved: Scales | None
) -> tuple[Sequence[str], frozenset[str]]:
    """The inputs that never varied, and the values that therefore get no scale."""
    if samples is None:
        return (saved.unvaried_inputs, saved.unvaried) if saved else ((), frozenset())
    inputs = unvaried_inputs(samples)
    return inputs, unvaried_values(model, inputs)


def _choose_cpu_patterns(recipe: Int8Recipe) -> Int8Recipe:
    graph = recipe.graph
    products = speed.explicit_products(graph, recipe.plan, recipe.shapes)
    integer_ops = recipe.lowering.integer_ops | (products - recipe.qat_layers)
    sums = speed.residuals_to_keep_unfused(graph)
    foldable = speed.free_to_fold(graph, recipe.plan)
    lowering = replace(recipe.lowering, integer_ops=integer_ops, sums=sums, foldable=foldable)
    return replace(recipe, lowering=lowering)


def _check_kernels(recipe: Int8Recipe, runtime: Runtime, keep: frozenset[str]) -> Int8Recipe:
    """Repair or withdraw whatever the runtime would run in float."""
    kernels = integer_kernels(recipe.lower(recipe.plan), runtime)
    in_float = {
        name: kernels[name]
        for name, decision in recipe.plan.decisions.items()
        if decision.is_lowered and name in kernels and not is_integer_kernel(kernels[name])
    }
    products, withdrawn = planner.repair_float_kernels(recipe.graph, in_float, keep)
    lowering = replace(recipe.lowering, integer_ops=recipe.lowering.integer_ops | products)
    return replace(recipe, decisions={**recipe.decisions, **withdrawn}, lowering=lowering)


def _notes(
    original: ir.Model, graph: Int8Graph, decisions: Mapping[str, Decision], limits: WeightLimits
) -> list[str]:
    notes = []
    if (opset := opset_of(graph.model)) != opset_of(original):
        notes.append(
            f"The opset was raised from {opset_of(original)} to {opset} for {graph.precision}."
        )
    multiplies = any(decisions[x].is_lowered and y.data_slots for x, y in graph.layers.items())
    if multiplies and graph.conventions.cpu_kernels and limits == WeightLimits():
        notes.append(
            "The weights use all 8 bits. For x86 processors without VNNI, add --reduce-range."
        )
    if unreached := sum(x.reason is Reason.NOT_MEASURED for x in decisions.values()):
        notes.append(
            "No sample reached 1 layer. It keeps float arithmetic, and is not measured."
            if unreached == 1
            else f"No sample reached {unreached} layers. "
            "They keep float arithmetic, and are not measured."
        )
    return notes
