"""Round the operands of fp32 products to TF32, as NVIDIA's GPUs since Ampere do by default.

TF32 has fp32's range and fp16's 11 significant bits. Sums and results stay in fp32.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.output_length import length_values
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.op_traits import ATTENTIONS, CLIP_INPUTS_OPSET, PRODUCTS, RECURRENT
from lpconvert.graph.walk import (
    HALF_TYPES,
    is_fp32,
    is_op,
    is_tensor_of,
    nodes_of,
    opset_of,
    producer_of,
    stored_tensor,
)
from lpconvert.model_io import ConvertedTensor

_DROPPED_BITS = 13
# Beyond this the splitting below would overflow, so larger values pass as they are.
_LIMIT = 1e34
_BROADCASTS = 7


def tf32_operands(model: ir.Model) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    """The nodes, slots and values that TF32 would change.

    Layers that decide a length are left out: a GPU gives the original the very same length.
    """
    products = nodes_of(model, *PRODUCTS, *ATTENTIONS)
    products = [node for node in products if any(map(is_fp32, node.inputs))]
    if opset_of(model) < _BROADCASTS or not products:
        return
    lengths = length_values(GraphAnalysis(model))
    for node in (x for x in products if not any(value in lengths for value in x.outputs)):
        has_three = is_op(node, *RECURRENT, *ATTENTIONS, "Einsum")
        has_three &= not is_op(node, "com.microsoft.Attention")  # whose third input is a bias
        for slot, value in enumerate(node.inputs[: 3 if has_three else 2]):
            cast = producer_of(value, "Cast")
            was_half = cast is not None and is_tensor_of(cast.inputs[0], *HALF_TYPES)
            if value is not None and is_fp32(value) and not was_half:
                yield node, slot, value


def emulate_tf32(model: ir.Model) -> None:
    editor, readers = Editor(model), defaultdict(list)
    for node, slot, value in tf32_operands(model):
        readers[value].append((node, slot))
    for value, uses in readers.items():
        if (tensor := stored_tensor(value)) is not None:
            data = ConvertedTensor(tensor, ir.DataType.FLOAT, round_to_tf32)
            rounded = editor.constant(f"{value.name}/tf32", data, value.graph)
        else:
            rounded = _rounded(value, editor)
        for node, slot in uses:
            node.replace_input_with(slot, rounded)
    remove_unused(model)


def round_to_tf32(array: np.ndarray) -> np.ndarray:
    scaled = np.clip(array, -_LIMIT, _LIMIT) * np.float32(2**_DROPPED_BITS + 1)
    return np.asarray(scaled - (scaled - array), np.float32)


def _rounded(value: ir.Value, editor: Editor) -> ir.Value:
    """`round_to_tf32` as nodes. It is Veltkamp's splitting, which needs no op on bits."""
    hint = f"{value.name}/tf32"

    def number(x: float) -> ir.Value:
        return editor.constant(hint, np.float32(x), value.graph)

    if opset_of(editor.model) < CLIP_INPUTS_OPSET:
        bounded = editor.after(value, "Clip", [], hint, min=-_LIMIT, max=_LIMIT)
    else:
        bounded = editor.after(value, "Clip", [number(-_LIMIT), number(_LIMIT)], hint)
    scaled = editor.after(bounded, "Mul", [number(2**_DROPPED_BITS + 1)], hint)
    excess = editor.after(scaled, "Sub", [value], hint)
    result = editor.node("Sub", [scaled, excess], hint, [ir.DataType.FLOAT])
    producer = excess.producer()
    assert producer is not None
    producer.append(result)
    return result.outputs[0]
