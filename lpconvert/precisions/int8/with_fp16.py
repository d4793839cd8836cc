"""For TensorRT, which takes each layer's precision from the file: int8, and the rest in fp16."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from lpconvert.cluster import SerialExecutor
from lpconvert.plan import Decision, FallbackGroup, Plan, Precision, Reason
from lpconvert.precisions.base import Context, Recipe
from lpconvert.precisions.half.recipe import HalfRecipe
from lpconvert.settings.policy import resolve_policy


class WithHalfRemainder:
    """Plans speak of int8 alone. Each lowering then goes through the fp16 conversion."""

    def __init__(self, quantized: Recipe, context: Context) -> None:
        self._quantized, self._runtime = quantized, context.runtime
        self.plan = quantized.plan
        settings = replace(context.policy.settings, include_ops=(), include_nodes=())
        self._policy = replace(resolve_policy("fp16", {}), settings=settings)
        # Ranges are observed once. They hardly depend on which layers the search keeps in float.
        first = HalfRecipe(
            quantized.lower(self.plan), Precision.FP16, replace(context, policy=self._policy)
        )
        unsafe = (Reason.OVERFLOW, Reason.UNDERFLOW)
        self._out_of_range = [
            name for name, x in first.plan.decisions.items() if x.reason in unsafe
        ]
        self.notes = [*quantized.notes, *first.notes]
        if self._out_of_range:
            self.notes.append(
                f"{len(self._out_of_range)} float nodes pass fp16's range and stay in fp32."
            )

    @property
    def model(self) -> ir.Model:
        return self._quantized.model

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        return self._quantized.fallback_groups()

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        return self._quantized.replan(choices)

    def lower(self, plan: Plan) -> ir.Model:
        exact = [
            name
            for name, x in plan.decisions.items()
            if x.reason is Reason.BUDGET and not x.changes_model
        ]
        settings = self._policy.settings
        excluded = (*settings.exclude_nodes, *map(glob.escape, (*self._out_of_range, *exact)))
        policy = replace(self._policy, settings=replace(settings, exclude_nodes=excluded))
        context = Context(policy, self._runtime, SerialExecutor())
        half = HalfRecipe(self._quantized.lower(plan), Precision.FP16, context)
        return half.lower(half.plan)

    def scales(self, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
        return self._quantized.scales(plan)
