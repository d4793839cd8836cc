"""Read each node's precision from a model as it is written, whichever tool wrote it."""

from collections.abc import Iterator

import onnx_ir as ir

from lpconvert.graph.op_traits import CLAMPS, LINEAR, QUANTIZERS, SHAPE_READERS
from lpconvert.graph.walk import BYTE_TYPES, HALF_TYPES, all_nodes, input_at, name_of, producer_of
from lpconvert.plan import Plan, Precision, Reason
from lpconvert.results import NodeResult

_FLOATS = {
    ir.DataType.FLOAT: Precision.FP32,
    ir.DataType.FLOAT16: Precision.FP16,
    ir.DataType.BFLOAT16: Precision.BF16,
}
_STORAGE = {x: _FLOATS[x] for x in HALF_TYPES} | dict.fromkeys(BYTE_TYPES, Precision.INT8)
_INTEGER_PREFIXES = ("QLinear", "QOrdered", "DynamicQuantize", "MatMulInteger")
_INTEGER_OPS = {*QUANTIZERS, "ConvInteger", "QAttention", "QEmbedLayerNormalization", "QGemm"}
# Their other float inputs are settings, which no tool quantizes.
_ONE_DATA_INPUT = {"Clip", "Pad", "Resize", "Upsample"}
_WIDENING = {"Cast", "DequantizeLinear", "Mul", "Reshape", "Transpose"}
_LONGEST_WIDENING = 6

Precisions = dict[ir.Node, Precision]


def count_ops(model: ir.Model) -> dict[str, dict[str, int]]:
    """For each op type, how many of its nodes compute in each precision."""
    counts: dict[str, dict[str, int]] = {}
    for node, precision in precisions(model).items():
        counts.setdefault(node.op_type, {kind.value: 0 for kind in Precision})[precision] += 1
    return dict(sorted(counts.items()))


def describe_nodes(model: ir.Model, plan: Plan | None) -> list[NodeResult]:
    """Every node in graph order. The graph gives the precision, and the plan only the reason."""
    results = []
    for node, precision in precisions(model).items():
        reason, detail = _explain(node, precision, plan)
        storage = _storage(node, precision)
        results.append(
            NodeResult(
                name=name_of(node) or next((x.name for x in node.outputs if x.name), ""),
                op_type=node.op_type,
                precision=precision.value,
                reason=reason.value,
                detail=detail,
                storage=None if storage is None else storage.value,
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
        is_int8 = _is_int8(node, found)
        found[node] = Precision.INT8 if is_int8 else _FLOATS.get(dtype, Precision.OTHER)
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
        if node.op_type == "Cast" and attribute.name == "to":
            return [ir.DataType(attribute.as_int())]
        if attribute.name == "value" and attribute.type == ir.AttributeType.TENSOR:
            return [attribute.as_tensor().dtype]
        if node.op_type == "Constant" and attribute.name.startswith("value_float"):
            return [ir.DataType.FLOAT]
    return []


def _is_int8(node: ir.Node, found: Precisions) -> bool:
    op, data = node.op_type, input_at(node, 0)
    if op in _INTEGER_OPS or op.startswith(_INTEGER_PREFIXES):
        return True
    if data is None:
        return False
    source = data.producer()
    follows_int8 = source is not None and found.get(source) is Precision.INT8
    if data.dtype in BYTE_TYPES:
        is_lookup = op == "Gather" and _is_stored(data)
        return is_lookup or (follows_int8 and all(x.dtype in BYTE_TYPES for x in node.outputs))
    if op in (*LINEAR, "LSTM"):
        return _is_dequantized(data) and _is_dequantized(input_at(node, 1))
    # A quantizer's own clamp does a Relu's work, so that counts with the op before it.
    if op in CLAMPS and follows_int8 and _ends_in_quantizer(node.outputs[0]):
        return True
    operands = [data] if op in _ONE_DATA_INPUT else [x for x in node.inputs if _may_be_float(x)]
    results = [x for x in node.outputs if _may_be_float(x)]
    return (
        bool(operands and results)
        and all(_comes_from(x, "DequantizeLinear") for x in operands)
        and all(_ends_in_quantizer(x) for x in results)
    )


def _may_be_float(value: ir.Value | None) -> bool:
    return value is not None and bool(value.name) and (not value.dtype or value.dtype in _FLOATS)


def _comes_from(value: ir.Value | None, op_type: str) -> bool:
    """In any domain, since other tools write Q and DQ in their own."""
    producer = None if value is None else value.producer()
    return producer is not None and producer.op_type == op_type


def _is_dequantized(value: ir.Value | None) -> bool:
    """From DequantizeLinear, perhaps through a move, which runtimes push out of the way."""
    move = producer_of(value, "Reshape", "Transpose")
    return _comes_from(move.inputs[0] if move else value, "DequantizeLinear")


def _ends_in_quantizer(value: ir.Value, through_clamp: bool = True) -> bool:
    readers = value.consumers()
    others = [x for x in readers if x.op_type != "QuantizeLinear"]
    if not readers or value.is_graph_output() or (others and not through_clamp):
        return False
    return all(x.op_type in CLAMPS and _ends_in_quantizer(x.outputs[0], False) for x in others)


def _is_stored(value: ir.Value) -> bool:
    return value.is_initializer() or _comes_from(value, "Constant")


def _stored_source(value: ir.Value | None, depth: int = _LONGEST_WIDENING) -> ir.Value | None:
    """The constant that a value is, or that it is widened from."""
    if value is None or _is_stored(value):
        return value
    node = value.producer()
    if node is None or depth == 0 or node.op_type not in _WIDENING:
        return None
    sources = [_stored_source(x, depth - 1) for x in node.inputs if x is not None]
    if None in sources:
        return None
    scaled = (x for x in sources if node.op_type == "Mul" and x and x.dtype in BYTE_TYPES)
    return next(scaled, sources[0])


def _storage(node: ir.Node, precision: Precision) -> Precision | None:
    if precision not in _FLOATS.values():
        return None
    sources = [_stored_source(x) for x in node.inputs if x is not None]
    if None not in sources:
        return None  # the node is itself a step of the widening
    widened = [x.dtype for x in sources if x is not None and x not in node.inputs]
    stored = [_STORAGE[dtype] for dtype in widened if dtype in _STORAGE]
    if Precision.INT8 in stored:
        return Precision.INT8
    return stored[0] if stored and precision is Precision.FP32 else None


def _explain(node: ir.Node, precision: Precision, plan: Plan | None) -> tuple[Reason, str]:
    if plan is None:
        if precision is Precision.OTHER:
            return Reason.NOT_FLOAT, "It computes in none of fp32, fp16, bf16 and int8."
        return Reason.UNCHANGED, "As found in the model."
    if (decision := plan.decisions.get(name_of(node))) is None:
        return Reason.ADAPTER, "Added to carry a value from one representation to another."
    return decision.reason, decision.detail
