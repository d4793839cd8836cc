"""Nodes that compute y = x·A + b along one axis, with constant A and b."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.scale_shift import SCALE_SHIFT_OPS, as_scale_shift, data_operand
from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.walk import input_at, is_op, op_name, rank_of, required_input


@dataclass(frozen=True)
class Features:
    """A tensor, and the axis that holds its features, counted from the end."""

    value: ir.Value
    axis: int
    width: int
    rank: int | None


@dataclass(frozen=True)
class LinearMap:
    node: ir.Node
    source: Features
    matrix: np.ndarray | None = None  # [inputs, outputs]
    scale: np.ndarray | None = None  # applied after the matrix
    offset: np.ndarray | None = None  # applied last

    @property
    def only_shifts(self) -> bool:
        return self.matrix is None and self.scale is None

    @property
    def work(self) -> int:
        """Multiplications for each position in the sequence."""
        return self.source.width if self.matrix is None else self.matrix.size


def match_linear_map(result: Features) -> LinearMap | None:
    """The layer that produces `result`, if a layer does."""
    node = result.value.producer()
    matcher = None if node is None else _MATCHERS.get(op_name(node))
    if node is None or matcher is None or result.value is not node.outputs[0]:
        return None
    return matcher(node, result)


def _per_feature(value: ir.Value | None, result: Features) -> np.ndarray | None:
    """A broadcast constant as a vector, if it varies along the features alone."""
    array = constant_array(value)
    if array is None or array.size == 0:
        return None
    array = array.reshape((1,) * (-result.axis - array.ndim) + array.shape)
    rows = np.moveaxis(array, result.axis, -1).reshape(-1, array.shape[result.axis])
    if rows.shape[1] not in (1, result.width) or (rows != rows[0]).any():
        return None
    return np.broadcast_to(rows[0].astype(np.float64), [result.width])


def _product(node: ir.Node, result: Features) -> LinearMap | None:
    if result.axis not in (-1, -2):
        return None
    weight_slot = 1 if result.axis == -1 else 0
    weight, data = constant_array(node.inputs[weight_slot]), required_input(node, 1 - weight_slot)
    if weight is None or not 2 <= weight.ndim <= max(rank_of(data) or 0, 2):
        return None
    if any(size != 1 for size in weight.shape[:-2]):
        return None
    weight = weight.reshape(weight.shape[-2], weight.shape[-1])
    flips = [bool(node.attributes.get_int(name, 0)) for name in ("transA", "transB")]
    matrix = weight.T if flips[weight_slot] == (weight_slot == 1) else weight
    offset = _per_feature(input_at(node, 2), result)
    k, width = matrix.shape
    if width != result.width or (offset is None and input_at(node, 2) is not None):
        return None
    axis = -3 - result.axis if flips[1 - weight_slot] else result.axis
    return LinearMap(
        node,
        Features(data, axis, k, result.rank),
        matrix,
        scale=np.full(result.width, node.attributes.get_float("alpha", 1.0)),
        offset=None if offset is None else offset * node.attributes.get_float("beta", 1.0),
    )


def _holds_channels(result: Features) -> bool:
    return result.rank is not None and result.rank + result.axis == 1


def _pointwise_convolution(node: ir.Node, result: Features) -> LinearMap | None:
    weight, bias = constant_array(node.inputs[1]), constant_array(input_at(node, 2))
    if weight is None or (bias is None and input_at(node, 2) is not None):
        return None
    strides, pads = node.attributes.get_ints("strides", []), node.attributes.get_ints("pads", [])
    if not _holds_channels(result) or {*weight.shape[2:], *strides} != {1} or any(pads):
        return None
    groups = node.attributes.get_int("group", 1)
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    matrix = np.zeros((groups, inputs, groups, outputs))
    for group, block in enumerate(weight.reshape(groups, outputs, inputs)):
        matrix[group, :, group] = block.T
    source = Features(required_input(node, 0), result.axis, groups * inputs, result.rank)
    return LinearMap(node, source, matrix.reshape(source.width, -1), offset=bias)


def _scale_shift(node: ir.Node, result: Features) -> LinearMap | None:
    """A bias, or a normalisation."""
    data = data_operand(node)

    def per_channel(constant: ir.Value) -> np.ndarray | None:
        return None if _is_broadcast(data, constant, result) else _per_feature(constant, result)

    found = as_scale_shift(node, result.width, per_channel)
    if found is None or (is_op(node, "BatchNormalization") and not _holds_channels(result)):
        return None
    return LinearMap(node, replace(result, value=data), None, *found)


def _is_broadcast(data: ir.Value, constant: ir.Value, result: Features) -> bool:
    """Whether the constant may make the result larger than the data."""
    rank = rank_of(constant)
    if rank is None or rank > (rank_of(data) or 1):
        return True
    return any(
        static_size(constant, axis) not in (1, static_size(data, axis))
        and (axis != result.axis or static_size(data, axis) is not None)
        for axis in range(-rank, 0)
    )


_MATCHERS = dict.fromkeys((*SCALE_SHIFT_OPS, "Sum"), _scale_shift)
_MATCHERS |= {"Conv": _pointwise_convolution, "Gemm": _product, "MatMul": _product}
