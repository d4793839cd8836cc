"""Spelled-out norms that ONNX Runtime would fuse, as it loads a model, into a node it cannot run.

    [Cast] -> [x - mean(x) -> [Cast]] -> square -> mean -> + epsilon -> root -> divide
           -> [Cast] -> * scale [-> + bias]

Its fusions swallow these Casts, so the new node may read its data and its scale in two types.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.graph.op_traits import SHAPE_READERS
from lpconvert.graph.walk import (
    input_at,
    is_op,
    nodes_of,
    opset_of,
    producer_of,
    rank_of,
    stored_tensor,
)

# From here on LayerNormalization is ONNX's, which has one type. ONNX Runtime's own norms have two,
# and CUDA has kernels for this pair alone.
_STANDARD_LAYER_NORM = 17
_MIXABLE = {ir.DataType.FLOAT, ir.DataType.FLOAT16}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


class MixedNorm(NamedTuple):
    scaling: ir.Node
    casts: list[ir.Node]
    dtypes: set[ir.DataType]
    is_certain: bool
    """Whether it has exactly the form that is fused. Other rewrites may give the rest that form."""


def mixed_norms(model: ir.Model) -> Iterator[MixedNorm]:
    for root in nodes_of(model, "Sqrt"):
        if not (inner := _root_mean_square(root)) or not (outer := _scaled_quotient(root)):
            continue
        nodes, data = [*inner, *outer], inner[0].inputs[0]
        yield from _mixed(data, nodes, is_mixable=True)
        cast = _maker(data, "Cast")
        centring = _maker(cast.inputs[0] if cast else data, "Sub")
        mean = centring and _maker(centring.inputs[1], "ReduceMean")
        if mean is not None and _reader(outer[-1], "Add") is not None:
            # Older exporters subtract the mean twice.
            nodes = [mean, *mean.outputs[0].consumers(), *filter(None, [cast]), *nodes]
            yield from _mixed(mean.inputs[0], nodes, opset_of(model) < _STANDARD_LAYER_NORM)


def _root_mean_square(root: ir.Node) -> list[ir.Node] | None:
    """The nodes from the square to the root."""
    if (shift := _maker(root.inputs[0], "Add")) is None:
        return None
    for mean in filter(None, (_maker(x, "ReduceMean") for x in shift.inputs)):
        if square := _maker(mean.inputs[0], "Pow", "Mul"):
            return [square, mean, shift, root]
    return None


def _scaled_quotient(root: ir.Node) -> list[ir.Node] | None:
    """The nodes after the root, up to the Mul by the scale."""
    path = [_reader(root, "Div", "Reciprocal")]
    if path[0] and (is_op(path[0], "Reciprocal") or stored_tensor(path[0].inputs[0]) is not None):
        path.append(_reader(path[0], "Mul"))
    if cast := _reader(path[-1], "Cast"):
        path.append(cast)
    scaling = _reader(path[-1], "Mul")
    return None if scaling is None else [*filter(None, path), scaling]


def _mixed(data: ir.Value | None, nodes: list[ir.Node], is_mixable: bool) -> Iterator[MixedNorm]:
    scaling, source = nodes[-1], data
    while transpose := _maker(source, "Transpose"):  # pairs of them cancel
        source = transpose.inputs[0]
    if leading := _maker(source, "Cast"):
        nodes, data = [leading, *nodes], leading.inputs[0]
    types = {value.dtype for value in (data, *scaling.outputs) if value and value.dtype}
    if len(types) > 1 and not (is_mixable and types == _MIXABLE):
        yield MixedNorm(scaling, [x for x in nodes if is_op(x, "Cast")], types, _is_exact(nodes))


def _is_exact(nodes: list[ir.Node]) -> bool:
    *inner, scaling = nodes
    results = [node.outputs[0] for node in inner]
    readers = {x for value in results for x in value.consumers() if not is_op(x, *SHAPE_READERS)}
    return (
        readers <= set(nodes)
        and not any(value.is_graph_output() for value in results)
        and {"Pow", "Div"} <= {node.op_type for node in inner}
        and any(rank_of(value) == 1 for value in scaling.inputs)
    )


def _maker(value: ir.Value | None, *ops: str) -> ir.Node | None:
    while value is not None and (node := value.producer()) and (same := _passed_on(node)):
        value = same
    return producer_of(value, *ops)


def _reader(node: ir.Node | None, *ops: str) -> ir.Node | None:
    for reader in node.outputs[0].consumers() if node is not None else ():
        if _passed_on(reader) and (later := _reader(reader, *ops)):
            return later
        if is_op(reader, *ops) and not (is_op(reader, "Cast") and _passed_on(reader)):
            return reader
    return None


def _passed_on(node: ir.Node) -> ir.Value | None:
    """The input of a node that does nothing, and so is removed before the fusions run."""
    source = input_at(node, 0)
    if source is None or is_op(node, "Dropout", "Identity"):
        return source
    if is_op(node, "Cast"):
        return source if source.dtype == node.outputs[0].dtype else None
    if is_op(node, "Expand"):
        return source if source.shape and source.shape == node.outputs[0].shape else None
    if is_op(node, *_NEUTRAL):
        for slot in (1, 0) if is_op(node, "Add", "Mul") else (1,):
            constant = stored_tensor(node.inputs[slot])
            if constant is not None and constant.size == 1:
                is_neutral = constant.numpy().item() == _NEUTRAL[node.op_type]
                return node.inputs[1 - slot] if is_neutral else None
    return None
