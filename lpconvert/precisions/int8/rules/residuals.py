"""The residual sums whose skip input is quantized, as NVIDIA's guide to TensorRT advises.

A convolution, its sum and the next Q become one kernel, which can write 8 bits only if the skip
input is in 8 bits too.
"""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.features import data_readers
from lpconvert.analysis.gates import activation_nodes
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.graph.op_traits import CLAMPS
from lpconvert.graph.walk import all_nodes, is_op, name_of, required_input, sole_consumer
from lpconvert.plan import Decision, Precision, Reason

QUANTIZED_SKIP = Decision(
    Precision.INT8, Reason.FOLLOW, "Its skip input is quantized, so it can join the convolution."
)


class SkipConnection(NamedTuple):
    convolution: str
    """The last one of the main branch."""
    skip: ir.Value


def find_residuals(model: ir.Model, layers: Mapping[str, Layer]) -> dict[str, SkipConnection]:
    """By the Add's name. Where convolutions make both inputs, the shorter branch is the skip."""
    convolutions = {x.node for x in layers.values() if x.kind is LayerKind.CONV}
    ends = {activated(node.outputs[0]): node for node in convolutions}
    depths: dict[ir.Node | None, int] = {}
    found = {}
    for node in all_nodes(model.graph):
        before = (depths.get(x.producer(), 0) for x in node.inputs if x is not None)
        depths[node] = max(before, default=0) + (node in convolutions)
        if not is_op(node, "Add") or not _adds_like_activations(node):
            continue
        mains = [x for x in node.inputs if x in ends and sole_consumer(x) is node]
        if mains and convolutions.intersection(data_readers(activated(node.outputs[0]))):
            main = max(mains, key=lambda x: depths[x.producer()])
            skip = required_input(node, 1 - node.inputs.index(main))
            found[name_of(node)] = SkipConnection(name_of(ends[main]), skip)
    return found


def activated(value: ir.Value) -> ir.Value:
    """The result of the activation that alone reads a value, or else the value."""
    clamp = sole_consumer(value)
    nodes = [clamp] if clamp and is_op(clamp, *CLAMPS) else activation_nodes(value)
    return nodes[-1].outputs[0] if nodes else value


def _adds_like_activations(add: ir.Node) -> bool:
    """A sum that spreads one input over the other, as with a time embedding, is no residual."""
    first, second = (required_input(add, slot) for slot in (0, 1))
    if first is second or is_constant(first) or is_constant(second):
        return False
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return False
    return all((x == 1) == (y == 1) for x, y in zip(first.shape, second.shape, strict=True))
