"""Weights for a target on which only DequantizeLinear may read a quantized constant."""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind, Weight
from lpconvert.precisions.int8.lower.qdq import Adapters


def dequantize_weights(layer: Layer, adapters: Adapters) -> None:
    """Each DQ stands in its constant's graph, where even a body's product may have it."""
    restore = _scaled_afterwards if layer.kind is LayerKind.OTHER_RECURRENT else _by_channel
    for weight in layer.weights:
        oriented = adapters.oriented(restore(weight, adapters), weight.perm, layer.node)
        layer.node.replace_input_with(weight.slot, oriented)


def _by_channel(weight: Weight, adapters: Adapters) -> ir.Value:
    """The directions of an LSTM share their scales, so that those lie along one axis."""
    axis = weight.layout.order[weight.layout.channel_rank - 1]
    count = weight.layout.shape[axis]
    inputs = [adapters.weight_scales(weight, (count,)), adapters.zeros((count,))]
    hint = f"{weight.source.name}/DQ"
    return adapters.editor.after(
        adapters.stored(weight), "DequantizeLinear", inputs, hint, axis=axis
    )


def _scaled_afterwards(weight: Weight, adapters: Adapters) -> ir.Value:
    """TensorRT fails as it cuts the gates of a GRU out of a weight with a scale axis."""
    editor, hint = adapters.editor, weight.source.name
    one = editor.constant(f"{hint}/one", np.float32(1), weight.source.graph)
    integers = editor.after(adapters.stored(weight), "DequantizeLinear", [one], f"{hint}/DQ")
    scales = adapters.weight_scales(weight, weight.layout.channel_shape)
    return editor.after(integers, "Mul", [scales], f"{hint}/Mul")
