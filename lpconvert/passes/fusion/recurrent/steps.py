"""Tell a cell's inputs from its previous h, and see whether two cells share their weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.graph.op_traits import CUTS
from lpconvert.graph.walk import producer_of, required_input
from lpconvert.passes.fusion.recurrent.layout import original
from lpconvert.passes.fusion.recurrent.match_cell import Cell, looks_like_cell

# An exporter folds constants in fp32, so its results are a few roundings away from ours.
_FOLDING_ERROR = 1e-6


@dataclass(frozen=True)
class Weights:
    inputs: tuple[np.ndarray, ...]  # each [4H, width]
    recurrent: np.ndarray  # [4H, H]
    bias: np.ndarray  # [4H]

    @property
    def width(self) -> int:
        return self.recurrent.shape[1]


@dataclass(frozen=True)
class CellStep:
    cell: Cell
    inputs: tuple[ir.Value, ...]  # in the order of `Weights.inputs`
    previous_h: ir.Value | np.ndarray | None  # an array if the exporter folded it; None if zero


def weights_of(cell: Cell, previous_h: ir.Value | None) -> tuple[Weights, CellStep] | None:
    """The cell as an LSTM step in which `previous_h` is the state."""
    inputs = tuple(source for source in cell.sources if source is not previous_h)
    if previous_h is None or previous_h not in cell.sources or not inputs:
        return None
    recurrent, bias = cell.matrix(previous_h), cell.bias()
    if recurrent.shape[1] != cell.width or len(bias) > 1:
        return None
    weights = Weights(tuple(map(cell.matrix, inputs)), recurrent, bias[0])
    return weights, CellStep(cell, inputs, previous_h)


def fit(cell: Cell, weights: Weights) -> CellStep | None:
    """The cell as a step of the LSTM that has these weights."""
    if cell.width != weights.width:
        return None
    present = cell.present
    unplaced = {source: cell.matrix(source)[present] for source in cell.sources}

    def take(matrix: np.ndarray) -> ir.Value | None:
        for source, own in unplaced.items():
            if np.array_equal(own, matrix[present]):
                del unplaced[source]
                return source
        return None

    inputs = tuple(source for source in map(take, weights.inputs) if source is not None)
    previous_h = take(weights.recurrent)
    if unplaced or len(inputs) < len(weights.inputs):
        return None
    bias = cell.bias()[:, present]
    excess, tolerance = bias - weights.bias[present], _FOLDING_ERROR * np.abs(bias).max()
    if np.abs(excess).max() <= tolerance:
        return CellStep(cell, inputs, previous_h)
    if previous_h is not None:
        return None
    # The exporter folded h·Rᵀ into the bias. There are 4H equations for the H unknowns.
    recurrent = weights.recurrent[present].astype(np.float64)
    state = np.linalg.lstsq(recurrent, excess.T)[0].T
    solved = np.abs(state @ recurrent.T - excess).max() <= tolerance
    return CellStep(cell, inputs, state) if solved else None


def likely_state(cell: Cell) -> ir.Value | None:
    """The source that is most like the previous c.

    For one step, any source of the right width gives the same result. The true state keeps the true
    input free for a linear fold.
    """
    widths = {x: len(m) for gate in cell.gates if gate for x, m in gate.terms.items()}
    candidates = [source for source in cell.sources if widths[source] == cell.width]
    c = _lineage(cell.previous_c)

    def likeness(source: ir.Value) -> tuple[bool, ...]:
        h = _lineage(source)
        producer, graph = h[-1].producer(), source.graph
        inputs = list(graph.inputs) if graph is not None else []
        return (
            bool(c) and h[-1] is c[-1],
            bool(c) and producer is not None and _is_h_beside(producer, c[-1]),
            bool(c) and list(map(_kind, h)) == list(map(_kind, c)),
            bool(c) and source in inputs[:-1] and inputs[inputs.index(source) + 1] is c[0],
        )

    return max(reversed(candidates), key=likeness, default=None)


def _lineage(value: ir.Value | None) -> Sequence[ir.Value]:
    """A value, and the values that it was picked or reshaped from."""
    if value is None:
        return []
    if (node := producer_of(value, *CUTS, "Squeeze", "Reshape")) is None:
        return [value]
    return [value, *_lineage(original(required_input(node, 0)))]


def _is_h_beside(producer: ir.Node, c: ir.Value) -> bool:
    """Whether a node gives the h of the step, fused or not, that gives `c`."""
    if looks_like_cell(producer):
        return any(x is not None and x.producer() in c.consumers() for x in producer.inputs)
    return producer is c.producer()


def _kind(value: ir.Value) -> str:
    node = value.producer()
    return "constant" if is_constant(value) else "input" if node is None else node.op_type
