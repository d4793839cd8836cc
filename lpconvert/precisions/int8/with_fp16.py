"""int8 with the rest in fp16, for a target that takes each layer's precision from the file."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from lpconvert.cluster import SerialExecutor
from lpconvert.plan import Decision, FallbackGroup, Plan, Precision, Reason
from lpconvert.precisions.base import Context, Recipe
from lpconvert.precisions.half.recipe import half_recipe
from lpconvert.settings.config import resolve_config


@dataclass(frozen=True)
class WithFp16Remainder:
    """Plans speak of int8 alone. Each lowering then goes through the fp16 conversion."""

    quantized: Recipe
    context: Context
    """For fp16, without samples."""
    notes: Sequence[str]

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

    def lower(self, plan: Plan) -> ir.Model:
        # A layer that was raised all the way to fp32 is meant to be exact.
        changed = (name for name, first in self.plan.decisions.items() if first.changes_model)
        raised = [name for name in changed if not plan[name].changes_model]
        context = _excluding(self.context, raised)
        half = half_recipe(self.quantized.lower(plan), Precision.FP16, context)
        return half.lower(half.plan)

    def scales(self, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
        return self.quantized.scales(plan)


def with_fp16_remainder(quantized: Recipe, context: Context) -> WithFp16Remainder:
    overrides = replace(context.policy.overrides, include_ops=(), include_nodes=())
    policy = replace(resolve_config("fp16", {}).policy, overrides=overrides)
    # Ranges are observed once. They hardly depend on which layers the search keeps in float.
    context = replace(context, policy=policy)
    first = half_recipe(quantized.lower(quantized.plan), Precision.FP16, context)
    unsafe = (Reason.OVERFLOW, Reason.UNDERFLOW)
    out_of_range = [name for name, x in first.plan.decisions.items() if x.reason in unsafe]
    notes = [*quantized.notes, *first.notes]
    if out_of_range:
        notes.append(f"{len(out_of_range)} float nodes pass fp16's range and stay in fp32.")
    later = Context(policy, context.target, context.runtime, SerialExecutor())
    return WithFp16Remainder(quantized, _excluding(later, out_of_range), notes)


def _excluding(context: Context, nodes: Sequence[str]) -> Context:
    policy = context.policy
    excluded = (*policy.overrides.exclude_nodes, *map(glob.escape, nodes))
    overrides = replace(policy.overrides, exclude_nodes=excluded)
    return replace(context, policy=replace(policy, overrides=overrides))
