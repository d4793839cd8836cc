"""Write Einsum's dense layers and ONNX Runtime's fused layers as MatMul, Gemm and Conv.

Each product keeps its node's name and result, so that overrides, plans and scales still find it.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.einsum import ELLIPSIS, DenseEinsum, as_dense
from lpconvert.analysis.layers import WRITTEN_AS
from lpconvert.analysis.masks import holds_mask
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor, remove_node, remove_unused, set_inputs
from lpconvert.graph.inference import infer_types
from lpconvert.graph.walk import (
    all_nodes,
    input_at,
    is_fp32,
    is_op,
    name_of,
    nodes_of,
    op_name,
    rank_of,
    required_input,
    sole_consumer,
    stored_tensor,
)
from lpconvert.passes.edit_layers import append_op

_FUSED_PRODUCTS = ("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
_FUSED_ACTIVATIONS = ("com.microsoft.FusedConv", "com.microsoft.FusedGemm")
REWRITTEN_OPS = ("Einsum", *_FUSED_PRODUCTS, *_FUSED_ACTIVATIONS)
# The activations that can be written out, each with its parameters in ONNX Runtime's order.
_ACTIVATIONS = {
    **dict.fromkeys(("", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def forget_written_ops(model: ir.Model) -> None:
    for node in all_nodes(model.graph):
        node.metadata_props.pop(WRITTEN_AS, None)


def make_layers_plain(model: ir.Model, is_kept: Callable[[ir.Node], bool]) -> None:
    """The model must be at opset 13 or later."""
    nodes = [node for node in nodes_of(model, *REWRITTEN_OPS) if not is_kept(node)]
    editor, matrices = Editor(model), dict[object, ir.Value]()
    for node in nodes:
        if is_op(node, "Einsum"):
            if (dense := as_dense(node)) is not None:
                _write_matmul(node, dense, editor, matrices)
        elif is_fp32(input_at(node, 1)) and is_constant(node.inputs[1]):
            unfuse = _unfuse_matmul if is_op(node, *_FUSED_PRODUCTS) else _unfuse_activation
            unfuse(node, editor, matrices)
    if nodes:
        remove_unused(model)
        infer_types(model)


def _become(node: ir.Node, op: str, inputs: list[ir.Value | None]) -> None:
    node.metadata_props[WRITTEN_AS] = op_name(node)
    node.domain, node.op_type, node.version = "", op, None
    set_inputs(node, inputs)


def _write_matmul(
    node: ir.Node, dense: DenseEinsum, editor: Editor, matrices: dict[object, ir.Value]
) -> None:
    """y = Transpose(Reshape(Reshape(Transpose(x)) W)), less the steps that would do nothing."""
    build, rows, channels = Builder(editor, node), dense.rows, dense.sizes(dense.channels)
    shape = math.prod(dense.sizes(dense.summed)), math.prod(channels)
    data = dense.data
    if dense.data_term != rows + dense.summed:
        data = build.op("Transpose", data, perm=_perm(dense.data_term, rows + dense.summed))

    def ending_in(sizes: list[int]) -> ir.Value:
        if ELLIPSIS not in rows:
            return build.ints([0] * len(rows) + sizes)  # in a Reshape, 0 copies a length
        lengths = build.rows(build.op("Shape", dense.data), 0, -len(dense.summed))
        return build.join([lengths, build.ints(sizes)], 0)

    if len(dense.summed) > 1:
        data = build.op("Reshape", data, ending_in([shape[0]]))
    perm = _perm(dense.weight_term, dense.summed + dense.channels)
    weight = _matrix(dense.weight, perm, shape, build, matrices)
    bias = _take_bias(node, dense, editor)
    node.attributes.clear()
    _become(node, "MatMul", [data, weight])

    result, name = node.outputs[0], name_of(node)
    if bias is not None:
        add, offsets = bias
        result = append_op(result, "Add", [build.floats("bias", offsets)], f"{name}/Add", editor)
        (result.producer() or node).name = add
    if len(channels) > 1:
        result = append_op(result, "Reshape", [ending_in(channels)], f"{name}/Reshape", editor)
    if dense.result_term != rows + dense.channels:
        perm = _perm(rows + dense.channels, dense.result_term)
        append_op(result, "Transpose", [], f"{name}/Transpose", editor, perm=perm)


def _take_bias(node: ir.Node, dense: DenseEinsum, editor: Editor) -> tuple[str, np.ndarray] | None:
    """Remove an Add of one number for each channel, so that it can follow the product directly."""
    add, term = sole_consumer(node.outputs[0]), dense.result_term
    if add is None or not is_op(add, "Add") or add.graph is not node.graph:
        return None
    bias = add.inputs[1 - add.inputs.index(node.outputs[0])]
    tensor = stored_tensor(bias)
    if tensor is None or len(tensor.shape) > len(term.rpartition(ELLIPSIS)[2]) or holds_mask(bias):
        return None
    sizes = dict(zip(reversed(term), reversed(tensor.shape.numpy()), strict=False))
    wanted = dict(zip(dense.channels, dense.sizes(dense.channels), strict=True))
    if any(sizes.get(label, 1) != wanted.get(label, 1) for label in term):
        return None
    editor.substitute(add.outputs[0], node.outputs[0])
    remove_node(add)
    return name_of(add), tensor.numpy().reshape(-1)


def _perm(source: str, destination: str) -> list[int]:
    return [source.index(label) for label in destination]


def _matrix(
    weight: ir.Value,
    perm: list[int],
    shape: tuple[int, ...] | None,
    build: Builder,
    matrices: dict[object, ir.Value],
    alpha: float = 1.0,
) -> ir.Value:
    """`alpha` times the weight, transposed and reshaped. Layers that shared it still do."""
    is_only_moved = alpha == 1 and (shape is None or len(perm) == len(shape))
    if is_only_moved and perm == sorted(perm):
        return weight
    if is_only_moved and len(weight.uses()) > 1:
        return build.op("Transpose", weight, perm=perm)
    if (key := (weight, *perm, shape, alpha)) not in matrices:
        array = np.asarray(constant_array(weight)).transpose(perm) * np.float32(alpha)
        array = array.reshape(shape or array.shape)
        matrices[key] = build.editor.constant(f"{weight.name}/matrix", array, weight.graph)
    return matrices[key]


def _unfuse_matmul(node: ir.Node, editor: Editor, matrices: dict[object, ir.Value]) -> None:
    data, weight, build = required_input(node, 0), required_input(node, 1), Builder(editor, node)
    data_perm, weight_perm = _operand_perm(node, "A", data), _operand_perm(node, "B", weight)
    if data_perm is None or not weight_perm:
        return
    if data_perm != sorted(data_perm):
        data = build.op("Transpose", data, perm=data_perm)
    alpha = node.attributes.get_float("alpha", 1.0)
    node.attributes.clear()
    _become(node, "MatMul", [data, _matrix(weight, weight_perm, None, build, matrices, alpha)])


def _operand_perm(node: ir.Node, side: str, value: ir.Value) -> list[int] | None:
    """How FusedMatMul transposes an operand. None if that takes a rank which is unknown."""
    swaps, rolls = (node.attributes.get_int(f"{x}{side}", 0) for x in ("trans", "transBatch"))
    if (rank := rank_of(value)) is None:
        return None if swaps or rolls else []
    perm = [*range(1, rank - 1), 0, rank - 1] if rolls and rank > 2 else list(range(rank))
    return [*perm[:-2], *reversed(perm[-2:])] if swaps else perm


def _unfuse_activation(node: ir.Node, editor: Editor, _: object) -> None:
    """FusedConv is activation(Conv + Z), and FusedGemm is activation(Gemm)."""
    attributes, name = node.attributes, name_of(node)
    activation, addend = attributes.get_string("activation") or "", input_at(node, 3)
    if activation not in _ACTIVATIONS:
        return
    keys = _ACTIVATIONS[activation]
    given = dict(zip(keys, attributes.get_floats("activation_params") or (), strict=False))
    given |= {x: y.as_float() for x in keys if (y := attributes.get(f"activation_{x}")) is not None}
    for key in [key for key in attributes if key.startswith("activation")]:
        del attributes[key]
    _become(node, node.op_type.removeprefix("Fused"), list(node.inputs[:3]))
    result, hint = node.outputs[0], f"{name}/{activation}"
    if addend is not None:
        result = append_op(result, "Add", [addend], f"{name}/Add", editor)
    if activation == "Clip":
        bounds = [Builder(editor, node).floats(x, np.array(y)) for x, y in given.items()]
        append_op(result, activation, bounds, hint, editor)
    elif activation:
        append_op(result, activation, [], hint, editor, **given)
