"""Upgrade a model's nodes along with its opset number."""

import onnx
import onnx_ir as ir

from lpconvert.errors import ModelError, brief
from lpconvert.graph.serde import Skeleton, to_skeleton
from lpconvert.graph.walk import all_nodes, opset_of
from lpconvert.passes.prepare import prepare


def raise_opset(model: ir.Model, opset: int) -> ir.Model:
    """A prepared copy of a prepared model at `opset`, or the model itself if it is that new."""
    if opset_of(model) >= opset:
        return model
    skeleton = to_skeleton(model)
    try:
        proto = onnx.version_converter.convert_version(skeleton.proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelError(f"cannot raise the opset to {opset}: {brief(error)}") from error
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    proto.ir_version = max(proto.ir_version, needed)
    raised = Skeleton(proto, skeleton.weights).to_model()
    _copy_metadata(model, raised)
    prepare(raised)
    return raised


def _copy_metadata(source: ir.Model, raised: ir.Model) -> None:
    """onnx's converter drops the metadata of graphs and nodes."""
    raised.graph.metadata_props.update(source.graph.metadata_props)
    metadata = {node.name: node.metadata_props for node in all_nodes(source.graph)}
    for node in all_nodes(raised.graph):
        node.metadata_props.update(metadata.get(node.name, {}))
