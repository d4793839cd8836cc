"""The arithmetic that takes an offset off a float64 input, before fp32 can hold what is left."""

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.graph.op_traits import ADDITIONS, CUTS, LAYOUT
from lpconvert.graph.walk import is_op, is_tensor_of

# ONNX Runtime has float64 kernels for all of these.
_STEPS = (
    *(*ADDITIONS, *CUTS, *LAYOUT, "Cast", "Concat", "Div", "Identity", "Mul", "Neg"),
    *("ReduceMax", "ReduceMean", "ReduceMin"),
)


def offset_arithmetic(model: ir.Model) -> set[ir.Node]:
    """The float64 additions ahead of the first layer, and the steps that lead to them.

    fp32 holds a time stamp only to the nearest 128 seconds, but `x - 1.7e9` well.
    """
    from_inputs, steps = {x for x in model.graph.inputs if _is_wide(x)}, list[ir.Node]()
    for node in model.graph:
        if not is_op(node, *_STEPS) or not _is_wide(node.outputs[0]):
            continue
        varying = {x for x in node.inputs if _is_wide(x) and not is_constant(x)}
        is_start = is_op(node, "Cast") and not is_constant(node.outputs[0])
        if varying <= from_inputs and (varying or is_start):
            from_inputs.update(node.outputs)
            steps.append(node)
    found = set[ir.Node]()
    for node in reversed(steps):
        if is_op(node, *ADDITIONS) or found.intersection(node.successors()):
            found.add(node)
    return found


def _is_wide(value: ir.Value | None) -> bool:
    return is_tensor_of(value, ir.DataType.DOUBLE)
