"""Lift a cell out of a Loop or Scan, as one LSTM over the whole sequence.

    for t: (h, c) = cell(x[t], h, c); rest(h)   =   Y = LSTM(x, h₀, c₀); for t: rest(Y[t])

The loop stays only if `rest` does something.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor, set_inputs
from lpconvert.graph.walk import is_op, name_of, rank_of
from lpconvert.passes.fusion.recurrent.axis_lengths import Axis, length_of
from lpconvert.passes.fusion.recurrent.batch import Batch, Lengths, Spreader
from lpconvert.passes.fusion.recurrent.fold_linear import is_projection
from lpconvert.passes.fusion.recurrent.layout import readers
from lpconvert.passes.fusion.recurrent.loop_form import Carried, LoopForm, Scanned, loop_form
from lpconvert.passes.fusion.recurrent.lstm import (
    LstmWriter,
    State,
    check_shapes,
    initial_states,
    lstm_name,
    state_lengths,
)
from lpconvert.passes.fusion.recurrent.match_cell import Cell
from lpconvert.passes.fusion.recurrent.sequence import (
    SequenceInput,
    apply_layers,
    frame_of,
    peel_layers,
)
from lpconvert.passes.fusion.recurrent.steps import Weights, weights_of


@dataclass(frozen=True)
class LoopedCell:
    loop: LoopForm
    cell: Cell
    weights: Weights
    h: Carried
    c: Carried
    feeds: Sequence[SequenceInput]
    scanned: Sequence[Scanned]  # one for each feed

    @property
    def nodes(self) -> list[ir.Node]:
        return [*(x for feed in self.feeds for x in feed.absorbed), *reversed(self.cell.nodes)]

    @property
    def batches(self) -> list[int | None]:
        return [static_size(x.sequence, 1 if x.axis == 0 else 0) for x in self.scanned]

    @property
    def states(self) -> list[State]:
        return [self.h.initial, self.c.initial]

    @cached_property
    def batch(self) -> Batch:
        states = state_lengths(self.states, self.cell.constant_rows, rank=2)
        return Batch.of(map(_rows, self.scanned), states)


def _rows(scanned: Scanned) -> Lengths:
    return (length_of(Axis(scanned.sequence, 1 if scanned.axis == 0 else 0, 3)),)


def match_looped(node: ir.Node, cell: Cell) -> LoopedCell | None:
    """None unless an LSTM outside the loop computes exactly what `cell` does inside it."""
    loop = loop_form(node)
    hs = [x for x in loop.carried if loop.after(x) is cell.h and x.before in cell.sources]
    cs = [x for x in loop.carried if loop.after(x) is cell.c and x.before is cell.previous_c]
    found = weights_of(cell, hs[0].before) if hs and cs and cell.rank in (2, None) else None
    if found is None:
        return None
    (weights, step), inside = found, set(cell.nodes)
    private = (hs[0].before, cs[0].before)
    if any(reader not in inside for value in private for reader in readers(value)):
        return None
    if [reader for reader in readers(cell.c) if reader not in inside] != [None]:
        return None  # c leaves the cell other than as the carried state
    feeds = [
        peel_layers([value], matrix.shape[1], inside)
        for value, matrix in zip(step.inputs, weights.inputs, strict=True)
    ]
    scanned = [x for feed in feeds if (x := loop.scanned(feed.values[0])) is not None]
    if len(scanned) < len(feeds) or len({x.backwards for x in scanned}) > 1:
        return None
    if cell.unweighted and not (
        list(step.inputs) == list(cell.unweighted)
        and scanned[0].axis < 2
        and is_projection(scanned[0].sequence, feeds[0].width)
    ):
        return None
    looped = LoopedCell(loop, cell, weights, hs[0], cs[0], feeds, scanned)
    refusal = check_shapes(looped.batches, looped.states, cell.width)
    return None if refusal else looped


def rewrite_looped(editor: Editor, writer: LstmWriter, looped: LoopedCell) -> ir.Node:
    loop, cell, backwards = looped.loop, looped.cell, looped.scanned[0].backwards
    build, length = Builder(editor, loop.node), _length(looped.scanned[0])
    batch, spreader, parts = looped.batch, Spreader(build, looped.batch), []
    for scanned, feed, matrix in zip(
        looped.scanned, looped.feeds, looped.weights.inputs, strict=True
    ):
        part = apply_layers(build, _time_major(build, scanned), feed.layers)
        is_whole = batch.is_that_of(_rows(scanned))
        parts.append(part if is_whole else spreader.spread(part, 3, matrix.shape[1]))
    sequence = build.join(parts, axis=2)
    initial = initial_states(build, spreader, looped.states, cell.width, sequence, rank=2)
    name = lstm_name(cell.nodes[0])
    lstm = writer.write(build, name, looped.weights, sequence, initial, backwards=backwards)

    for state, last in zip((looped.h, looped.c), lstm.outputs[1:], strict=True):
        if state.final.name:
            final = build.squeeze(last, 0)
            if is_op(loop.node, "Loop") and not isinstance(length, int):
                final = _unless_empty(build, sequence, final, state.initial)
            editor.substitute(state.final, final)
        _hand_on_unchanged(editor, loop, state)
    for stacked in loop.stacked:
        flips = stacked.backwards != backwards
        if stacked.each is cell.h and stacked.result.name and (build.can_flip or not flips):
            rows = build.squeeze(lstm.outputs[0], 1)
            rows = build.flip(rows) if flips else rows
            editor.substitute(stacked.result, build.move_axis(rows, 0, stacked.axis))

    rows = build.squeeze(lstm.outputs[0], 1)
    rows.shape = ir.Shape([length, looped.batch.size, cell.width])
    editor.substitute(cell.h, _row_in_body(Builder(editor, cell.nodes[0]), looped, rows))
    return lstm


def _length(scanned: Scanned) -> int | ir.SymbolicDim | None:
    shape = scanned.sequence.shape
    return scanned.prefix or (None if shape is None else shape[scanned.axis])


def _unless_empty(build: Builder, sequence: ir.Value, last: ir.Value, first: ir.Value) -> ir.Value:
    """A Loop of no trips returns its first state, where an LSTM's last state is undefined."""
    steps = build.gather(build.op("Shape", sequence), 0)
    has_steps = build.op("Cast", steps, to=ir.DataType.BOOL.value)
    has_steps.type = ir.TensorType(ir.DataType.BOOL)
    chosen = build.op("Where", has_steps, last, first)
    chosen.type = last.type
    return chosen


