"""Replace a spelled-out activation by the one or two ops that compute it.

Each op of one is a pass over a whole tensor. Exporters spell these functions in many orders, so
one is recognised by its values and not by its pattern.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.features import before_copies, data_readers, unchanged_input
from lpconvert.graph.edit import move_shape_readers
from lpconvert.graph.walk import is_fp32, is_op, op_name, required_input
from lpconvert.passes.fusion.rule import Match, Refusal, Rule
from lpconvert.plan import Precision

_POINTS = np.concatenate([np.linspace(-8, 8, 161), [-1e30, -1e4, -300, -20, 20, 300, 1e4, 1e30]])
_TANH_ARGUMENT = math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)
_MAX_NODES = 16
_erf = np.vectorize(math.erf)
_POINTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
_GELUS = {
    "Erf": _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
    "Tanh": _POINTS / 2 * (1 + np.tanh(_TANH_ARGUMENT)),
}
_USED_ELSEWHERE = Refusal("used_elsewhere", "A step of the activation has another reader.")


@dataclass(frozen=True)
class _Spelling:
    anchor: ir.Node
    """The op that gives it away."""
    source: ir.Value
    values: dict[ir.Value, np.ndarray]
    """What follows from the source, in order, when that is `_POINTS`."""


class _ActivationFusion(Rule):
    title: ClassVar[str]

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        for source in _upstream(anchor) if is_fp32(anchor.outputs[0]) else ():
            spelling = _Spelling(anchor, source, _values_from(source, anchor.graph))
            if anchor.outputs[0] not in spelling.values:
                continue
            nodes = _nodes_computing(self.expected(spelling), spelling.values)
            if anchor in nodes:
                yield self._match(spelling, nodes)
                return

    def _match(self, spelling: _Spelling, nodes: list[ir.Node]) -> Match:
        name = f"{nodes[-1].name}/{self.title}"
        steps = [x for node in nodes[:-1] if before_copies(x := node.outputs[0]) is x]
        if any(x.is_graph_output() or {*data_readers(x)} - {*nodes} for x in steps):
            return _USED_ELSEWHERE.of(name, nodes)
        detail = f"{len(nodes)} nodes spelled out one activation."
        return Match(name, nodes, detail, partial(self._replace, spelling, nodes, name))

    def _replace(self, spelling: _Spelling, nodes: list[ir.Node], name: str) -> ir.Node:
        *steps, last = nodes
        fused = self.write(spelling, last, name)
        last.prepend(fused)
        for node in steps:
            move_shape_readers(node.outputs[0], spelling.source)
        self.editor.substitute(last.outputs[0], fused.outputs[0])
        return fused

    @abstractmethod
    def expected(self, spelling: _Spelling) -> np.ndarray:
        """The activation's values at `_POINTS`."""

    @abstractmethod
    def write(self, spelling: _Spelling, last: ir.Node, name: str) -> ir.Node:
        """The node that takes the place of `last`."""


class _AnyGeluFusion(_ActivationFusion):
    title = "Gelu"
    anchor_ops = ("Erf", "Tanh")

    def expected(self, spelling: _Spelling) -> np.ndarray:
        return _GELUS[spelling.anchor.op_type]


class StandardGeluFusion(_AnyGeluFusion):
    kind = "standard_gelu"
    opset = 20

    def write(self, spelling: _Spelling, last: ir.Node, name: str) -> ir.Node:
        form = "none" if is_op(spelling.anchor, "Erf") else "tanh"
        inputs = [spelling.source]
        return self.editor.node("Gelu", inputs, name, [ir.DataType.FLOAT], approximate=form)


class GeluFusion(_AnyGeluFusion):
    kind = "gelu"
    writes_runtime_ops = True

    def write(self, spelling: _Spelling, last: ir.Node, name: str) -> ir.Node:
        op = "com.microsoft.Gelu" if is_op(spelling.anchor, "Erf") else "com.microsoft.FastGelu"
        return self.editor.node(op, [spelling.source], name, [ir.DataType.FLOAT])


