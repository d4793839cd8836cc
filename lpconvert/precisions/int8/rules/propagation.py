"""Decide the ops between layers: which of them pass 8-bit values from one convolution to the next.

ONNX Runtime's integer convolution also writes 8 bits. A pool or a residual Add that stayed in
float would cost a DQ, a Q and two changes of layout, so such ops follow their neighbours.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.gates import GATES
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.analysis.qdq import existing_qparams
from lpconvert.graph.op_traits import AVERAGE_POOLS, CLAMPS, QUANTIZERS
from lpconvert.graph.walk import all_nodes, is_fp32, is_op, name_of, op_name, producer_of
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.precisions.int8.patterns import (
    KEEPS_QPARAMS,
    data_inputs,
    fused_activation,
    hard_gate,
)
from lpconvert.precisions.int8.rules.layers import DENIED, why_no_int8_form
from lpconvert.settings.policy import OpList, Override, Policy

_REQUANTIZE = ("Add", "Concat", "HardSwish", "LeakyRelu", "Mul", *GATES, *AVERAGE_POOLS)
PASSES_INT8 = (*CLAMPS, *KEEPS_QPARAMS, *_REQUANTIZE)
# Past this ratio between a Concat's inputs, the narrower one would lose more than two bits.
_UNLIKE_RANGES = 4.0

_NOT_FLOAT = Decision(Precision.OTHER, Reason.NOT_FLOAT, "It computes on no fp32 value.")
_NOT_FED = Decision(Precision.FP32, Reason.NOT_FED, "It does not lie between integer kernels.")
_FOLLOWS = Decision(Precision.INT8, Reason.FOLLOW, "It lies between integer kernels.")
_FUSED = Decision(Precision.INT8, Reason.FOLLOW, "Quantizing the result does its work.")


def refuse_unlike_ranges(peaks: Sequence[float]) -> Decision | None:
    """For a Concat, given the largest magnitude of each input."""
    if max(peaks) <= _UNLIKE_RANGES * min(peaks):
        return None
    detail = f"One scale cannot serve inputs that reach {min(peaks):.3g} and {max(peaks):.3g}."
    return Decision(Precision.FP32, Reason.UNLIKE_RANGES, detail)


class QdqPropagation:
    def __init__(
        self,
        model: ir.Model,
        layers: Mapping[str, Layer],
        policy: Policy,
        im2col: Collection[str],
        refused: Mapping[str, Decision],
    ) -> None:
        self._layers, self._im2col = layers, im2col
        self._nodes = list(all_nodes(model.graph))
        self._defaults = {
            node: refused.get(name_of(node)) or _default(node, policy)
            for node in self._nodes
            if node.name not in layers
        }
        self.allowed = {node for node, decision in self._defaults.items() if decision is _NOT_FED}
        """The nodes that could pass 8-bit values on, and that the user lets do so."""
        self._candidates = set(filter(_stands_alone, self.allowed))

    def in_float(self) -> dict[str, Decision]:
        return {name_of(node): decision for node, decision in self._defaults.items()}

    def settle(
        self, decisions: Mapping[str, Decision], calibrated: Collection[str] | None = None
    ) -> dict[str, Decision]:
        """Decisions for every other node, given the layers'.

        `calibrated` names the values that have a scale, once that is known.
        """
        active = {x.node: x for name, x in self._layers.items() if decisions[name].is_lowered}
        settled = self.in_float()
        chosen = set()
        for node in self._candidates:
            given = decisions.get(name_of(node), _FOLLOWS)
            needed = [*data_inputs(node), self.result(node)]
            if not given.is_lowered:
                settled[name_of(node)] = given
            elif calibrated is None or all(
                x.name in calibrated or existing_qparams(x) for x in needed
            ):
                chosen.add(node)
        # Dropping a node for want of a source or a reader can take those from its neighbours.
        while (kept := self._wanted(self._supplied(chosen, active), active)) != chosen:
            chosen = kept
        for node in self._nodes:
            if node in chosen:
                settled[name_of(node)] = _FOLLOWS
            is_kernel = node in active and self.has_quantized_result(active[node])
            if (node in chosen or is_kernel) and (activation := self.activation(node)):
                settled[name_of(activation)] = _FUSED
        return settled

    def has_quantized_result(self, layer: Layer) -> bool:
        """Whether the layer's integer kernel has an 8-bit result."""
        return layer.kind is LayerKind.CONV and layer.name not in self._im2col

    def activation(self, node: ir.Node) -> ir.Node | None:
        activation = fused_activation(node)
        return activation if activation in self.allowed else None

    def result(self, node: ir.Node) -> ir.Value:
        return (self.activation(node) or node).outputs[0]

    def results(self, node: ir.Node) -> Sequence[ir.Value]:
        return node.outputs if is_op(node, "Split") else [self.result(node)]

    def _supplied(self, chosen: set[ir.Node], active: Mapping[ir.Node, Layer]) -> set[ir.Node]:
        """Those with one input from an integer kernel, and the rest in 8 bits at little cost."""
        produced: set[ir.Value] = set()
        read = {layer.data for layer in active.values() if layer.kind is LayerKind.CONV}
        supplied = set()
        for node in self._nodes:
            if node in chosen:
                inputs = data_inputs(node)
                if any(x in produced for x in inputs) and all(
                    (x in produced or x in read or _quantizes_cheaply(x, node))
                    and x.graph is node.graph
                    for x in inputs
                ):
                    supplied.add(node)
            if node in supplied or (node in active and self.has_quantized_result(active[node])):
                produced.update(self.results(node))
        return supplied

    def _wanted(self, chosen: set[ir.Node], active: Mapping[ir.Node, Layer]) -> set[ir.Node]:
        """Those whose result an integer kernel reads."""
        wanted: set[ir.Node] = set()
        for node in reversed(self._nodes):
            if node in chosen and any(
                reader in wanted or (reader in active and active[reader].is_linear)
                for value in self.results(node)
                for reader in value.consumers()
            ):
                wanted.add(node)
        return wanted


