"""Fold the Slices that stack an image's four phases into the float convolution that reads them.

    Conv(Concat(x[::2, ::2], x[1::2, ::2], ...), W)  =  Conv(x, W interleaved, twice the stride)

YOLO detectors begin so. The float kernel is faster on few channels and the integer one slower, so
this waits until the plan is known.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import int_list
from lpconvert.analysis.layers import Layer
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import producer_of, required_input, sole_consumer

# For the (row, column) at which each part starts: how to interleave [out, 2, 2, in, rows, columns].
_INTERLEAVINGS = {
    ((0, 0), (0, 1), (1, 0), (1, 1)): (0, 3, 4, 1, 5, 2),
    ((0, 0), (1, 0), (0, 1), (1, 1)): (0, 3, 4, 2, 5, 1),
}
_ANY_LENGTH = np.iinfo(np.int32).max


def fold_space_to_depth(layer: Layer, free: Collection[str], editor: Editor) -> None:
    """It does nothing to any other layer. `free` names the float nodes that it may change."""
    node, window = layer.node, layer.window
    if window is None or (concat := producer_of(layer.data, "Concat")) is None:
        return
    is_plain = window.dilations == (1, 1) and window.groups == 1 and window.auto_pad == "NOTSET"
    is_ours = layer.name in free and concat.name in free and sole_consumer(layer.data) is node
    if not (is_plain and is_ours and concat.attributes.get_int("axis") in (1, -3)):
        return
    images, starts = zip(*(_phase(x, free) for x in filter(None, concat.inputs)), strict=True)
    if len(set(images)) > 1 or starts not in _INTERLEAVINGS:
        return

    def reshaped(value: ir.Value, *sizes: int) -> ir.Value:
        shape = editor.constant(f"{layer.name}/shape", np.array(sizes, np.int64), node.graph)
        return editor.before(node, "Reshape", [value, shape], f"{layer.name}/Reshape")

    outputs, kernel = layer.layout.channels, [2 * size for size in window.kernel]
    parts = reshaped(required_input(node, 1), outputs, 2, 2, -1, *window.kernel)
    hint, perm = f"{layer.name}/Transpose", _INTERLEAVINGS[starts]
    woven = editor.before(node, "Transpose", [parts], hint, perm=perm)
    node.replace_input_with(0, images[0])
    node.replace_input_with(1, reshaped(woven, outputs, -1, *kernel))
    doubled = {"kernel_shape": window.kernel, "pads": window.pads, "strides": window.strides}
    for name, sizes in doubled.items():
        node.attributes[name] = ir.AttrInt64s(name, [2 * size for size in sizes])


def _phase(value: ir.Value, free: Collection[str]) -> tuple[ir.Value, tuple[int, ...]]:
    """The value of which this is every second row and column, and the first row and column."""
    firsts: dict[int, int] = {}
    while len(firsts) < 2 and (cut := producer_of(value, "Slice")) and cut.name in free:
        names = enumerate(("starts", "ends", "axes", "steps"), 1)
        starts, ends, axes, steps = (int_list(cut, name, slot) for slot, name in names)
        value = required_input(cut, 0)
        if not (starts and ends and axes and steps):
            return value, ()
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
            size = value.shape[axis] if value.shape is not None else None
            if (
                step != 2
                or axis % 4 in firsts
                or end < (size if isinstance(size, int) else _ANY_LENGTH)
            ):
                return value, ()
            firsts[axis % 4] = start
    return value, (firsts[2], firsts[3]) if firsts.keys() == {2, 3} else ()