class SiluFusion(_ActivationFusion):
    """x·sigmoid(alpha·x). With an alpha of 1.702, it is CLIP's estimate of Gelu."""

    kind, title = "silu", "QuickGelu"
    anchor_ops = ("Sigmoid",)
    writes_runtime_ops = True

    def expected(self, spelling: _Spelling) -> np.ndarray:
        return _POINTS * _POINTWISE["Sigmoid"](_alpha(spelling) * _POINTS)

    def write(self, spelling: _Spelling, last: ir.Node, name: str) -> ir.Node:
        op, alpha = "com.microsoft.QuickGelu", _alpha(spelling)
        return self.editor.node(op, [spelling.source], name, [ir.DataType.FLOAT], alpha=alpha)


class HardSwishFusion(_ActivationFusion):
    kind, title = "hard_swish", "HardSwish"
    anchor_ops = ("Clip",)
    precisions = (Precision.INT8,)

    def expected(self, spelling: _Spelling) -> np.ndarray:
        return _POINTS * np.clip(_POINTS / 6 + 0.5, 0, 1)

    def write(self, spelling: _Spelling, last: ir.Node, name: str) -> ir.Node:
        gate = self.editor.before(
            last, "HardSigmoid", [spelling.source], f"{name}/gate", alpha=1 / 6, beta=0.5
        )
        return self.editor.node("Mul", [spelling.source, gate], name, [ir.DataType.FLOAT])


def _alpha(spelling: _Spelling) -> float:
    """The Sigmoid's argument as a multiple of the source, or NaN, which no value equals."""
    argument = spelling.values[required_input(spelling.anchor, 0)]
    alpha = float(argument[0] / _POINTS[0])
    return alpha if np.allclose(argument, alpha * _POINTS, rtol=1e-6) else math.nan


def _is_pointwise(node: ir.Node) -> bool:
    is_plain = op_name(node) in _POINTWISE and not node.attributes
    return is_plain or unchanged_input(node) is not None


def _upstream(node: ir.Node) -> list[ir.Value]:
    """The values that might be the activation's input, nearest first."""
    found = [x for x in node.inputs[:1] if x is not None]
    for value in found:
        producer = value.producer()
        if producer is not None and _is_pointwise(producer) and len(found) < _MAX_NODES:
            found += [x for x in producer.inputs if x and not is_constant(x) and x not in found]
    return found


def _values_from(source: ir.Value, graph: ir.Graph | None) -> dict[ir.Value, np.ndarray]:
    known, reached = {source: _POINTS}, [source]
    for value in reached:
        for node in value.consumers():
            if not _is_pointwise(node) or node.outputs[0] in known or node.graph is not graph:
                continue
            operands = [known[x] if x in known else _scalar(x, source) for x in node.inputs]
            if any(operand is None for operand in operands) or len(known) > _MAX_NODES:
                continue
            with np.errstate(all="ignore"):
                known[node.outputs[0]] = _POINTWISE.get(op_name(node), np.asarray)(*operands)
            reached.append(node.outputs[0])
    return known


def _nodes_computing(wanted: np.ndarray, values: dict[ir.Value, np.ndarray]) -> list[ir.Node]:
    """The nodes up to the first value that equals `wanted`, in order; none if no value does."""
    computed = list(values)[1:]
    last = next((x for x in computed if np.allclose(values[x], wanted, rtol=1e-6, atol=1e-5)), None)
    nodes: list[ir.Node] = []
    for value in reversed(computed):
        is_needed = value is last or any(value in node.inputs for node in nodes)
        if is_needed and (maker := value.producer()):
            nodes.append(maker)
    return nodes[::-1]


def _scalar(value: ir.Value | None, source: ir.Value) -> float | None:
    """A constant with one element, which adds no axis to `source` by broadcasting."""
    if value is None or value.shape is None or set(value.shape) - {1}:
        return None
    array = constant_array(value)
    adds_axes = len(value.shape) > (1 if source.shape is None else len(source.shape))
    return None if array is None or adds_axes else array.item()
