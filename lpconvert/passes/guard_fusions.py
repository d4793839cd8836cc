"""Keep those of ONNX Runtime's rewrites from matching that would break a model as it loads.

The value at fault passes a Reshape to its own shape, which copies nothing. A norm that is all of
one type after the Reshape is still fused.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.norm_fusion import mixed_norms
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import (
    input_at,
    is_op,
    is_tensor_of,
    nodes_of,
    producer_of,
    rank_of,
    required_input,
)


def guard_fusions(model: ir.Model) -> None:
    """Those of norms and products in a 16-bit model."""
    casts = (cast for norm in mixed_norms(model) for cast in norm.casts)
    if nodes := dict.fromkeys([*casts, *_batch_transposes(model)]):
        editor = Editor(model)
        for node in nodes:
            value = node.outputs[0]
            _reshape_for(value, list(value.uses()), f"{node.name}/guard", editor)


def guard_chosen_axes(model: ir.Model, editor: Editor) -> None:
    """An integer Conv's change of layout is moved past these ops, with no regard for `axes`."""
    for node in nodes_of(model, "CenterCropPad", "Pad", "Resize"):
        if "axes" in node.attributes or (is_op(node, "Pad") and input_at(node, 3) is not None):
            _reshape_for(required_input(node, 0), [(node, 0)], f"{node.name}/guard", editor)


def _batch_transposes(model: ir.Model) -> Iterator[ir.Node]:
    """Those that move the first axis inwards, ahead of a Cast and a MatMul of two ranks.

    ONNX Runtime swaps the Transpose with the Cast, then gives up the fusion and crashes on the
    half-made node. On the CPU it adds such a Cast itself, ahead of an fp16 MatMul.
    """
    for product in nodes_of(model, "MatMul"):
        left, right = map(rank_of, product.inputs)
        for operand in product.inputs if left is None or left != right else ():
            cast = producer_of(operand, "Cast")
            transpose = producer_of(cast.inputs[0] if cast else operand, "Transpose")
            if transpose is not None and (cast or is_tensor_of(operand, ir.DataType.FLOAT16)):
                order = list(transpose.attributes.get_ints("perm", ()))
                if len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)):
                    yield transpose


def _reshape_for(
    value: ir.Value, uses: Sequence[tuple[ir.Node, int]], hint: str, editor: Editor
) -> None:
    if (node := value.producer()) is None:
        return
    if (rank := rank_of(value)) is not None:  # a size of 0 means "as it is"
        shape = editor.constant(f"{hint}/shape", np.zeros(rank, np.int64), node.graph)
    else:
        shape = editor.after(value, "Shape", [], f"{hint}/shape", ir.DataType.INT64)
    reshape = editor.node("Reshape", [value, shape], hint, [value.dtype])
    reshape.outputs[0].shape = value.shape
    (shape.producer() or node).append(reshape)
    for reader, slot in uses:
        reader.replace_input_with(slot, reshape.outputs[0])
