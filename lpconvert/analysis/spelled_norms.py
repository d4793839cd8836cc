"""Find the layer and RMS norms that an exporter spelled out, by algebra and not by pattern.

Every value that follows from one source x and from constants is expanded into a polynomial in x,
mean(x), mean(x²) and a root. However it was written, a norm then has these terms:

    layer norm:  scale·x/root - scale·mean(x)/root + bias,  root² = mean(x²) - mean(x)² + epsilon
    RMS norm:    scale·x/root,                              root² = mean(x²) + epsilon
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis import polynomials as poly
from lpconvert.analysis.constants import constant_array, int_list, is_constant
from lpconvert.analysis.features import before_copies, data_readers, unchanged_input, width_of
from lpconvert.analysis.keras_norm import KerasNorm, as_keras_norm
from lpconvert.analysis.polynomials import Powers, Terms
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.walk import input_at, is_fp32, is_op, op_name, rank_of

_MEANS = ("GlobalAveragePool", "ReduceMean")
_REDUCTIONS = (*_MEANS, "ReduceSum", "ReduceSumSquare")
_ARITHMETIC = ("Add", "Div", "Max", "Mul", "Neg", "Reciprocal", "Relu", "Sub", "Pow", "Sqrt")
_OPS = (*_REDUCTIONS, *_ARITHMETIC, "Cast", "Identity", "Unsqueeze")
_MAX_SOURCES, _MAX_VALUES, _MAX_TERMS = 12, 40, 8
_ONE, _X, _MEAN_SQUARE = Powers(), Powers(x=1), Powers(mean_square=1)
_SQUARED_MEAN, _SCALED, _SHIFTED = Powers(mean=2), Powers(x=1, root=-1), Powers(mean=1, root=-1)


class _Expanded(NamedTuple):
    terms: Terms
    axes: tuple[int, ...] = ()
    """What its means are taken over, counted from the end."""
    keeps_axes: bool = True


@dataclass(frozen=True)
class Result:
    """A value that is the norm, after some scale and bias."""

    value: ir.Value
    nodes: list[ir.Node]
    """All that compute it from the source, in order."""
    scale: np.ndarray
    bias: np.ndarray | None
    like_source: list[ir.Value]
    """The values on the way that have the source's shape."""
    is_used_elsewhere: bool
    """Whether a value on the way is needed by another node."""


@dataclass(frozen=True)
class SpelledNorm:
    source: ir.Value
    axes: tuple[int, ...]
    sizes: tuple[int, ...] | None
    epsilon: float
    is_centred: bool
    results: list[Result]
    """Longest first."""


def norm_with_root(root: ir.Node, sizes: Sizes) -> SpelledNorm | None:
    """A layer norm is also the RMS norm of its centred input, so it is preferred."""
    if is_op(root, "BatchNormalization"):
        found = as_keras_norm(root, sizes) if is_fp32(root.outputs[0]) else None
        return found and _Expansion(found.source, root, sizes).continuing(found)
    if not is_fp32(root.outputs[0]) or (is_op(root, "Pow") and abs(_exponent(root) or 0) != 0.5):
        return None
    norms = [norm for x in _sources(root) if (norm := _Expansion(x, root, sizes).norm())]
    return max(norms, key=lambda norm: norm.is_centred, default=None)


def _sources(root: ir.Node) -> list[ir.Value]:
    """The values that the means under a root may be taken of, nearest first."""
    nodes, found = [root], list[ir.Value]()
    for node in nodes:
        for value in (before_copies(x) for x in node.inputs if x and not is_constant(x)):
            if value not in found and len(found) < _MAX_SOURCES:
                found.append(value)
                nodes += [x for x in [value.producer()] if x is not None and is_op(x, *_OPS)]
    reduced = {before_copies(x) for node in nodes if _reads_rows(node) if (x := node.inputs[0])}
    is_norm = any(is_op(node, *_REDUCTIONS) for node in nodes)
    return [value for value in found if is_norm and value in reduced and is_fp32(value)]


def _reads_rows(node: ir.Node) -> bool:
    """Whether it averages or squares its first input."""
    return is_op(node, *_REDUCTIONS, "Pow") or (is_op(node, "Mul") and len({*node.inputs}) == 1)


