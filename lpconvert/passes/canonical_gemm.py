"""Bring every Gemm with a constant weight into the one form that a linear layer has."""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.layers import is_plain_gemm
from lpconvert.analysis.masks import holds_mask
from lpconvert.graph.edit import Editor, remove_unused, set_inputs
from lpconvert.graph.walk import input_at, is_fp32, name_of, nodes_of, required_input
from lpconvert.passes.edit_layers import append_op


def make_gemms_plain(model: ir.Model) -> None:
    """alpha A' B + beta C becomes x W + b, with a Transpose or an Add beside it if need be."""
    editor = Editor(model)
    for node in nodes_of(model, "Gemm"):
        if is_fp32(node.inputs[1]) and is_constant(node.inputs[1]) and not is_plain_gemm(node):
            _make_plain(node, editor)
    remove_unused(model)


def _make_plain(node: ir.Node, editor: Editor) -> None:
    attributes, name = node.attributes, name_of(node)
    data, weight, addend = required_input(node, 0), required_input(node, 1), input_at(node, 2)
    alpha, beta = (np.float32(attributes.get_float(key, 1.0)) for key in ("alpha", "beta"))
    matrix = np.asarray(constant_array(weight))
    if attributes.get_int("transA", 0):
        data = editor.before(node, "Transpose", [data], f"{name}/Transpose")
    if alpha != 1:
        weight = editor.constant(f"{name}/weight", matrix * alpha, node.graph)
    for key in ("alpha", "beta", "transA"):
        attributes.pop(key, None)
    set_inputs(node, [data, weight])
    if addend is None:
        return
    offsets = constant_array(addend)
    if offsets is not None and (offsets.ndim < 2 or len(offsets) == 1) and not holds_mask(addend):
        channels = matrix.shape[1 - attributes.get_int("transB", 0)]
        bias = np.broadcast_to(offsets.reshape(-1) * beta, channels)
        set_inputs(node, [data, weight, editor.constant(f"{name}/bias", bias, node.graph)])
        return
    if beta != 1:
        factor = editor.constant(f"{name}/beta", beta, node.graph)
        addend = editor.before(node, "Mul", [addend, factor], f"{name}/Mul")
    append_op(node.outputs[0], "Add", [addend], f"{name}/Add", editor)
