"""Fold constant per-channel scales and shifts into the linear layer beside them.

    a * (x W + b) + c  =  x (a W) + (a b + c)
    (a * x + c) W + b  =  x (a W) + (b + c W)      the shift only where there is no padding

An inference BatchNormalization is such a scale and shift. Every op that goes is one less place
where a value is rounded or leaves the integer kernels.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind, as_layer
from lpconvert.analysis.masks import holds_mask
from lpconvert.graph.constants import constant_array, is_constant
from lpconvert.graph.edit import Editor, remove_node, remove_unused
from lpconvert.graph.walk import all_nodes, is_op, rank_of, required_input, sole_consumer
from lpconvert.passes.edit_layers import (
    bias_or_zeros,
    response_to,
    scale_inputs,
    scale_outputs,
    set_bias,
)
from lpconvert.passes.fusion.activations import shorten_activations
from lpconvert.passes.fusion.attention import fuse_attention


class ScaleShift(NamedTuple):
    source: ir.Value
    scale: np.ndarray
    shift: np.ndarray


def fold_batch_norms(model: ir.Model, spared: Collection[str], microsoft_ops: bool) -> int:
    norms = [node for node in all_nodes(model.graph) if is_op(node, "BatchNormalization")]
    if not norms:
        return 0
    editor = Editor(model)
    producers = [required_input(norm, 0).producer() for norm in norms]
    layers = [layer for node in producers if (layer := _foldable(node, spared)) is not None]
    count = sum(_fold_follower(layer, spared, editor) for layer in layers)
    remove_unused(model)
    return count


def simplify_for_int8(model: ir.Model, spared: Collection[str], microsoft_ops: bool) -> int:
    editor = Editor(model)
    count = shorten_activations(model, spared, editor, microsoft_ops=microsoft_ops)
    if microsoft_ops:
        count += fuse_attention(model, spared, editor)
    remove_unused(model)
    layers = [
        layer for node in all_nodes(model.graph) if (layer := _foldable(node, spared)) is not None
    ]
    for layer in layers:
        while _fold_follower(layer, spared, editor):
            count += 1
    for layer in layers:
        while layer.kind is LayerKind.CONV and _fold_leader(layer, spared, editor):
            count += 1
    remove_unused(model)
    return count


def per_channel(value: ir.Value | None, channels: int, axes_after: int) -> np.ndarray | None:
    """A constant that varies along the channel axis at most, as one value for each channel."""
    array = constant_array(value)
    if array is None or array.dtype != np.float32 or holds_mask(value):
        return None
    is_scalar = array.size == 1
    lines_up = array.size == channels and array.shape[-1 - axes_after :] == (
        channels,
        *[1] * axes_after,
    )
    if not (is_scalar or lines_up):
        return None
    return np.broadcast_to(array.reshape(-1), channels).astype(np.float64)


def _foldable(node: ir.Node | None, spared: Collection[str]) -> Layer | None:
    if node is None or not is_op(node, "Conv", "Gemm") or node.name in spared:
        return None
    layer = as_layer(node)
    return layer if layer is not None and layer.is_linear and layer.owns_weight else None


def _as_affine(node: ir.Node | None, channels: int, rank: int) -> ScaleShift | None:
    if node is not None and is_op(node, "BatchNormalization"):
        parts = [constant_array(value) for value in node.inputs[1:]]
        is_inference = len(node.outputs) == 1 and not node.attributes.get_int("training_mode", 0)
        arrays = [x.astype(np.float64) for x in parts if x is not None and x.shape == (channels,)]
        if not is_inference or len(arrays) != 4:
            return None
        gamma, beta, mean, variance = arrays
        scale = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return ScaleShift(required_input(node, 0), scale, beta - mean * scale)
    if node is None or not is_op(node, "Add", "Sub", "Mul", "Div"):
        return None
    slot = 1 if is_constant(node.inputs[1]) else 0
    values, source = (
        per_channel(node.inputs[slot], channels, rank - 2),
        required_input(node, 1 - slot),
    )
    if values is None or (rank_of(node.inputs[slot]) or 0) > rank:
        return None
    ones, zeros = np.ones(channels), np.zeros(channels)
    if is_op(node, "Div"):
        return ScaleShift(source, 1 / values, zeros) if slot == 1 and values.all() else None
    if is_op(node, "Sub"):
        return ScaleShift(source, ones, -values) if slot == 1 else ScaleShift(source, -ones, values)
    return (
        ScaleShift(source, values, zeros)
        if is_op(node, "Mul")
        else ScaleShift(source, ones, values)
    )


def _fold_follower(layer: Layer, spared: Collection[str], editor: Editor) -> bool:
    result, layout = layer.node.outputs[0], layer.weights[0].layout
    follower = sole_consumer(result)
    affine = _as_affine(follower, layout.channels, len(layout.shape))
    if (
        follower is None
        or affine is None
        or follower.name in spared
        or follower.graph is not result.graph
    ):
        return False
    set_bias(layer, bias_or_zeros(layer) * affine.scale + affine.shift, editor)
    scale_outputs(layer, affine.scale)
    editor.substitute(follower.outputs[0], result)
    remove_node(follower)
    return True


def _fold_leader(layer: Layer, spared: Collection[str], editor: Editor) -> bool:
    leader, rank = layer.data.producer(), len(layer.weights[0].layout.shape)
    affine = _as_affine(leader, layer.input_channels, rank)
    if (
        leader is None
        or affine is None
        or leader.name in spared
        or sole_consumer(layer.data) is None
    ):
        return False
    shape = affine.source.shape
    broadcasts = shape is None or len(shape) != rank or shape[1] != layer.input_channels
    is_scalar = all(
        x.shape is not None and len(x.shape) < 2 for x in leader.inputs if x and is_constant(x)
    )
    if (broadcasts and not is_scalar) or (affine.shift.any() and layer.is_padded):
        return False
    if affine.shift.any():
        set_bias(layer, bias_or_zeros(layer) + response_to(layer, affine.shift), editor)
    scale_inputs(layer, affine.scale)
    layer.node.replace_input_with(0, affine.source)
    remove_node(leader)
    return True
