"""The values of constants, stored or computed from other constants."""

from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.errors import RunError
from lpconvert.graph.op_traits import CUTS
from lpconvert.graph.walk import is_op, required_input, stored_tensor
from lpconvert.runtime import run_node

# Exporters build weights and shapes from these. A saved plan names the nodes that folding leaves,
# so an op that is added here makes earlier plans unreadable.
_MOVES = (*CUTS, "Concat", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
FOLDABLE = (*_MOVES, "Add", "Cast", "Div", "Mul", "Neg", "Reciprocal", "Sqrt", "Sub")
# Each of many unrolled steps may transpose one large weight. They share the result while it lives.
_in_use: WeakValueDictionary[object, np.ndarray] = WeakValueDictionary()


def constant_array(value: ir.Value | None) -> np.ndarray | None:
    """An initializer's data, or the result of layout and arithmetic ops on initializers."""
    if value is None or not is_constant(value):
        return None
    node = value.producer()
    if node is None:
        assert value.const_value is not None
        return value.const_value.numpy()
    array = _in_use.get(key := _expression(value))
    if array is None and (results := evaluate(node)) is not None:
        array = _in_use[key] = results[value.index() or 0]
        array.flags.writeable = False
    return array


def is_constant(value: ir.Value | None, depth: int = 12) -> bool:
    """Whether `constant_array` can work the value out. It reads no data."""
    node = None if value is None else value.producer()
    if node is None:
        return stored_tensor(value) is not None
    if depth == 0 or not is_op(node, *FOLDABLE):
        return False
    return all(is_constant(x, depth - 1) for x in dict.fromkeys(node.inputs) if x is not None)


def evaluate(node: ir.Node) -> list[np.ndarray] | None:
    """The outputs of a node whose inputs are constant, as ONNX Runtime computes them for users."""
    arrays = {x: constant_array(x) for x in node.inputs if x is not None}
    inputs = {x: array for x, array in arrays.items() if array is not None}
    if not inputs or len(inputs) < len(arrays) or node.inputs[0] is None:
        return None
    dtype = inputs[node.inputs[0]].dtype
    if (
        is_op(node, "Div", "Mod")
        and dtype.kind in "iu"
        and not inputs[required_input(node, 1)].all()
    ):
        return None  # older releases of ONNX Runtime would kill the process
    # ONNX Runtime cannot exchange bf16 and the like with numpy, but it can move their bits.
    as_bits = dtype.type.__module__ == "ml_dtypes" and is_op(node, *_MOVES)
    if as_bits:
        inputs |= {x: y.view(f"u{dtype.itemsize}") for x, y in inputs.items() if y.dtype == dtype}
    try:
        results = run_node(node, [inputs.get(x) if x else None for x in node.inputs])
    except RunError:
        return None  # it may stand in a branch that never runs with these shapes
    if results is None:
        return None if is_op(node, *_MOVES) else _by_reference(node, inputs)
    return [x.view(dtype) for x in results] if as_bits else results


def int_list(node: ir.Node, attribute: str, slot: int) -> list[int] | None:
    """Integers that are an attribute in older opsets and a constant input in newer ones."""
    if attribute in node.attributes:
        return list(node.attributes[attribute].as_ints())
    array = constant_array(node.inputs[slot]) if slot < len(node.inputs) else None
    return None if array is None else array.reshape(-1).tolist()


def _by_reference(node: ir.Node, inputs: dict[ir.Value, np.ndarray]) -> list[np.ndarray] | None:
    """Arithmetic that ONNX Runtime cannot do for us, as on bf16. Unfolded, it may not load."""
    from onnx.reference import ReferenceEvaluator  # slow to load, and seldom needed

    operands = [inputs[x] for x in node.inputs if x is not None]
    attributes = {name: x.value for name, x in node.attributes.items()}
    if is_op(node, "Cast") and ir.DataType.STRING in (
        required_input(node, 0).dtype,
        attributes["to"],
    ):
        return None  # each runtime has its own spelling of numbers
    if attributes.pop("broadcast", 0) and "axis" in attributes:  # before opset 7
        left, right = operands
        missing = left.ndim - attributes.pop("axis") - right.ndim
        operands = [left, right.reshape(right.shape + (1,) * missing)]
    feed = {f"x{slot}": array for slot, array in enumerate(operands)}
    alone = onnx.helper.make_node(node.op_type, list(feed), ["y"], **attributes)
    try:
        with np.errstate(all="ignore"):
            if is_op(node, "Cast") and attributes["to"] == ir.DataType.BFLOAT16:
                return [operands[0].astype(ir.DataType.BFLOAT16.numpy())]
            results = [np.asarray(x) for x in ReferenceEvaluator(alone).run(None, feed)]
    except (TypeError, ValueError, RuntimeError):
        return None
    # onnx 1.18 gives the bits of a type that numpy lacks, as integers with a named field.
    return None if any(x.dtype.names for x in results) else results


def _expression(value: ir.Value | None) -> object:
    if value is None or (node := value.producer()) is None:
        return stored_tensor(value)
    op = node.op_type, repr([(name, x.value) for name, x in node.attributes.items()])
    return op, value.index(), len(node.outputs), *map(_expression, node.inputs)
