"""The last axis of a value: how long it is, and the constants that line up with it."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.masks import holds_mask
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.op_traits import SHAPE_READERS
from lpconvert.graph.walk import is_fp32, is_op, producer_of, rank_of, stored_tensor

_BROADCASTS = ("Add", "Div", "Mul", "Sub", "Sum")
_KEEPS_SHAPE = ("Cast", "Identity", "LayerNormalization", "Relu")
_MAX_STEPS_BACK = 6


class Biased(NamedTuple):
    """`data + bias`, where the sum has the shape of `data`."""

    add: ir.Node
    data: ir.Value
    bias: ir.Value

    def vector(self) -> np.ndarray:
        assert self.bias.const_value is not None
        return self.bias.const_value.numpy().reshape(-1)


def width_of(value: ir.Value, sizes: Sizes | None = None) -> int | None:
    """The size of the last axis."""
    shape = sizes.of(value) if sizes else None
    return shape[-1] if shape and isinstance(shape[-1], int) else _width(value, _MAX_STEPS_BACK)


def _width(value: ir.Value | None, steps: int) -> int | None:
    """A weight or a bias gives it even where the rank is unknown."""
    if value is None:
        return None
    if value.shape and isinstance(size := value.shape[-1], int):
        return size
    if (node := value.producer()) is None or steps == 0:
        return None
    if is_op(node, "MatMul"):
        return _width(node.inputs[1], 0) if (rank_of(node.inputs[1]) or 0) > 1 else None
    if is_op(node, *_BROADCASTS):
        return next((w for x in node.inputs if (w := _width(x, steps - 1)) and w > 1), None)
    return _width(node.inputs[0], steps - 1) if is_op(node, *_KEEPS_SHAPE) else None


def as_biased(value: ir.Value, sizes: Sizes | None = None) -> Biased | None:
    """A value as the sum of another and a stored vector, with one number for each feature."""
    add = producer_of(value, "Add")
    if add is None or add.attributes or not is_fp32(value):  # before opset 7 it may name an axis
        return None
    for data, bias in (add.inputs, add.inputs[::-1]):
        if data is None or bias is None or (tensor := stored_tensor(bias)) is None:
            continue
        *leading, width = tensor.shape.numpy() or (0,)
        adds_axes = set(leading) - {1} or len(leading) >= (rank_of(data) or 1)
        if width == width_of(data, sizes) and not adds_axes and not holds_mask(bias):
            return Biased(add, data, bias)
    return None


def weight_matrix(node: ir.Node) -> ir.TensorProtocol | None:
    """The stored fp32 matrix that a MatMul multiplies its data by."""
    is_product = is_op(node, "MatMul") and is_fp32(node.inputs[1])
    tensor = stored_tensor(node.inputs[1]) if is_product else None
    return tensor if tensor is not None and len(tensor.shape) == 2 and tensor.size else None


def data_readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read more than a value's shape."""
    return [node for node in value.consumers() if not is_op(node, *SHAPE_READERS)]


def sole_data_reader(value: ir.Value) -> ir.Node | None:
    """The one node, of the value's own graph, that reads its numbers."""
    readers = data_readers(value)
    is_sole = len(readers) == 1 and not value.is_graph_output() and readers[0].graph is value.graph
    return readers[0] if is_sole else None


def unchanged_input(node: ir.Node | None) -> ir.Value | None:
    """The input of an Identity, or of a Cast to the type that it has."""
    if node is None or not is_op(node, "Cast", "Identity") or (source := node.inputs[0]) is None:
        return None
    return source if source.type is not None and source.type == node.outputs[0].type else None


def before_copies(value: ir.Value) -> ir.Value:
    while (source := unchanged_input(value.producer())) is not None:
        value = source
    return value
