"""Stop ONNX Runtime from quantizing a layer that the plan keeps in float.

Where a Conv or a Gemm reads from a DQ and writes to a Q, the runtime rounds its float weight to
8 bits on loading, with one scale for the whole tensor. A Sum of one input changes no value, and
hides the DQ.
"""

from collections.abc import Iterable

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.graph.edit import Editor
from lpconvert.graph.op_traits import CLAMPS, LAYOUT
from lpconvert.graph.walk import is_op, producer_of

_AT_RISK = (LayerKind.CONV, LayerKind.TRANSPOSED_CONV, LayerKind.DENSE)
# The runtime removes these, moves a Q or a DQ across them, or folds them into the layer.
_SEEN_THROUGH = (*LAYOUT, "Cast", "Dropout", "Identity", "MaxPool", "Pad", "Slice")
_FOLDED = ("Add", "BatchNormalization", *CLAMPS, "Mul")


def block_qdq_fusion(layers: Iterable[Layer], editor: Editor) -> None:
    for layer in layers:
        node = layer.node
        if layer.kind in _AT_RISK and _follows_dq(layer.data) and _reaches_q(node.outputs[0]):
            copy = editor.before(node, "Sum", [layer.data], f"{layer.name}/keep_float")
            node.replace_input_with(0, copy)


def _follows_dq(value: ir.Value | None) -> bool:
    while node := producer_of(value, *_SEEN_THROUGH):
        value = node.inputs[0]
    return producer_of(value, "DequantizeLinear") is not None


def _reaches_q(value: ir.Value) -> bool:
    reached = [value]
    for value in reached:
        for node in value.consumers():
            if is_op(node, "QuantizeLinear"):
                return True
            others = [x for x in node.inputs if x is not None and x is not value]
            is_folded = is_op(node, *_FOLDED) and all(map(is_constant, others))
            if is_folded or (is_op(node, *_SEEN_THROUGH) and node.inputs[0] is value):
                reached.append(node.outputs[0])
    return False
