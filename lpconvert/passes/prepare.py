"""Bring any valid model into the one form that the later stages expect.

Afterwards functions are inlined, nodes are sorted, every node and value has a name that is unique
across all subgraphs, constants are initializers and not inputs, every subgraph output has a
producer of its own, types are inferred, and CastLike is Cast wherever its type is known.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import (
    InlinePass,
    LiftConstantsToInitializersPass,
    RemoveInitializersFromInputsPass,
)

from lpconvert.errors import ModelError, brief, raise_if_out_of_memory
from lpconvert.graph.edit import Editor, remove_unused, set_inputs
from lpconvert.graph.inference import infer_types
from lpconvert.graph.serde import MIN_IR_VERSION
from lpconvert.graph.walk import all_graphs, all_nodes, all_values, is_op, name_of, nodes_of
from lpconvert.passes.deduplicate_constants import deduplicate_constants
from lpconvert.passes.fold_constants import fold_constants
from lpconvert.wording import counted


def prepare(model: ir.Model) -> list[str]:
    """Edit `model` in place, and return notes on what its user may notice."""
    notes = _tidy(model)
    originals = set(all_values(model.graph))
    fold_constants(model)
    deduplicate_constants(model, originals)
    infer_types(model)
    if _resolve_cast_like(model):
        remove_unused(model)
        fold_constants(model)
    return notes


def normalise(model: ir.Model) -> None:
    """As `prepare`, but every constant stays as it was written."""
    _tidy(model)
    infer_types(model)
    _resolve_cast_like(model)


def _tidy(model: ir.Model) -> list[str]:
    try:
        model.graph.sort()
        if model.functions:
            _inline(model)
    except (ValueError, ir.passes.PassError) as error:
        raise_if_out_of_memory(error)
        raise ModelError(f"the graph is not valid ONNX: {brief(error)}") from error
    notes = _freeze_initializers(model)
    editor = Editor(model)
    _make_names_unique(model, editor)
    _give_outputs_producers(model, editor)
    _encode_strings(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    remove_unused(model)
    return notes


def _inline(model: ir.Model) -> None:
    """ONNX Runtime reads a function's nodes at the model's opsets, whichever it imports itself."""
    for function in model.functions.values():
        if "ai.onnx" in function.opset_imports:
            function.opset_imports[""] = function.opset_imports.pop("ai.onnx")
        for domain, version in list(function.opset_imports.items()):
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    InlinePass()(model)


def _encode_strings(model: ir.Model) -> None:
    """onnx-ir lifts the text of a Constant only if it is ASCII."""
    for node in nodes_of(model, "Constant"):
        for name in {"value_string", "value_strings"}.intersection(node.attributes):
            given = np.array(node.attributes.pop(name).value, object)
            texts = [x.encode() if isinstance(x, str) else x for x in given.flat]
            tensor = ir.StringTensor(texts, shape=ir.Shape(given.shape))
            node.attributes["value"] = ir.AttrTensor("value", tensor)


def _freeze_initializers(model: ir.Model) -> list[str]:
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    RemoveInitializersFromInputsPass()(model)
    could_be_fed = listed and model.ir_version >= MIN_IR_VERSION
    model.ir_version = max(model.ir_version, MIN_IR_VERSION)
    if not could_be_fed:
        return []
    return [f"{counted(len(listed), 'initializer')} listed among the inputs can no longer be fed."]


def _make_names_unique(model: ir.Model, editor: Editor) -> None:
    """onnx-ir's NameFixPass lets sibling bodies share names, and names omitted outputs."""
    seen: set[str] = set()
    for value in list(all_values(model.graph)):
        if value.name in seen:
            value.name = editor.fresh_name(name_of(value))
        seen.add(name_of(value))
    seen.clear()
    for node in all_nodes(model.graph):
        if not node.name or node.name in seen:
            node.name = editor.fresh_name(node.name or node.op_type)
        seen.add(node.name)


def _give_outputs_producers(model: ir.Model, editor: Editor) -> None:
    """A subgraph output that is an input, a constant or a repeat cannot be retyped by itself.

    onnx-ir's OutputFixPass passes over constants, and would rename the model's own inputs.
    """
    for graph in list(all_graphs(model.graph))[1:]:
        for slot, value in enumerate(graph.outputs):
            producer = value.producer()
            if producer is None or producer.graph is not graph or value in graph.outputs[:slot]:
                copy = editor.node("Identity", [value], f"{value.name}/Identity", [None])
                copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
                graph.append(copy)
                graph.outputs[slot] = copy.outputs[0]


def _resolve_cast_like(model: ir.Model) -> bool:
    """CastLike would tie its result's type to a value that it never reads."""
    nodes = [x for x in all_nodes(model.graph) if is_op(x, "CastLike") and x.outputs[0].dtype]
    for node in nodes:
        node.op_type = "Cast"
        node.attributes["to"] = ir.AttrInt64("to", node.outputs[0].dtype or 0)
        set_inputs(node, node.inputs[:1])
    return bool(nodes)