def _quantizes_cheaply(value: ir.Value, reader: ir.Node) -> bool:
    """A Concat's inputs would be rounded with its result, and a gate for each channel is tiny."""
    if is_op(reader, "Concat"):
        return True
    is_gate = is_op(reader, "Mul") and producer_of(value, *GATES) is not None
    return is_gate and value.shape is not None and set(value.shape[2:]) == {1}


def _default(node: ir.Node, policy: Policy) -> Decision:
    op = op_name(node)
    if is_op(node, *QUANTIZERS):
        return Decision(Precision.OTHER, Reason.PREQUANTIZED, "The model already had it.")
    if not any(map(is_fp32, (*node.inputs, *node.outputs))):
        return _NOT_FLOAT
    override, op_list = policy.override(name_of(node), op), policy.lists.get(op)
    if override is Override.EXCLUDE:
        return Decision(Precision.FP32, Reason.EXCLUDED, "It was excluded.")
    if policy.keeps_as_it_is(node):
        return DENIED
    if not is_op(node, *PASSES_INT8):
        return Decision(Precision.FP32, Reason.NO_INTEGER_FORM, why_no_int8_form(node))
    if is_op(node, "Resize") and not _picks_nearest(node):
        detail = "It stays in 8 bits only where it picks the nearest value."
        return Decision(Precision.FP32, Reason.NO_INTEGER_FORM, detail)
    if override is None and op_list in (OpList.DENY, None):
        return DENIED if op_list else replace(DENIED, reason=Reason.UNLISTED)
    return _NOT_FED


def _picks_nearest(resize: ir.Node) -> bool:
    """Cropping may also write `extrapolation_value`."""
    crops = resize.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    return resize.attributes.get_string("mode", "nearest") == "nearest" and not crops


def _stands_alone(node: ir.Node) -> bool:
    """Whether it has an integer kernel of its own. A clamp is only ever part of another's."""
    gives_indices = is_op(node, "MaxPool") and any(value.name for value in node.outputs[1:])
    reads_constant = any(map(is_constant, data_inputs(node)))
    # The runtime drops an unread result's Q/DQ, and the pattern then no longer matches.
    has_idle = is_op(node, "Split") and not all(
        x.uses() or x.is_graph_output() for x in node.outputs
    )
    falls = is_op(node, "HardSigmoid") and hard_gate(node)[0] <= 0
    return not (gives_indices or reads_constant or has_idle or falls or is_op(node, *CLAMPS))
