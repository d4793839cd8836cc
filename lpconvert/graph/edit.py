"""Adding to and removing from a graph while keeping every name unique."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.op_traits import SHAPE_READERS
from lpconvert.graph.walk import all_graphs, all_nodes, all_values, bodies, is_op, name_of


class Editor:
    """Makes nodes and constants for one model."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {name_of(value) for value in all_values(model.graph)}
        self._taken.update(name_of(node) for node in all_nodes(model.graph))
        self._suffixes: Counter[str] = Counter()

    def fresh_name(self, hint: str) -> str:
        name = hint
        while not name or name in self._taken:
            self._suffixes[hint] += 1
            name = f"{hint}_{self._suffixes[hint]}"
        self._taken.add(name)
        return name

    def constant(
        self, hint: str, data: np.ndarray | np.generic | ir.TensorProtocol, graph: ir.Graph | None
    ) -> ir.Value:
        """Add an initializer to `graph`, or to the main graph."""
        is_array = isinstance(data, np.ndarray | np.generic)
        tensor: Any = ir.Tensor(np.asarray(data, order="C")) if is_array else data
        value = ir.Value(
            name=self.fresh_name(hint),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        (self.model.graph if graph is None else graph).register_initializer(value)
        return value

    def node(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        hint: str,
        output_types: Sequence[ir.DataType | None],
        **attributes: Any,
    ) -> ir.Node:
        """A node that is not yet in a graph. `op` may carry a domain: `com.microsoft.Gelu`."""
        domain, _, op_type = op.rpartition(".")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        name = self.fresh_name(hint)
        outputs = [
            ir.Value(
                name=self.fresh_name(f"{name}:{slot}"), type=ir.TensorType(dtype) if dtype else None
            )
            for slot, dtype in enumerate(output_types)
        ]
        return ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)

    def before(
        self,
        anchor: ir.Node,
        op: str,
        inputs: Sequence[ir.Value | None],
        hint: str,
        dtype: ir.DataType | None = ir.DataType.FLOAT,
        **attributes: Any,
    ) -> ir.Value:
        """Insert a one-output node ahead of `anchor`."""
        node = self.node(op, inputs, hint, [dtype], **attributes)
        anchor.prepend(node)
        return node.outputs[0]

    def after(
        self,
        source: ir.Value,
        op: str,
        other_inputs: Sequence[ir.Value | None],
        hint: str,
        dtype: ir.DataType | None = ir.DataType.FLOAT,
        **attributes: Any,
    ) -> ir.Value:
        """Insert `op(source, *other_inputs)` as soon as `source` exists, in the same scope."""
        node = self.node(op, [source, *other_inputs], hint, [dtype], **attributes)
        producer, graph = source.producer(), source.graph
        assert graph is not None
        if producer is not None:
            producer.append(node)
        elif len(graph):
            graph.insert_before(graph[0], node)
        else:
            graph.append(node)
        return node.outputs[0]

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """Let `new` stand wherever `old` stood, under `old`'s name."""
        name = name_of(old)
        old.name = self.fresh_name(f"{name}:replaced")
        new.name = name
        if new.shape is None:
            new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def interpose(self, value: ir.Value, last: ir.Value, first: ir.Value | None = None) -> ir.Value:
        """A chain from `first` to `last` reads `value`. Its end takes the other readers."""
        self.substitute(value, last)
        node = (first or last).producer()
        assert node is not None
        node.replace_input_with(0, value)
        return last


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for slot, value in enumerate(inputs):
        node.replace_input_with(slot, value)


def move_shape_readers(old: ir.Value, new: ir.Value) -> None:
    """Let the nodes that read only `old`'s shape read it from an earlier value of that shape."""
    for node, slot in list(old.uses()):
        if is_op(node, *SHAPE_READERS):
            node.replace_input_with(slot, new)


def remove_node(node: ir.Node) -> None:
    """Remove a node whose outputs nothing reads, and free what its bodies captured."""
    for body in bodies(node):
        for inner in all_nodes(body):
            set_inputs(inner, [])
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def remove_unused(model: ir.Model) -> None:
    """Remove the nodes and initializers that no output depends on.

    onnx-ir's RemoveUnusedNodesPass leaves the initializers of bodies, and edits the nodes it keeps.
    """
    _remove_unused_nodes(model.graph)
    for graph in all_graphs(model.graph):
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def _remove_unused_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies(node):
                _remove_unused_nodes(body)
        else:
            remove_node(node)
