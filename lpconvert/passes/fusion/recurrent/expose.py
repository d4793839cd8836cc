"""Let the bodies that hold cells see the constants that they use. No result changes."""

from collections.abc import Iterator

import onnx_ir as ir

from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.inference import infer_types
from lpconvert.graph.op_traits import LOOPS
from lpconvert.graph.walk import all_nodes, bodies, name_of, nodes_of, opset_of, stored_tensor
from lpconvert.passes.fusion.recurrent.loop_form import loop_form
from lpconvert.passes.fusion.recurrent.match_cell import looks_like_cell

# Before this, Scan has a batch axis of its own and there is no Where.
_LOOPS_FROM_OPSET = 9
# Axes, bounds and shapes are no longer than this.
_MAX_COPIED_SIZE = 8


def loops_of(model: ir.Model) -> Iterator[tuple[ir.Graph, ir.Node]]:
    """The body and the node of each loop that a cell may be lifted from."""
    if opset_of(model) >= _LOOPS_FROM_OPSET:
        loops = nodes_of(model, *LOOPS)
        yield from ((body, node) for node in loops for body in bodies(node))


def expose_constants(editor: Editor) -> None:
    model = editor.model
    holders = dict.fromkeys(node.graph for node in all_nodes(model.graph) if looks_like_cell(node))
    inner = [graph for graph in holders if graph is not None and graph is not model.graph]
    captured = [_capture_states(node) for body, node in loops_of(model) if body in holders]
    copied = [_copy_outer_integers(editor, graph) for graph in inner]
    if any(captured) or any(copied):
        remove_unused(model)
        infer_types(model)


def _capture_states(node: ir.Node) -> bool:
    """tf2onnx hands weights round as states that never change."""
    loop = loop_form(node)
    unchanged = [state for state in loop.carried if loop.after(state) is state.before]
    for state in unchanged:
        state.before.replace_all_uses_with(state.initial)
    return bool(unchanged)


def _copy_outer_integers(editor: Editor, body: ir.Graph) -> bool:
    """onnx's shape inference does not read the constants of an enclosing graph."""
    copies: dict[ir.Value, ir.Value] = {}
    for node in body:
        for slot, value in enumerate(node.inputs):
            tensor = stored_tensor(value)
            if value is None or tensor is None or value.graph is body:
                continue
            if tensor.dtype == ir.DataType.INT64 and tensor.size <= _MAX_COPIED_SIZE:
                if value not in copies:
                    copies[value] = editor.constant(name_of(value), tensor.numpy(), body)
                node.replace_input_with(slot, copies[value])
    return bool(copies)
