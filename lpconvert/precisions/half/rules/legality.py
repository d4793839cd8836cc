"""The nodes that ONNX or the target cannot run in 16 bits. Nothing overrides these."""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis
from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.graph.flow import port_links
from lpconvert.graph.op_traits import CONTROL_FLOW, SHAPE_READERS
from lpconvert.graph.schemas import float_slots, optional_inputs
from lpconvert.graph.walk import is_fp32, is_op, op_name, opset_of
from lpconvert.plan import Precision, Reason
from lpconvert.target import Target

# ONNX Runtime runs an fp16 node that lacks a CPU kernel by casting its inputs and outputs, which
# fails for an op that takes its type from an attribute.
_NO_FP16_FALLBACK = ("Bernoulli", "EyeLike", "RandomNormal", "RandomUniform")


def ports_of(node: ir.Node) -> list[ir.Value]:
    """Every value that the node reads or writes, those of its bodies' interfaces included."""
    inner = [x for link in port_links(node) for x in link] if is_op(node, *CONTROL_FLOW) else []
    return [x for x in (*node.inputs, *node.outputs, *inner) if x is not None and x.name]


def illegal_nodes(
    analysis: GraphAnalysis, half: HalfFormat, target: Target
) -> Iterator[Fp32Constraint]:
    for node in analysis.nodes:
        if not is_op(node, *SHAPE_READERS) and (refusal := _refusal(node, analysis, half, target)):
            yield Fp32Constraint(node, *refusal, spreads=False)


def target_refusal(
    node: ir.Node, opsets: Mapping[str, int], precision: Precision, target: Target
) -> str | None:
    """Why the target cannot run the node in a 16-bit type that its schema admits."""
    op = op_name(node)
    no_kernel = f"The {target.name} target has no {precision} kernel for {op}"
    if not target.runs(op, opsets.get(node.domain, 1), precision):
        # A plugin may supply the op, and the only type that it is known to take is the original's.
        is_unknown = target.half_ops == "built" and op not in target.built_ops
        unknown = f"{op} is not among the ops that are known to build for {target.title}."
        return unknown if is_unknown else f"{no_kernel}."
    for name in optional_inputs(node, opsets):
        if not target.runs_with(op, name, precision):
            return f"{no_kernel} with {name}."
    if op in target.in_place_ops:
        return f"On {target.title}, {op} updates a model's input in place, and not a Cast of one."
    if op in target.one_float_type and (left := _left_in_fp32(node, opsets)):
        # Such an operand has a type of its own because it holds positions or settings.
        return f"{target.title} needs {op}'s inputs in one type, and '{left.name}' is not rounded."
    return None


def _left_in_fp32(node: ir.Node, opsets: Mapping[str, int]) -> ir.Value | None:
    lowered = float_slots(node, opsets).inputs
    return next((x for i, x in enumerate(node.inputs) if is_fp32(x) and i not in lowered), None)


def _refusal(
    node: ir.Node, analysis: GraphAnalysis, half: HalfFormat, target: Target
) -> tuple[Reason, str] | None:
    op, slots, ports = op_name(node), analysis.slots[node], ports_of(node)
    opset = analysis.model.opset_imports.get(node.domain, 1)
    if any(value.type is None for value in ports):
        return Reason.UNKNOWN_TYPE, "The type of one of its tensors cannot be inferred."
    if not target.computes_in_half:
        return Reason.TARGET, f"On {target.title}, 16-bit arithmetic is no faster."
    holds_floats = (x.dtype == ir.DataType.FLOAT and not is_fp32(x) for x in ports)
    if any(holds_floats) and not is_op(node, *CONTROL_FLOW):
        return Reason.SEQUENCE, "Cast cannot convert a sequence or an optional."
    if half.dtype not in slots.dtypes or opset_of(analysis.model) < half.first_opset:
        return Reason.SCHEMA, f"{op} has no {half.precision} form at opset {opset}."
    if is_op(node, "BitCast") or any(value.dtype == ir.DataType.STRING for value in ports):
        return Reason.SCHEMA, "Another type would give other bits or other text."
    if why := target_refusal(node, analysis.model.opset_imports, half.precision, target):
        return Reason.TARGET, why
    if half.precision is Precision.FP16 and op in _NO_FP16_FALLBACK:
        return Reason.TARGET, f"ONNX Runtime's CPU provider cannot load {op} in fp16."
    if is_op(node, "DequantizeLinear") and ports[0].dtype == ir.DataType.INT32:
        return Reason.PREQUANTIZED, "int32 values need an fp32 scale."
    return None
