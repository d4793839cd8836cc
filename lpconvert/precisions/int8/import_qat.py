"""Take over the weights and scales of a model from quantization-aware training (QAT)."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer, as_layer
from lpconvert.analysis.qdq import constant_operands
from lpconvert.graph.edit import Editor, remove_node, remove_unused
from lpconvert.graph.walk import BYTE_TYPES, all_nodes, is_fp32, is_op
from lpconvert.quant.gptq import WeightLimits
from lpconvert.quant.quantized_weight import QuantizedWeight, WeightKey


def adopt_quantized_weights(model: ir.Model) -> dict[WeightKey, QuantizedWeight]:
    """Make fake-quantized weights real, and return those that int8 kernels can take.

    Such a weight goes back into the graph as the floats that it stands for, so that its layer is
    planned like any other. Lowering then writes these very integers and scales.
    """
    editor, adopted = Editor(model), dict[WeightKey, QuantizedWeight]()
    for node in list(all_nodes(model.graph)):
        if is_op(node, "QuantizeLinear") and (integers := _quantized_constant(node)) is not None:
            editor.substitute(node.outputs[0], editor.constant("integers", integers, node.graph))
            remove_node(node)
        elif is_op(node, "DequantizeLinear") and is_fp32(node.outputs[0]):
            adopted |= _adopt(node, editor)
    remove_unused(model)
    return adopted


def saturating_layers(
    layers: Iterable[Layer], trained: Mapping[WeightKey, QuantizedWeight], limits: WeightLimits
) -> frozenset[str]:
    return frozenset(
        layer.name
        for layer in layers
        for w in layer.weights
        if w.key in trained and not limits.allow(w.layout.to_matrices(trained[w.key].values))
    )


def _quantized_constant(node: ir.Node) -> np.ndarray | None:
    dtype = node.outputs[0].dtype
    if not dtype or dtype not in BYTE_TYPES or (found := constant_operands(node)) is None:
        return None
    data, scale, zero = found
    limits = np.iinfo(dtype.numpy())
    return np.clip(np.rint(data / scale) + zero, limits.min, limits.max).astype(dtype.numpy())


def _adopt(node: ir.Node, editor: Editor) -> dict[WeightKey, QuantizedWeight]:
    found, result = constant_operands(node), node.outputs[0]
    if found is None or found[2].any() or found[0].dtype not in (np.int8, np.int32):
        return {}
    integers, scale, _ = found
    floats = editor.constant(f"{result.name}/real", integers.astype(np.float32) * scale, node.graph)
    users = [node for node, _ in result.uses()]
    result.replace_all_uses_with(floats)
    if integers.dtype == np.int32:  # a bias, which lowering quantizes to the same scale again
        return {}
    readers = [y for x in users for y in (x.successors() if is_op(x, "Transpose") else [x])]
    layers = [layer for layer in map(as_layer, readers) if layer and layer.is_linear]
    weights = [w for layer in layers for w in layer.weights if w.source is floats]
    fits = [w for w in weights if scale.size == 1 or scale.shape == w.layout.channel_shape]
    if len(fits) < len(readers):
        floats.replace_all_uses_with(result)
        return {}
    scales = {w.key: np.broadcast_to(scale, w.layout.channel_shape).copy() for w in fits}
    return {key: QuantizedWeight(integers, scales[key]) for key in scales}
