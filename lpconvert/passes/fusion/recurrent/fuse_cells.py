"""Find every spelled-out LSTM cell, and choose the widest fusion that is exact for it."""

from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir

from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.inference import infer_types
from lpconvert.graph.walk import all_nodes, is_op, opset_of
from lpconvert.passes.fusion.recurrent.expose import expose_constants, loops_of
from lpconvert.passes.fusion.recurrent.layout import readers
from lpconvert.passes.fusion.recurrent.looped import match_looped, rewrite_looped
from lpconvert.passes.fusion.recurrent.lstm import LstmWriter, drop_unused_outputs, lstm_name
from lpconvert.passes.fusion.recurrent.match_cell import Cell, looks_like_cell, match_cell
from lpconvert.passes.fusion.recurrent.unrolled import check_run, match_run, rewrite_run
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

_IN_BODY = Refusal("in_body", "The target may not build an LSTM inside an If, a Loop or a Scan.")


class CellFusion(Rule):
    """Each cell is matched afresh in its turn, since rewrites replace its inputs."""

    kind = "cell"
    check_samples = 8  # it guesses at the gates' roles

    def anchors(self) -> Iterator[ir.Node]:
        model = self.editor.model
        expose_constants(self.editor)
        anchors = list(filter(looks_like_cell, all_nodes(model.graph)))
        cells = [_with_width(x) for x in map(match_cell, anchors) if isinstance(x, Cell)]
        self._in_cells = {node for cell in cells for node in cell.nodes}
        self._takes_c = {cell.previous_c: cell.nodes[0] for cell in cells}
        self._loops: dict[ir.Graph | None, ir.Node] = dict(loops_of(model))
        self._writer, self._done = LstmWriter(), set[ir.Node]()
        return (anchor for anchor in anchors if anchor not in self._done)

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        name, cell, loop = lstm_name(anchor), self._match(anchor), self._loops.get(anchor.graph)
        if isinstance(cell, Refusal):
            yield cell.of(name, [anchor])
            return
        if loop is not None and (looped := match_looped(loop, cell)) is not None:
            detail = f"The cell in {loop.op_type} '{loop.name}' became one LSTM over the sequence."
            lift = partial(rewrite_looped, self.editor, self._writer, looped)
            yield Match(name, looped.nodes, detail, lift, variant="loop")
        run = match_run(cell, self._follower)
        if isinstance(run, Refusal):
            yield run.of(name, cell.nodes)
            return
        self._done.update(step.cell.nodes[0] for step in run.steps)
        if (refusal := check_run(run, opset_of(self.editor.model))) is not None:
            yield refusal.of(name, run.nodes)
            return
        steps = "One step" if len(run.steps) == 1 else f"{len(run.steps)} steps"
        detail = f"{steps} of a spelled-out cell of {cell.width} units became one LSTM."
        yield Match(name, run.nodes, detail, partial(rewrite_run, self.editor, self._writer, run))

    def tidy(self, written: Sequence[ir.Node]) -> None:
        self.editor.model.graph.sort()
        super().tidy(written)
        for node in written:
            if node.graph is not None:
                drop_unused_outputs(node)
        infer_types(self.editor.model)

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


class OutermostCellFusion(CellFusion):
    """For TensorRT, which makes a loop of each LSTM, and fails on one inside a branch."""

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        loop = self._loops.get(anchor.graph)
        for match in super().matches(anchor):
            place = loop.graph if loop is not None and match.variant == "loop" else anchor.graph
            is_safe = match.rewrite is None or place is self.editor.model.graph
            yield match if is_safe else _IN_BODY.of(match.node, match.absorbed)


def _with_width(cell: Cell) -> Cell:
    """Inference loses h's width at a Slice with computed bounds, and the next cell needs it."""
    if cell.rank is not None and static_size(cell.h, -1) is None:
        leading = [None] * (cell.rank - 1) if cell.h.shape is None else cell.h.shape[:-1]
        cell.h.shape = ir.Shape([*leading, cell.width])
    return cell