class _Expansion:
    """The formulas of the values that follow from one source."""

    def __init__(self, source: ir.Value, root: ir.Node, sizes: Sizes) -> None:
        self._source, self._root, self._shape = source, root, sizes.of(source)
        self._rank = None if self._shape is None else len(self._shape)
        self._known = {source: _Expanded({_X: np.ones(())})}
        self._epsilon, self._is_centred = 0.0, False
        self._head: list[ir.Node] = []

    def continuing(self, found: KerasNorm) -> SpelledNorm | None:
        """Take up the scale and bias after a norm that is known already."""
        self._known[found.result] = _Expanded({_SCALED: np.ones(()), _SHIFTED: -np.ones(())}, (-1,))
        self._epsilon = self._root.attributes.get_float("epsilon", 1e-5)
        self._is_centred, self._head = True, found.nodes[:-1]
        return self.norm()

    def norm(self) -> SpelledNorm | None:
        reached = list(self._known)
        for value in reached:
            for node in value.consumers():
                is_new = is_op(node, *_OPS) and node.outputs[0] not in self._known
                if not is_new or node.graph is not self._root.graph or len(reached) > _MAX_VALUES:
                    continue
                with np.errstate(all="ignore"):
                    formula = self._formula(node) if is_fp32(node.outputs[0]) else None
                if formula is not None and len(formula.terms) <= _MAX_TERMS:
                    self._known[node.outputs[0]] = formula
                    reached.append(node.outputs[0])
        if not (results := [x for value in reversed(reached) if (x := self._result(value))]):
            return None
        axes = self._known[results[0].value].axes
        sizes = self._sizes(axes)
        return SpelledNorm(self._source, axes, sizes, self._epsilon, self._is_centred, results)

    def _result(self, value: ir.Value) -> Result | None:
        terms = self._known[value].terms
        wanted = {_SCALED, _SHIFTED} if self._is_centred else {_SCALED}
        if set(terms) - ({_ONE} if self._is_centred else set()) != wanted:
            return None
        if self._is_centred and not _cancel(terms[_SCALED], terms[_SHIFTED]):
            return None
        nodes: list[ir.Node] = []
        for x in reversed(list(self._known)[1:]):
            if (x is value or any(x in node.inputs for node in nodes)) and (maker := x.producer()):
                nodes.append(maker)
        inner = [x for node in nodes[1:] if before_copies(x := node.outputs[0]) is not self._source]
        whole = [x for x in inner if any(powers.x for powers in self._known[x].terms)]
        is_used = any(
            x.is_graph_output() or {*(data_readers(x) if x in whole else x.consumers())} - {*nodes}
            for x in inner
        )
        nodes = [*self._head, *reversed(nodes)]
        return Result(value, nodes, terms[_SCALED], terms.get(_ONE), whole, is_used)

    def _formula(self, node: ir.Node) -> _Expanded | None:
        if is_op(node, "Cast", "Identity"):
            return self._operand(unchanged_input(node))
        if is_op(node, *_REDUCTIONS, "Unsqueeze"):
            if (operand := self._operand(node.inputs[0])) is None:
                return None
            is_view = is_op(node, "Unsqueeze")
            return self._unsqueezed(node, operand) if is_view else self._reduced(node, operand)
        inputs = node.inputs[:1] if is_op(node, "Pow") else node.inputs
        operands = [x for x in map(self._operand, inputs) if x is not None]
        if len(operands) < len(inputs) or node.attributes:  # before opset 7 they name axes
            return None
        axes = {x.axes for x in operands} - {()}
        keeps = {x.keeps_axes for x in operands if set(x.terms) != {_ONE}}
        if len(axes) > 1 or len(keeps) != 1:
            return None
        if keeps == {False} and any(rank_of(x) for x in node.inputs if x not in self._known):
            return None  # the constant would line up with other axes
        terms = self._arithmetic(node, *(x.terms for x in operands))
        return None if terms is None else _Expanded(terms, max(axes, default=()), keeps.pop())

    def _operand(self, value: ir.Value | None) -> _Expanded | None:
        if value is None or value in self._known:
            return None if value is None else self._known[value]
        if value.shape is None or not value.shape.is_static() or not self._adds_no_axis(value):
            return None
        is_small = math.prod(value.shape.numpy()) <= poly.MAX_COEFFICIENT_SIZE
        array = constant_array(value) if is_small else None
        return None if array is None else _Expanded({_ONE: array.astype(np.float64)})

    def _adds_no_axis(self, constant: ir.Value | None) -> bool:
        return (rank := rank_of(constant)) is not None and rank <= (self._rank or 1)

    def _arithmetic(self, node: ir.Node, first: Terms, *others: Terms) -> Terms | None:
        exponent = _exponent(node) if self._adds_no_axis(input_at(node, 1)) else None
        match op_name(node), others:
            case "Add", [second]:
                return poly.add(first, second)
            case "Sub", [second]:
                return poly.add(first, poly.times(second, -1))
            case "Neg", _:
                return poly.times(first, -1)
            case "Mul", [second]:
                return poly.multiply(first, second)
            case "Div", [second]:
                return poly.multiply(first, poly.inverse(second))
            case "Reciprocal", _:
                return poly.inverse(first)
            case "Pow", _ if exponent in (2, -1):
                return poly.multiply(first, first) if exponent == 2 else poly.inverse(first)
            case "Sqrt" | "Pow", _ if node is self._root and (exponent or is_op(node, "Sqrt")):
                return self._rooted(first, -1 if exponent == -0.5 else 1)
            case "Relu", _:
                return first if _as_variance(first) else None
            case "Max", [second]:  # a guard against a variance that rounding made negative
                floor, variance = (first, second) if _is_zero(first) else (second, first)
                is_guard = _is_zero(floor) and _as_variance(variance)
                return variance if is_guard else None
        return None

    def _rooted(self, terms: Terms, power: int) -> Terms | None:
        if (found := _as_variance(terms)) is None:
            return None
        factor, self._epsilon = found
        self._is_centred = _SQUARED_MEAN in terms
        return {Powers(root=power): np.array(factor ** (power / 2))}

    def _reduced(self, node: ir.Node, operand: _Expanded) -> _Expanded | None:
        axes, terms = self._axes(node), operand.terms
        summed = poly.multiply(terms, terms) if is_op(node, "ReduceSumSquare") else terms
        if (
            not axes
            or operand.axes not in ((), axes)
            or not (means := summed and poly.mean(summed))
        ):
            return None
        if (sizes := (1,) if is_op(node, *_MEANS) else self._sizes(axes)) is None:
            return None
        keeps_axes = bool(node.attributes.get_int("keepdims", 1))
        return _Expanded(poly.times(means, math.prod(sizes)), axes, keeps_axes)

    def _unsqueezed(self, node: ir.Node, operand: _Expanded) -> _Expanded | None:
        restores = not operand.keeps_axes and self._axes(node) == operand.axes
        return operand._replace(keeps_axes=True) if restores else None

    def _axes(self, node: ir.Node) -> tuple[int, ...] | None:
        is_pool = is_op(node, "GlobalAveragePool")
        axes = list(range(2, self._rank or 0)) if is_pool else int_list(node, "axes", 1)
        if not axes or (self._rank is None and max(axes) >= 0):
            return None
        return tuple(sorted({axis if axis < 0 else axis - (self._rank or 0) for axis in axes}))

    def _sizes(self, axes: tuple[int, ...]) -> tuple[int, ...] | None:
        *leading, width = self._shape or [None]
        shape = [*leading, width_of(self._source) or width]
        sizes = [shape[axis:][0] for axis in axes]
        known = tuple(size for size in sizes if isinstance(size, int) and size > 0)
        return known if len(known) == len(axes) and len(shape) >= -min(axes) else None


