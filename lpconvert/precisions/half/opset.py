"""The opsets that would let a model be lowered further, and what stands in their way."""

from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.graph.op_traits import PRODUCTS
from lpconvert.graph.schemas import float_slots
from lpconvert.graph.walk import all_nodes, is_op, op_name, opset_of
from lpconvert.plan import Plan, Reason
from lpconvert.target import Target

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
    products = (node for node in all_nodes(model.graph) if is_op(node, *PRODUCTS))
    if floor < _WIDEST_OPSET and any(
        _can_lower(node, _WIDEST_OPSET, half, target) and not _can_lower(node, floor, half, target)
        for node in products
    ):
        wanted.insert(0, _WIDEST_OPSET)
    return wanted


def target_note(model: ir.Model, plan: Plan, half: HalfFormat, target: Target) -> list[str]:
    """The products that the target leaves in fp32, where another target would lower them."""
    generic = Target("generic")
    ops = {op_name(node) for node in all_nodes(model.graph)}
    reach = generic.highest_safe_opset(ops, opset_of(model), [half.first_opset, _WIDEST_OPSET])
    left = Counter(
        op_name(node)
        for node in all_nodes(model.graph)
        if is_op(node, *PRODUCTS)
        and plan[node.name or ""].reason in (Reason.SCHEMA, Reason.TARGET)
        and _can_lower(node, reach, half, generic)
    )
    if target.name != "cuda" or not left:
        return []
    return [
        f"{_listed(left)} stay in fp32 because ONNX Runtime's CUDA provider cannot run them in "
        f"{half.precision} in this model. --target tensorrt or --target generic would lower them."
    ]


def _can_lower(node: ir.Node, opset: int, half: HalfFormat, target: Target) -> bool:
    if node.domain:
        return False
    admitted = half.dtype in float_slots(node, {"": opset}).dtypes
    return admitted and target.runs(op_name(node), opset, half.precision)


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in sorted(counts.items())) + " nodes"
