"""The fp16 and bf16 conversions."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.float_formats import HALF_FORMATS, HalfFormat
from lpconvert.analysis.kv_cache import find_cache
from lpconvert.analysis.left_out import left_out_warnings
from lpconvert.errors import ModelError
from lpconvert.graph.op_traits import ATTENTIONS, PRODUCTS
from lpconvert.graph.serde import to_skeleton
from lpconvert.graph.walk import (
    is_fp32,
    name_of,
    nodes_of,
    op_name,
    op_names,
    opset_of,
    required_input,
)
from lpconvert.passes.emulate_half import runnable
from lpconvert.passes.guard_loops import guard_loops
from lpconvert.passes.raise_opset import raise_opset
from lpconvert.plan import Decision, FallbackGroup, Plan, Precision
from lpconvert.precisions.base import Context
from lpconvert.precisions.half.fallbacks import half_fallback_groups
from lpconvert.precisions.half.lower import HalfLowering, lower_half
from lpconvert.precisions.half.observe import observe, shapes_seen, unseen_note
from lpconvert.precisions.half.opset import target_note, wanted_opsets
from lpconvert.precisions.half.planner import PartialPlan, Planner, fp32_nodes
from lpconvert.target import Target


@dataclass(frozen=True)
class HalfRecipe:
    model: ir.Model
    partial: PartialPlan
    plan: Plan
    notes: Sequence[str]
    context: Context | None
    """None in a worker, which only lowers."""
    guards_loops: bool

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        shapes = self.context.shapes(runnable(self.model)) if self.context else {}
        return half_fallback_groups(self.model, self.partial, self.plan, shapes)

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        return self.partial.plan(choices)

    def lower(self, plan: Plan, part: ir.Model | None = None) -> ir.Model:
        partial, dtype = self.partial, HALF_FORMATS[self.partial.precision].dtype
        lowering = HalfLowering(
            dtype, partial.weights, partial.saturated, partial.masks, partial.half_interface
        )
        model = lower_half(part or self.model, plan, lowering)
        if self.guards_loops:
            guard_loops(model)
        return model

    def scales(self, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
        return {}

    def weight_trials(self) -> None:
        return None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": to_skeleton(self.model), "context": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=state["model"].to_model())


def half_recipe(
    model: ir.Model,
    precision: Precision,
    context: Context,
    *,
    keep_io_types: bool = True,
    keep_cache_types: bool = True,
    needs_fp32: Collection[str] = (),
) -> HalfRecipe:
    """`needs_fp32` are inputs and outputs that an earlier plan, with samples, kept in fp32."""
    policy, target, half = context.policy, context.target, HALF_FORMATS[precision]
    model, notes = _at_best_opset(model, half, target)
    analysis = GraphAnalysis(model)
    notes += policy.check_unlisted(map(op_name, fp32_nodes(analysis)))
    observations, failures = observe(analysis, precision, context)
    names = [name_of(x) for x in (*model.graph.inputs, *model.graph.outputs) if is_fp32(x)]
    wanted = [] if keep_io_types and keep_cache_types else _cache_groups(model, context)
    grouped = set[str]().union(*wanted)
    wanted += [(name,) for name in names if name not in grouped and not keep_io_types]
    wanted = [group for group in wanted if not any(name in needs_fp32 for name in group)]
    in_place = _updated_in_place(model, target)
    possible = [group for group in wanted if in_place.isdisjoint(group)]
    partial = Planner(analysis, half, policy, target, observations, possible).run()
    plan = partial.plan({})
    notes += [*failures, *unseen_note(model, plan, observations)]
    notes += [*target_note(model, plan, half, target), *_left_out(model, plan, precision, context)]
    if not target.computes_in_half:
        notes.append(
            f"On {target.title}, {precision} saves space, not time: "
            f"weights are stored in {precision} and all arithmetic stays in fp32."
        )
    refused = set[str]().union(*wanted) - partial.half_interface
    if kept := [name for name in names if name in refused]:
        notes.append(f"These inputs and outputs need fp32 and keep it: {', '.join(kept)}.")
    return HalfRecipe(model, partial, plan, notes, context, target.guards_loops)


def _cache_groups(model: ir.Model, context: Context) -> list[tuple[str, ...]]:
    """An output must have the type of the input that it feeds."""
    if (cache := find_cache(model, context.state)) is None:
        return []
    return [*cache.pairs, *((name,) for name in cache.of_encoder - dict(cache.pairs).keys())]


def _updated_in_place(model: ir.Model, target: Target) -> set[str]:
    nodes = nodes_of(model, *target.in_place_ops)
    return {name_of(x) for node in nodes for x in (required_input(node, 0), node.outputs[0])}


def _left_out(model: ir.Model, plan: Plan, precision: Precision, context: Context) -> list[str]:
    computes = context.target.computes_in_half
    layers = (plan[name_of(node)] for node in nodes_of(model, *PRODUCTS, *ATTENTIONS))
    needs_shapes = computes and any(x.precision is Precision.FP32 for x in layers)
    shapes = shapes_seen(model, context) if needs_shapes else {}
    return left_out_warnings(model, plan, precision, shapes, wants_arithmetic=computes)


def _at_best_opset(model: ir.Model, half: HalfFormat, target: Target) -> tuple[ir.Model, list[str]]:
    ops, opset, notes = op_names(model), opset_of(model), []
    for wanted in wanted_opsets(model, half, target):
        stays = f"Opset {wanted} would allow more {half.precision}, but"
        if lost := target.lost_kernels(ops, opset, wanted):
            notes.append(f"{stays} ONNX Runtime has no kernel there for {', '.join(lost)}.")
            continue
        try:
            model = raise_opset(model, wanted)
        except ModelError as error:
            notes.append(f"{stays} lpconvert {str(error).rstrip('.')}.")
            continue
        notes.append(f"The opset was raised from {opset} to {wanted} for {half.precision}.")
        break
    return model, notes
