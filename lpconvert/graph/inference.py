"""Type and shape inference, and validation, that never copy the weights."""

from collections.abc import Container

import onnx
import onnx_ir as ir

from lpconvert.errors import ModelError
from lpconvert.graph.checker import CHECKER_ERRORS, Complaint, complaints
from lpconvert.graph.serde import declared_values, proto_graphs, to_skeleton
from lpconvert.graph.type_rules import propagate_types
from lpconvert.graph.walk import all_values, name_of

# Each round gets past one more Reshape whose shape is computed from an earlier one's result.
_MAX_RANK_ROUNDS = 16
_INVENTED = "unk__"
_RUNTIME_RMS_NORM = Complaint(
    "SimplifiedLayerNormalization", "No Op registered for SimplifiedLayerNormalization", ""
)


def infer_types(model: ir.Model) -> None:
    """Fill in types and shapes. If the declared shapes contradict the graph, infer them afresh."""
    _infer_with_onnx(model)
    # What lies past an op that onnx does not know may need onnx again, as a sequence does.
    while propagate_types(model) and any(x.type is None for x in all_values(model.graph)):
        _infer_with_onnx(model)


def _infer_with_onnx(model: ir.Model) -> None:
    proto = to_skeleton(model).proto
    try:
        inferred, trusted = onnx.shape_inference.infer_shapes(proto, strict_mode=True), True
    except CHECKER_ERRORS:
        forget_shapes(proto)
        inferred, trusted = onnx.shape_inference.infer_shapes(proto), False
    found, unknown = declared_values(inferred), ir.Value()
    for value in all_values(model.graph):
        if value.is_initializer():
            continue
        result = found.get(name_of(value), unknown)
        value.type = result.type or value.type
        shape = _without_invented_names(result.shape)
        is_interface = value.graph is model.graph and value.is_graph_output()
        if is_interface:
            value.shape = _reconciled(value.shape, shape)
        elif shape is not None or not trusted:
            value.shape = shape


def check_valid(model: ir.Model, tolerated: Container[Complaint] = ()) -> None:
    """Run onnx's full checker, which objects to the one runtime op in the standard domain."""
    for complaint in complaints(model):
        if complaint not in tolerated and complaint != _RUNTIME_RMS_NORM:
            raise ModelError(complaint.text)


def with_reshape_ranks(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Infer shapes. Before opset 14, onnx misses that a shape's length is a Reshape's rank."""
    for _ in range(_MAX_RANK_ROUNDS):
        proto = onnx.shape_inference.infer_shapes(proto)
        graphs = list(proto_graphs(proto.graph))
        types = {x.name: x.type.tensor_type for g in graphs for x in (*g.input, *g.value_info)}
        has_learnt = False
        for node in (x for graph in graphs for x in graph.node if x.op_type == "Reshape"):
            shape, result = types.get(node.input[-1]), types.get(node.output[0])
            if shape is None or result is None or result.HasField("shape") or not shape.shape.dim:
                continue
            for _ in range(shape.shape.dim[0].dim_value):
                result.shape.dim.add()
                has_learnt = True
        if not has_learnt:
            break
    return proto


def drop_inferable_types(proto: onnx.ModelProto) -> None:
    """Leave out the main graph's value_info wherever inference gives all of it again."""
    declared = list(proto.graph.value_info)
    del proto.graph.value_info[:]
    try:
        inferred = list(onnx.shape_inference.infer_shapes(proto).graph.value_info)
    except CHECKER_ERRORS:
        inferred = []
    for size in (x for info in inferred for x in info.type.tensor_type.shape.dim):
        if size.dim_param.startswith(_INVENTED):
            size.ClearField("dim_param")
    found = {info.name: info for info in inferred}
    proto.graph.value_info.extend(info for info in declared if info != found.get(info.name))


def forget_shapes(proto: onnx.ModelProto) -> None:
    """Drop every declared shape but those of the model's inputs and of a Loop's counter and flag.

    Inference does not restore those two, and ONNX Runtime cannot run a Loop without them.
    """
    for graph in proto_graphs(proto.graph):
        inner_inputs = [
            info
            for node in graph.node
            for attribute in node.attribute
            for info in attribute.g.input[2 if node.op_type == "Loop" else 0 :]
        ]
        for info in (*inner_inputs, *graph.value_info, *graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")


def _without_invented_names(shape: ir.Shape | None) -> ir.Shape | None:
    """Inference numbers unknown sizes from zero each time, so kept names would collide."""
    if shape is None:
        return None
    return ir.Shape([None if str(size).startswith(_INVENTED) else size for size in shape])


def _reconciled(declared: ir.Shape | None, inferred: ir.Shape | None) -> ir.Shape | None:
    """The declared shape of an output, corrected only where it is wrong."""
    if inferred is None:
        return declared
    if declared is None or len(declared) != len(inferred):
        return inferred
    sizes = zip(declared, inferred, strict=True)
    return ir.Shape([b if isinstance(a, int) and isinstance(b, int) else a for a, b in sizes])
