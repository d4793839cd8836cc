"""Replace a spelled-out activation by the one or two ops that compute it.

Between integer kernels, float passes over whole tensors take much of the time. Exporters spell
these functions in many orders, so one is recognised by its values and not by its pattern.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.graph.constants import constant_array, is_constant
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import all_nodes, is_fp32, name_of, op_name

_POINTS = np.concatenate([np.linspace(-8, 8, 161), [-1e4, -300, -20, 20, 300, 1e4]])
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


class _Activation(NamedTuple):
    values: np.ndarray
    op: str | None
    """None for hard swish, which is x * HardSigmoid(x)."""


_BY_TELLTALE_OP = {
    "Clip": _Activation(_POINTS * np.clip(_POINTS / 6 + 0.5, 0, 1), None),
    "Erf": _Activation(_POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2))), "com.microsoft.Gelu"),
    "Tanh": _Activation(
        _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
        "com.microsoft.FastGelu",
    ),
}


def shorten_activations(
    model: ir.Model, spared: Collection[str], editor: Editor, *, microsoft_ops: bool
) -> int:
    """The replaced nodes are left without readers, for the caller to remove."""
    count = 0
    for node in list(all_nodes(model.graph)):
        activation = _BY_TELLTALE_OP.get(op_name(node))
        if (
            activation is None
            or not is_fp32(node.outputs[0])
            or (activation.op and not microsoft_ops)
        ):
            continue
        for source in _upstream(node):
            result = _result_equal_to(activation.values, source, spared)
            if result is not None and (last := result.producer()) is not None:
                editor.substitute(result, _write(activation, source, last, editor))
                count += 1
                break
    return count


def _write(activation: _Activation, source: ir.Value, last: ir.Node, editor: Editor) -> ir.Value:
    if activation.op is not None:
        return editor.before(last, activation.op, [source], f"{name_of(last)}/Gelu")
    hint = f"{name_of(last)}/HardSwish"
    gate = editor.before(last, "HardSigmoid", [source], f"{hint}/gate", alpha=1 / 6, beta=0.5)
    return editor.before(last, "Mul", [source, gate], hint)


def _upstream(node: ir.Node) -> list[ir.Value]:
    """The values that might be the activation's input, nearest first."""
    found = [x for x in node.inputs[:1] if x is not None]
    for value in found:
        producer = value.producer()
        if producer is not None and op_name(producer) in _POINTWISE and len(found) < _MAX_NODES:
            found += [x for x in producer.inputs if x and not is_constant(x) and x not in found]
    return found


def _result_equal_to(
    wanted: np.ndarray, source: ir.Value, spared: Collection[str]
) -> ir.Value | None:
    known, reached = {source: _POINTS}, [source]
    for value in reached:
        for node in value.consumers():
            is_usable = (
                op_name(node) in _POINTWISE and not node.attributes and node.name not in spared
            )
            if not is_usable or node.outputs[0] in known or node.graph is not source.graph:
                continue
            operands = [known[x] if x in known else _scalar(x, source) for x in node.inputs]
            if any(operand is None for operand in operands) or len(known) > _MAX_NODES:
                continue
            with np.errstate(all="ignore"):
                known[node.outputs[0]] = result = _POINTWISE[op_name(node)](*operands)
            if np.allclose(result, wanted, rtol=1e-6, atol=1e-5):
                return node.outputs[0]
            reached.append(node.outputs[0])
    return None


def _scalar(value: ir.Value | None, source: ir.Value) -> float | None:
    """A constant with one element, which adds no axis to `source` by broadcasting."""
    if value is None or value.shape is None or set(value.shape) - {1}:
        return None
    array = constant_array(value)
    adds_axes = len(value.shape) > (1 if source.shape is None else len(source.shape))
    return None if array is None or adds_axes else array.item()
