"""Dequantize 8-bit weights once, where a model that is not optimised would do so at every run."""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.qdq import constant_operands
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.walk import nodes_of, stored_tensor
from lpconvert.runtime import cast_array


def with_dequantized_weights(model: ir.Model) -> ir.Model:
    """A copy, if there are any. Weights in blocks stay, as their models are the largest."""
    if not any(map(_reads_weight, nodes_of(model, "DequantizeLinear"))):
        return model
    editor = Editor(model := model.clone())
    for node in filter(_reads_weight, nodes_of(model, "DequantizeLinear")):
        result = node.outputs[0]
        if (found := constant_operands(node)) is not None and result.dtype is not None:
            values, scale, zero = (x.astype(np.float32) for x in found)
            values -= zero
            values *= scale
            real = cast_array(values, result.dtype) if result.dtype.itemsize < 4 else values
            editor.substitute(result, editor.constant("dequantized", real, node.graph))
    remove_unused(model)
    return model


def _reads_weight(dequantize: ir.Node) -> bool:
    tensor = stored_tensor(dequantize.inputs[0])
    is_inside = not dequantize.outputs[0].is_graph_output()
    return tensor is not None and tensor.dtype.bitwidth == 8 and is_inside
