"""Fold constant per-channel scales and shifts into the linear layer beside them.

    a * (x W + b) + c  =  x (a W) + (a b + c)
    (a * x + c) W + b  =  x (a W) + (b + c W)      the shift only where there is no padding

An inference BatchNormalization is such a scale and shift. Every op that goes is one less place
where a value is rounded or leaves the integer kernels.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.layers import Layer, as_layer
from lpconvert.analysis.masks import holds_mask
from lpconvert.analysis.scale_shift import SCALE_SHIFT_OPS, as_scale_shift, data_operand
from lpconvert.graph.edit import remove_node
from lpconvert.graph.walk import is_op, rank_of, sole_consumer
from lpconvert.passes.edit_layers import (
    bias_or_zeros,
    response_to,
    scale_inputs,
    scale_outputs,
    set_bias,
)
from lpconvert.passes.fusion.rule import Match, Refusal, Rule
from lpconvert.plan import Precision

_SHARED = Refusal("shared_weight", "The layer's weight has another reader.")
_USED_ELSEWHERE = Refusal("used_elsewhere", "The value between the two has another reader.")
_BROADCAST = Refusal("broadcast", "The constant may broadcast the layer's input.")
_PADDED = Refusal("padded", "The layer's padding would be shifted too.")


class OutputScaleFold(Rule):
    kind = "output_scale"
    anchor_ops: ClassVar[tuple[str, ...]] = SCALE_SHIFT_OPS
    precisions: ClassVar[tuple[Precision, ...]] = (Precision.INT8,)

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        result = data_operand(anchor)
        layer = _linear_layer(result.producer(), "Conv", "Gemm")
        if layer is None or anchor.graph is not result.graph:
            return
        if vectors := _scale_and_shift(anchor, layer, layer.layout.channels):
            yield _match(anchor, layer, result, partial(self._fold, anchor, layer, *vectors))

    def _fold(self, node: ir.Node, layer: Layer, scale: np.ndarray, shift: np.ndarray) -> ir.Node:
        set_bias(layer, bias_or_zeros(layer) * scale + shift, self.editor)
        scale_outputs(layer, scale)
        self.editor.substitute(node.outputs[0], layer.node.outputs[0])
        remove_node(node)
        return layer.node


class BatchNormFold(OutputScaleFold):
    kind = "batch_norm"
    anchor_ops = ("BatchNormalization",)
    precisions = (Precision.FP16, Precision.BF16, Precision.INT8, Precision.INT4)


class InputScaleFold(Rule):
    kind = "input_scale"
    anchor_ops = SCALE_SHIFT_OPS
    precisions = (Precision.INT8,)

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        layers = (_linear_layer(x, "Conv") for x, slot in anchor.outputs[0].uses() if slot == 0)
        layer = next(filter(None, layers), None)
        if layer is None or not (vectors := _scale_and_shift(anchor, layer, layer.input_channels)):
            return
        shape, rank = data_operand(anchor).shape, len(layer.layout.shape)
        has_channels = shape is not None and len(shape) == rank and shape[1] == layer.input_channels
        constants = [x for x in anchor.inputs if is_constant(x)]
        if not has_channels and not all(rank_of(x) in (0, 1) for x in constants):
            yield _BROADCAST.of(layer.name, [anchor])
        elif vectors[1].any() and layer.is_padded:
            yield _PADDED.of(layer.name, [anchor])
        else:
            yield _match(anchor, layer, layer.data, partial(self._fold, anchor, layer, *vectors))

    def _fold(self, node: ir.Node, layer: Layer, scale: np.ndarray, shift: np.ndarray) -> ir.Node:
        if shift.any():
            set_bias(layer, bias_or_zeros(layer) + response_to(layer, shift), self.editor)
        scale_inputs(layer, scale)
        layer.node.replace_input_with(0, data_operand(node))
        remove_node(node)
        return layer.node


def _match(node: ir.Node, layer: Layer, link: ir.Value, fold: Callable[[], ir.Node]) -> Match:
    if sole_consumer(link) is None or not layer.owns_weight:
        return (_USED_ELSEWHERE if layer.owns_weight else _SHARED).of(layer.name, [node])
    detail = f"The {node.op_type} became part of the {layer.node.op_type}'s weights."
    return Match(layer.name, [node], detail, fold, edited=[layer.node])


def _linear_layer(node: ir.Node | None, *ops: str) -> Layer | None:
    layer = as_layer(node) if node is not None and is_op(node, *ops) else None
    return layer if layer is not None and layer.is_linear else None


def _scale_and_shift(
    node: ir.Node, layer: Layer, channels: int
) -> tuple[np.ndarray, np.ndarray] | None:
    rank = len(layer.layout.shape)

    def per_channel(constant: ir.Value) -> np.ndarray | None:
        array = constant_array(constant)
        if array is None or array.dtype != np.float32 or array.ndim > rank or holds_mask(constant):
            return None
        lines_up = array.shape[1 - rank :] == (channels, *[1] * (rank - 2))
        if array.size != 1 and not (array.size == channels and lines_up):
            return None
        return np.broadcast_to(array.reshape(-1), channels).astype(np.float64)

    if (found := as_scale_shift(node, channels, per_channel)) is None:
        return None
    scale = np.ones(channels) if found.scale is None else found.scale
    return scale, np.zeros(channels) if found.shift is None else found.shift
