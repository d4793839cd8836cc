"""Order the int8 stages, and lower any plan from what they found."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.cost import model_time
from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.index_arithmetic import IndexArithmetic
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.calibrate import observe, observe_shapes
from lpconvert.graph.inference import infer_types
from lpconvert.graph.serde import to_skeleton
from lpconvert.graph.walk import all_nodes, is_op, name_of, opset_of
from lpconvert.plan import Decision, FallbackGroup, Plan, Precision, Reason
from lpconvert.precisions.base import Context
from lpconvert.precisions.int8.fallbacks import int8_fallback_groups
from lpconvert.precisions.int8.fit_qparams import Fitter, is_mask
from lpconvert.precisions.int8.kernel_check import integer_kernels, is_integer_kernel
from lpconvert.precisions.int8.lower import Dialect, lower_int8
from lpconvert.precisions.int8.lower.uint8_weights import store_weights_as_uint8
from lpconvert.precisions.int8.patterns import data_inputs, qat_qparams
from lpconvert.precisions.int8.planner import Int8Graph
from lpconvert.precisions.int8.prepare import idle_options, int8_form, weight_limits
from lpconvert.precisions.int8.rules.layers import decide_layers, in_float
from lpconvert.precisions.int8.rules.propagation import refuse_unlike_ranges
from lpconvert.precisions.int8.rules.speed import im2col_convolutions, products_to_join_with_bias
from lpconvert.precisions.int8.scales_file import Scales
from lpconvert.precisions.int8.smooth import smooth
from lpconvert.quant.gptq import WeightLimits
from lpconvert.quant.observers import Histogram, Range
from lpconvert.quant.quantized_weight import CalibrationResult, QuantizedWeight

_UNREACHED = "No sample reached it."
_BYPASS = Decision(
    Precision.FP32, Reason.UNLIKE_RANGES, "It takes the channels too wide for a layer's grid."
)


def _index_layers(model: ir.Model) -> dict[str, Decision]:
    constraints = IndexArithmetic(GraphAnalysis(model)).constraints()
    return {name_of(x.node): Decision(Precision.FP32, x.reason, x.detail) for x in constraints}


class Int8Recipe:
    def __init__(self, model: ir.Model, context: Context, saved: Scales | None = None) -> None:
        self._policy, settings = context.policy, context.policy.settings
        self.model, adopted = int8_form(model, settings)
        self.notes = idle_options(settings)
        if (opset := opset_of(self.model)) != opset_of(model):
            self.notes.append(f"The opset was raised from {opset_of(model)} to {opset} for int8.")
        self._decisions: dict[str, Decision] = {}
        self._fit = CalibrationResult(weights=adopted)
        self._dialect = Dialect(settings.target != "tensorrt", settings.target == "cpu")
        self._shapes = dict(saved.shapes) if saved else {}
        self._refresh(context)
        layers = self._draft.layers
        self._carried = {
            name for name in layers if any(w.key in adopted for w in layers[name].weights)
        }
        limits = weight_limits(settings)
        self._saturating = {
            name
            for name in self._carried
            for w in layers[name].weights
            if self._dialect.integer_results and w.key in adopted
            if not limits.allow(w.layout.to_matrices(adopted[w.key].values))
        }
        if saved is not None:
            self._fit.activations |= saved.qparams(symmetric=not self._dialect.integer_results)
        self._decide(context, is_calibrated=saved is not None or context.samples is not None)
        headrooms: dict[str, float] = {}
        if saved is None and context.samples is not None and not settings.weights_only:
            plan = self._draft.plan(self._decisions)
            headrooms = smooth(self._draft, plan, context, self._shapes, self._carried)
            infer_types(self.model)
            self._refresh(context)
            self._decisions = dict.fromkeys(self._draft.layers, _BYPASS) | self._decisions
        self._withdraw_uncalibrated(self._calibrate(context, headrooms))
        self.plan = self.replan({})
        if settings.target == "cpu" and any(x.is_lowered for x in self._decisions.values()):
            self._write_explicitly(
                products_to_join_with_bias(self._draft.layers, self.plan, self._shapes)
            )
            if settings.verify:
                self._repair_fallbacks(context)

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        time = model_time(self.model, self._shapes)
        return int8_fallback_groups(
            self._draft.layers, self.plan, self._shapes, time, self._carried
        )

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        decisions = self._decisions | dict(choices)
        for name, layer in self._draft.layers.items():
            if decisions[name].is_lowered and self._missing_grid(layer):
                decisions[name] = self._decisions[name]
        return self._draft.plan(decisions, self._fit.activations)

    def lower(self, plan: Plan) -> ir.Model:
        for name, layer in self._draft.layers.items():
            if Precision.INT8 in (plan[name].precision, plan[name].storage):
                for weight in (
                    weight for weight in layer.weights if weight.key not in self._fit.weights
                ):
                    limits = weight_limits(self._policy.settings)
                    self._fit.weights[weight.key] = QuantizedWeight.rounded(
                        weight.array(), weight.layout, limits
                    )
        lowered = lower_int8(self.model, plan, self._fit, self._dialect)
        if saturating := {name for name in self._saturating if plan[name].is_lowered}:
            store_weights_as_uint8(lowered, saturating)
        infer_types(lowered)
        return lowered

    def scales(self, plan: Plan) -> dict[str, dict[str, Any]]:
        described: dict[str, dict[str, Any]] = {}
        for name, layer in self._draft.layers.items():
            if Precision.INT8 not in (plan[name].precision, plan[name].storage):
                continue
            entry = described.setdefault(name, {})
            if plan[name].is_lowered and layer.data_slots:
                qparams = qat_qparams(layer.data) or self._fit.activations.get(name_of(layer.data))
                if qparams is not None:
                    entry |= {"input_scale": qparams.scale, "input_zero_point": qparams.zero_point}
            scales = [self._fit.weights[weight.key].scales for weight in layer.weights]
            if scales:
                entry["weight_scale_min"] = float(min(x.min() for x in scales))
                entry["weight_scale_max"] = float(max(x.max() for x in scales))
                entry["weight_channels"] = scales[0].size
        return described

    def __getstate__(self) -> dict[str, Any]:
        """A graph is too deeply linked to pickle."""
        return vars(self) | {"model": to_skeleton(self.model), "_draft": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=state["model"].to_model())
        self._draft = self._new_draft()

    def _write_explicitly(self, names: Collection[str]) -> None:
        self._dialect = replace(
            self._dialect, explicit=frozenset({*self._dialect.explicit, *names})
        )

    def _new_draft(self) -> Int8Graph:
        return Int8Graph(self.model, self._policy, im2col=self._dialect.explicit)

    def _refresh(self, context: Context) -> None:
        """Look at the model anew, after it was rewritten."""
        self._draft = self._new_draft()
        if context.samples is not None:
            self._shapes = observe_shapes(self.model, context.samples, context.runtime)

    def _decide(self, context: Context, *, is_calibrated: bool) -> None:
        draft, policy = self._draft, self._policy
        pinned = _index_layers(self.model)
        self._decisions = decide_layers(
            draft.layers, policy, draft.propagation, self._shapes, pinned, self._carried
        )
        for name, layer in draft.layers.items():
            is_open = (
                self._decisions[name].is_lowered or self._decisions[name].reason is Reason.SLOWER
            )
            if is_calibrated and is_open and layer.data_slots and name not in self._carried:
                is_inner = layer.node.graph is not self.model.graph
                if is_inner and not any(x.name in self._shapes for x in layer.node.outputs):
                    self._decisions[name] = in_float(layer, Reason.NOT_MEASURED, _UNREACHED)
        self._refuse_unlike_concats(context)
        if self._dialect.microsoft_ops:
            plan = draft.plan(self._decisions)
            self._write_explicitly(im2col_convolutions(draft.layers, plan, draft.propagation))
            self._draft = self._new_draft()

    def _refuse_unlike_concats(self, context: Context) -> None:
        """Before smoothing, which can then even out what such a Concat hands on."""
        plan, nodes = self._draft.plan(self._decisions), all_nodes(self.model.graph)
        concats = [x for x in nodes if is_op(x, "Concat") and plan[name_of(x)].is_lowered]
        peaks = {
            name: max(-qparams.low, qparams.high) for name, qparams in self._fit.activations.items()
        }
        parts = {name_of(x): [name_of(value) for value in data_inputs(x)] for x in concats}
        watches = {x: (x, Range()) for names in parts.values() for x in names if x not in peaks}
        if watches and context.samples is not None:
            seen = observe(self.model, context.samples, watches, context.runtime, context.executor)
            peaks |= {name: found.peak for name, found in seen.items()}
        for name, inputs in parts.items():
            if refusal := refuse_unlike_ranges([peaks.get(x, 0.0) for x in inputs]):
                self._decisions[name] = refusal

    def _calibrate(self, context: Context, headrooms: Mapping[str, float]) -> dict[str, Histogram]:
        draft, decisions, settings = self._draft, self._decisions, self._policy.settings
        stored = [
            x
            for name, x in draft.layers.items()
            if Precision.INT8 in (decisions[name].precision, decisions[name].storage)
        ]
        integer = {name for name in draft.layers if decisions[name].is_lowered}
        limits = weight_limits(settings)
        if (
            integer
            and settings.target == "cpu"
            and limits == WeightLimits()
            and any(draft.layers[x].data_slots for x in integer)
        ):
            self.notes.append(
                "The weights use all 8 bits. For x86 processors without VNNI, add --reduce-range."
            )
        values = draft.quantized_values(draft.plan(decisions))
        return Fitter(self.model, stored, context, limits).calibration(
            self._fit, values, headrooms, integer
        )

    def _missing_grid(self, layer: Layer) -> str | None:
        names = map(name_of, self._draft.values_of(layer.node))
        return next((name for name in names if name not in self._fit.activations), None)

    def _withdraw_uncalibrated(self, histograms: Mapping[str, Histogram]) -> None:
        for name, layer in self._draft.layers.items():
            if not self._decisions[name].is_lowered:
                continue
            value = self._missing_grid(layer)
            if value is not None and value in histograms and is_mask(histograms[value]):
                detail = (
                    f"{value} holds a mask or values that are not finite, which no grid can cover."
                )
                self._decisions[name] = in_float(layer, Reason.MASK, detail)
            elif value is not None:
                self._decisions[name] = in_float(layer, Reason.NOT_MEASURED, _UNREACHED)
        if unreached := sum(x.reason is Reason.NOT_MEASURED for x in self._decisions.values()):
            self.notes.append(
                "No sample reached 1 layer. It keeps float arithmetic, and is not measured."
                if unreached == 1
                else f"No sample reached {unreached} layers. "
                "They keep float arithmetic, and are not measured."
            )

    def _repair_fallbacks(self, context: Context) -> None:
        """Write unfused products as integer ops, and withdraw whatever else would run in float."""
        kernels = integer_kernels(self.lower(self.plan), context.runtime)
        explicit = set()
        for name, layer in self._draft.layers.items():
            if not self.plan[name].is_lowered or is_integer_kernel(kernels.get(name, "Q")):
                continue
            if layer.kind is LayerKind.DENSE:
                explicit.add(name)
            elif not self._policy.settings.ignore_speed and name not in self._carried:
                detail = f"ONNX Runtime would run it as a float {kernels[name]}."
                self._decisions[name] = in_float(layer, Reason.SLOWER, detail)
        self._write_explicitly(explicit)
        self.plan = self.replan({})
