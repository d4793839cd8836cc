"""Replace computations on constants by their results, where the file does not grow.

Exporters build weights from Slice, Concat and Transpose. A weight that has another user, as a tied
embedding has, is left alone, and so is one that is stored narrow and widened on loading.
"""

import onnx_ir as ir

from lpconvert.analysis.constants import evaluate, is_constant
from lpconvert.graph.edit import Editor, remove_node, remove_unused
from lpconvert.graph.walk import all_nodes, is_op, required_input, stored_tensor

# Results up to this size are always worth storing.
_SMALL_BYTES = 1024


def fold_constants(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(all_nodes(model.graph)):
        if _is_alias(node):
            node.outputs[0].replace_all_uses_with(required_input(node, 0))
            remove_node(node)
            continue
        if not _may_fold(node) or (results := evaluate(node)) is None:
            continue
        stored = sum(tensor.nbytes for x in node.inputs if (tensor := stored_tensor(x)) is not None)
        if sum(result.nbytes for result in results) > max(stored, _SMALL_BYTES):
            continue
        for value, result in zip(node.outputs, results, strict=True):
            editor.substitute(value, editor.constant("folded", result, node.graph))
        remove_node(node)
    remove_unused(model)


def _is_alias(node: ir.Node) -> bool:
    """PyTorch names a shared weight again with an Identity, and each name would get a copy.

    onnx-ir's IdentityEliminationPass would also take the Identities that plans and reports name.
    """
    is_copy = is_op(node, "Identity") and stored_tensor(node.inputs[0]) is not None
    return is_copy and not node.outputs[0].is_graph_output()


def _may_fold(node: ir.Node) -> bool:
    if not node.outputs or any(value.is_graph_output() for value in node.outputs):
        return False
    if not is_constant(node.outputs[0], depth=1) or _casts_unusual_type(node):
        return False
    return all(
        tensor.nbytes <= _SMALL_BYTES or _is_used_up(value, node)
        for value in node.inputs
        if value is not None and (tensor := stored_tensor(value)) is not None
    )


def _casts_unusual_type(node: ir.Node) -> bool:
    """Saved plans name the Casts of types that numpy lacks. Of those, only e5m2 is of kind "f"."""
    if not is_op(node, "Cast") or (source := stored_tensor(node.inputs[0])) is None:
        return False
    if node.attributes["to"].type != ir.AttributeType.INT:  # a name, before opset 6
        return True
    types = source.dtype, ir.DataType(node.attributes["to"].as_int())
    return any(dtype.numpy().kind not in "fiub" for dtype in types)


def _is_used_up(weight: ir.Value, node: ir.Node) -> bool:
    """Whether folding frees the weight: it has one user, or is only ever cut into pieces."""
    users = weight.consumers()
    cut_up = all(is_op(user, "Slice") and is_constant(user.outputs[0], depth=1) for user in users)
    return not weight.is_graph_output() and (list(users) == [node] or cut_up)
