"""Take a model that was published in fp16, bf16 or float64 to fp32, and give it its types back."""

import functools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.masks import may_hold_fp16_mask
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor, remove_node
from lpconvert.graph.op_traits import BLOCK_PRODUCT, CLIP_INPUTS_OPSET, QUANTIZERS
from lpconvert.graph.walk import (
    all_graphs,
    all_values,
    is_fp32,
    is_op,
    name_of,
    nodes_of,
    opset_of,
    required_input,
)
from lpconvert.model_io import ConvertedTensor, read_chunks
from lpconvert.passes.retype import retype_attributes, retype_value
from lpconvert.runtime import cast_array

_FLOAT, _FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
# Below this, a Cast node takes much of what narrow storage saves.
_MIN_NARROWED_BYTES = 1024
# Rounding to fp16 leaves at most 2^-22 of a tensor's power as noise, unless it is out of range.
_FP16_NOISE = 2.0**-22
# Runtimes fuse quantizers only where their scales are stored as they are read. The CPU's fast
# MatMulNBits gives zeros if its scales are computed, as they are when nothing folds their Cast.
_SCALE_READERS = (*QUANTIZERS, BLOCK_PRODUCT)


def to_fp32(
    model: ir.Model, dtypes: Collection[ir.DataType], spared: Collection[ir.Node] = ()
) -> None:
    """Make every value of these types fp32, the inputs and outputs too. Weights stay on disk.

    What the `spared` nodes read and give keeps its type, and is cast for other readers.
    """
    kept = {x for node in spared for x in (*node.inputs, *node.outputs)}
    for value in all_values(model.graph):
        if value not in kept:
            retype_value(value, dtypes)
    for node in (node for graph in all_graphs(model.graph) for node in graph if node not in spared):
        retype_attributes(node, dtypes)
    if spared:
        editor = Editor(model)
        for value in [x for x in all_values(model.graph) if x in kept and x.dtype in dtypes]:
            _cast_for_readers(value, editor, spared)


def remove_idle_casts(model: ir.Model) -> None:
    """Those from fp32 to fp32 would stand between the nodes of a pattern."""
    for node in nodes_of(model, "Cast"):
        source, result = required_input(node, 0), node.outputs[0]
        if is_fp32(source) and is_fp32(result) and not result.is_graph_output():
            result.replace_all_uses_with(source)
            remove_node(node)


def restore_interface(model: ir.Model, published: ir.Model) -> None:
    """Cast each input and output that is still fp32 from or to its published type."""
    editor, graph = Editor(model), model.graph
    types = {x.name: x.dtype for x in (*published.graph.inputs, *published.graph.outputs)}
    masked = {x.name for x in published.graph.outputs if x.dtype == _FP16 and may_hold_fp16_mask(x)}
    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        dtype = types.get(value.name)
        if not is_fp32(value) or dtype is None or dtype == _FLOAT:
            continue
        if value.is_graph_input():
            _widen_for_readers(value, dtype, editor)
        else:
            result = editor.after(value, "Cast", [], f"{value.name}/cast", dtype, to=int(dtype))
            if value.name in masked and opset_of(model) >= CLIP_INPUTS_OPSET:
                _undo_rounding_past_fp16(result.producer(), editor)
            result.shape, result.doc_string = value.shape, value.doc_string
            result.metadata_props.update(value.metadata_props)
            for slot in (slot for slot, x in enumerate(graph.outputs) if x is value):
                graph.outputs[slot] = result
            name, value.name = name_of(value), editor.fresh_name(f"{value.name}/fp32")
            result.name = name


def _undo_rounding_past_fp16(cast: ir.Node | None, editor: Editor) -> None:
    """bf16 rounds a mask of -65504 to -65536, which is infinite in fp16. True overflows remain."""
    assert cast is not None
    build, value, limit = Builder(editor, cast), required_input(cast, 0), np.finfo(np.float16).max
    low, high, near = (build.floats("limit", np.array(x * float(limit))) for x in (-1, 1, 1.005))
    sizes, hint = build.op("Abs", value), f"{cast.name}/Less"
    is_near = editor.before(cast, "Less", [sizes, near], hint, ir.DataType.BOOL)
    choices = [is_near, build.op("Clip", value, low, high), value]
    cast.replace_input_with(0, editor.before(cast, "Where", choices, f"{cast.name}/Where"))


def store_narrow(model: ir.Model, dtype: ir.DataType) -> None:
    """Store in 16 bits again the fp32 weights of a model that was published in `dtype`."""
    editor = Editor(model)
    for value in [x for graph in all_graphs(model.graph) for x in graph.initializers.values()]:
        tensor = value.const_value
        if tensor is None or not is_fp32(value) or tensor.nbytes < _MIN_NARROWED_BYTES:
            continue
        if value.is_graph_output() or any(is_op(x, *_SCALE_READERS) for x in value.consumers()):
            continue
        if (narrow := _storage_for(tensor, dtype)) is not None:
            convert = functools.partial(cast_array, dtype=narrow)
            value.const_value = ConvertedTensor(tensor, narrow, convert)
            _widen_for_readers(value, narrow, editor)


def _storage_for(tensor: ir.TensorProtocol, published: ir.DataType) -> ir.DataType | None:
    """A matrix that was rescaled is rounded again. A vector may hold scales, and is not."""
    if _rounding_noise(tensor, published) == 0:
        return published
    is_matrix = sum(size > 1 for size in tensor.shape.numpy()) > 1
    return _FP16 if is_matrix and _rounding_noise(tensor, _FP16) <= _FP16_NOISE else None


def _rounding_noise(tensor: ir.TensorProtocol, dtype: ir.DataType) -> float:
    """As a share of the tensor's power."""
    signal = noise = 0.0
    for chunk in read_chunks(tensor):
        finite = chunk[np.isfinite(chunk)]
        rounded = cast_array(cast_array(finite, dtype), _FLOAT)
        signal += np.square(finite, dtype=np.float64).sum()
        noise += np.square(finite - rounded, dtype=np.float64).sum()
    return noise and noise / signal


def _widen_for_readers(value: ir.Value, dtype: ir.DataType, editor: Editor) -> None:
    value.type = ir.TensorType(dtype)
    _cast_for_readers(value, editor)


def _cast_for_readers(value: ir.Value, editor: Editor, spared: Collection[ir.Node] = ()) -> None:
    if uses := [use for use in value.uses() if use.node not in spared]:
        wide = editor.after(value, "Cast", [], f"{value.name}/fp32", to=int(_FLOAT))
        wide.shape = value.shape
        for node, slot in uses:
            node.replace_input_with(slot, wide)
