"""Write the LSTM node that stands for one or more cells."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import xxhash

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.builder import Builder
from lpconvert.graph.op_traits import SELECTIONS
from lpconvert.graph.walk import is_op, name_of, rank_of, required_input
from lpconvert.passes.fusion.recurrent.axis_lengths import Axis, Length, leading_lengths, length_of
from lpconvert.passes.fusion.recurrent.batch import Lengths, Spreader
from lpconvert.passes.fusion.recurrent.layout import original
from lpconvert.passes.fusion.recurrent.sequence import common_frames, stack
from lpconvert.passes.fusion.recurrent.steps import Weights
from lpconvert.passes.fusion.rule import Refusal

State = ir.Value | np.ndarray | None

BROADCAST = Refusal("broadcast", "The cell broadcasts an input, which an LSTM node cannot do.")
UNWEIGHTED = Refusal(
    "adds_work", "The gates take a term without weights, which an LSTM would have to multiply."
)


def lstm_name(anchor: ir.Node) -> str:
    return f"{name_of(anchor)}/LSTM"


def batch_size(value: State) -> int | None:
    """How many feature vectors a value holds, if that is static."""
    if value is None or value.shape is None:
        return None
    sizes = [size for size in value.shape[:-1] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(value.shape[:-1]) else None


def state_lengths(states: Sequence[State], constant_rows: int, rank: int) -> list[Lengths]:
    """A state that the exporter folded is among the constants."""
    lengths = [leading_lengths(x, rank) for x in states if isinstance(x, ir.Value)]
    return [*lengths, (Length(constant_rows),)] if rank == 2 else lengths


def check_shapes(
    batches: Sequence[int | None], states: Sequence[State], width: int
) -> Refusal | None:
    """An input that is always one vector would be multiplied once for each row of the batch."""
    larger = {batch for batch in (*batches, *map(batch_size, states)) if batch not in (1, None)}
    narrow = any(
        isinstance(state, ir.Value)
        and (rank_of(state) == 0 or static_size(state, -1) not in (None, width))
        and not _is_zero(state)
        for state in states
    )
    return BROADCAST if narrow or (1 in batches and (larger or None in batches)) else None


class LstmWriter:
    """Writes LSTM nodes. Those with equal weights share one copy of them."""

    def __init__(self) -> None:
        self._stored: dict[tuple[ir.Graph | None, tuple[int, ...], int], ir.Value] = {}

    def write(
        self,
        build: Builder,
        name: str,
        weights: Weights,
        sequence: ir.Value,
        states: Sequence[ir.Value | None],
        *,
        backwards: bool,
    ) -> ir.Node:
        arrays = {
            "W": np.concatenate(weights.inputs, axis=1),
            "R": weights.recurrent,
            "B": np.concatenate([weights.bias, np.zeros_like(weights.bias)]),
        }
        inputs = [sequence, *(self._store(build, *item) for item in arrays.items()), None, *states]
        while inputs[-1] is None:
            inputs.pop()
        direction, types = "reverse" if backwards else "forward", [ir.DataType.FLOAT] * 3
        node = build.editor.node(
            "LSTM", inputs, name, types, hidden_size=weights.width, direction=direction
        )
        build.anchor.prepend(node)
        return node

    def _store(self, build: Builder, role: str, array: np.ndarray) -> ir.Value:
        array = np.ascontiguousarray(array[None], np.float32)
        key = build.anchor.graph, array.shape, xxhash.xxh3_128_intdigest(array.data)
        if key not in self._stored:
            self._stored[key] = build.constant(role, array)
        return self._stored[key]


def _has_free_width(state: State) -> bool:
    """The caller may then give one number for all features."""
    if not isinstance(state, ir.Value) or not (rank := rank_of(state)):
        return False
    width = length_of(Axis(state, rank - 1, rank))
    return width.source is not None and width.is_declared


def initial_states(
    build: Builder,
    spreader: Spreader,
    states: Sequence[State],
    width: int,
    sequence: ir.Value,
    rank: int,
) -> list[ir.Value | None]:
    """For h and c. One tensor that holds just these two is broadcast once, ahead of the cut."""
    matrices = [x for x in states if isinstance(x, ir.Value) and rank_of(x) == rank == 2]
    if len(matrices) == 2 and not spreader.batch.is_uniform and (found := common_frames(matrices)):
        frame, indices = found
        if (frame.axis, frame.length) == (0, 2) and not _is_zero(both := frame.sequence):
            both = spreader.spread(both, 3, width, widen=static_size(both, -1) != width)
            return [build.rows(both, at, at + 1) for at in indices]
    return [_initial_state(build, spreader, x, width, sequence, rank) for x in states]


def _initial_state(
    build: Builder, spreader: Spreader, state: State, width: int, sequence: ir.Value, rank: int
) -> ir.Value | None:
    """A state as [1, batch, width], or None for zeros."""
    if state is None or (isinstance(state, ir.Value) and _is_zero(state)):
        return None
    spreads = not spreader.batch.is_uniform or _has_free_width(state)
    widen = isinstance(state, ir.Value) and static_size(state, -1) != width
    if spreads and isinstance(state, ir.Value) and not rank == rank_of(state) == 2:
        # Its axes are about to be merged. A matrix can wait, and so stay one Slice of a stack.
        state, spreads = spreader.spread(state, rank, width, widen=widen), False
    array = constant_array(state) if isinstance(state, ir.Value) else state
    if array is not None:
        value = build.floats("state", array.reshape(1, -1, width))
    else:
        assert isinstance(state, ir.Value)
        value = stack(build, [state], width, rank_of(state) or rank)
    if spreads and rank == 2:
        return spreader.spread(value, 3, width, widen=widen)
    if batch_size(state) != 1 or spreader.batch.size == 1:
        return value
    rows = build.gather(build.op("Shape", sequence), [1])
    return build.op("Tile", value, build.join([build.ints([1]), rows, build.ints([1])], axis=0))


def _is_zero(value: ir.Value) -> bool:
    if (array := constant_array(value)) is not None:
        return not array.any()
    node = original(value).producer()
    if node is not None and is_op(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return fill is None or not fill.numpy().any()
    return node is not None and is_op(node, *SELECTIONS) and _is_zero(required_input(node, 0))


def drop_unused_outputs(node: ir.Node) -> None:
    """Spare the runtime the outputs that nothing reads."""
    for value in node.outputs:
        if not value.uses() and not value.is_graph_output():
            value.name = ""
    node.resize_outputs(max(slot + 1 for slot, value in enumerate(node.outputs) if value.name))
