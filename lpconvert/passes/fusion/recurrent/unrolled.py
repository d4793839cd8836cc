"""Fuse a run of cells that share their weights into one LSTM node.

    (hₜ, cₜ) = cell(xₜ, hₜ₋₁, cₜ₋₁), t = 1…T   =   LSTM([x₁ … x_T], h₀, c₀)

An LSTM gives every h but only the last c, and needs all its inputs at the start. So a run ends
where a c is used elsewhere, and where the next input depends on the run itself.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from lpconvert.analysis.constants import int_list, is_constant
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import all_nodes, bodies, is_op, rank_of, required_input
from lpconvert.passes.fusion.recurrent.axis_lengths import leading_lengths
from lpconvert.passes.fusion.recurrent.batch import SPREADS_FROM_OPSET, Batch, Spreader, sizes
from lpconvert.passes.fusion.recurrent.fold_linear import is_projection
from lpconvert.passes.fusion.recurrent.layout import original, readers
from lpconvert.passes.fusion.recurrent.lstm import (
    BROADCAST,
    UNWEIGHTED,
    LstmWriter,
    State,
    batch_size,
    check_shapes,
    initial_states,
    lstm_name,
    state_lengths,
)
from lpconvert.passes.fusion.recurrent.match_cell import Cell
from lpconvert.passes.fusion.recurrent.sequence import (
    SequenceInput,
    apply_layers,
    common_frames,
    peel_layers,
    runs_backwards,
    stack,
)
from lpconvert.passes.fusion.recurrent.steps import CellStep, Weights, fit, likely_state, weights_of
from lpconvert.passes.fusion.rule import Refusal


@dataclass(frozen=True)
class Run:
    weights: Weights
    steps: Sequence[CellStep]
    feeds: Sequence[SequenceInput]

    @property
    def nodes(self) -> list[ir.Node]:
        cells = (node for step in self.steps for node in reversed(step.cell.nodes))
        return list(dict.fromkeys([*(x for feed in self.feeds for x in feed.absorbed), *cells]))

    @property
    def batches(self) -> list[int | None]:
        return [batch_size(value) for value in self.steps[0].inputs]

    @property
    def rank(self) -> int:
        return self.steps[0].cell.rank or 2

    @property
    def states(self) -> list[State]:
        return [self.steps[0].previous_h, self.steps[0].cell.previous_c]

    @cached_property
    def batch(self) -> Batch:
        inputs = (leading_lengths(x, self.rank) for feed in self.feeds for x in feed.values)
        rows = max(step.cell.constant_rows for step in self.steps)
        return Batch.of(inputs, state_lengths(self.states, rows, self.rank))


def match_run(first: Cell, follower: Callable[[Cell], Cell | None]) -> Run | Refusal:
    """The longest run from `first`. `follower` gives the cell that takes a cell's c."""
    start = _first_step(first, follower(first))
    if start is None:
        return Refusal("not_recurrent", "The gates do not read both an input and a previous h.")
    weights, steps = start[0], [start[1]]
    independent: set[ir.Node] = set()
    while (cell := follower(steps[-1].cell)) is not None:
        last, step = steps[-1].cell, fit(cell, weights)
        if step is None or step.previous_h is not last.h or cell.rank != first.rank:
            break
        if list(map(_is_one_vector, step.inputs)) != list(map(_is_one_vector, steps[0].inputs)):
            break
        if any(map(_may_have_other_rows, step.inputs, steps[0].inputs)):
            break
        inside = {*last.nodes, *cell.nodes}
        if any(reader not in inside for reader in readers(last.c)):
            break
        if _depends_on(step.inputs, first.c, independent):
            break
        steps.append(step)

    inside = {node for step in steps for node in step.cell.nodes}
    feeds = []
    for slot, matrix in enumerate(weights.inputs):
        values, width = [step.inputs[slot] for step in steps], matrix.shape[1]
        peels = len(steps) > 1 and first.rank == 2
        feeds.append(
            peel_layers(values, width, inside) if peels else SequenceInput(values, width, [], [])
        )
    return Run(weights, steps, feeds)


