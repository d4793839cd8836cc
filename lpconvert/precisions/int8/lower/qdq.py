"""The nodes that carry values and weights into and out of 8 bits. Each is made once and shared."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Weight
from lpconvert.analysis.qdq import existing_qparams
from lpconvert.graph.edit import Editor
from lpconvert.graph.op_traits import QUANTIZERS
from lpconvert.graph.walk import name_of, required_input
from lpconvert.plan import Precision
from lpconvert.quant.fp8 import E4M3
from lpconvert.quant.qparams import QuantParams
from lpconvert.quant.quantized_weight import CalibrationResult

_INT8, _UINT8, _FLOAT = ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.FLOAT
_Q, _DQ = QUANTIZERS


class Adapters:
    def __init__(
        self, editor: Editor, calibration: CalibrationResult, precision: Precision
    ) -> None:
        self.editor, self.calibration, self.precision = editor, calibration, precision
        self._made: dict[Any, Any] = {}

    def qparams(self, value: ir.Value) -> QuantParams:
        return existing_qparams(value) or self.calibration.activations[name_of(value)]

    def qparam_constants(self, value: ir.Value, like: ir.Value | None = None) -> list[ir.Value]:
        """A value's scale and zero point, or those of a value that it is `like`."""
        qparams = self.qparams(like or value)

        def make() -> list[ir.Value]:
            return [
                self.editor.constant(f"{value.name}/scale", np.float32(qparams.scale), None),
                self.editor.constant(f"{value.name}/zero", qparams.dtype(qparams.zero_point), None),
            ]

        return self._once(qparams, make)

    def requantize(self, value: ir.Value, like: ir.Value) -> None:
        """Put a Q and a DQ between `value` and all its readers. The DQ takes its name."""
        editor, hint, constants = self.editor, name_of(value), self.qparam_constants(value, like)
        integers = editor.after(value, _Q, constants, f"{hint}/Q", constants[1].dtype)
        editor.interpose(value, editor.after(integers, _DQ, constants, f"{hint}/DQ"), integers)

    def dequantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """`value` through Q and DQ. A runtime fuses a DQ only with a reader in the same graph."""
        if existing_qparams(value) is not None and value.graph is reader.graph:
            return value

        def make() -> ir.Value:
            editor, hint, (scale, zero) = self.editor, name_of(value), self.qparam_constants(value)
            integers = editor.before(reader, _Q, [value, scale, zero], f"{hint}/Q", zero.dtype)
            return editor.before(reader, _DQ, [integers, scale, zero], f"{hint}/DQ")

        return self._once((value, reader.graph), make)

    def quantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        restore = self.dequantized(value, reader).producer()
        assert restore is not None
        return required_input(restore, 0)

    def dynamically_quantized(self, value: ir.Value, reader: ir.Node) -> Sequence[ir.Value]:
        """The integers, and the one scale and zero point that are found for them at run time."""

        def make() -> Sequence[ir.Value]:
            hint, types = f"{value.name}/DynamicQ", [_UINT8, _FLOAT, _UINT8]
            reader.prepend(node := self.editor.node("DynamicQuantizeLinear", [value], hint, types))
            return node.outputs

        return self._once((value, reader.graph, "dynamic"), make)

    def stored(self, weight: Weight, storage: Precision | None = None) -> ir.Value:
        """In 8 bits or fp16, and in the source's own axis order, so that tied uses share it."""
        if storage is Precision.FP16:
            return self._constant(
                weight, "fp16", weight.source, lambda: weight.array().astype(np.float16)
            )
        values = self.calibration.weights[weight.key].values
        return self._constant(weight, self.precision, weight.key, lambda: values)

    def int8_matrices(self, weight: Weight, shape: tuple[int, ...]) -> ir.Value:
        """In the order in which an integer kernel reads them."""
        values, key = self.calibration.weights[weight.key].values, (weight.key, "matrices")
        return self._constant(
            weight, "int8", key, lambda: weight.layout.to_matrices(values).reshape(shape)
        )

    def weight_scales(self, weight: Weight, shape: tuple[int, ...]) -> ir.Value:
        """Where `shape` holds fewer than there are, the others repeat them."""
        scales = self.calibration.weights[weight.key].scales
        scales = scales.reshape(shape) if -1 in shape else np.resize(scales, shape)
        return self._constant(weight, "scale", (weight.key, scales.shape), lambda: scales)

    def zeros(self, shape: tuple[int, ...]) -> ir.Value:
        zeros = np.zeros(shape, E4M3 if self.precision is Precision.FP8 else np.int8)
        return self._once(shape, lambda: self.editor.constant("zero_points", zeros, None))

    def oriented(self, stored: ir.Value, perm: tuple[int, ...] | None, reader: ir.Node) -> ir.Value:
        """A runtime folds this Transpose when it loads the model."""
        if perm is None:
            return stored
        hint = f"{stored.name}/Transpose"
        return self.editor.before(reader, "Transpose", [stored], hint, stored.dtype, perm=perm)

    def dequantized_weight(self, weight: Weight, reader: ir.Node, *, as_matrix: bool) -> ir.Value:
        """With `as_matrix`, the DQ sees two axes. The channels must be the first or the last."""
        editor, layout, hint = self.editor, weight.layout, name_of(weight.source)
        integers = self.oriented(self.stored(weight), weight.perm, reader)
        qparams = [self.weight_scales(weight, (-1,)), self.zeros((layout.channels,))]
        if not as_matrix:
            return editor.before(reader, _DQ, [integers, *qparams], f"{hint}/DQ", axis=weight.axis)
        shape = [layout.shape[axis] for axis in weight.perm or range(len(layout.shape))]
        axis = int(weight.axis == len(shape) - 1)
        flat, whole = (
            editor.constant(f"{hint}/shape", np.array(sizes, np.int64), reader.graph)
            for sizes in ((-1, layout.channels) if axis else (layout.channels, -1), shape)
        )
        rows = editor.before(reader, "Reshape", [integers, flat], f"{hint}/Reshape", _INT8)
        real = editor.before(reader, _DQ, [rows, *qparams], f"{hint}/DQ", axis=axis)
        return editor.before(reader, "Reshape", [real, whole], f"{hint}/Reshape")

    def widened(self, weight: Weight, storage: Precision | None) -> ir.Value:
        """Cast and Mul are folded on loading. A DQ would stay, and run at every inference."""
        editor, hint, is_int8 = self.editor, name_of(weight.source), storage is Precision.INT8

        def make() -> ir.Value:
            scales = self.weight_scales(weight, weight.layout.channel_shape) if is_int8 else None
            wide = editor.after(self.stored(weight, storage), "Cast", [], f"{hint}/Cast", to=_FLOAT)
            return wide if scales is None else editor.after(wide, "Mul", [scales], f"{hint}/Mul")

        return self._once((weight.key if is_int8 else weight.source, "widened"), make)

    def _constant(
        self, weight: Weight, role: str, key: Any, make: Callable[[], np.ndarray]
    ) -> ir.Value:
        name, graph = f"{weight.source.name}/{role}", weight.source.graph
        return self._once(key, lambda: self.editor.constant(name, make(), graph))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
