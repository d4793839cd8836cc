"""Opset 21's blocked DequantizeLinear, for any runtime."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from lpconvert.graph.builder import Builder
from lpconvert.graph.walk import input_at, is_op, required_input
from lpconvert.precisions.blockwise.lower.writer import WeightWriter
from lpconvert.quant.blocks import BlockWeight, pack

_FLOAT = ir.DataType.FLOAT
_INT4_IR_VERSION = 10
_BYTE_OF: dict[ir.DataType | None, ir.DataType] = {
    ir.DataType.INT4: ir.DataType.INT8,
    ir.DataType.UINT4: ir.DataType.UINT8,
}
_ROLES = ("quantized", "scale", "zero_point")
# Laying a weight out unpacks it, and the search lowers each one many times.
_laid_out: WeakKeyDictionary[BlockWeight, dict[object, list["_StoredArray"]]] = WeakKeyDictionary()


class StandardWriter(WeightWriter):
    def write(self, layers: Sequence[tuple[ir.Node, BlockWeight]]) -> None:
        # ONNX Runtime has a fast kernel only for [K, channels], and cannot load a body whose
        # product takes that from outside. What it folds out of a Transpose counts as the body's.
        main = self.editor.model.graph
        by_rows = {x for node, x in layers if is_op(node, "Gather") or node.graph is not main}
        for node, weight in layers:
            if is_op(node, "Gather"):
                self._lookup(node, weight)
            else:
                self._product(node, weight, k_axis=int(weight in by_rows))

    def _product(self, node: ir.Node, weight: BlockWeight, k_axis: int) -> None:
        build, parts = Builder(self.editor, node), self._parts(node, weight, k_axis)
        # In a body and in fp16, the CPU's fast kernel gives zeros. A late Transpose keeps it away.
        is_unsafe = self.conventions.fp16_remainder and node.graph is not self.editor.model.graph
        if k_axis and not (is_unsafe or self.conventions.needs_adjacent_dequantize):
            parts, k_axis = [build.op("Transpose", x) for x in parts], 0
        matrix = self._dequantized(build, weight, parts, k_axis)
        if k_axis and is_unsafe and self._is_by_channel(weight):
            # With a `perm`, ONNX Runtime would move it before a DequantizeLinear by channel.
            matrix = build.op("Transpose", matrix)
        elif k_axis:
            matrix = build.op("Transpose", matrix, perm=[1, 0])
        self.rewrite(node, node.op_type, [node.inputs[0], matrix, input_at(node, 2)])

    def _lookup(self, node: ir.Node, weight: BlockWeight) -> None:
        build, parts = Builder(self.editor, node), self._parts(node, weight, k_axis=1)
        if self.conventions.needs_adjacent_dequantize:
            node.replace_input_with(0, self._dequantized(build, weight, parts, k_axis=1))
            return
        # Gather takes no 4-bit type. Runtimes fold these Casts as they load the model.
        table, scales, *zeros = (
            build.typed(to, "Cast", x, to=to) if (to := _BYTE_OF.get(x.dtype)) else x for x in parts
        )
        indices, size = required_input(node, 1), weight.format.block_size

        def spread(part: ir.Value) -> ir.Value:
            rows = build.op("Gather", part, indices)
            rows = rows if part is scales else build.typed(_FLOAT, "Cast", rows, to=_FLOAT)
            if self._is_by_channel(weight):
                return build.unsqueeze(rows, -1)
            blocks = self.stored(node, weight, "blocks", lambda: np.arange(weight.k) // size)
            return build.op("Gather", rows, blocks, axis=-1)

        # Spelled out, since CUDA has no DequantizeLinear for bytes in blocks.
        node.replace_input_with(0, table)
        result = self.then(node.outputs[0], "Cast", to=_FLOAT)
        node.outputs[0].type = table.type
        for part in zeros:
            result = self.then(result, "Sub", spread(part))
        self.then(result, "Mul", spread(scales))

    def _is_by_channel(self, weight: BlockWeight) -> bool:
        return self.conventions.int8_by_channel and weight.format.bits == 8

    def _dequantized(
        self, build: Builder, weight: BlockWeight, parts: Sequence[ir.Value], k_axis: int
    ) -> ir.Value:
        blocked = {"axis": k_axis, "block_size": weight.format.block_size}
        attributes = {"axis": 1 - k_axis} if self._is_by_channel(weight) else blocked
        return build.typed(_FLOAT, "DequantizeLinear", *parts, **attributes)

    def _parts(self, node: ir.Node, weight: BlockWeight, k_axis: int) -> list[ir.Value]:
        layouts = _laid_out.setdefault(weight, {})
        if (key := (k_axis, self._is_by_channel(weight))) not in layouts:
            layouts[key] = _lay_out(weight, *key)
        self.editor.model.ir_version = max(self.editor.model.ir_version, _INT4_IR_VERSION)
        parts = zip(_ROLES, layouts[key], strict=False)
        return [self.stored(node, weight, role, part.tensor) for role, part in parts]


class _StoredArray(NamedTuple):
    """A tensor takes the name of the value that holds it, so each model needs a new one."""

    data: np.ndarray
    dtype: ir.DataType
    shape: tuple[int, ...]

    def tensor(self) -> ir.TensorProtocol:
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(self.data, self.dtype, shape=self.shape)
        return ir.Tensor(self.data.view(self.dtype.numpy()).reshape(self.shape))


def _lay_out(weight: BlockWeight, k_axis: int, is_by_channel: bool) -> list[_StoredArray]:
    """The integers, the scales and any zero points. Without those, the integers are signed."""
    form, zeros = weight.format, weight.zero_points
    dtype = ir.DataType[f"{'INT' if zeros is None else 'UINT'}{form.bits}"]
    integers = weight.integers().reshape(weight.channels, -1)[:, : weight.k]
    if zeros is None:
        integers = integers ^ form.middle  # less the middle, in two's complement

    def part(matrix: np.ndarray) -> _StoredArray:
        is_vector = is_by_channel and matrix is not integers
        matrix = matrix.ravel() if is_vector else matrix if k_axis else matrix.T
        if matrix.dtype == np.float32:
            return _StoredArray(matrix.ravel(), _FLOAT, matrix.shape)
        return _StoredArray(pack(matrix.ravel(), form.bits), dtype, matrix.shape)

    return [part(x) for x in (integers, weight.scales, zeros) if x is not None]