def _is_one_vector(value: ir.Value) -> bool:
    """Such an input may be broadcast over the batch, as a decoder's start token is."""
    return batch_size(value) == 1


def _may_have_other_rows(value: ir.Value, first: ir.Value) -> bool:
    """By the model's own word. An LSTM would give the steps before it the larger batch too."""
    rank = max(rank_of(value) or 2, rank_of(first) or 2)
    pairs = zip(leading_lengths(value, rank), leading_lengths(first, rank), strict=True)
    return any(a.size != b.size and a.is_declared and b.is_declared for a, b in pairs)


def _first_step(first: Cell, second: Cell | None) -> tuple[Weights, CellStep] | None:
    """The second step shows the weights best: the first may have lost its state to folding."""
    template = None if second is None else weights_of(second, first.h)
    if template is not None and (step := fit(first, template[0])) is not None:
        return template[0], step
    return weights_of(first, likely_state(first))


def _depends_on(values: Sequence[ir.Value], origin: ir.Value, independent: set[ir.Node]) -> bool:
    """`independent` grows by the nodes searched, so a whole run visits each node once."""
    pending = deque(values)
    while pending:
        value = pending.popleft()
        if value is origin:
            return True
        if (node := value.producer()) is not None and node not in independent:
            independent.add(node)
            inner = (x for body in bodies(node) for x in all_nodes(body))
            pending.extend(x for reader in (node, *inner) for x in reader.inputs if x is not None)
    return False


def check_run(run: Run, opset: int) -> Refusal | None:
    first = run.steps[0]
    if first.cell.rank is None:
        return Refusal("unknown_rank", "The rank of the cell's input is unknown.")
    if unweighted := first.cell.unweighted:
        # A projection of the whole sequence ahead of the steps is folded in afterwards.
        feed, *others = run.feeds
        found = common_frames(feed.values) if unweighted == set(first.inputs) else None
        if others or found is None or len(run.steps) == 1 or found[0].axis == 2:
            return UNWEIGHTED
        if not is_projection(found[0].sequence, feed.width):
            return UNWEIGHTED
    if not run.batch.is_uniform and opset < SPREADS_FROM_OPSET:
        return BROADCAST
    states = run.states
    is_dynamic = any(state is not None and batch_size(state) is None for state in states)
    if is_dynamic and any(is_constant(x) and _is_one_vector(x) for x in first.inputs):
        return BROADCAST
    return check_shapes(run.batches, states, run.weights.width)


def rewrite_run(editor: Editor, writer: LstmWriter, run: Run) -> ir.Node:
    """The new nodes may land ahead of their inputs, so the graph must be sorted afterwards."""
    first, width = run.steps[0], run.weights.width
    rank, build = run.rank, Builder(editor, first.cell.nodes[0])
    backwards = len(run.steps) > 1 and rank == 2 and all(map(runs_backwards, run.feeds))
    order, spreader = slice(None, None, -1 if backwards else 1), Spreader(build, run.batch)
    parts = [
        _sequence_of(
            build, spreader, run, replace(feed, values=feed.values[order]), matrix.shape[1]
        )
        for feed, matrix in zip(run.feeds, run.weights.inputs, strict=True)
    ]
    sequence = build.join(parts, axis=2)
    initial = initial_states(build, spreader, run.states, width, sequence, rank)
    name = lstm_name(first.cell.nodes[0])
    lstm = writer.write(build, name, run.weights, sequence, initial, backwards=backwards)
    _Results(build, spreader, run, lstm).connect([step.cell.h for step in run.steps[order]])
    return lstm


def _sequence_of(
    build: Builder, spreader: Spreader, run: Run, feed: SequenceInput, width: int
) -> ir.Value:
    """One input as [steps, batch, width]. It is broadcast as a whole if its steps are alike."""
    values, rank = feed.values, run.rank
    lengths = [leading_lengths(value, rank) for value in values]
    is_flat = rank == 2 and all(rank_of(value) in (None, 2) for value in values)
    is_whole = all(map(run.batch.is_that_of, lengths)) and (is_flat or rank != 2)
    if not is_whole and not (is_flat and len(set(map(sizes, lengths))) == 1):
        values, is_whole = [spreader.spread(value, rank, feed.width) for value in values], True
    sequence = apply_layers(build, stack(build, values, feed.width, rank), feed.layers)
    return sequence if is_whole else spreader.spread(sequence, 3, width)


