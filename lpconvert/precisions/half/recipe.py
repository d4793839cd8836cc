"""The fp16 and bf16 conversions."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes
from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.float_formats import HALF_FORMATS, HalfFormat
from lpconvert.calibrate import observe_ranges, observe_shapes
from lpconvert.errors import ModelError, RunError, SampleError
from lpconvert.graph.serde import to_skeleton
from lpconvert.graph.walk import all_nodes, is_fp32, name_of, op_name, opset_of
from lpconvert.passes.emulate_half import emulate_half, has_half
from lpconvert.passes.raise_opset import raise_opset
from lpconvert.plan import Decision, FallbackGroup, Plan, Precision
from lpconvert.precisions.base import Context
from lpconvert.precisions.half.fallbacks import half_fallback_groups
from lpconvert.precisions.half.lower import HalfLowering, lower_half
from lpconvert.precisions.half.opset import target_note, wanted_opsets
from lpconvert.precisions.half.planner import fp32_nodes, plan_nodes
from lpconvert.precisions.half.rules.observed_range import Observed
from lpconvert.target import Target


class HalfRecipe:
    def __init__(self, model: ir.Model, precision: Precision, context: Context) -> None:
        policy, half = context.policy, HALF_FORMATS[precision]
        target = Target(policy.settings.target or "cuda")
        self.notes: list[str] = []
        self.model = self._at_best_opset(model, half, target)
        analysis = GraphAnalysis(self.model)
        self.notes += policy.check_unlisted(map(op_name, fp32_nodes(analysis)))
        observed = self._observe(context, precision) if target.name != "cpu" else None
        partial = self._partial = plan_nodes(analysis, half, policy, target, observed)
        self._lowering = HalfLowering(
            half.dtype, partial.weights, partial.saturated, partial.half_interface
        )
        self._context: Context | None = context
        self._groups: list[FallbackGroup] | None = None
        self.plan = partial.plan({})
        self.notes += target_note(self.model, self.plan, half, target)
        if target.name == "cpu":
            self.notes.append(
                f"On a CPU, {precision} saves space, not time: "
                f"weights are stored in {precision} and all arithmetic stays in fp32."
            )
        if not policy.settings.keep_io_types:
            self._note_fp32_interface()

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        if self._groups is None:
            self._groups = half_fallback_groups(
                self.model, self._partial, self.plan, self._shapes()
            )
        return self._groups

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        return self._partial.plan(choices)

    def lower(self, plan: Plan) -> ir.Model:
        return lower_half(self.model, plan, self._lowering)

    def scales(self, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"model": to_skeleton(self.model), "_context": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, model=state["model"].to_model())

    def _at_best_opset(self, model: ir.Model, half: HalfFormat, target: Target) -> ir.Model:
        ops, opset = {op_name(node) for node in all_nodes(model.graph)}, opset_of(model)
        for wanted in wanted_opsets(model, half, target):
            stays = f"Opset {wanted} would allow more {half.precision}, but"
            if lost := target.lost_kernels(ops, opset, wanted):
                self.notes.append(
                    f"{stays} ONNX Runtime has no kernel there for {', '.join(lost)}."
                )
                continue
            try:
                raised = raise_opset(model, wanted)
            except ModelError as error:
                self.notes.append(f"{stays} lpconvert {str(error).rstrip('.')}.")
                continue
            self.notes.append(
                f"The opset was raised from {opset} to {wanted} for {half.precision}."
            )
            return raised
        return model

    def _observe(self, context: Context, precision: Precision) -> Observed | None:
        is_synthetic = context.samples is None
        samples = context.probes if is_synthetic else context.samples
        if samples is None or "observed_range" in context.policy.skip_rules:
            return None
        if is_synthetic and precision is Precision.BF16:
            return None  # it has fp32's range, to within a rounding step
        try:
            ranges = observe_ranges(self._runnable(), samples, context.runtime, context.executor)
        except (RunError, SampleError) as error:
            if isinstance(error, SampleError) and not is_synthetic:
                raise
            self.notes.append(f"Overflow was not looked for: {str(error).rstrip('.')}.")
            return None
        return Observed(ranges, is_synthetic)

    def _shapes(self) -> Shapes:
        """Dynamic sizes, for the cost of each level. A search always has samples."""
        if self._context is None or self._context.samples is None:
            return {}
        return observe_shapes(self._runnable(), self._context.samples, self._context.runtime)

    def _runnable(self) -> ir.Model:
        return emulate_half(self.model) if has_half(self.model) else self.model

    def _note_fp32_interface(self) -> None:
        graph = self.model.graph
        names = [name_of(x) for x in (*graph.inputs, *graph.outputs) if is_fp32(x)]
        if kept := [name for name in names if name not in self._partial.half_interface]:
            self.notes.append(f"These inputs and outputs need fp32 and keep it: {', '.join(kept)}.")
