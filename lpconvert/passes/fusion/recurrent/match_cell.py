"""Recognise one step of an LSTM, naming each gate by its role in the data flow:

c' = sigmoid(f)·c + sigmoid(i)·tanh(g)
h' = sigmoid(o)·tanh(c')

An exporter that knows c to be zero leaves the first term out.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.walk import is_fp32, is_op, producer_of, rank_of, required_input
from lpconvert.passes.fusion.recurrent.affine import (
    AffineForm,
    AffineReader,
    NotAffineError,
    whole_of,
)
from lpconvert.passes.fusion.recurrent.layout import original
from lpconvert.passes.fusion.rule import Refusal

_NOT_LINEAR = Refusal(
    "gates_not_linear", "The gates are not products of feature vectors with constant weights."
)


@dataclass(frozen=True)
class Cell:
    h: ir.Value
    c: ir.Value
    previous_c: ir.Value | None
    gates: tuple[AffineForm | None, ...]  # in ONNX's order: i, o, f, g
    width: int
    rank: int | None
    nodes: tuple[ir.Node, ...]  # the first produces h

    @property
    def sources(self) -> list[ir.Value]:
        """What the gates are computed from: the inputs, and the previous h."""
        return list(dict.fromkeys(x for gate in self.gates if gate for x in gate.terms))

    @property
    def unweighted(self) -> set[ir.Value]:
        return {source for gate in self.gates if gate for source in gate.unweighted}

    @property
    def present(self) -> np.ndarray:
        """Which of the 4H gate units the graph computes."""
        return np.repeat([gate is not None for gate in self.gates], self.width)

    @property
    def constant_rows(self) -> int:
        """The rows of the constants in its gates, over which a single input is broadcast."""
        return max(len(gate.bias) for gate in self.gates if gate)

    def matrix(self, source: ir.Value) -> np.ndarray:
        """The weights of one source, as [4H, its width]."""
        blocks = [gate.terms.get(source) if gate else None for gate in self.gates]
        shape = next(block.shape for block in blocks if block is not None)
        filled = [np.zeros(shape) if block is None else block for block in blocks]
        return np.concatenate([block.T for block in filled], dtype=np.float32)

    def bias(self) -> np.ndarray:
        """[rows, 4H], with one row unless they differ."""
        blocks = [gate.bias if gate else np.zeros((1, 1)) for gate in self.gates]
        rows = np.concatenate(np.broadcast_arrays(*blocks), axis=1)
        return rows[:1] if (rows == rows[0]).all() else rows


@dataclass(frozen=True)
class _GateArithmetic:
    """The gate arithmetic alone, before any weight is read."""

    i: ir.Value
    o: ir.Value
    f: ir.Value | None
    g: ir.Value
    c: ir.Value
    previous_c: ir.Value | None
    nodes: tuple[ir.Node | None, ...]


def looks_like_cell(node: ir.Node) -> bool:
    """Whether a node produces the h of something shaped like a cell."""
    return is_op(node, "Mul") and is_fp32(node.outputs[0]) and any(_gate_arithmetic(node))


def match_cell(node: ir.Node) -> Cell | Refusal:
    for arithmetic in _gate_arithmetic(node):
        try:
            return _read_gates(node, arithmetic)
        except NotAffineError:
            continue  # a c that comes from a Tanh looks like g
    return _NOT_LINEAR


def _gate_arithmetic(node: ir.Node) -> Iterator[_GateArithmetic]:
    for o, squashed in _gated(node.outputs[0]):
        if (squash := producer_of(squashed, "Tanh")) is None:
            continue
        c = original(required_input(squash, 0))
        nodes = (node, squash, c.producer())
        for i, g in _gated(c):
            if _comes_from(g, "Tanh"):
                yield _GateArithmetic(i, o, None, g, c, None, nodes)
        for kept, written in _operands(c, "Add", "Sum"):
            for i, g in _gated(written):
                for f, previous in _gated(kept) if _comes_from(g, "Tanh") else []:
                    terms = (kept.producer(), written.producer())
                    yield _GateArithmetic(i, o, f, g, c, previous, (*nodes, *terms))


def _operands(value: ir.Value, *ops: str) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a commutative op, in both orders."""
    if (node := producer_of(value, *ops)) is None or len(node.inputs) != 2:
        return []
    left, right = (original(required_input(node, slot)) for slot in (0, 1))
    return [(left, right), (right, left)]


def _gated(value: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """The readings of a value as a sigmoid gate times some data."""
    return [pair for pair in _operands(value, "Mul") if _comes_from(pair[0], "Sigmoid")]


def _comes_from(value: ir.Value, activation: str) -> bool:
    while (whole := whole_of(value)) is not None:
        value = original(whole)
    return is_op(value.producer(), activation)


def _read_gates(node: ir.Node, arithmetic: _GateArithmetic) -> Cell:
    reader = AffineReader()
    i_o_f = arithmetic.i, arithmetic.o, arithmetic.f
    sigmoids = [reader.gate(x, "Sigmoid") if x else None for x in i_o_f]
    candidate = reader.gate(arithmetic.g, "Tanh")
    gates = [gate for gate in (*sigmoids, candidate) if gate is not None]
    data = [node.outputs[0], *(source for gate in gates for source in gate.terms)]
    known = [rank for value in data if (rank := rank_of(value)) is not None]
    ranks = reader.ranks | ({max(known)} if known else set())
    rows = {len(gate.bias) for gate in gates} - {1}
    if len(ranks) > 1 or len(rows) > 1 or any(gate.width != candidate.width for gate in gates):
        raise NotAffineError
    if static_size(node.outputs[0], -1) not in (None, candidate.width):
        raise NotAffineError
    return Cell(
        h=node.outputs[0],
        c=arithmetic.c,
        previous_c=arithmetic.previous_c,
        gates=(*sigmoids, candidate),
        width=candidate.width,
        rank=min(ranks, default=None),
        nodes=tuple(x for x in (*arithmetic.nodes, *reader.nodes) if x is not None),
    )
