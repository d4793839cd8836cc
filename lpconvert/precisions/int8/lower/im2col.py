"""Write a convolution as an integer matrix product over patches, which has a float result.

    Conv(x, W)  =  channels_first(patches(channels_last(x)) @ W)

ONNX Runtime's integer convolution rounds its result to 8 bits. Where float ops read that result
the rounding gains nothing, and is usually the layer's largest error.
"""

import itertools

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer
from lpconvert.graph.edit import Editor

_TO_THE_END = np.iinfo(np.int64).max


def patches(layer: Layer, data: ir.Value, zero_point: ir.Value, editor: Editor) -> ir.Value:
    """[batch, *positions, kernel positions * channels], from a quantized input."""
    window, node = layer.window, layer.node
    assert window is not None
    rank = len(window.kernel)

    def add(op: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        return editor.before(node, op, inputs, f"{layer.name}/{op}", zero_point.dtype, **attributes)

    def integers(values: object) -> ir.Value:
        return editor.constant(f"{layer.name}/index", np.array(values, np.int64), node.graph)

    data = add("Transpose", data, perm=[0, *range(2, rank + 2), 1])
    if any(window.pads):
        pads = [0, *window.pads[:rank], 0, 0, *window.pads[rank:], 0]
        data = add("Pad", data, integers(pads), zero_point)
    if max(*window.kernel, *window.strides) == 1:
        return data
    axes, steps, slices = integers(range(1, rank + 1)), integers(window.strides), []
    for position in itertools.product(*map(range, window.kernel)):
        starts = np.multiply(position, window.dilations)
        ends = [
            (i + 1 - k) * d or _TO_THE_END
            for i, k, d in zip(position, window.kernel, window.dilations, strict=True)
        ]
        slices.append(add("Slice", data, integers(starts), integers(ends), axes, steps))
    return slices[0] if len(slices) == 1 else add("Concat", *slices, axis=-1)


def channels_first(layer: Layer, product: ir.Node, editor: Editor) -> None:
    """Put `product` ahead of the convolution, and its result in the convolution's place."""
    rank, hint = len(layer.layout.shape), f"{layer.name}/Transpose"
    layer.node.prepend(product)
    perm = [0, rank - 1, *range(1, rank - 1)]
    result = editor.before(layer.node, "Transpose", product.outputs, hint, perm=perm)
    editor.substitute(layer.node.outputs[0], result)
