"""Spell out the products that ONNX Runtime's optimizer has joined with their activations.

Few of them have 16-bit kernels and none has an int8 form. The runtime joins them again as it loads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.edit import Editor, set_inputs
from lpconvert.graph.op_traits import CLIP_INPUTS_OPSET
from lpconvert.graph.walk import (
    input_at,
    is_fp32,
    is_op,
    name_of,
    nodes_of,
    opset_of,
    rank_of,
    required_input,
)

_MATMULS = ("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
FUSED_PRODUCTS = ("com.microsoft.FusedConv", "com.microsoft.FusedGemm", *_MATMULS)
# Each activation's parameters, in the order in which FusedConv lists them.
_PARAMETERS = dict.fromkeys(("", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()) | {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
}


def split_fused_ops(model: ir.Model, is_kept: Callable[[ir.Node], bool]) -> None:
    """Each product keeps its node's name, and the last of its nodes gives the result."""
    editor = Editor(model)
    for node in nodes_of(model, *FUSED_PRODUCTS):
        if is_kept(node) or not is_fp32(node.outputs[0]) or not opset_of(model):
            continue
        if is_op(node, *_MATMULS):
            _split_matmul(node, editor)
        elif node.attributes.get_string("activation", "") in _PARAMETERS:
            _split_activation(node, editor)


def _split_activation(node: ir.Node, editor: Editor) -> None:
    activation = node.attributes.get_string("activation", "")
    given = {x: node.attributes.pop(x).value for x in list(node.attributes) if "activation" in x}
    names = _PARAMETERS[activation]
    parameters = dict(zip(names, given.get("activation_params", ()), strict=False))
    parameters |= {x: given[f"activation_{x}"] for x in names if f"activation_{x}" in given}
    result, residual = node.outputs[0], input_at(node, 3)
    _make_standard(node)
    set_inputs(node, node.inputs[: 2 if input_at(node, 2) is None else 3])
    if residual is not None:
        result = _follow(node, result, "Add", [residual], editor)
    if activation == "Clip" and opset_of(editor.model) >= CLIP_INPUTS_OPSET:
        bounds = [_scalar(node, name, x, editor) for name, x in parameters.items()]
        _follow(node, result, "Clip", bounds, editor)
    elif activation:
        _follow(node, result, activation, [], editor, **parameters)


def _split_matmul(node: ir.Node, editor: Editor) -> None:
    attributes, orders = node.attributes, {}
    for slot, side in enumerate("AB"):
        swaps, rotates = (attributes.get_int(f"{x}{side}", 0) for x in ("trans", "transBatch"))
        if not swaps and not rotates:
            continue
        if (rank := rank_of(node.inputs[slot])) is None:
            return
        order = [*range(1, rank - 1), 0, rank - 1] if rotates and rank > 2 else list(range(rank))
        if rank > 1:
            orders[slot] = [*order[:-2], *reversed(order[-2:])] if swaps else order
    for slot, order in orders.items():
        source, hint = required_input(node, slot), f"{name_of(node)}/Transpose"
        node.replace_input_with(slot, editor.before(node, "Transpose", [source], hint, perm=order))
    alpha = attributes.get_float("alpha", 1.0)
    attributes.clear()
    _make_standard(node)
    if alpha != 1:
        _follow(node, node.outputs[0], "Mul", [_scalar(node, "alpha", alpha, editor)], editor)


def _make_standard(node: ir.Node) -> None:
    node.domain, node.op_type = "", node.op_type.removeprefix("Fused").removeprefix("Transpose")


def _scalar(node: ir.Node, name: str, value: float, editor: Editor) -> ir.Value:
    return editor.constant(f"{name_of(node)}/{name}", np.float32(value), node.graph)


def _follow(
    node: ir.Node,
    result: ir.Value,
    op: str,
    others: list[ir.Value],
    editor: Editor,
    **settings: Any,
) -> ir.Value:
    added = editor.after(result, op, others, f"{name_of(node)}/{op}", **settings)
    return editor.interpose(result, added)
