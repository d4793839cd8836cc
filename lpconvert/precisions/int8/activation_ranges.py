"""What the graph says of an activation's range, whatever the samples showed."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.gates import GATES, only_gate
from lpconvert.graph.op_traits import CLAMPS
from lpconvert.graph.walk import (
    all_nodes,
    is_op,
    name_of,
    producer_of,
    required_input,
    sole_consumer,
)
from lpconvert.plan import Plan
from lpconvert.precisions.int8.patterns import activation_bounds, hard_gate
from lpconvert.quant.qparams import QuantParams

_NEGATIVES = np.linspace(-20, 0, 401)
# Less than half a step of the activation's result, so it rounds to zero.
_NEGLIGIBLE = 0.45 / 255


def useful_range(value: ir.Value, low: float, high: float) -> tuple[float, float]:
    """The calibrated range, with the ends that the value's producer or readers settle."""
    # Quantizing does a HardSigmoid's clamping. A Sigmoid by itself may never come near 1.
    gate = producer_of(value, *GATES)
    if gate is not None and (is_op(gate, "HardSigmoid") or only_gate(required_input(gate, 0))):
        return 0.0, 1.0
    if (bounds := activation_bounds(value.producer())) is not None:
        high = min(high, bounds[1])
    if (first := only_gate(value)) is not None:
        # x * gate(x) dies away on the left, so steps spent there buy nothing.
        matters = np.abs(_NEGATIVES * _gate(first, _NEGATIVES)) > _NEGLIGIBLE * high
        if (start := int(np.argmax([*matters, True]))) > 0:
            edge = float(_NEGATIVES[start - 1])
            low = max(low, edge - (high - edge) / 510)  # the zero point may round it half a step up
    return low, high


def _gate(node: ir.Node, x: np.ndarray) -> np.ndarray:
    if is_op(node, "Sigmoid"):
        return 1 / (1 + np.exp(-x))
    slope, offset = hard_gate(node)
    return np.clip(slope * x + offset, 0, 1)


def shared_with_concats(
    model: ir.Model, plan: Plan, activations: Mapping[str, QuantParams]
) -> dict[str, QuantParams]:
    """A value that only a Concat reads takes its scale, and is then rounded once and copied."""
    shared = dict(activations)
    for node in reversed(list(all_nodes(model.graph))):
        if is_op(node, "Concat") and plan[name_of(node)].is_lowered:
            for value in filter(None, node.inputs):
                # The range of a clamp or a gate does that op's work.
                if sole_consumer(value) is node and not producer_of(value, *CLAMPS, *GATES):
                    shared[name_of(value)] = shared[name_of(node.outputs[0])]
    return shared
