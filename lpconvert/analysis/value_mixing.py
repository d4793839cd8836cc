"""Find where attention mixes the positions of its values and leaves their channels alone.

    result[..., i, c] = sum over j of weights[..., head of c, i, j] * values[..., j, c]

A factor for each channel of the values is therefore one for each channel of the result. So is an
offset, if each row of the weights adds up to one.
"""

from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.features import sole_data_reader
from lpconvert.analysis.symbolic_shapes import entries, sizes_of
from lpconvert.graph.walk import input_at, is_op, producer_of, required_input

_FUSED = "com.microsoft.MultiHeadAttention"
_VALUES_SLOT, _BIAS_SLOT, _PAST_VALUES_SLOT = 2, 3, 7
# Each op, and the slot in which it reads the one before.
_SPELLED_OUT = (("Reshape", 0), ("Transpose", 0), ("MatMul", 1), ("Transpose", 0), ("Reshape", 0))
_SWAP_HEADS = (0, 2, 1, 3)


class Mixing(NamedTuple):
    values: ir.Value
    result: ir.Value
    is_average: bool
    """Whether each row of the weights adds up to one."""


def mixing_of(values: ir.Value, channels: int) -> Mixing | None:
    """The attention that alone reads `values`, whose last axis has `channels`."""
    node = sole_data_reader(values)
    if node is not None and is_op(node, _FUSED):
        adds_values = any(input_at(node, slot) for slot in (_BIAS_SLOT, _PAST_VALUES_SLOT))
        is_cached = any(x.uses() or x.is_graph_output() for x in node.outputs[1:])
        if adds_values or is_cached or not _is_read_only_at(values, node, _VALUES_SLOT):
            return None
        return Mixing(values, node.outputs[0], is_average=True)
    nodes, result = [], values
    for op, slot in _SPELLED_OUT:
        node = sole_data_reader(result)
        if node is None or not is_op(node, op) or not _is_read_only_at(result, node, slot):
            return None
        nodes.append(node)
        result = node.outputs[0]
    split, heads_first, product, heads_last, _ = nodes
    perms = {tuple(x.attributes.get_ints("perm") or ()) for x in (heads_first, heads_last)}
    if perms != {_SWAP_HEADS} or not _splits_heads(split, channels):
        return None
    softmax = producer_of(product.inputs[0], "Softmax")
    is_average = softmax is not None and softmax.attributes.get_int("axis", -1) in (-1, 3)
    return Mixing(values, result, is_average)


def mixing_behind(result: ir.Value, channels: int) -> Mixing | None:
    """The attention that makes `result`, whose last axis has `channels`."""
    values, is_fused = result, producer_of(result, _FUSED) is not None
    for op, slot in [(_FUSED, _VALUES_SLOT)] if is_fused else reversed(_SPELLED_OUT):
        if (node := producer_of(values, op)) is None:
            return None
        values = required_input(node, slot)
    mixing = mixing_of(values, channels)
    return mixing if mixing is not None and mixing.result is result else None


def _is_read_only_at(value: ir.Value, node: ir.Node, slot: int) -> bool:
    return [index for index, x in enumerate(node.inputs) if x is value] == [slot]


def _splits_heads(reshape: ir.Node, channels: int) -> bool:
    """Whether its last two axes are the channels."""
    for sizes in (sizes_of(reshape.outputs[0]), entries(input_at(reshape, 1))):
        match sizes:
            case [_, _, int(heads), int(size)] if heads * size == channels:
                return True
    return False
