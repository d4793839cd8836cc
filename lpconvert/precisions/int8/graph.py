"""An fp32 model as int8 sees it: its layers, the ops between them, and the values to quantize."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind, find_layers
from lpconvert.analysis.qdq import existing_qparams, is_quantized_already
from lpconvert.graph.op_traits import CLAMPS
from lpconvert.graph.serde import to_skeleton
from lpconvert.graph.walk import all_nodes, is_op, name_of
from lpconvert.plan import Decision, Plan, Precision, Reason
from lpconvert.precisions.int8.patterns import data_inputs
from lpconvert.precisions.int8.rules.propagation import QdqPropagation
from lpconvert.precisions.int8.rules.residuals import QUANTIZED_SKIP, SkipConnection, find_residuals
from lpconvert.settings.policy import Policy
from lpconvert.target import Int8Conventions


@dataclass(frozen=True)
class Int8Graph:
    model: ir.Model
    policy: Policy
    conventions: Int8Conventions
    im2col: frozenset[str] = frozenset()
    """Convolutions that become a product over patches, which has a float result."""
    refused: Mapping[str, Decision] = field(default_factory=dict)
    """Ops between layers that stay in float in every plan."""
    dynamic: frozenset[str] | None = None
    """With `--dynamic`, the layers that find their input's scale as they run."""

    @cached_property
    def layers(self) -> dict[str, Layer]:
        return find_layers(self.model)

    @cached_property
    def propagation(self) -> QdqPropagation:
        return QdqPropagation(self.model, self.layers, self.policy, self.im2col, self.refused)

    @cached_property
    def residuals(self) -> dict[str, SkipConnection]:
        if not self.conventions.quantizes_residuals:
            return {}
        allowed = set(map(name_of, self.propagation.allowed))
        return {x: y for x, y in find_residuals(self.model, self.layers).items() if x in allowed}

    @cached_property
    def excluded_biases(self) -> frozenset[str]:
        """The dense layers whose bias is in a node that the user keeps as it is."""
        slots = {x: y.bias_slot() for x, y in self.layers.items() if y.kind is LayerKind.DENSE}
        return frozenset(x for x, y in slots.items() if y and self.policy.excludes(y[0]))

    @property
    def precision(self) -> Precision:
        return self.conventions.precision

    def refusing(self, refused: Mapping[str, Decision]) -> "Int8Graph":
        return replace(self, refused={**self.refused, **refused}) if refused else self

    def with_dynamic(self, decisions: Mapping[str, Decision]) -> "Int8Graph":
        names = frozenset(x for x, y in decisions.items() if y.reason is Reason.DYNAMIC)
        convolutions = frozenset(x for x in names if self.layers[x].kind is LayerKind.CONV)
        return replace(self, dynamic=names, im2col=self.im2col | convolutions)

    def is_dynamic(self, name: str) -> bool:
        return self.dynamic is not None and name in self.dynamic

    def dynamic_inputs(self, plan: Plan) -> dict[str, ir.Value]:
        """By layer. An LSTM's kernel quantizes its own."""
        return {
            name: layer.data
            for name, layer in self.layers.items()
            if self.is_dynamic(name) and plan[name].is_lowered and layer.kind is not LayerKind.LSTM
        }

    def has_quantized_result(self, layer: Layer) -> bool:
        return self.conventions.integer_results and self.propagation.has_quantized_result(layer)

    def plan(
        self, decisions: Mapping[str, Decision], calibrated: Collection[str] | None = None
    ) -> Plan:
        """Complete the layers' decisions."""
        if self.conventions.integer_results:
            others = self.propagation.settle(decisions, calibrated)
        else:
            others = self.propagation.in_float() | self._with_quantized_skips(decisions, calibrated)
        names = map(name_of, all_nodes(self.model.graph))
        complete = {x: decisions[x] if x in self.layers else others[x] for x in names}
        return Plan(complete, is_dynamic=self.dynamic is not None)

    def _with_quantized_skips(
        self, decisions: Mapping[str, Decision], calibrated: Collection[str] | None
    ) -> dict[str, Decision]:
        return {
            name: decisions.get(name, QUANTIZED_SKIP)
            for name, (convolution, skip) in self.residuals.items()
            if decisions[convolution].is_lowered
            and (calibrated is None or skip.name in calibrated or existing_qparams(skip))
        }

    def values_of(self, node: ir.Node) -> list[ir.Value]:
        """The values that need a scale from calibration if `node` runs in int8."""
        layer = self.layers.get(name_of(node))
        is_integer_lstm = layer and layer.kind is LayerKind.LSTM and self.conventions.microsoft_ops
        if is_integer_lstm or self.is_dynamic(name_of(node)) or is_op(node, *CLAMPS):
            return []
        if (residual := self.residuals.get(name_of(node))) is not None:
            return [residual.skip] * (existing_qparams(residual.skip) is None)
        if layer is None:
            values = data_inputs(node)
        else:
            values = [x for slot in layer.data_slots if (x := node.inputs[slot])]
        if layer is None or self.has_quantized_result(layer):
            result = self.propagation.result(node)
            values += [result] * (layer is None or not is_quantized_already(result))
        return [value for value in values if existing_qparams(value) is None]

    def uncalibrated(self, layer: Layer, calibrated: Collection[str]) -> str | None:
        """A value for want of whose scale the layer cannot run in int8."""
        return next((x.name for x in self.values_of(layer.node) if x.name not in calibrated), None)

    def quantized_values(self, plan: Plan) -> dict[str, ir.Value]:
        nodes = [node for node in all_nodes(self.model.graph) if plan[name_of(node)].is_lowered]
        dynamic = self.dynamic_inputs(plan)
        return {
            name_of(value): value
            for node in nodes
            for value in ([dynamic[node.name]] if node.name in dynamic else self.values_of(node))
        }

    def __getstate__(self) -> dict[str, Any]:
        """A graph is too deeply linked to pickle."""
        state = {x.name: getattr(self, x.name) for x in fields(self)}
        return state | {"model": to_skeleton(self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, model=state["model"].to_model())
