"""The opsets that would let a model be lowered further, and what stands in their way."""

from collections import Counter

import onnx_ir as ir

from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.graph.op_traits import PRODUCTS
from lpconvert.graph.schemas import float_slots
from lpconvert.graph.walk import name_of, nodes_of, op_name, op_names, opset_of
from lpconvert.plan import Plan, Reason
from lpconvert.precisions.half.rules.legality import target_refusal
from lpconvert.target import Target, all_targets

# bf16 reaches convolutions, pooling and recurrent ops here.
_WIDEST_OPSET = 22
# ONNX Runtime promises nothing for older models.
_OLDEST_SUPPORTED = 7


def wanted_opsets(model: ir.Model, half: HalfFormat, target: Target) -> list[int]:
    """Highest first. Only the work of matrix products and the like is worth a newer opset."""
    opset = opset_of(model)
    if "" not in model.opset_imports:
        return []
    wanted = [max(half.first_opset, _OLDEST_SUPPORTED)] if opset < half.first_opset else []
    floor = max([opset, *wanted])
    products = nodes_of(model, *PRODUCTS)
    if floor < _WIDEST_OPSET and any(
        _can_lower(node, _WIDEST_OPSET, half, target) and not _can_lower(node, floor, half, target)
        for node in products
    ):
        wanted.insert(0, _WIDEST_OPSET)
    return wanted


def target_note(model: ir.Model, plan: Plan, half: HalfFormat, target: Target) -> list[str]:
    """The products that the target has no kernel for, where other targets would lower them."""
    if target.half_ops != "kernels":
        return []
    ops = op_names(model)
    no_kernel = (Reason.SCHEMA, Reason.TARGET)
    refused = [x for x in nodes_of(model, *PRODUCTS) if plan[name_of(x)].reason in no_kernel]
    lowered = {}
    for other in (x for x in all_targets() if x.half_ops in ("built", "schema")):
        reach = other.highest_safe_opset(ops, opset_of(model), [half.first_opset, _WIDEST_OPSET])
        lowered[other.name] = [node for node in refused if _can_lower(node, reach, half, other)]
    if not (left := max(lowered.values(), key=len, default=[])):
        return []
    flags = [f"--target {name}" for name, nodes in lowered.items() if nodes == left]
    counts = ", ".join(f"{n} {op}" for op, n in sorted(Counter(map(op_name, left)).items()))
    stay, them = ("node stays", "it") if len(left) == 1 else ("nodes stay", "them")
    return [
        f"{counts} {stay} in fp32 because {target.title} cannot run {them} in "
        f"{half.precision} in this model. {' or '.join(flags)} would lower {them}."
    ]


def _can_lower(node: ir.Node, opset: int, half: HalfFormat, target: Target) -> bool:
    if node.domain:
        return False
    admitted = half.dtype in float_slots(node, {"": opset}).dtypes
    return admitted and not target_refusal(node, {"": opset}, half.precision, target)
