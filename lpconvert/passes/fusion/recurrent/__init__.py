"""Turn fully connected layers and gate arithmetic into single recurrent nodes."""

from collections.abc import Container

import onnx_ir as ir

from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.inference import infer_types
from lpconvert.graph.op_traits import RECURRENT
from lpconvert.graph.walk import all_nodes, is_op
from lpconvert.passes.fusion.recurrent.expose import expose_constants
from lpconvert.passes.fusion.recurrent.fold_linear import fold_layers_into, linear_key
from lpconvert.passes.fusion.recurrent.fuse_cells import CellFuser
from lpconvert.passes.fusion.recurrent.lstm import drop_unused_outputs
from lpconvert.passes.fusion.recurrent.match_cell import looks_like_cell
from lpconvert.passes.fusion.result import Fusion

__all__ = ["Fusion", "fuse_recurrent", "may_fuse"]


def may_fuse(model: ir.Model) -> bool:
    """False if `fuse_recurrent` would find nothing. It reads no weights."""
    return any(is_op(x, *RECURRENT) or looks_like_cell(x) for x in all_nodes(model.graph))


def fuse_recurrent(model: ir.Model, *, skip: Container[str] = ()) -> list[Fusion]:
    """Rewrite a prepared model in place, leaving out the fusions whose keys are in `skip`."""
    if not may_fuse(model):
        return []
    editor = Editor(model)
    return [*_fuse_cells(editor, skip), *_fold_layers(editor, skip)]


def _fuse_cells(editor: Editor, skip: Container[str]) -> list[Fusion]:
    """Sweep until nothing changes: the shapes that one fusion restores can reveal the next."""
    expose_constants(editor)
    applied: list[Fusion] = []
    while True:
        fuser = CellFuser(editor, skip)
        fusions = fuser.fuse_all()
        if not fuser.written:
            return applied + fusions
        applied += [fusion for fusion in fusions if fusion.applied]
        editor.model.graph.sort()
        remove_unused(editor.model)
        for node in fuser.written:
            if node.graph is not None:
                drop_unused_outputs(node)
        infer_types(editor.model)


def _fold_layers(editor: Editor, skip: Container[str]) -> list[Fusion]:
    recurrent = [node for node in all_nodes(editor.model.graph) if is_op(node, *RECURRENT)]
    folds = [fold_layers_into(editor, node) for node in recurrent if linear_key(node) not in skip]
    if any(fold and fold.applied for fold in folds):
        remove_unused(editor.model)
        infer_types(editor.model)
    return [fold for fold in folds if fold is not None]