def _exponent(node: ir.Node) -> float | None:
    exponent = input_at(node, 1) if is_op(node, "Pow") else None
    array = constant_array(exponent)
    return None if array is None or array.size != 1 else float(array.item())


def _as_variance(terms: Terms) -> tuple[float, float] | None:
    """The factor and epsilon of `factor·(mean(x²) [- mean(x)²] + epsilon)`."""
    if _MEAN_SQUARE not in terms or set(terms) - {_MEAN_SQUARE, _SQUARED_MEAN, _ONE}:
        return None
    if any(factor.size != 1 for factor in terms.values()):
        return None
    factor, offset = terms[_MEAN_SQUARE].item(), terms.get(_ONE, np.zeros(())).item()
    if _SQUARED_MEAN in terms and not _cancel(terms[_MEAN_SQUARE], terms[_SQUARED_MEAN]):
        return None
    return (factor, offset / factor) if 0 < factor < np.inf and 0 <= offset < np.inf else None


def _cancel(first: np.ndarray, second: np.ndarray) -> bool:
    """To fp32's rounding, in which an exporter stores 1/n."""
    is_alike = first.size == second.size == np.broadcast(first, second).size
    return is_alike and np.allclose(first, -second, rtol=3e-7, atol=0)


def _is_zero(terms: Terms) -> bool:
    return set(terms) == {_ONE} and terms[_ONE].size == 1 and not terms[_ONE].any()
