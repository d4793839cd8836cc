"""Rebuild a 16-bit model in fp32, with each 16-bit value rounded where it is produced.

ONNX Runtime's CPU provider computes fp16 nodes in fp32, which hides overflow, and has no bf16
arithmetic. The emulation shows overflow, underflow and rounding between nodes, but not rounding
inside a kernel.
"""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.mask_bounds import FP32_LARGEST
from lpconvert.analysis.masks import MASK_BEFORE_SOFTMAX
from lpconvert.graph.edit import Editor
from lpconvert.graph.op_traits import CONTROL_FLOW, SELECTIONS
from lpconvert.graph.walk import (
    HALF_TYPES,
    all_nodes,
    all_values,
    is_op,
    is_tensor_of,
    name_of,
    required_input,
)
from lpconvert.passes.retype import retype_attributes, retype_value

_FLOAT = ir.DataType.FLOAT
# What these hand on is rounded already.
_PASS_ON = (*SELECTIONS, *CONTROL_FLOW, "Concat")


def has_half(model: ir.Model) -> bool:
    return any(value.dtype in HALF_TYPES for value in all_values(model.graph))


def runnable(model: ir.Model) -> ir.Model:
    """The model itself, or its emulation if it has 16-bit values."""
    return emulate_half(model) if has_half(model) else model


def emulate_half(
    model: ir.Model, coarse: Container[str] = (), masked: Container[str] = ()
) -> ir.Model:
    """A new fp32 model from a prepared one. Rounded results keep their names.

    The values named in `coarse` get twice their rounding error, as if they had one bit less.
    Those in `masked` are sums of scores and a mask, whose rounding must not be relied on.
    """
    model = model.clone()
    editor = Editor(model)
    narrow = (x for x in all_values(model.graph) if is_tensor_of(x, *HALF_TYPES))
    halves = {name_of(value): value.dtype for value in narrow if value.dtype}
    for value in all_values(model.graph):
        retype_value(value, HALF_TYPES)
    for node in list(all_nodes(model.graph)):
        if is_op(node, "BitCast"):
            _keep_bits(node, halves, editor)
            continue
        retype_attributes(node, HALF_TYPES)
        for value in node.outputs:
            if (name := name_of(value)) in halves and not is_op(node, *_PASS_ON):
                rounded = _continue_from(value, editor, [halves[name], _FLOAT])
                if name in coarse:
                    _double_error(value, rounded, editor)
                elif name in masked:
                    _upset_masked_scores(value, rounded, editor)
    for value in model.graph.inputs:
        if value.name in halves:
            _round_input(value, halves[name_of(value)], editor)
    return model


def _casts(value: ir.Value, dtypes: list[ir.DataType], editor: Editor) -> list[ir.Value]:
    hint, chain = f"{name_of(value)}/round", [value]
    for dtype in dtypes:
        chain.append(editor.after(chain[-1], "Cast", [], hint, dtype, to=int(dtype)))
    return chain[1:]


def _continue_from(value: ir.Value, editor: Editor, dtypes: list[ir.DataType]) -> ir.Value:
    """Pass a node's result through Casts, the last of which takes over its name and readers."""
    results = _casts(value, dtypes, editor)
    return editor.interpose(value, results[-1], results[0])


def _double_error(exact: ir.Value, rounded: ir.Value, editor: Editor) -> None:
    hint = f"{name_of(rounded)}/coarse"
    error = editor.after(rounded, "Sub", [exact], hint)
    total = editor.after(error, "Add", [rounded], hint)
    editor.interpose(rounded, total, error)
    adder = total.producer()
    assert adder is not None
    adder.replace_input_with(1, rounded)


def _upset_masked_scores(exact: ir.Value, rounded: ir.Value, editor: Editor) -> None:
    """Triple their rounding error, which shows only in a row that is masked throughout.

    Rounding levels such a row, but a kernel that adds the mask in fp32 does not. Doubling would
    give the scores back after two masks.
    """
    hint, uses = f"{name_of(rounded)}/masked", list(rounded.uses())
    lowest, edge = (
        editor.constant(hint, np.float32(-x), rounded.graph)
        for x in (FP32_LARGEST, MASK_BEFORE_SOFTMAX)
    )
    finite = editor.after(exact, "Max", [lowest], hint)
    error = editor.after(rounded, "Sub", [finite], hint)
    upset = editor.after(error, "Sum", [error, rounded], hint)
    is_masked = editor.after(upset, "Less", [edge], hint, ir.DataType.BOOL)
    result = editor.after(is_masked, "Where", [upset, rounded], hint)
    for node, slot in uses:
        node.replace_input_with(slot, result)


def _round_input(value: ir.Value, dtype: ir.DataType, editor: Editor) -> None:
    uses = list(value.uses())
    _, rounded = _casts(value, [dtype, _FLOAT], editor)
    for node, slot in uses:
        node.replace_input_with(slot, rounded)


def _keep_bits(node: ir.Node, halves: dict[str, ir.DataType], editor: Editor) -> None:
    """BitCast needs the real 16 bits."""
    source, result = required_input(node, 0), node.outputs[0]
    if dtype := halves.get(name_of(source)):
        narrow = editor.before(node, "Cast", [source], "bits", dtype, to=int(dtype))
        node.replace_input_with(0, narrow)
    if dtype := halves.get(name_of(result)):
        result.type = ir.TensorType(dtype)
        _continue_from(result, editor, [_FLOAT])
