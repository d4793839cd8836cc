"""How many tokens a model has positions for."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from lpconvert.graph.walk import all_nodes, input_at, is_op, op_name, producer_of, stored_tensor

_KEEPS_COUNT = ("Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Unsqueeze")
# Where ONNX Runtime's own ops take a table with a row for each position.
_TABLE_SLOTS = {
    "com.microsoft.EmbedLayerNormalization": 3,
    "com.microsoft.GroupQueryAttention": 7,
    "com.microsoft.RotaryEmbedding": 2,
}
# A shorter axis holds something else, such as the sizes of a shape.
_MIN_POSITIONS = 8


def position_limit(model: ir.Model, position_inputs: Collection[str]) -> int | None:
    """The shortest table that positions index, or that is cut to the input's length."""
    limits = (x for node in all_nodes(model.graph) for x in _limits(node, position_inputs))
    return min((x for x in limits if x >= _MIN_POSITIONS), default=None)


def _limits(node: ir.Node, position_inputs: Collection[str]) -> Iterator[int]:
    if (slot := _TABLE_SLOTS.get(op_name(node))) is not None:
        yield _stored_size(input_at(node, slot), 0)
    elif is_op(node, "Gather", "com.microsoft.GatherBlockQuantized"):
        if (first := _first_position(node.inputs[1], position_inputs)) is not None:
            yield _stored_size(node.inputs[0], node.attributes.get_int("axis", 0)) - first
    elif is_op(node, "Slice") and (axis := _number(input_at(node, 3))) is not None:
        is_cut_to_length = stored_tensor(node.inputs[2]) is None
        if is_cut_to_length:
            yield _stored_size(node.inputs[0], axis) - max(_number(node.inputs[1]) or 0, 0)


def _stored_size(table: ir.Value | None, axis: int) -> int:
    """0 for a table that the model computes."""
    while node := producer_of(table, "Cast", "DequantizeLinear"):
        table = node.inputs[0]
    tensor = stored_tensor(table)
    return 0 if tensor is None or not len(tensor.shape) else tensor.shape.numpy()[axis]


def _first_position(value: ir.Value | None, position_inputs: Collection[str]) -> int | None:
    """Where a value that counts tokens starts. RoBERTa's starts at 2."""
    if value is None or value.name in position_inputs:
        return None if value is None else 0
    node = value.producer()
    if node is None:
        return None
    if is_op(node, "CumSum", "Range"):
        return 1 if is_op(node, "CumSum") else _number(node.inputs[0]) or 0
    if is_op(node, *_KEEPS_COUNT):
        return _first_position(node.inputs[0], position_inputs)
    if is_op(node, "Add", "Sub", "Mul"):
        counted, other = node.inputs[:: -1 if _number(node.inputs[0]) is not None else 1]
        if (first := _first_position(counted, position_inputs)) is not None:
            return first + {"Add": 1, "Sub": -1}.get(node.op_type, 0) * (_number(other) or 0)
    return None


def _number(value: ir.Value | None) -> int | None:
    tensor = stored_tensor(value)
    is_one = tensor is not None and tensor.size == 1 and tensor.dtype.is_integer()
    return int(tensor.numpy().item()) if tensor is not None and is_one else None
