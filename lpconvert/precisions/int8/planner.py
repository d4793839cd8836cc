"""A model in the form that int8 works on, with the layers and the values that need a grid."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind, find_layers
from lpconvert.graph.op_traits import CLAMPS
from lpconvert.graph.walk import all_nodes, is_op, name_of
from lpconvert.plan import Decision, Plan
from lpconvert.precisions.int8.patterns import data_inputs, qat_qparams
from lpconvert.precisions.int8.rules.propagation import QdqPropagation
from lpconvert.settings.policy import Policy


class Int8Graph:
    """It describes the model as it was when the draft was made. After a rewrite, make another."""

    def __init__(self, model: ir.Model, policy: Policy, im2col: Collection[str] = ()) -> None:
        self.model, self.target = model, policy.settings.target
        self.layers = find_layers(model)
        self.propagation = QdqPropagation(model, self.layers, policy, im2col)

    @property
    def has_integer_results(self) -> bool:
        return self.target != "tensorrt"

    def has_quantized_result(self, layer: Layer) -> bool:
        return self.has_integer_results and self.propagation.has_quantized_result(layer)

    def plan(
        self, decisions: Mapping[str, Decision], calibrated: Collection[str] | None = None
    ) -> Plan:
        """Complete the layers' decisions."""
        propagation = self.propagation
        others = (
            propagation.settle(decisions, calibrated)
            if self.has_integer_results
            else propagation.in_float()
        )
        names = map(name_of, all_nodes(self.model.graph))
        return Plan(
            {name: decisions[name] if name in self.layers else others[name] for name in names}
        )

    def values_of(self, node: ir.Node) -> list[ir.Value]:
        """The values that need a grid from calibration if `node` runs in int8."""
        layer = self.layers.get(name_of(node))
        if is_op(node, *CLAMPS) or (
            layer and layer.kind is LayerKind.LSTM and self.target == "cpu"
        ):
            return []
        values = (
            data_inputs(node)
            if layer is None
            else [x for x in (node.inputs[i] for i in layer.data_slots) if x]
        )
        if layer is None or self.has_quantized_result(layer):
            values.append(self.propagation.result(node))
        return [value for value in values if qat_qparams(value) is None]

    def quantized_values(self, plan: Plan) -> dict[str, ir.Value]:
        nodes = [node for node in all_nodes(self.model.graph) if plan[name_of(node)].is_lowered]
        return {name_of(value): value for node in nodes for value in self.values_of(node)}
