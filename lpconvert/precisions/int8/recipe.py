"""All that the int8 stages found, from which any plan can be lowered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes
from lpconvert.analysis.qdq import existing_qparams
from lpconvert.graph.walk import name_of
from lpconvert.plan import Decision, FallbackGroup, Plan
from lpconvert.precisions.int8.activation_ranges import shared_with_concats
from lpconvert.precisions.int8.fallbacks import int8_fallback_groups, with_float_results
from lpconvert.precisions.int8.fit_qparams import unrounded_weights
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.lower import Int8Lowering, lower_int8
from lpconvert.quant.gptq import WeightLimits
from lpconvert.quant.quantized_weight import CalibrationResult, QuantizedWeight


@dataclass(frozen=True)
class Int8Recipe:
    graph: Int8Graph
    decisions: Mapping[str, Decision]
    """The layers', and refusals among the ops between them."""
    calibration: CalibrationResult
    lowering: Int8Lowering
    limits: WeightLimits
    shapes: Shapes
    qat_layers: frozenset[str]
    notes: Sequence[str]

    @property
    def model(self) -> ir.Model:
        return self.graph.model

    @cached_property
    def plan(self) -> Plan:
        return self.replan({})

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        return int8_fallback_groups(self.graph, self.plan, self.shapes, self.qat_layers)

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        decisions, calibrated = {**self.decisions, **choices}, self.calibration.activations
        for name, layer in self.graph.layers.items():
            # With `--dynamic` no scale is missing, but a float layer's weights could saturate.
            if decisions[name].is_lowered and (
                self.graph.dynamic is not None or self.graph.uncalibrated(layer, calibrated)
            ):
                decisions[name] = self.decisions[name]
        return self.graph.plan(decisions, calibrated)

    def lower(self, plan: Plan, part: ir.Model | None = None) -> ir.Model:
        integer_ops = self.lowering.integer_ops | with_float_results(self.graph, plan)
        skips = {name: name_of(x.skip) for name, x in self.graph.residuals.items()}
        lowering = replace(self.lowering, integer_ops=integer_ops, skips=skips)
        return lower_int8(part or self.model, plan, self._calibration_for(plan), lowering)

    def weight_trials(self) -> None:
        return None

    def scales(self, plan: Plan) -> dict[str, dict[str, Any]]:
        calibration, described = self._calibration_for(plan), dict[str, dict[str, Any]]()
        for name, layer in self.graph.layers.items():
            if not plan[name].stores(self.graph.precision):
                continue
            entry = described.setdefault(name, {})
            if plan[name].is_lowered and layer.data_slots and not self.graph.is_dynamic(name):
                given = existing_qparams(layer.data) or calibration.activations.get(
                    name_of(layer.data)
                )
                if given is not None:
                    entry |= {"input_scale": given.scale, "input_zero_point": given.zero_point}
            if scales := [calibration.weights[weight.key].scales for weight in layer.weights]:
                entry["weight_scale_min"] = float(min(x.min() for x in scales))
                entry["weight_scale_max"] = float(max(x.max() for x in scales))
                entry["weight_channels"] = scales[0].size
        return described

    def _calibration_for(self, plan: Plan) -> CalibrationResult:
        """A saved plan may store more weights in int8 than the first plan did."""
        weights = dict(self.calibration.weights)
        for (_, new), *_ in unrounded_weights(self.graph, plan, self.calibration):
            weights[new.key] = QuantizedWeight.rounded(new.array(), new.layout, self.limits)
        activations = shared_with_concats(self.model, plan, self.calibration.activations)
        return replace(self.calibration, activations=activations, weights=weights)