def _time_major(build: Builder, scanned: Scanned) -> ir.Value:
    sequence = build.move_axis(scanned.sequence, scanned.axis, 0)
    return sequence if scanned.prefix is None else build.rows(sequence, 0, scanned.prefix)


def _hand_on_unchanged(editor: Editor, loop: LoopForm, state: Carried) -> None:
    """Cut the body's dependence on a state, so that the cell inside it becomes unused."""
    copy = editor.node("Identity", [state.before], f"{state.before.name}/Identity", [None])
    copy.outputs[0].type, copy.outputs[0].shape = state.before.type, state.before.shape
    loop.body.append(copy)
    loop.body.outputs[state.slot] = copy.outputs[0]


def _row_in_body(build: Builder, looped: LoopedCell, rows: ir.Value) -> ir.Value:
    """This trip's h, for whatever else the body does with it."""
    node, body = looped.loop.node, looped.loop.body
    if is_op(node, "Loop"):
        frame = frame_of(looped.feeds[0].values[0])
        assert frame is not None and isinstance(frame.index, ir.Value)
        index = frame.index if rank_of(frame.index) == 0 else build.reshape(frame.index, [])
        return build.op("Gather", rows, index, axis=0)
    row = ir.Value(
        name=build.editor.fresh_name(f"{name_of(looped.cell.h)}/row"),
        type=ir.TensorType(ir.DataType.FLOAT),
        shape=ir.Shape([looped.batch.size, looped.cell.width]),
    )
    body.inputs.append(row)
    set_inputs(node, [*node.inputs, rows])
    count = node.attributes.get_int("num_scan_inputs", 0)
    node.attributes.add(ir.AttrInt64("num_scan_inputs", count + 1))
    settings = {"scan_input_axes": 0, "scan_input_directions": int(looped.scanned[0].backwards)}
    for name, setting in settings.items():
        earlier = node.attributes.get_ints(name) or [0] * count
        node.attributes.add(ir.AttrInt64s(name, [*earlier, setting]))
    return build.op("Identity", row)
