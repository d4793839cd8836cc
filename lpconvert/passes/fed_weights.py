"""Turn weights into inputs, so that one session can try many versions of them."""

from collections.abc import Mapping

import onnx_ir as ir

from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.walk import all_nodes, name_of, required_input


def with_fed_weights(model: ir.Model, slots: Mapping[str, int]) -> tuple[ir.Model, dict[str, str]]:
    """A copy, and for each named node the input that it now reads in that slot."""
    model = model.clone()
    editor, inputs = Editor(model), dict[str, str]()
    for node in all_nodes(model.graph):
        if (slot := slots.get(name_of(node))) is not None:
            weight = required_input(node, slot)
            inputs[name_of(node)] = name = editor.fresh_name(f"{name_of(node)}/weight")
            model.graph.inputs.append(
                fed := ir.Value(name=name, type=weight.type, shape=weight.shape)
            )
            node.replace_input_with(slot, fed)
    remove_unused(model)
    return model, inputs