class _Results:
    """Hands an LSTM's outputs to whatever read the cells."""

    def __init__(self, build: Builder, spreader: Spreader, run: Run, lstm: ir.Node) -> None:
        self._build, self._spreader, self._run, self._lstm = build, spreader, run, lstm
        self._inside = set(run.nodes)

    def connect(self, hs: Sequence[ir.Value]) -> None:
        """`hs` is in the order of the LSTM's sequence."""
        last = self._run.steps[-1].cell
        every_h, last_h, last_c = self._lstm.outputs
        self._connect_state(last.c, last_c)
        needed = [at for at, h in enumerate(hs) if any(x not in self._inside for x in readers(h))]
        if all(hs[at] is last.h for at in needed):
            self._connect_state(last.h, last_h)
            return
        rows = self._build.squeeze(every_h, 1)
        rows.shape = ir.Shape([len(hs), self._run.batch.size, last.width])
        for joined, axis, backwards in list(_stacks_of(hs)) if last.rank == 2 else []:
            ordered = self._build.gather(rows, range(len(hs))[::-1]) if backwards else rows
            if axis == 0 and not backwards:  # `rows` can take only one name
                self._replace(joined, self._build.squeeze(every_h, 1))
            else:
                self._replace(joined, self._build.move_axis(ordered, 0, axis))
        for at in needed:
            self._replace(hs[at], self._shaped(self._build.gather(rows, at)))

    def _connect_state(self, old: ir.Value, new: ir.Value) -> None:
        """`new` has a leading axis of one, which the graph may be about to add to `old`."""
        if self._run.steps[0].cell.rank != 2:
            self._replace(old, self._shaped(new))
            return
        widened = [node for node in old.consumers() if _added_axis(node) == 0]
        if widened:
            self._replace(widened[0].outputs[0], new)
        self._replace(old, self._build.squeeze(new, 0))

    def _shaped(self, value: ir.Value) -> ir.Value:
        """Restore the leading axes of a cell that does not work on [batch, features]."""
        first = self._run.steps[0]
        rank, shape = first.cell.rank or 2, first.inputs[0].shape
        if rank == 2:
            return value
        if not self._run.batch.is_uniform or rank_of(first.inputs[0]) not in (None, rank):
            return self._build.op("Reshape", value, self._spreader.shape(first.cell.width))
        leading = [size if isinstance(size, int) else -1 for size in shape or []][:-1]
        if shape is not None and leading.count(-1) <= 1:
            return self._build.reshape(value, [*leading, first.cell.width])
        like = self._build.op("Shape", first.inputs[0])
        target = self._build.with_entry(like, rank, rank - 1, first.cell.width)
        return self._build.op("Reshape", value, target)

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        self._build.editor.substitute(old, new)


def _added_axis(node: ir.Node | None) -> int | None:
    """Where an Unsqueeze of a matrix puts its one new axis."""
    axes = int_list(node, "axes", 1) if node is not None and is_op(node, "Unsqueeze") else None
    return axes[0] % 3 if axes is not None and len(axes) == 1 else None


def _stacks_of(hs: Sequence[ir.Value]) -> Iterator[tuple[ir.Value, int, bool]]:
    """Each Concat that stacks all of `hs`, with its axis and whether it reverses them."""
    for widen in readers(hs[0]):
        if widen is None or (axis := _added_axis(widen)) is None:
            continue
        for concat in widen.outputs[0].consumers():
            if not is_op(concat, "Concat") or concat.attributes.get_int("axis", 0) % 3 != axis:
                continue
            makers = [part and part.producer() for part in concat.inputs]
            parts = [original(required_input(x, 0)) for x in makers if x and _added_axis(x) == axis]
            if len(parts) == len(makers) and parts in (list(hs), list(hs[::-1])):
                yield concat.outputs[0], axis, parts[0] is not hs[0]
