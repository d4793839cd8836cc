"""What an input should hold, read from how the graph uses it, and failing that from its name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from lpconvert.graph.flow import Flow, Values
from lpconvert.graph.op_traits import CUT_SLOTS, RECURRENT, SELECTIONS, SHAPE_READERS, SIZE_SLOTS
from lpconvert.graph.walk import input_at, is_op, name_of, op_name, stored_tensor

_PASS_THROUGH = (*SELECTIONS, "Cast", "Concat", "Pad")
_DIVISOR_SLOTS = {"Div": (1,), "Mod": (1,), "Reciprocal": (0,)}
_INDEX_SLOTS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), (1,)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), (1,)),
    "RoiAlign": (2,),
    "SequenceAt": (1,),
}


@dataclass
class Role:
    """How the graph uses an input."""

    limit: int | None = None
    """It indexes a table of this many rows."""
    compared_with: list[int] = field(default_factory=list)
    is_mask: bool = False
    is_length: bool = False
    is_state: bool = False
    is_divisor: bool = False
    feeds_size: bool = False
    """A size is computed from its values, however indirectly."""
    feeds_index: bool = False


def input_roles(model: ir.Model) -> dict[ir.Value, Role]:
    flow = Flow(model.graph)
    sizing, indexing = _behind(flow, SIZE_SLOTS | CUT_SLOTS), _behind(flow, _INDEX_SLOTS)
    roles = {x: _role_of(x) for x in model.graph.inputs if not x.is_initializer()}
    for value, role in roles.items():
        role.feeds_size, role.feeds_index = value in sizing, value in indexing
    return roles


def _behind(flow: Flow, slots: Mapping[str, tuple[int, ...]]) -> Values:
    """Everything whose values, and not only whose shape, these inputs of ops depend on."""
    operands = (input_at(node, at) for node in flow.nodes for at in slots.get(op_name(node), ()))
    return flow.upstream(
        filter(None, operands), lambda node: not is_op(node, *SHAPE_READERS), lambda _: True
    )


def _role_of(source: ir.Value) -> Role:
    name = name_of(source).lower()
    role = Role(
        is_mask="mask" in name,
        is_length=bool(re.search(r"len(gth)?s?($|_)", name)),
        is_state=bool(re.search(r"(^|_)state$|^(initial_)?[hc]_?(0|n|in)?$", name)),
    )
    pending, seen = [source], {source}
    while pending:
        for node, slot in pending.pop().uses():
            _note_use(role, node, slot)
            if is_op(node, *_PASS_THROUGH) and (slot == 0 or is_op(node, "Concat")):
                fresh = [value for value in node.outputs if value not in seen]
                seen.update(fresh)
                pending.extend(fresh)
    return role


def _note_use(role: Role, node: ir.Node, slot: int) -> None:
    if rows := _rows_indexed(node, slot):
        role.limit = min(role.limit or rows, rows)
    elif is_op(node, "Equal"):
        array = _small_constant(input_at(node, 1 - slot))
        if array is not None and array.dtype.kind in "iuf" and np.isfinite(array).all():
            role.compared_with.extend(int(x) for x in np.unique(array))
    elif is_op(node, "Sub") and slot == 1:
        array = _small_constant(node.inputs[0])
        role.is_mask |= array is not None and array.size == 1 and array.item() == 1
    elif is_op(node, *RECURRENT):
        role.is_length |= slot == 4
        role.is_state |= slot in (5, 6)
    elif slot in _DIVISOR_SLOTS.get(op_name(node), ()):
        role.is_divisor = True


def _small_constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = stored_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.size <= 1 << 16 else None


def _rows_indexed(node: ir.Node, slot: int) -> int | None:
    if is_op(node, "OneHot") and slot == 0:
        depth = _small_constant(node.inputs[1])
        return None if depth is None else int(depth.reshape(-1)[0])
    table, axis = None, 0
    if is_op(node, "Gather", "GatherElements", "com.microsoft.GatherBlockQuantized") and slot == 1:
        table, axis = node.inputs[0], node.attributes.get_int("axis", 0)
    elif is_op(node, "com.microsoft.EmbedLayerNormalization") and slot < 2:
        table = input_at(node, 2 + 2 * slot)
    rows = table.shape[axis] if table is not None and table.shape else None
    return rows if isinstance(rows, int) else None
