"""Upgrade a model's nodes along with its opset number, without changing its results."""

import onnx
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.errors import ModelError, brief
from lpconvert.graph.inference import forget_shapes, with_reshape_ranks
from lpconvert.graph.serde import Skeleton, to_skeleton
from lpconvert.graph.walk import all_nodes, input_at, is_op, nodes_of, opset_of
from lpconvert.passes.prepare import prepare

_FAILURES = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)
# Until this opset these ops flatten all axes from `axis` on. The converter spells that out with
# three more nodes, unless it knows that `axis` is the last one.
_ONE_AXIS_OPSET = 13
_FLATTENING_OPS = ("Hardmax", "LogSoftmax", "Softmax")
_FIRST_RESIZE_OPSET = 10
_UNBATCHED_SCAN_OPSET = 9


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """A prepared copy of a prepared model at `opset`, or the model itself if it is that new."""
    if opset_of(model) >= opset:
        return model
    cannot = f"cannot raise the opset to {opset}"
    if opset_of(model) < _UNBATCHED_SCAN_OPSET and nodes_of(model, "Scan"):
        raise ModelError(f"{cannot}: Scan has a batch axis only in opset 8.")
    skeleton, flattens = to_skeleton(model), bool(nodes_of(model, *_FLATTENING_OPS))
    needs_ranks = flattens and opset_of(model) < _ONE_AXIS_OPSET <= opset
    try:
        proto = _convert(skeleton.proto, opset, needs_ranks)
    except _FAILURES as error:
        raise ModelError(f"{cannot}: {brief(error)}") from error
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto.ir_version = max(proto.ir_version, needed)
    raised = Skeleton(proto, skeleton.weights).to_model()
    _copy_descriptions(model, raised)
    if opset_of(model) == _FIRST_RESIZE_OPSET:
        _keep_resize_rounding(raised)
    prepare(raised)
    return raised


def _convert(proto: onnx.ModelProto, opset: int, needs_ranks: bool) -> onnx.ModelProto:
    def attempt() -> onnx.ModelProto:
        source = with_reshape_ranks(proto) if needs_ranks else proto
        return onnx.version_converter.convert_version(source, opset)

    try:
        return attempt()
    except _FAILURES:
        forget_shapes(proto)  # a newer opset infers more, and may expose a wrong declared shape
        return attempt()


def _keep_resize_rounding(raised: ir.Model) -> None:
    """At opset 10, ONNX Runtime picks the nearest pixel by rounding up wherever an axis shrinks."""
    for node in all_nodes(raised.graph):
        if not is_op(node, "Resize") or node.attributes.get_string("mode", "nearest") != "nearest":
            continue
        scales = constant_array(input_at(node, 2))
        if scales is None or (scales >= 1).all():
            continue
        if (scales > 1).any():
            raise ModelError(
                f"cannot raise the opset: Resize '{node.name}' both shrinks and enlarges, "
                "which no later opset rounds in the same way."
            )
        node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil")


def _copy_descriptions(source: ir.Model, raised: ir.Model) -> None:
    """onnx's converter drops the metadata of graphs and nodes, and rewrites declared shapes."""
    raised.graph.metadata_props.update(source.graph.metadata_props)
    metadata = {node.name: node.metadata_props for node in all_nodes(source.graph)}
    for node in all_nodes(raised.graph):
        node.metadata_props.update(metadata.get(node.name, {}))
    for side in ("inputs", "outputs"):
        for old, new in zip(getattr(source.graph, side), getattr(raised.graph, side), strict=True):
            new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
