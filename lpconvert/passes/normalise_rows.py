"""Divide each row of a dense layer's input by its own peak, and multiply the product by it.

    x W + b  =  ((x / p) W) p + b      where p = max(the row's highest number, floor)

One fixed scale then acts as a scale for each token, and no number is too high for it.
"""

from collections.abc import Sequence

import numpy as np

from lpconvert.analysis.layers import Layer
from lpconvert.graph.edit import Editor, set_inputs
from lpconvert.graph.op_traits import REDUCE_INPUTS_OPSET
from lpconvert.graph.walk import input_at, opset_of
from lpconvert.passes.edit_layers import append_op


def normalise_rows(readers: Sequence[Layer], floor: float, editor: Editor) -> None:
    """`readers` are dense layers that read one value, and `floor` is positive."""
    data, hint = readers[0].data, f"{readers[0].name}/rows"
    if opset_of(editor.model) < REDUCE_INPUTS_OPSET:
        highest = editor.after(data, "ReduceMax", [], f"{hint}/ReduceMax", axes=[-1])
    else:
        axes = editor.constant(f"{hint}/axes", np.array([-1], np.int64), data.graph)
        highest = editor.after(data, "ReduceMax", [axes], f"{hint}/ReduceMax")
    least = editor.constant(f"{hint}/floor", np.float32(floor), data.graph)
    peaks = editor.after(highest, "Max", [least], f"{hint}/Max")
    factors = editor.after(peaks, "Reciprocal", [], f"{hint}/Reciprocal")
    normalised = editor.after(factors, "Mul", [data], f"{hint}/Mul")
    normalised.shape = data.shape
    for layer in readers:
        node, hint = layer.node, f"{layer.name}/rows"
        node.replace_input_with(0, normalised)
        if (bias := input_at(node, 2)) is not None:
            set_inputs(node, node.inputs[:2])
            append_op(node.outputs[0], "Add", [bias], f"{hint}/bias", editor)
        append_op(node.outputs[0], "Mul", [peaks], f"{hint}/restore", editor)
