"""The values of constants, stored or computed from other constants."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from lpconvert.graph.walk import op_name

_Evaluator = Callable[..., np.ndarray | list[np.ndarray]]


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """An initializer's tensor, without reading its data."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return value.const_value


def constant_array(value: ir.Value | None) -> np.ndarray | None:
    """An initializer's data, or the result of layout and arithmetic ops on initializers."""
    if value is None or not is_constant(value):
        return None
    node = value.producer()
    if node is None:
        assert value.const_value is not None
        return value.const_value.numpy()
    results = evaluate(node)
    return None if results is None else results[value.index() or 0]


def is_constant(value: ir.Value | None, depth: int = 12) -> bool:
    """Whether `constant_array` can work the value out. It reads no data."""
    node = None if value is None else value.producer()
    if node is None:
        return stored_tensor(value) is not None
    if depth == 0 or op_name(node) not in _EVALUATORS:
        return False
    return all(is_constant(x, depth - 1) for x in dict.fromkeys(node.inputs) if x is not None)


def evaluate(node: ir.Node) -> list[np.ndarray] | None:
    """The outputs of a node whose inputs are all constant."""
    if not is_constant(node.outputs[0]):
        return None
    inputs = [constant_array(value) for value in node.inputs]
    try:
        with np.errstate(all="ignore"):
            results = _EVALUATORS[op_name(node)](node, *inputs)
    except (ValueError, IndexError, TypeError, AttributeError):
        return None  # it may stand in a branch that never runs with these shapes
    return [np.asarray(x) for x in (results if isinstance(results, list) else [results])]


def int_list(node: ir.Node, attribute: str, slot: int) -> list[int] | None:
    """Integers that are an attribute in older opsets and a constant input in newer ones."""
    if attribute in node.attributes:
        return list(node.attributes[attribute].as_ints())
    array = constant_array(node.inputs[slot]) if slot < len(node.inputs) else None
    return None if array is None else array.reshape(-1).tolist()


def _slice(node: ir.Node, data: np.ndarray, *_: np.ndarray | None) -> np.ndarray:
    starts, ends = int_list(node, "starts", 1) or [], int_list(node, "ends", 2) or []
    axes = int_list(node, "axes", 3) or range(len(starts))
    steps = int_list(node, "steps", 4) or [1] * len(starts)
    index = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def _split(node: ir.Node, data: np.ndarray, *_: np.ndarray | None) -> list[np.ndarray]:
    axis, parts = node.attributes.get_int("axis", 0), len(node.outputs)
    sizes = int_list(node, "split", 1) or [-(-data.shape[axis] // parts)] * parts
    return list(np.split(data, np.cumsum(sizes[:-1]), axis))


def _reshape(node: ir.Node, data: np.ndarray, shape: np.ndarray) -> np.ndarray:
    copies = not node.attributes.get_int("allowzero", 0)
    return data.reshape([data.shape[i] if n == 0 and copies else n for i, n in enumerate(shape)])


def _squeeze(node: ir.Node, data: np.ndarray, *_: np.ndarray | None) -> np.ndarray:
    axes = int_list(node, "axes", 1)
    return np.squeeze(data, tuple(axes) if axes else None)


def _cast(node: ir.Node, data: np.ndarray) -> np.ndarray:
    dtype = ir.DataType(node.attributes.get_int("to", 0)).numpy()
    if dtype.kind not in "fiub" or data.dtype.kind not in "fiub":
        raise TypeError("numpy's rounding differs from ONNX's for this type")
    return data.astype(dtype)


def _divide(_: ir.Node, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right  # ONNX truncates towards zero


_EVALUATORS: dict[str, _Evaluator] = {
    "Add": lambda _, left, right: left + right,
    "Cast": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, node.attributes.get_int("axis", 0)),
    "Div": _divide,
    "Gather": lambda node, data, at: np.take(data, at, node.attributes.get_int("axis", 0)),
    "Identity": lambda _, data: data,
    "Mul": lambda _, left, right: left * right,
    "Neg": lambda _, data: -data,
    "Reciprocal": lambda _, data: 1 / data,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Sqrt": lambda _, data: np.sqrt(data),
    "Squeeze": _squeeze,
    "Sub": lambda _, left, right: left - right,
    "Transpose": lambda node, data: np.transpose(data, node.attributes.get_ints("perm")),
    "Unsqueeze": lambda node, data, *_: np.expand_dims(data, int_list(node, "axes", 1) or []),
}
