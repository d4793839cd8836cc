"""Upgrade a model's nodes along with its opset number, without changing its results."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from lpconvert.errors import ModelError, brief, raise_if_out_of_memory
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor
from lpconvert.graph.inference import forget_shapes, with_reshape_ranks
from lpconvert.graph.op_traits import ONE_AXIS_OPSET
from lpconvert.graph.serde import Skeleton, to_skeleton
from lpconvert.graph.walk import all_nodes, is_op, nodes_of, opset_of
from lpconvert.passes.opset_changes import (
    AFTER_CONVERTING,
    BEFORE_CONVERTING,
    FLATTENING_OPS,
    Change,
)
from lpconvert.passes.prepare import prepare

_FAILURES = (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError)
_UNBATCHED_SCAN_OPSET = 9
# These mean the same at every opset, but ONNX Runtime runs them where onnx does not know them, or
# in shapes that it refuses. They pass the converter in a domain that it leaves alone.
_UNCHANGING_OPS = ("LayerNormalization", "SimplifiedLayerNormalization", "STFT", "ThresholdedRelu")
_UNCONVERTED = "lpconvert.unconverted"


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """A prepared copy of a prepared model at `opset`, or the model itself if it is that new."""
    if opset_of(model) >= opset:
        return model
    try:
        raised = _converted(model, opset)
    except (ModelError, *_FAILURES) as error:
        raise_if_out_of_memory(error)
        raise ModelError(f"cannot raise the opset to {opset}: {brief(error)}") from error
    _copy_descriptions(model, raised)
    prepare(raised)
    return raised


def _converted(model: ir.Model, opset: int) -> ir.Model:
    old, source = opset_of(model), model.clone()
    if old < _UNBATCHED_SCAN_OPSET and nodes_of(model, "Scan"):
        raise ModelError("Scan has a batch axis only in opset 8.")
    _make_changes(source, BEFORE_CONVERTING, old, opset)
    for node in nodes_of(source, *_UNCHANGING_OPS):
        node.domain, source.opset_imports[_UNCONVERTED] = _UNCONVERTED, 1
    standard = {node.op_type for node in all_nodes(source.graph) if not node.domain}
    if unknown := sorted(op for op in standard if not onnx.defs.has(op, old)):
        raise ModelError(f"the ONNX standard has no {' or '.join(unknown)} at opset {old}.")
    # The converter spells out the flattening of older opsets with three more nodes, unless it knows
    # that `axis` is the last one.
    needs_ranks = old < ONE_AXIS_OPSET <= opset and bool(nodes_of(model, *FLATTENING_OPS))
    skeleton = to_skeleton(source)
    proto = _convert(skeleton.proto, opset, needs_ranks)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto.ir_version = max(proto.ir_version, needed)
    raised = Skeleton(proto, skeleton.weights).to_model()
    raised.opset_imports.pop(_UNCONVERTED, None)
    for node in all_nodes(raised.graph):
        node.domain = "" if node.domain == _UNCONVERTED else node.domain
    _make_changes(raised, AFTER_CONVERTING, old, opset)
    return raised


def _make_changes(model: ir.Model, changes: Iterable[Change], old: int, new: int) -> None:
    editor, due = Editor(model), [x for x in changes if x.since <= old < x.opset <= new]
    for node in list(all_nodes(model.graph)):
        for change in due:
            if is_op(node, *change.ops):
                change.rewrite(Builder(editor, node), node)


def _convert(proto: onnx.ModelProto, opset: int, needs_ranks: bool) -> onnx.ModelProto:
    def attempt() -> onnx.ModelProto:
        source = with_reshape_ranks(proto) if needs_ranks else proto
        return onnx.version_converter.convert_version(source, opset)

    try:
        return attempt()
    except _FAILURES:
        forget_shapes(proto)  # a newer opset infers more, and may expose a wrong declared shape
        return attempt()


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
