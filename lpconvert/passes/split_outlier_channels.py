"""Route a few input channels of a dense layer round it, through a small product of their own.

    x W + b  =  x' W + b + x[..., c] W[c]      where x' is x with the channels c set to zero

This is outlier decomposition (LLM.int8(), Dettmers et al. 2022). Neither the input's scale nor
the weight's need cover those channels.
"""

from collections.abc import Sequence

import numpy as np

from lpconvert.analysis.layers import Layer
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import name_of
from lpconvert.passes.edit_layers import append_op, scale_inputs


def split_outlier_channels(readers: Sequence[Layer], channels: np.ndarray, editor: Editor) -> None:
    """`readers` are dense layers that read one value. The caller zeroes its `channels`."""
    first = readers[0]
    hint = f"{first.name}/outliers"
    indices = editor.constant(f"{hint}/channels", channels.astype(np.int64), first.data.graph)
    picked = editor.after(first.data, "Gather", [indices], f"{hint}/Gather", axis=-1)
    kept = np.ones(first.input_channels)
    kept[channels] = 0
    for layer in readers:
        node, hint = layer.node, f"{layer.name}/outliers"
        rows = editor.constant(f"{hint}/rows", layer.weights[0].matrices()[0, channels], node.graph)
        share = editor.before(node, "MatMul", [picked, rows], f"{hint}/MatMul")
        last, _ = layer.bias_slot() or (node, 0)
        append_op(last.outputs[0], "Add", [share], f"{hint}/Add", editor)
        if last is not node:  # under its old name it would be compared with the whole product
            node.outputs[0].name = editor.fresh_name(f"{name_of(node.outputs[0])}:partial")
        if layer.owns_weight:
            scale_inputs(layer, kept)
