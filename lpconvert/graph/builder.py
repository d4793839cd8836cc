"""Writing layout nodes in the spelling of the model's own opset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.edit import Editor
from lpconvert.graph.op_traits import REDUCE_INPUTS_OPSET, SLICE_INPUTS_OPSET
from lpconvert.graph.walk import ENDLESS, name_of, opset_of

_AXES_ARE_INPUTS = 13


class Builder:
    """Inserts nodes ahead of one anchor, and names them after it."""

    def __init__(self, editor: Editor, anchor: ir.Node) -> None:
        self.editor, self.anchor = editor, anchor
        self._opset = opset_of(editor.model)
        self.can_flip = self._opset >= SLICE_INPUTS_OPSET

    def op(self, op: str, data: ir.Value, *others: ir.Value | None, **attributes: Any) -> ir.Value:
        dtype = ir.DataType.INT64 if op == "Shape" else data.dtype
        return self.typed(dtype, op, data, *others, **attributes)

    def typed(
        self, dtype: ir.DataType | None, op: str, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        """For an op whose result has another type than its first input."""
        hint = f"{name_of(self.anchor)}/{op.rpartition('.')[2]}"
        node = self.editor.node(op, inputs, hint, [dtype], **attributes)
        self.anchor.prepend(node)
        return node.outputs[0]

    def constant(self, role: str, data: np.ndarray | ir.TensorProtocol) -> ir.Value:
        return self.editor.constant(f"{name_of(self.anchor)}/{role}", data, self.anchor.graph)

    def floats(self, role: str, data: np.ndarray) -> ir.Value:
        return self.constant(role, data.astype(np.float32))

    def ints(self, data: int | Sequence[int]) -> ir.Value:
        return self.constant("ints", np.array(data, np.int64))

    def squeeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self._with_axes("Squeeze", value, axes)

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self._with_axes("Unsqueeze", value, axes)

    def row_maxima(self, value: ir.Value) -> ir.Value:
        """Along the last axis, which is kept."""
        if self._opset < REDUCE_INPUTS_OPSET:
            return self.op("ReduceMax", value, axes=[-1])
        return self.op("ReduceMax", value, self.ints([-1]))

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", value, self.ints(shape))

    def gather(self, value: ir.Value, at: int | Sequence[int], axis: int = 0) -> ir.Value:
        return self.op("Gather", value, self.ints(at), axis=axis)

    def rows(self, value: ir.Value, start: int, end: int) -> ir.Value:
        if self._opset < SLICE_INPUTS_OPSET:
            return self.op("Slice", value, starts=[start], ends=[end], axes=[0])
        return self.op("Slice", value, self.ints([start]), self.ints([end]), self.ints([0]))

    def flip(self, value: ir.Value) -> ir.Value:
        """Reverse the first axis. Only where `can_flip`."""
        return self.op("Slice", value, *(self.ints([x]) for x in (-1, -ENDLESS, 0, -1)))

    def join(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def split_last_axis(self, value: ir.Value, sizes: Sequence[int]) -> Sequence[ir.Value]:
        """Only from opset 11, which has negative axes."""
        is_input, hint = self._opset >= _AXES_ARE_INPUTS, f"{name_of(self.anchor)}/Split"
        inputs = [value, self.ints(sizes)] if is_input else [value]
        attributes = {} if is_input else {"split": list(sizes)}
        types = [value.dtype] * len(sizes)
        node = self.editor.node("Split", inputs, hint, types, axis=-1, **attributes)
        self.anchor.prepend(node)
        return node.outputs

    def move_axis(self, value: ir.Value, source: int, destination: int) -> ir.Value:
        """Move one axis of a three-axis tensor."""
        order = [axis for axis in range(3) if axis != source]
        order.insert(destination, source)
        return value if source == destination else self.op("Transpose", value, perm=order)

    def with_entry(self, vector: ir.Value, length: int, index: int, entry: int) -> ir.Value:
        """An integer vector with one entry replaced."""
        extended = self.op("Concat", vector, self.ints([entry]), axis=0)
        return self.gather(extended, [length if at == index else at for at in range(length)])

    def _with_axes(self, op: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self._opset < _AXES_ARE_INPUTS:
            return self.op(op, value, axes=list(axes))
        return self.op(op, value, self.ints(axes))
