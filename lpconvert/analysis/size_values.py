"""Run an exporter's shape arithmetic on small arrays whose entries may be dynamic sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.size_algebra import Dynamic, is_length, product, quotient, total, unknown
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import op_name

MAX_ENTRIES = 16
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)


class _Unknown(Exception):
    """The result depends on what a size turns out to be."""


def evaluate(
    node: ir.Node, operands: Sequence[np.ndarray], shape: tuple[int, ...]
) -> np.ndarray | None:
    """A node's result as an array of objects, given its shape and all the inputs that it has."""
    try:
        result = np.asarray(_evaluate(node, operands), object)
        return np.full(shape, result.item(), object) if result.size == 1 else result.reshape(shape)
    except (_Unknown, ArithmeticError, IndexError, TypeError, ValueError):
        return None


def _evaluate(node: ir.Node, operands: Sequence[np.ndarray]) -> Any:
    op, first = op_name(node), operands[0]
    if op in (*RESHAPES, "Identity", "Expand"):
        return first
    if op == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return np.array(0.0 if fill is None else fill.numpy().item(), object)
    if any(x.ndim > 1 for x in operands):
        raise _Unknown
    if op == "Concat":
        return np.concatenate(operands)
    if op == "Gather":
        return first[operands[1].astype(np.int64)]
    if op == "Slice" and len(operands) > 2:
        return first[slice(*(x.item() for x in (*operands[1:3], *operands[4:])))]
    if op == "ReduceProd" and len(operands) == 1 and node.outputs[0].dtype in _INTEGERS:
        return product(first.reshape(-1))
    if op == "Cast":
        return np.frompyfunc(lambda x: _cast(x, node.outputs[0].dtype), 1, 1)(first)
    if op in _ENTRYWISE:
        return np.frompyfunc(_ENTRYWISE[op], len(operands), 1)(*operands)
    raise _Unknown


def _cast(entry: Any, dtype: ir.DataType | None) -> Any:
    if dtype in _INTEGERS:
        return entry if isinstance(entry, Dynamic) else int(entry)
    if dtype != ir.DataType.FLOAT:
        raise _Unknown
    return float(entry)


def _multiply(left: Any, right: Any) -> Any:
    return left * right if isinstance(left, float) else product([left, right])


def _add(left: Any, right: Any) -> Any:
    return left + right if isinstance(left, float) else total([left, right])


def _divide(left: Any, right: Any) -> Any:
    if isinstance(left, float):
        return left / right
    exact = quotient(left, right)
    return int(left / right) if exact is None else exact


def _equal(left: Any, right: Any) -> bool:
    """Exporters ask whether a size is -1, to spell `expand`."""
    if left == right or Dynamic not in (type(left), type(right)):
        return bool(left == right)
    if -1 in (left, right) and (is_length(left) or is_length(right)):
        return False
    raise _Unknown


def _extreme(choose: Callable[[set[Any]], Any]) -> Callable[..., Any]:
    def extreme(*entries: Any) -> Any:
        if len(set(entries)) > 1 and all(isinstance(x, Dynamic) and is_length(x) for x in entries):
            return unknown((choose, frozenset(entries)))
        return choose(set(entries))

    return extreme


_ENTRYWISE: dict[str, Callable[..., Any]] = {
    "Add": _add,
    "Div": _divide,
    "Equal": _equal,
    "Max": _extreme(max),
    "Min": _extreme(min),
    "Mul": _multiply,
    "Neg": lambda x: _multiply(x, -1),
    "Pow": lambda base, exponent: type(base)(math.pow(base, exponent)),
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": math.sqrt,
    "Sub": lambda left, right: _add(left, _multiply(right, -1)),
    "Where": lambda condition, left, right: left if condition else right,
}
