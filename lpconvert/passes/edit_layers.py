"""Exact fp32 rewrites of one linear layer. No tensor is edited, since clones share them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer
from lpconvert.graph.edit import Editor, set_inputs
from lpconvert.graph.walk import is_op


def scale_outputs(layer: Layer, factors: np.ndarray) -> None:
    """Multiply each output channel of the product, but not the bias."""
    _set_weight(layer, layer.weights[0].with_outputs_scaled(factors))


def scale_inputs(layer: Layer, factors: np.ndarray) -> None:
    """Act as though each input channel had been multiplied."""
    weight = layer.weights[0]
    scaled = weight.matrices() * _along_k(layer, factors).astype(np.float32)[:, :, None]
    _set_weight(layer, weight.layout.from_matrices(scaled))


def response_to(layer: Layer, offsets: np.ndarray) -> np.ndarray:
    """What a constant offset in each input channel adds to each output channel."""
    return np.einsum("gk,gkn->gn", _along_k(layer, offsets), layer.weights[0].matrices()).ravel()


def set_bias(layer: Layer, bias: np.ndarray, editor: Editor) -> None:
    node = layer.node
    value = editor.constant(f"{layer.name}/bias", bias.astype(np.float32), node.graph)
    if (found := layer.bias_slot()) is not None:
        found[0].replace_input_with(found[1], value)
    elif is_op(node, "MatMul"):
        append_op(node.outputs[0], "Add", [value], f"{layer.name}/Add", editor)
    else:
        set_inputs(node, [*node.inputs[:2], value])
        node.attributes.pop("beta", None)


def bias_or_zeros(layer: Layer) -> np.ndarray:
    bias = layer.bias()
    return np.zeros(layer.layout.channels) if bias is None else bias.astype(np.float64)


def append_op(
    value: ir.Value, op: str, others: list[ir.Value], hint: str, editor: Editor, **attributes: Any
) -> ir.Value:
    """Put `op(value, *others)` in a value's place, under its name."""
    return editor.interpose(value, editor.after(value, op, others, hint, **attributes))


def _along_k(layer: Layer, per_channel: np.ndarray) -> np.ndarray:
    layout = layer.layout
    by_group = per_channel.reshape(layout.groups, -1)
    return np.tile(by_group, (1, layout.k // by_group.shape[1]))


def _set_weight(layer: Layer, array: np.ndarray) -> None:
    """The value stays, so the Layer stays true; only this model's clone sees the new tensor."""
    assert layer.owns_weight
    layer.weights[0].source.const_value = ir.Tensor(array)
