"""Say so when a 16-bit result for a GPU would be slower on a CPU, or would not load there.

Both follow from the graph and the CPU's kernel table, so no timing can make a report vary.
"""

import onnx_ir as ir

from lpconvert.errors import first_few
from lpconvert.graph.walk import all_nodes, all_values, is_tensor_of, op_name, opset_of, producer_of
from lpconvert.plan import Precision
from lpconvert.report.text import file_size
from lpconvert.target import Target, cpu_target

# Below this share of the weights, casting them is lost in the rest of a call.
_NOTICEABLE_SHARE = 0.1


def cpu_speed_notes(result: ir.Model, precision: Precision, target: Target) -> list[str]:
    if target.half_ops != "kernels" or precision not in (Precision.FP16, Precision.BF16):
        return []
    fault = _does_not_load(result) if precision is Precision.BF16 else _is_slower(result)
    if fault is None:
        return []
    return [f"On a CPU {fault}. For a CPU, use --target {cpu_target().name}."]


def _does_not_load(model: ir.Model) -> str | None:
    """ONNX Runtime runs an fp16 node without a kernel in fp32, and does no such thing for bf16."""
    ops = {
        op_name(node)
        for node in all_nodes(model.graph)
        if any(is_tensor_of(x, ir.DataType.BFLOAT16) for x in node.inputs)
    }
    lacking = sorted(x for x in ops if cpu_target().lacks(x, opset_of(model), Precision.BF16))
    if not lacking:
        return None
    return f"this result does not load: ONNX Runtime has no bf16 {first_few(lacking)} there"


def _is_slower(model: ir.Model) -> str | None:
    """Other weights are cast to fp32 once, as the model loads, and it runs as fast as before."""
    opset = opset_of(model)
    recast = {
        weight
        for node in all_nodes(model.graph)
        for weight in map(_untransposed, node.inputs)
        if weight is not None and weight.is_initializer() and weight.graph is not node.graph
        if weight.dtype == ir.DataType.FLOAT16
        if cpu_target().lacks(op_name(node), opset, Precision.FP16)
    }
    size, stored = sum(map(_stored_bytes, recast)), sum(map(_stored_bytes, all_values(model.graph)))
    if size <= _NOTICEABLE_SHARE * stored:
        return None
    return (
        f"this result is slower than the original: ONNX Runtime casts {file_size(size)} of weights "
        "back to fp32 whenever a branch or loop reads them"
    )


def _untransposed(value: ir.Value | None) -> ir.Value | None:
    """A decoder's last product reads its embedding table through a Transpose."""
    transpose = producer_of(value, "Transpose")
    return value if transpose is None else transpose.inputs[0]


def _stored_bytes(value: ir.Value) -> int:
    return 0 if value.const_value is None else value.const_value.nbytes
