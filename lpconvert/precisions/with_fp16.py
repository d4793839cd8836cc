"""A quantized model with the rest in fp16, for a target that takes each type from the file."""

import glob
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.layers import LayerKind, as_layer, written_op
from lpconvert.analysis.left_out import LEFT_OUT
from lpconvert.cluster import SerialExecutor
from lpconvert.graph.op_traits import QUANTIZERS
from lpconvert.graph.walk import all_nodes, name_of
from lpconvert.plan import Decision, FallbackGroup, Plan, Precision, Reason
from lpconvert.precisions.base import Context, Recipe, WeightTrials
from lpconvert.precisions.half.recipe import half_recipe
from lpconvert.settings.config import resolve_config
from lpconvert.settings.policy import Override, Policy
from lpconvert.wording import counted

_NO_CANDIDATE = (Reason.NOT_FED, Reason.NO_INTEGER_FORM, Reason.TARGET)


@dataclass(frozen=True)
class WithFp16Remainder:
    """Plans speak of quantizing alone. Each lowering then goes through the fp16 conversion."""

    quantized: Recipe
    context: Context
    """For fp16, without samples."""
    notes: Sequence[str]
    needs_fp32: Collection[str]
    """The inputs and outputs that stay in fp32."""
    out_of_range: Mapping[str, Decision]
    """The nodes that `context` excludes, as the samples showed that fp16 cannot hold them."""

    @property
    def model(self) -> ir.Model:
        return self.quantized.model

    @property
    def plan(self) -> Plan:
        return self.quantized.plan

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        return self.quantized.fallback_groups()

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        return self.quantized.replan(choices)

    def lower(self, plan: Plan, part: ir.Model | None = None) -> ir.Model:
        return self.lower_explained(plan, part)[0]

    def lower_explained(self, plan: Plan, part: ir.Model | None = None) -> tuple[ir.Model, Plan]:
        """With `plan`, in which a node that is not even in fp16 has the reason for that."""
        # A layer that was raised all the way to fp32 is meant to be exact.
        changed = (name for name, first in self.plan.decisions.items() if first.changes_model)
        raised = [name for name in changed if not plan[name].changes_model]
        context = _excluding(self.context, raised)
        model = self.quantized.lower(plan, part)
        half = half_recipe(
            model, Precision.FP16, context, keep_cache_types=False, needs_fp32=self.needs_fp32
        )
        reasons = {
            name: self.out_of_range.get(name, decision)
            for name, decision in half.plan.decisions.items()
            if decision.precision is Precision.FP32
            and name in plan.decisions
            and plan[name].reason in _NO_CANDIDATE
            and not plan[name].changes_model
        }
        return half.lower(half.plan), Plan({**plan.decisions, **reasons})

    def scales(self, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
        return self.quantized.scales(plan)

    def weight_trials(self) -> WeightTrials | None:
        return self.quantized.weight_trials()


def _holds_matrix(node: ir.Node) -> bool:
    layer = as_layer(node)
    return layer is not None and layer.kind in (LayerKind.DENSE, LayerKind.TABLE)


def with_fp16_remainder(
    quantized: Recipe,
    context: Context,
    is_quantizable: Callable[[ir.Node], bool] = _holds_matrix,
    *,
    keep_cache_types: bool = True,
) -> WithFp16Remainder:
    policy = _remainder_policy(quantized.model, context.policy, is_quantizable)
    # Ranges are observed once. They hardly depend on which layers the search keeps in float.
    context, model = replace(context, policy=policy), quantized.lower(quantized.plan)
    first = half_recipe(model, Precision.FP16, context, keep_cache_types=keep_cache_types)
    unsafe = (Reason.OVERFLOW, Reason.UNDERFLOW)
    out_of_range = {name: x for name, x in first.plan.decisions.items() if x.reason in unsafe}
    # Its layers that are left out of fp16 are quantized, or have been named already.
    of_half = [note for note in first.notes if not note.startswith(LEFT_OUT)]
    notes = list(dict.fromkeys([*quantized.notes, *of_half]))
    if out_of_range:
        notes.append(f"fp16's range keeps {counted(len(out_of_range), 'float node')} in fp32.")
    later = Context(policy, context.target, context.runtime, SerialExecutor(), state=context.state)
    interface = set(map(name_of, (*model.graph.inputs, *model.graph.outputs)))
    needs_fp32 = interface - first.partial.half_interface
    later = _excluding(later, out_of_range)
    return WithFp16Remainder(quantized, later, notes, needs_fp32, out_of_range)


def _remainder_policy(
    model: ir.Model, policy: Policy, is_quantizable: Callable[[ir.Node], bool]
) -> Policy:
    """Including a node that can be quantized asks for that, and not for fp16 at any risk."""
    included = [
        glob.escape(name_of(node))
        for node in all_nodes(model.graph)
        if policy.override(name_of(node), written_op(node)) is Override.INCLUDE
        and not is_quantizable(node)
    ]
    overrides = replace(policy.overrides, include_ops=(), include_nodes=tuple(included))
    preset = resolve_config("fp16", {}).policy
    remainder = policy.remainder or preset
    # Denying these would put Casts inside the patterns, and cost the layers their int8 kernels.
    lists = {**remainder.lists, **{op: preset.lists[op] for op in QUANTIZERS}}
    return replace(remainder, lists=lists, overrides=overrides)


def _excluding(context: Context, nodes: Collection[str]) -> Context:
    policy = context.policy
    excluded = (*policy.overrides.exclude_nodes, *map(glob.escape, nodes))
    overrides = replace(policy.overrides, exclude_nodes=excluded)
    return replace(context, policy=replace(policy, overrides=overrides))
