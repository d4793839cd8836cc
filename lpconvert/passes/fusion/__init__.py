"""Turn fully connected layers and gate arithmetic into single recurrent nodes."""

from collections.abc import Collection

import onnx_ir as ir

from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.inference import infer_types
from lpconvert.graph.walk import all_nodes, is_op
from lpconvert.passes.fusion.linear import RECURRENT_OPS, fold_linear, linear_key
from lpconvert.passes.fusion.record import Fusion

__all__ = ["Fusion", "fuse_recurrent", "may_fuse"]


def may_fuse(model: ir.Model) -> bool:
    """False if `fuse_recurrent` would find nothing. It reads no weights."""
    return any(is_op(node, *RECURRENT_OPS) for node in all_nodes(model.graph))


def fuse_recurrent(model: ir.Model, *, skip: Collection[str] = ()) -> list[Fusion]:
    """Rewrite a prepared model in place, leaving out the fusions whose keys are in `skip`."""
    if not may_fuse(model):
        return []
    editor = Editor(model)
    recurrent = [node for node in all_nodes(model.graph) if is_op(node, *RECURRENT_OPS)]
    folds = [fold_linear(editor, node) for node in recurrent if linear_key(node) not in skip]
    fusions = [fold for fold in folds if fold is not None]
    if any(fusion.applied for fusion in fusions):
        remove_unused(model)
        infer_types(model)
    return fusions
