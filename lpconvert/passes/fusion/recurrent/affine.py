"""Read a value as a sum of products, whatever nodes spell it:

value  =  Σ sourceₖ · matrixₖ  +  bias
"""

import functools
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.symbolic_shapes import entries, slice_cuts, split_range, static_size
from lpconvert.graph.op_traits import ADDITIONS, CUTS
from lpconvert.graph.walk import input_at, is_op, op_name, producer_of, rank_of, required_input
from lpconvert.passes.fusion.recurrent.layout import original

_MAX_DEPTH = 24


class NotAffineError(Exception):
    """A value is not a constant map of feature vectors along its last axis."""


@dataclass(frozen=True)
class AffineForm:
    terms: dict[ir.Value, np.ndarray]  # each [source width, width], mostly views of the weights
    bias: np.ndarray  # [rows, width]: a state that the exporter folded may differ by row
    unweighted: frozenset[ir.Value] = frozenset()  # sources that are added as they are

    @property
    def width(self) -> int:
        return self.bias.shape[1]

    def columns(self, taken: slice) -> "AffineForm":
        terms = {source: matrix[:, taken] for source, matrix in self.terms.items()}
        return AffineForm(terms, self.bias[:, taken], self.unweighted)

    def scaled(self, factor: float | np.ndarray) -> "AffineForm":
        if np.all(factor == 1):
            return self
        factor = np.asarray(factor, np.float64)
        terms = {source: matrix * factor for source, matrix in self.terms.items()}
        return AffineForm(terms, self.bias * factor, self.unweighted)

    def __add__(self, other: "AffineForm") -> "AffineForm":
        if self.width != other.width and any(x.terms and x.width == 1 for x in (self, other)):
            raise NotAffineError
        terms = dict(self.terms)
        for source, matrix in other.terms.items():
            terms[source] = terms[source] + matrix if source in terms else matrix
        try:
            return AffineForm(terms, self.bias + other.bias, self.unweighted | other.unweighted)
        except ValueError as error:
            raise NotAffineError from error


