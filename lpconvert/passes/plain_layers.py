"""Write Einsum's dense layers as MatMul.

Each product keeps its node's name and result, so that overrides, plans and scales still find it.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.einsum import ELLIPSIS, DenseEinsum, as_dense
from lpconvert.analysis.layers import WRITTEN_AS
from lpconvert.analysis.masks import holds_mask
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor, remove_node, remove_unused, set_inputs
from lpconvert.graph.inference import infer_types
from lpconvert.graph.walk import (
    all_nodes,
    is_op,
    name_of,
    nodes_of,
    sole_consumer,
    stored_tensor,
)
from lpconvert.passes.canonical_gemm import make_gemms_plain
from lpconvert.passes.edit_layers import append_op
from lpconvert.passes.raise_opset import raise_opset


def forget_written_ops(model: ir.Model) -> None:
    for node in all_nodes(model.graph):
        node.metadata_props.pop(WRITTEN_AS, None)


def with_plain_layers(model: ir.Model, opset: int, is_kept: Callable[[ir.Node], bool]) -> ir.Model:
    """A copy at `opset` or later, whose dense layers are all MatMuls and plain Gemms."""
    model = raise_opset(model, opset).clone()
    make_layers_plain(model, is_kept)
    make_gemms_plain(model)
    return model


def make_layers_plain(model: ir.Model, is_kept: Callable[[ir.Node], bool]) -> None:
    """The model must be at opset 13 or later."""
    nodes = [node for node in nodes_of(model, "Einsum") if not is_kept(node)]
    editor, matrices = Editor(model), dict[object, ir.Value]()
    for node in nodes:
        if (dense := as_dense(node)) is not None:
            _write_matmul(node, dense, editor, matrices)
    if nodes:
        remove_unused(model)
        infer_types(model)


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
    node.metadata_props[WRITTEN_AS] = node.op_type
    node.op_type, node.version = "MatMul", None
    set_inputs(node, [data, weight])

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
    shape: tuple[int, ...],
    build: Builder,
    matrices: dict[object, ir.Value],
) -> ir.Value:
    """The weight, transposed and reshaped. Layers that shared it still do."""
    is_only_moved = len(perm) == len(shape)
    if is_only_moved and perm == sorted(perm):
        return weight
    if is_only_moved and len(weight.uses()) > 1:
        return build.op("Transpose", weight, perm=perm)
    if (key := (weight, *perm, shape)) not in matrices:
        array = np.asarray(constant_array(weight)).transpose(perm).reshape(shape)
        matrices[key] = build.editor.constant(f"{weight.name}/matrix", array, weight.graph)
    return matrices[key]
