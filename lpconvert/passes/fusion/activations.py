"""Replace a spelled-out activation by the one or two ops that compute it.

Between integer kernels, float passes over whole tensors take much of the time. Exporters spell
these functions in many orders, so one is recognised by its values and not by its pattern.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.graph.walk import is_fp32, op_name
from lpconvert.passes.fusion.rule import Match, Rule
from lpconvert.plan import Precision

_POINTS = np.concatenate([np.linspace(-8, 8, 161), [-1e30, -1e4, -300, -20, 20, 300, 1e4, 1e30]])
_TANH_ARGUMENT = math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)
_MAX_NODES = 12
_erf = np.vectorize(math.erf)
_POINTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Div": np.divide,
    "Erf": _erf,
    "Mul": np.multiply,
    "Pow": np.power,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


class _ActivationFusion(Rule):
    precisions = (Precision.INT8,)
    title: ClassVar[str]
    expected: ClassVar[Mapping[str, np.ndarray]]
    """The activation's values at `_POINTS`, by the op that gives its spelling away."""

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        for source in _upstream(anchor) if is_fp32(anchor.outputs[0]) else ():
            if nodes := _nodes_computing(self.expected[anchor.op_type], source):
                detail = f"{len(nodes)} nodes spelled out one activation."
                rewrite = partial(self._replace, anchor, source, nodes[-1])
                yield Match(f"{nodes[-1].name}/{self.title}", nodes, detail, rewrite)
                return

    def _replace(self, anchor: ir.Node, source: ir.Value, last: ir.Node) -> ir.Node:
        fused = self.write(anchor, source, last, f"{last.name}/{self.title}")
        last.prepend(fused)
        self.editor.substitute(last.outputs[0], fused.outputs[0])
        return fused

    @abstractmethod
    def write(self, anchor: ir.Node, source: ir.Value, last: ir.Node, name: str) -> ir.Node:
        """The node that takes the place of `last`."""


class GeluFusion(_ActivationFusion):
    kind, title = "gelu", "Gelu"
    anchor_ops = ("Erf", "Tanh")
    writes_runtime_ops = True
    expected: ClassVar = {
        "Erf": _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))),
        "Tanh": _POINTS / 2 * (1 + np.tanh(_TANH_ARGUMENT)),
    }

    def write(self, anchor: ir.Node, source: ir.Value, last: ir.Node, name: str) -> ir.Node:
        op = "com.microsoft.Gelu" if anchor.op_type == "Erf" else "com.microsoft.FastGelu"
        return self.editor.node(op, [source], name, [ir.DataType.FLOAT])


class HardSwishFusion(_ActivationFusion):
    kind, title = "hard_swish", "HardSwish"
    anchor_ops = ("Clip",)
    expected: ClassVar = {"Clip": _POINTS * np.clip(_POINTS / 6 + 0.5, 0, 1)}

    def write(self, anchor: ir.Node, source: ir.Value, last: ir.Node, name: str) -> ir.Node:
        gate = self.editor.before(
            last, "HardSigmoid", [source], f"{name}/gate", alpha=1 / 6, beta=0.5
        )
        return self.editor.node("Mul", [source, gate], name, [ir.DataType.FLOAT])


def _upstream(node: ir.Node) -> list[ir.Value]:
    """The values that might be the activation's input, nearest first."""
    found = [x for x in node.inputs[:1] if x is not None]
    for value in found:
        producer = value.producer()
        if producer is not None and op_name(producer) in _POINTWISE and len(found) < _MAX_NODES:
            found += [x for x in producer.inputs if x and not is_constant(x) and x not in found]
    return found


def _nodes_computing(wanted: np.ndarray, source: ir.Value) -> list[ir.Node]:
    """The nodes from `source` to a value that equals `wanted`, in order; none if no value does."""
    known, reached = {source: _POINTS}, [source]
    for value in reached:
        for node in value.consumers():
            is_usable = op_name(node) in _POINTWISE and not node.attributes
            if not is_usable or node.outputs[0] in known or node.graph is not source.graph:
                continue
            operands = [known[x] if x in known else _scalar(x, source) for x in node.inputs]
            if any(operand is None for operand in operands) or len(known) > _MAX_NODES:
                continue
            with np.errstate(all="ignore"):
                known[node.outputs[0]] = result = _POINTWISE[op_name(node)](*operands)
            if np.allclose(result, wanted, rtol=1e-6, atol=1e-5):
                nodes = [node]
                for earlier in reversed(reached[1:]):
                    if any(earlier in x.inputs for x in nodes) and (maker := earlier.producer()):
                        nodes.append(maker)
                return nodes[::-1]
            reached.append(node.outputs[0])
    return []


def _scalar(value: ir.Value | None, source: ir.Value) -> float | None:
    """A constant with one element, which adds no axis to `source` by broadcasting."""
    if value is None or value.shape is None or set(value.shape) - {1}:
        return None
    array = constant_array(value)
    adds_axes = len(value.shape) > (1 if source.shape is None else len(source.shape))
    return None if array is None or adds_axes else array.item()
