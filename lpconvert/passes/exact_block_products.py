"""Let products with block-wise weights read their inputs as they are, as a GPU's kernels do.

A CPU's fast MatMulNBits rounds its input to int8. Without that, 4 bits are still bearable, but 8
bits and a blocked DequantizeLinear unpack the whole weight at every call. Here that is done once.
"""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.graph.edit import Editor, remove_unused, set_inputs
from lpconvert.graph.op_traits import BLOCK_PRODUCT
from lpconvert.graph.walk import (
    all_nodes,
    input_at,
    is_op,
    is_tensor_of,
    name_of,
    nodes_of,
    required_input,
)
from lpconvert.passes.edit_layers import append_op
from lpconvert.runtime import cast_array

_ZERO_POINTS, _COLUMN_ORDER, _BIAS = 3, 4, 5
_MIDDLE_OF_BYTE = 128


def has_block_products(model: ir.Model) -> bool:
    return any(is_op(x, BLOCK_PRODUCT) or _unpacks_weight(x) for x in all_nodes(model.graph))


def exact_block_products(model: ir.Model) -> ir.Model:
    """A new model from a prepared one, or the model itself if it has no such product."""
    if not has_block_products(model):
        return model
    model = model.clone()
    editor = Editor(model)
    for node in nodes_of(model, BLOCK_PRODUCT):
        node.attributes.pop("accuracy_level", None)
        if _has_plain_bytes(node):
            _write_matmul(node, editor)
    for node in filter(_unpacks_weight, nodes_of(model, "DequantizeLinear")):
        _store_result(node, editor)
    remove_unused(model)
    return model


def _unpacks_weight(node: ir.Node) -> bool:
    if not is_op(node, "DequantizeLinear") or not node.attributes.get_int("block_size"):
        return False
    return all(is_constant(x) for x in node.inputs if x is not None)


def _has_plain_bytes(node: ir.Node) -> bool:
    zeros = input_at(node, _ZERO_POINTS)
    return (
        node.attributes.get_int("bits") == 8
        and not node.attributes.get_int("weight_prepacked")
        and input_at(node, _COLUMN_ORDER) is None
        and (zeros is None or is_tensor_of(zeros, ir.DataType.UINT8))
        and all(is_constant(x) for x in node.inputs[1:_COLUMN_ORDER] if x is not None)
    )


def _write_matmul(node: ir.Node, editor: Editor) -> None:
    k, channels, size = (node.attributes[x].as_int() for x in ("K", "N", "block_size"))
    integers, scales, zeros = (constant_array(input_at(node, x)) for x in (1, 2, _ZERO_POINTS))
    if integers is None or scales is None:
        return
    values = integers.reshape(channels, -1, size).astype(np.float32)
    values -= _MIDDLE_OF_BYTE if zeros is None else zeros.reshape(channels, -1, 1)
    values *= scales.reshape(channels, -1, 1).astype(np.float32)
    matrix = _in_type_of(values.reshape(channels, -1)[:, :k], required_input(node, 2)).T
    weight, bias = editor.constant(f"{node.name}/weight", matrix, None), input_at(node, _BIAS)
    node.domain, node.op_type, node.version = "", "MatMul", None
    node.attributes.clear()
    set_inputs(node, [node.inputs[0], weight])
    if bias is not None:
        append_op(node.outputs[0], "Add", [bias], f"{node.name}/Add", editor).type = weight.type


def _store_result(node: ir.Node, editor: Editor) -> None:
    integers, scales, zeros = (constant_array(input_at(node, slot)) for slot in range(3))
    result = node.outputs[0]
    if integers is None or scales is None or result.is_graph_output():
        return
    axis, size = node.attributes.get_int("axis", 1), node.attributes["block_size"].as_int()
    values = integers.astype(np.float32)
    blocks = np.arange(values.shape[axis]) // size
    if zeros is not None:
        values -= zeros.astype(np.float32).take(blocks, axis)
    values *= scales.astype(np.float32).take(blocks, axis)
    values, name = _in_type_of(values, result), f"{name_of(result)}/stored"
    for reader in result.consumers():  # as of a table that is a layer's weight too
        is_inner = is_op(reader, "Transpose") and not reader.outputs[0].is_graph_output()
        if is_inner and list(reader.attributes.get_ints("perm", ())) == [1, 0]:
            reader.outputs[0].replace_all_uses_with(editor.constant(name, values.T, None))
    result.replace_all_uses_with(editor.constant(name, values, None))


def _in_type_of(values: np.ndarray, like: ir.Value) -> np.ndarray:
    dtype = like.dtype or ir.DataType.FLOAT
    return values if dtype == ir.DataType.FLOAT else cast_array(values, dtype)