class AffineReader:
    """Reads the gates of one cell, and notes what it passes."""

    def __init__(self) -> None:
        self.nodes: dict[ir.Node, None] = {}  # in the order of reading
        self.ranks: set[int] = set()  # what the nodes imply about the rank of their data
        self._read: dict[ir.Value, AffineForm] = {}

    def gate(self, value: ir.Value, activation: str) -> AffineForm:
        """The argument of an activation, which may have been applied to several gates at once."""
        value = original(value)
        if node := producer_of(value, activation):
            self.nodes[node] = None
            return self.read(required_input(node, 0))
        if (whole := whole_of(value)) is None:
            raise NotAffineError
        return self._piece(value, self.gate(whole, activation))

    def read(self, value: ir.Value, depth: int = _MAX_DEPTH) -> AffineForm:
        value = original(value)
        if depth == 0:
            raise NotAffineError
        if value not in self._read:
            self._read[value] = self._computed(value, depth - 1) or _leaf(value)
        return self._read[value]

    def _computed(self, value: ir.Value, depth: int) -> AffineForm | None:
        if (array := constant_array(value)) is not None:
            rows = np.atleast_2d(array).astype(np.float64)
            return AffineForm({}, rows.reshape(-1, rows.shape[-1]))
        node = value.producer()
        if node is None:
            return None
        if (whole := whole_of(value)) is not None:
            return self._piece(value, self.read(whole, depth))
        if not is_op(node, *ADDITIONS, "Mul", "MatMul", "Gemm"):
            return None
        self.nodes[node] = None
        if is_op(node, "MatMul", "Gemm"):
            return self._product(node, depth)
        parts = [self.read(x, depth) for x in node.inputs if x is not None]
        if is_op(node, "Mul"):
            factor, data = sorted(parts, key=lambda part: len(part.terms))
            if factor.terms or len(factor.bias) > 1 or factor.width not in (1, data.width):
                raise NotAffineError
            return data.scaled(factor.bias)
        if is_op(node, "Sub"):
            parts[1] = parts[1].scaled(-1.0)
        return functools.reduce(AffineForm.__add__, parts)

    def _product(self, node: ir.Node, depth: int) -> AffineForm:
        matrix, attributes = constant_array(node.inputs[1]), node.attributes
        flips_data, flips_matrix = (attributes.get_int(name, 0) for name in ("transA", "transB"))
        if matrix is None or matrix.ndim != 2 or flips_data:
            raise NotAffineError
        if op_name(node) == "Gemm":
            self.ranks.add(2)
        matrix = matrix.T if flips_matrix else matrix
        product = self._times(required_input(node, 0), matrix)
        product = product.scaled(attributes.get_float("alpha", 1.0))
        if (addend := input_at(node, 2)) is None:
            return product
        return product + self.read(addend, depth).scaled(attributes.get_float("beta", 1.0))

    def _times(self, source: ir.Value, matrix: np.ndarray) -> AffineForm:
        """[a, b] · matrix  =  a · top + b · bottom"""
        source = original(source)
        total = AffineForm({}, np.zeros((1, matrix.shape[1])))
        if node := producer_of(source, "Concat"):
            parts = [part for part in node.inputs if part is not None]
            widths = [static_size(part, -1) for part in parts]
            axis = node.attributes.get_int("axis", 0)
            if widths.count(None) <= 1 and axis in (-1, (rank_of(source) or 2) - 1):
                self.nodes[node] = None
                rest = len(matrix) - sum(width or 0 for width in widths)
                ends = np.cumsum([rest if width is None else width for width in widths])
                for part, rows in zip(parts, np.split(matrix, ends[:-1]), strict=True):
                    total += self._times(part, rows)
                return total
        return replace(total, terms={source: matrix})

    def _piece(self, value: ir.Value, whole: AffineForm) -> AffineForm:
        node, taken = value.producer(), None
        assert node is not None
        self.nodes[node] = None
        if is_op(node, "Split"):
            axis, taken = node.attributes.get_int("axis", 0), split_range(value, whole.width)
        elif is_op(node, "Slice"):
            [(axis, taken)] = (slice_cuts(node) or {}).items()
        else:
            stacked, [index] = required_input(node, 0), entries(node.inputs[1]) or [None]
            count, reshape = static_size(stacked, -2), stacked.producer()
            assert reshape is not None
            self.nodes[reshape] = None
            axis, width = -1, static_size(stacked, -1)
            if isinstance(index, int) and count and width and count * width == whole.width:
                taken = slice(index % count * width, (index % count + 1) * width)
        if taken is None:
            raise NotAffineError
        if axis != -1:
            self.ranks.add(axis + 1)
        return whole.columns(taken)


def whole_of(value: ir.Value) -> ir.Value | None:
    """The tensor from whose last axis a value is cut."""
    if (node := producer_of(value, *CUTS)) is None:
        return None
    whole, axis = required_input(node, 0), node.attributes.get_int("axis", 0)
    rank = rank_of(whole) or 2
    if is_op(node, "Gather"):  # from the gates as [batch, 4, hidden]
        picks_row = rank_of(node.inputs[1]) == 0 and axis in (-2, rank - 2)
        if (reshape := producer_of(whole, "Reshape")) is None or not picks_row:
            return None
        flat = required_input(reshape, 0)
        return flat if rank_of(flat) == rank - 1 else None
    axes = list(slice_cuts(node) or {}) if is_op(node, "Slice") else [axis]
    return whole if axes in ([-1], [rank - 1]) else None


def _leaf(value: ir.Value) -> AffineForm:
    if not (width := static_size(value, -1)):
        raise NotAffineError
    return AffineForm({value: _identity(width)}, np.zeros((1, width)), frozenset([value]))


def _identity(width: int) -> np.ndarray:
    """The identity matrix, as a view of one short vector."""
    line = np.zeros(2 * width - 1, np.float32)
    line[width - 1] = 1
    return np.lib.stride_tricks.sliding_window_view(line, width)[::-1]
