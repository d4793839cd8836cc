"""Find every spelled-out LSTM cell, and choose the widest fusion that is exact for it."""

from collections.abc import Container, Iterable

import onnx_ir as ir

from lpconvert.graph.edit import Editor
from lpconvert.graph.symbolic_shapes import static_size
from lpconvert.graph.walk import all_nodes, is_op, name_of
from lpconvert.passes.fusion.recurrent.expose import loops_of
from lpconvert.passes.fusion.recurrent.layout import readers
from lpconvert.passes.fusion.recurrent.looped import match_looped, rewrite_looped
from lpconvert.passes.fusion.recurrent.lstm import LstmWriter, lstm_name
from lpconvert.passes.fusion.recurrent.match_cell import Cell, looks_like_cell, match_cell
from lpconvert.passes.fusion.recurrent.unrolled import check_run, match_run, rewrite_run
from lpconvert.passes.fusion.result import Fusion, Refusal


class CellFuser:
    """One sweep. Each cell is matched afresh in its turn, since rewrites replace its inputs."""

    def __init__(self, editor: Editor, skip: Container[str]) -> None:
        self._editor, self._skip, self._writer = editor, skip, LstmWriter()
        self._loops: dict[ir.Graph | None, ir.Node] = dict(loops_of(editor.model))
        self._anchors = list(filter(looks_like_cell, all_nodes(editor.model.graph)))
        cells = [_with_width(x) for x in map(match_cell, self._anchors) if isinstance(x, Cell)]
        self._in_cells = {node for cell in cells for node in cell.nodes}
        self._takes_c = {cell.previous_c: cell.nodes[0] for cell in cells}
        self._done: set[ir.Node] = set()
        self.written: list[ir.Node] = []

    def fuse_all(self) -> list[Fusion]:
        fusions = (self._fuse(anchor) for anchor in self._anchors if anchor not in self._done)
        return [fusion for fusion in fusions if fusion is not None]

    def _fuse(self, anchor: ir.Node) -> Fusion | None:
        key, cell = f"cell:{name_of(anchor)}", self._match(anchor)
        if isinstance(cell, Refusal):
            return self._refused(cell, anchor, [anchor], key)
        if (lifted := self._lift(cell)) is not None:
            return lifted
        run = match_run(cell, self._follower)
        if isinstance(run, Refusal):
            return self._refused(run, anchor, cell.nodes, key)
        self._done.update(step.cell.nodes[0] for step in run.steps)
        if (refusal := check_run(run)) is not None:
            return self._refused(refusal, anchor, run.nodes, key)
        if key in self._skip:
            return None
        steps = "One step" if len(run.steps) == 1 else f"{len(run.steps)} steps"
        detail = f"{steps} of a spelled-out cell of {cell.width} units became one LSTM."
        return self._fused(rewrite_run(self._editor, self._writer, run), run.nodes, detail, key)

    def _lift(self, cell: Cell) -> Fusion | None:
        anchor = cell.nodes[0]
        loop, key = self._loops.get(anchor.graph), f"loop:{name_of(anchor)}"
        if loop is None or key in self._skip or (looped := match_looped(loop, cell)) is None:
            return None
        detail = f"The cell in {loop.op_type} '{loop.name}' became one LSTM over the sequence."
        lstm = rewrite_looped(self._editor, self._writer, looped)
        return self._fused(lstm, looped.nodes, detail, key)

    def _match(self, anchor: ir.Node) -> Cell | Refusal:
        cell = match_cell(anchor)
        if isinstance(cell, Refusal):
            return cell
        inner = [x for node in cell.nodes if not is_op(node, "Concat") for x in node.outputs]
        for value in inner:
            if value not in (cell.h, cell.c) and not all(
                reader in self._in_cells or is_op(reader, "Shape") for reader in readers(value)
            ):
                return Refusal("used_elsewhere", f"'{value.name}' is also used outside the cell.")
        return cell

    def _follower(self, cell: Cell) -> Cell | None:
        anchor = self._takes_c.get(cell.c)
        if anchor is None or anchor in self._done or anchor.graph is not cell.nodes[0].graph:
            return None
        follower = self._match(anchor)
        return follower if isinstance(follower, Cell) else None

    def _fused(self, lstm: ir.Node, nodes: Iterable[ir.Node], detail: str, key: str) -> Fusion:
        self.written.append(lstm)
        return Fusion("cell", name_of(lstm), tuple(map(name_of, nodes)), True, "fused", detail, key)

    def _refused(self, why: Refusal, anchor: ir.Node, nodes: Iterable[ir.Node], key: str) -> Fusion:
        return why.of("cell", lstm_name(anchor), tuple(map(name_of, nodes)), key)


def _with_width(cell: Cell) -> Cell:
    """Inference loses h's width at a Slice with computed bounds, and the next cell needs it."""
    if cell.rank is not None and static_size(cell.h, -1) is None:
        leading = [None] * (cell.rank - 1) if cell.h.shape is None else cell.h.shape[:-1]
        cell.h.shape = ir.Shape([*leading, cell.width])
    return cell
