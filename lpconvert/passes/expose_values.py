"""Expose inner values as outputs, those inside If, Loop and Scan bodies included.

A value in a body may be computed never or many times, each time with another shape. It therefore
leaves as two flat tensors, its data and its shapes, which `ExposedValue.read` cuts apart again.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.edit import Editor, remove_unused, set_inputs
from lpconvert.graph.walk import all_nodes, all_values, bodies, is_op, name_of, opset_of

# Scan's form before this opset has a batch axis, and Loop could not omit its inputs.
_MIN_OPSET_FOR_BODIES = 9
_INT64 = ir.DataType.INT64


@dataclass(frozen=True)
class ExposedValue:
    data: str
    shapes: str | None = None

    def read(self, outputs: Mapping[str, Any]) -> list[np.ndarray]:
        """The value, once for each time that it was computed."""
        if self.shapes is None:
            return [outputs[self.data]]
        flat, records = outputs[self.data], outputs[self.shapes].tolist()
        arrays, start, at = [], 0, 0
        while at < len(records):
            shape = records[at + 1 : at + 1 + records[at]]
            size = int(np.prod(shape, dtype=np.int64))
            arrays.append(flat[start : start + size].reshape(shape))
            start, at = start + size, at + 1 + records[at]
        return arrays


def expose_values(model: ir.Model, names: Iterable[str]) -> dict[str, ExposedValue]:
    """Add outputs for the named fp32 values, in place. Those out of reach are left out."""
    editor = Editor(model)
    owners = {body: node for node in all_nodes(model.graph) for body in bodies(node)}
    values = {name_of(value): value for value in all_values(model.graph)}
    exposed, inner = {}, {}
    for name in names:
        value = values[name]
        if value.graph is model.graph:
            if not value.is_graph_output():
                model.graph.outputs.append(value)
            exposed[name] = ExposedValue(name)
        elif opset_of(model) >= _MIN_OPSET_FOR_BODIES and _is_reachable(value, owners):
            inner[name] = _flatten(value, editor)
    # Carrying moves a Loop's outputs, so it starts only when every value has been found.
    for name, parts in inner.items():
        data, shapes = (_carry_out(flat, owners, editor) for flat in parts)
        model.graph.outputs.extend([data, shapes])
        exposed[name] = ExposedValue(name_of(data), name_of(shapes))
    return exposed


def keep_outputs(model: ir.Model, names: Collection[str], state: Sequence[tuple[str, str]]) -> None:
    """Drop the other outputs, in place. State that these do not read is handed on as it came."""
    graph = model.graph
    values = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    kept, added, read = set[str](), set(names), set[ir.Value]()
    while added:
        kept |= added
        _add_sources([values[name] for name in added], read)
        added = {output for name, output in state if values[name] in read} - kept
    graph.outputs[:] = [values[name] for name in values if name in kept]
    editor = Editor(model)
    for output, name in {output: name for name, output in state if output not in kept}.items():
        values[output].name = editor.fresh_name(output)
        graph.append(node := editor.node("Identity", [values[name]], "state", [None]))
        node.outputs[0].name, node.outputs[0].type = output, values[name].type
        graph.outputs.append(node.outputs[0])
    remove_unused(model)


def _add_sources(pending: list[ir.Value], found: set[ir.Value]) -> None:
    """A node runs its bodies whole, whichever of its results is wanted."""
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if (node := value.producer()) is not None:
                found.update(node.outputs)
                inner = (x for body in bodies(node) for x in all_nodes(body))
                pending += (x for reader in (node, *inner) for x in reader.inputs if x is not None)


def _is_reachable(value: ir.Value, owners: Mapping[ir.Graph, ir.Node]) -> bool:
    """Scan needs the same size at every step, which control flow inside it cannot promise."""
    graph, is_innermost = value.graph, True
    while graph is not None and graph in owners:
        owner = owners[graph]
        if not (is_op(owner, "If", "Loop") or (is_op(owner, "Scan") and is_innermost)):
            return False
        graph, is_innermost = owner.graph, False
    return True


def _append(
    graph: ir.Graph, op: str, inputs: list[ir.Value], dtype: Any, editor: Editor, **attributes: Any
) -> ir.Value:
    node = editor.node(op, inputs, "exposed", [dtype], **attributes)
    graph.append(node)
    node.outputs[0].shape = ir.Shape([None])
    return node.outputs[0]


def _as_vector(value: ir.Value, graph: ir.Graph, editor: Editor) -> ir.Value:
    any_length = editor.constant("exposed_shape", np.array([-1], np.int64), graph)
    return _append(graph, "Reshape", [value, any_length], value.dtype, editor)


def _flatten(value: ir.Value, editor: Editor) -> tuple[ir.Value, ir.Value]:
    graph = value.graph
    assert graph is not None
    shape = _append(graph, "Shape", [value], _INT64, editor)
    rank = _append(graph, "Shape", [shape], _INT64, editor)
    record = _append(graph, "Concat", [rank, shape], _INT64, editor, axis=0)
    return _as_vector(value, graph, editor), record


def _carry_out(flat: ir.Value, owners: Mapping[ir.Graph, ir.Node], editor: Editor) -> ir.Value:
    while (body := flat.graph) is not None and body in owners:
        owner = owners[body]
        assert owner.graph is not None and flat.dtype is not None
        empty = np.zeros(0, flat.dtype.numpy())
        if is_op(owner, "Loop"):
            flat = _gather_over_loop(
                flat, body, owner, editor.constant("exposed", empty, None), editor
            )
            continue
        for branch in bodies(owner):
            result = flat
            if branch is not body:
                nothing = editor.constant("exposed", empty, branch)
                result = _append(branch, "Identity", [nothing], flat.dtype, editor)
            branch.outputs.append(result)
        flat = _new_output(owner, flat.dtype, editor)
        if is_op(owner, "Scan"):
            for key in ("scan_output_axes", "scan_output_directions"):
                if (old := owner.attributes.get_ints(key)) is not None:
                    owner.attributes[key] = ir.AttrInt64s(key, [*old, 0])
            flat = _as_vector(flat, owner.graph, editor)
    return flat


def _new_output(node: ir.Node, dtype: Any, editor: Editor) -> ir.Value:
    node.resize_outputs(len(node.outputs) + 1)
    output = node.outputs[-1]
    output.name, output.type = editor.fresh_name("exposed"), ir.TensorType(dtype)
    return output


def _gather_over_loop(
    flat: ir.Value, body: ir.Graph, loop: ir.Node, empty: ir.Value, editor: Editor
) -> ir.Value:
    """Add a carried value that grows by `flat` at each step."""
    carried = len(body.inputs) - 2
    so_far = ir.Value(name=editor.fresh_name("exposed"), type=flat.type, shape=ir.Shape([None]))
    body.inputs.append(so_far)
    body.outputs.insert(
        1 + carried, _append(body, "Concat", [so_far, flat], flat.dtype, editor, axis=0)
    )
    set_inputs(loop, [*loop.inputs, *[None] * (2 - len(loop.inputs)), empty])
    # Carried outputs come before scan outputs, so each scan output moves one slot to the right.
    free = _new_output(loop, flat.dtype, editor)
    for moved in reversed(loop.outputs[carried:-1]):
        free.type = moved.type
        editor.substitute(moved, free)
        moved.shape, free = None, moved
    free.name, free.type = editor.fresh_name("exposed"), flat.type
    return free
