"""Divide and shift a value's channels, and undo that in whatever reads it. The result is exact."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.channel_regions import Operand, Region, axes_after_channels, free_offset
from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.layers import Layer
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import is_op, name_of, required_input
from lpconvert.passes.edit_layers import (
    append_op,
    bias_or_zeros,
    response_to,
    scale_inputs,
    scale_outputs,
    set_bias,
)


def rescale_region(region: Region, scale: np.ndarray, editor: Editor) -> None:
    for layer in region.producers:
        _divide_result(layer, scale, editor)
    for layer in region.readers:
        scale_inputs(layer, scale)
    for operands, factors in ((region.divided, 1 / scale), (region.multiplied, scale)):
        for operand in operands:
            _update(operand, np.multiply, factors, editor)


def rescale_input(
    readers: Sequence[Layer], scale: np.ndarray, editor: Editor, unread: np.ndarray
) -> None:
    """Where no producer can take the scale, a Mul does. It also zeroes the `unread` channels."""
    factors = 1 / scale
    factors[unread] = 0
    _insert_before(readers, "Mul", factors, "smooth", editor)
    if (scale != 1).any():
        for layer in readers:
            scale_inputs(layer, scale)


def rescale_result(layer: Layer, result: ir.Value, scale: np.ndarray, editor: Editor) -> None:
    """Where no reader can undo the scale, a Mul does. `result` may lie beyond a Relu."""
    _divide_result(layer, scale, editor)
    hint = f"{layer.name}/unsmooth"
    factors = _shaped(scale, axes_after_channels(layer))
    append_op(
        result, "Mul", [editor.constant(f"{hint}/scale", factors, result.graph)], hint, editor
    )


def shift_input(readers: Sequence[Layer], shift: np.ndarray, editor: Editor) -> None:
    for layer in readers:
        set_bias(layer, bias_or_zeros(layer) + response_to(layer, shift), editor)
    if (offset := free_offset(readers)) is not None:
        _update(offset.source, np.subtract, shift, editor)
        for operand in offset.restoring:
            _update(operand, np.add, shift, editor)
    else:
        _insert_before(readers, "Add", -shift, "centre", editor)


def _divide_result(layer: Layer, scale: np.ndarray, editor: Editor) -> None:
    scale_outputs(layer, 1 / scale)
    # A MatMul's bias is an Add inside the region, and is divided with the region's constants.
    if not is_op(layer.node, "MatMul") and (bias := layer.bias()) is not None:
        set_bias(layer, bias / scale, editor)


def _shaped(values: np.ndarray, axes_after: int) -> np.ndarray:
    return values.astype(np.float32).reshape(-1, *[1] * axes_after)


def _update(operand: Operand, combine: np.ufunc, values: np.ndarray, editor: Editor) -> None:
    node, old = operand.node, required_input(operand.node, operand.slot)
    new = combine(np.asarray(constant_array(old)), _shaped(values, operand.axes_after))
    node.replace_input_with(operand.slot, editor.constant(name_of(old), new, node.graph))


def _insert_before(
    readers: Sequence[Layer], op: str, values: np.ndarray, role: str, editor: Editor
) -> None:
    first = readers[0]
    hint, shaped = f"{first.name}/{role}", _shaped(values, axes_after_channels(first))
    operand = editor.constant(f"{hint}/values", shaped, first.data.graph)
    result = editor.after(first.data, op, [operand], hint)
    result.shape = first.data.shape
    for layer in readers:
        layer.node.replace_input_with(0, result)
