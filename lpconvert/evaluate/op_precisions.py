"""Read each node's precision from a model as it is written, whichever tool wrote it."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from lpconvert.evaluate.quantized_ops import (
    QUANTIZED_TYPES,
    block_size_of,
    dequantizes_bias,
    is_stored,
    quantized_precision,
)
from lpconvert.graph.op_traits import SHAPE_READERS
from lpconvert.graph.walk import HALF_TYPES, all_nodes, input_at, label_of, name_of
from lpconvert.plan import ALWAYS_COUNTED, Plan, Precision, Reason, narrowest
from lpconvert.results import NodeResult

_FLOATS = {
    ir.DataType.FLOAT: Precision.FP32,
    ir.DataType.FLOAT16: Precision.FP16,
    ir.DataType.BFLOAT16: Precision.BF16,
}
_STORAGE = {x: _FLOATS[x] for x in HALF_TYPES} | QUANTIZED_TYPES
_WIDENING = {"Cast", "DequantizeLinear", "Mul", "Reshape", "Transpose"}
_LONGEST_WIDENING = 6
_TYPE_ATTRIBUTES = {("Cast", "to"), ("QuantizeLinear", "output_dtype")}

Precisions = dict[ir.Node, Precision]


def count_ops(nodes: Sequence[NodeResult]) -> dict[str, dict[str, int]]:
    """For each op type, how many of its nodes compute in each precision."""
    used = {*ALWAYS_COUNTED, *(node.precision for node in nodes)}
    counts: dict[str, dict[str, int]] = {}
    for node in nodes:
        row = counts.setdefault(node.op_type, {x.value: 0 for x in Precision if x in used})
        row[node.precision] += 1
    return dict(sorted(counts.items()))


def describe_nodes(model: ir.Model, plan: Plan | None) -> list[NodeResult]:
    """Every node in graph order. The graph gives the precision, and the plan only the reason."""
    results = []
    for node, precision in precisions(model).items():
        reason, detail = _explain(node, precision, plan)
        storage = _storage(node, precision)
        block_size = block_size_of(node) if storage or precision.is_quantized else None
        results.append(
            NodeResult(
                name=label_of(node),
                op_type=node.op_type,
                precision=precision.value,
                reason=reason.value,
                detail=detail,
                storage=None if storage is None else storage.value,
                scales=None if block_size is None else {"block_size": block_size},
            )
        )
    return results


def precisions(model: ir.Model) -> Precisions:
    """The precision of every node, in graph order, with each local function's body once."""
    found: Precisions = {}
    # Inference types nothing inside a function or after an unknown op, so types are carried along.
    carried: dict[ir.Value, ir.DataType] = {}
    for node in _written_nodes(model, carried):
        dtype = _working_type(node, carried)
        result = next(iter(_declared_type(node)), dtype)
        carried.update((x, result) for x in node.outputs if x.type is None)
        quantized = quantized_precision(node, found, lambda x: _dtype(x, carried))
        found[node] = quantized or _FLOATS.get(dtype, Precision.OTHER)
    for bias in filter(dequantizes_bias, found):  # it counts with the layer that adds it
        layers = (found.get(x, Precision.OTHER) for x in bias.outputs[0].consumers())
        found[bias] = next((x for x in layers if x.is_quantized), found[bias])
    return found


def _written_nodes(model: ir.Model, carried: dict[ir.Value, ir.DataType]) -> Iterator[ir.Node]:
    unseen = dict(model.functions)
    graphs = [model.graph]
    while graphs or unseen:
        for node in all_nodes(graphs.pop(0) if graphs else unseen.popitem()[1].graph):
            yield node
            if (function := unseen.pop(node.op_identifier(), None)) is not None:
                graphs.append(function.graph)
                for formal, actual in zip(function.inputs, node.inputs, strict=False):
                    if (dtype := _dtype(actual, carried)) is not None:
                        carried[formal] = dtype


def _dtype(value: ir.Value | None, carried: dict[ir.Value, ir.DataType]) -> ir.DataType | None:
    return None if value is None else value.dtype or carried.get(value)


def _working_type(node: ir.Node, carried: dict[ir.Value, ir.DataType]) -> ir.DataType:
    """The float type that a node produces, else the one that it reads, else any type of its."""
    produced = [x.dtype for x in node.outputs if x.dtype] or _declared_type(node)
    # Beside an integer result, only the first input is data: Resize's scales are always floats.
    read = [_dtype(x, carried) for x in (node.inputs[:1] if produced else node.inputs)]
    known = [dtype for dtype in (*produced, *read) if dtype]
    return next((x for x in known if x in _FLOATS), known[0] if known else ir.DataType.UNDEFINED)


def _declared_type(node: ir.Node) -> list[ir.DataType]:
    if node.op_type in SHAPE_READERS:
        return [ir.DataType.INT64]
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if (node.op_type, attribute.name) in _TYPE_ATTRIBUTES and attribute.as_int():
            return [ir.DataType(attribute.as_int())]
        if attribute.name == "value" and attribute.type == ir.AttributeType.TENSOR:
            return [attribute.as_tensor().dtype]
        if node.op_type == "Constant" and attribute.name.startswith("value_float"):
            return [ir.DataType.FLOAT]
    if node.op_type == "QuantizeLinear":
        zero_point = input_at(node, 2)
        return [(zero_point and zero_point.dtype) or ir.DataType.UINT8]
    return []


def _stored_source(value: ir.Value | None, depth: int = _LONGEST_WIDENING) -> ir.Value | None:
    """The constant that a value is, or that it is widened from."""
    if value is None or is_stored(value):
        return value
    node = value.producer()
    if node is None or depth == 0 or node.op_type not in _WIDENING:
        return None
    sources = [_stored_source(x, depth - 1) for x in node.inputs if x is not None]
    if None in sources:
        return None
    scaled = (x for x in sources if node.op_type == "Mul" and x and x.dtype in QUANTIZED_TYPES)
    return next(scaled, sources[0])


def _storage(node: ir.Node, precision: Precision) -> Precision | None:
    if precision is Precision.OTHER:
        return None
    sources = [_stored_source(x) for x in node.inputs if x is not None]
    if None not in sources:
        return None  # the node is itself a step of the widening
    widened = [x.dtype for x in sources if x is not None and x not in node.inputs]
    stored = [_STORAGE[dtype] for dtype in widened if dtype in _STORAGE]
    lowest = narrowest([precision, *stored])
    is_narrower = lowest.is_quantized or precision is Precision.FP32
    return lowest if lowest is not precision and is_narrower else None


def _explain(node: ir.Node, precision: Precision, plan: Plan | None) -> tuple[Reason, str]:
    if plan is None:
        if precision is Precision.OTHER:
            return Reason.NOT_FLOAT, "It computes on plain integers, booleans, text or float64."
        return Reason.UNCHANGED, "As found in the model."
    if (decision := plan.decisions.get(name_of(node))) is None:
        return Reason.ADAPTER, "Added to carry a value from one representation to another."
    return decision.reason, decision.detail
