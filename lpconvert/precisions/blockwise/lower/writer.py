"""What the writers of all the forms share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.edit import Editor, set_inputs
from lpconvert.graph.walk import is_op, name_of, required_input
from lpconvert.passes.edit_layers import append_op
from lpconvert.target import BlockConventions

Data = np.ndarray | ir.TensorProtocol


class WeightWriter:
    def __init__(self, editor: Editor, conventions: BlockConventions) -> None:
        self.editor, self.conventions = editor, conventions
        self._stored: dict[Hashable, ir.Value] = {}

    def stored(
        self, node: ir.Node, weight: object, role: str, make: Callable[[], Data]
    ) -> ir.Value:
        """A part of a weight, stored once in the main graph, if every body can read it there."""
        graph = node.graph if self.conventions.needs_adjacent_dequantize else None
        if (key := (id(weight), role, graph)) not in self._stored:
            source = required_input(node, 0 if is_op(node, "Gather") else 1)
            self._stored[key] = self.editor.constant(f"{name_of(source)}/{role}", make(), graph)
        return self._stored[key]

    def rewrite(
        self, node: ir.Node, op: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> None:
        """In place, so that plans and overrides still find the node."""
        node.domain, _, node.op_type = op.rpartition(".")
        node.version = None
        if node.domain:
            self.editor.model.opset_imports.setdefault(node.domain, 1)
        node.attributes.clear()
        for attribute in ir.convenience.convert_attributes(attributes):
            node.attributes[attribute.name] = attribute
        inputs = list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        set_inputs(node, inputs)

    def then(
        self, value: ir.Value, op: str, *others: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """One more step, whose result takes over `value`'s name and readers."""
        hint = f"{name_of(value.producer() or value)}/{op}"
        inputs = [x for x in others if x is not None]
        return append_op(value, op, inputs, hint, self.editor, **attributes)
