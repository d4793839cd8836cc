"""The nodes that carry values and weights into and out of 8 bits. Each is made once and shared."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Weight
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import name_of, required_input
from lpconvert.precisions.int8.patterns import qat_qparams
from lpconvert.quant.qparams import QuantParams
from lpconvert.quant.quantized_weight import CalibrationResult

_INT8, _FLOAT = ir.DataType.INT8, ir.DataType.FLOAT


class Adapters:
    def __init__(self, editor: Editor, calibration: CalibrationResult) -> None:
        self.editor, self.calibration = editor, calibration
        self._made: dict[Any, Any] = {}

    def qparams(self, value: ir.Value) -> QuantParams:
        return qat_qparams(value) or self.calibration.activations[name_of(value)]

    def qparam_constants(self, qparams: QuantParams, hint: str) -> list[ir.Value]:
        def make() -> list[ir.Value]:
            scale = self.editor.constant(f"{hint}/scale", np.float32(qparams.scale), None)
            return [
                scale,
                self.editor.constant(f"{hint}/zero", qparams.dtype(qparams.zero_point), None),
            ]

        return list(self._once(qparams, make))

    def requantize(self, value: ir.Value, qparams: QuantParams) -> None:
        """Put a Q and a DQ between `value` and all its readers. The DQ takes its name."""
        hint = name_of(value)
        constants = self.qparam_constants(qparams, hint)
        integers = self.editor.after(
            value, "QuantizeLinear", constants, f"{hint}/Q", _integer_type(qparams)
        )
        restored = self.editor.after(integers, "DequantizeLinear", constants, f"{hint}/DQ")
        self.editor.substitute(value, restored)
        quantize = integers.producer()
        assert quantize is not None
        quantize.replace_input_with(0, value)

    def dequantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """`value` through Q and DQ. A runtime fuses a DQ only with a reader in the same graph."""
        if qat_qparams(value) is not None and value.graph is reader.graph:
            return value

        def make() -> ir.Value:
            qparams, hint = self.qparams(value), name_of(value)
            constants = self.qparam_constants(qparams, hint)
            integers = self.editor.before(
                reader, "QuantizeLinear", [value, *constants], f"{hint}/Q", _integer_type(qparams)
            )
            return self.editor.before(
                reader, "DequantizeLinear", [integers, *constants], f"{hint}/DQ"
            )

        return self._once((value, reader.graph), make)

    def quantized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        restore = self.dequantized(value, reader).producer()
        assert restore is not None
        return required_input(restore, 0)

    def stored_int8(self, weight: Weight) -> ir.Value:
        """In the source's own axis order, so that tied uses share them."""
        values, source = self.calibration.weights[weight.key].values, weight.source
        return self._once(
            weight.key, lambda: self.editor.constant(f"{source.name}/int8", values, source.graph)
        )

    def int8_matrices(self, weight: Weight, shape: tuple[int, ...]) -> ir.Value:
        """In the order in which an integer kernel reads them."""

        def make() -> ir.Value:
            matrices = weight.layout.to_matrices(
                self.calibration.weights[weight.key].values
            ).reshape(shape)
            return self.editor.constant(f"{weight.source.name}/int8", matrices, weight.source.graph)

        return self._once((weight.key, "matrices"), make)

    def weight_scales(self, weight: Weight, shape: tuple[int, ...]) -> ir.Value:
        scales, source = self.calibration.weights[weight.key].scales.reshape(shape), weight.source
        return self._once(
            (weight.key, scales.shape),
            lambda: self.editor.constant(f"{source.name}/scale", scales, source.graph),
        )

    def zeros(self, shape: tuple[int, ...]) -> ir.Value:
        return self._once(
            shape, lambda: self.editor.constant("zero_points", np.zeros(shape, np.int8), None)
        )

    def oriented(self, stored: ir.Value, perm: tuple[int, ...] | None, reader: ir.Node) -> ir.Value:
        """A runtime folds this Transpose when it loads the model."""
        if perm is None:
            return stored
        hint = f"{stored.name}/Transpose"
        return self.editor.before(
            reader, "Transpose", [stored], hint, stored.dtype or _FLOAT, perm=perm
        )

    def dequantized_weight(self, weight: Weight, reader: ir.Node, *, as_matrix: bool) -> ir.Value:
        """With `as_matrix`, the DQ sees two axes. The channels must be the first or the last."""
        editor, layout, hint = self.editor, weight.layout, name_of(weight.source)
        integers = self.oriented(self.stored_int8(weight), weight.perm, reader)
        parameters = [self.weight_scales(weight, (-1,)), self.zeros((layout.channels,))]
        if not as_matrix:
            return editor.before(
                reader, "DequantizeLinear", [integers, *parameters], f"{hint}/DQ", axis=weight.axis
            )
        shape = [layout.shape[axis] for axis in weight.perm or range(len(layout.shape))]
        axis = int(weight.axis == len(shape) - 1)
        flat, whole = (
            editor.constant(f"{hint}/shape", np.array(sizes, np.int64), reader.graph)
            for sizes in ((-1, layout.channels) if axis else (layout.channels, -1), shape)
        )
        rows = editor.before(reader, "Reshape", [integers, flat], f"{hint}/Reshape", _INT8)
        real = editor.before(
            reader, "DequantizeLinear", [rows, *parameters], f"{hint}/DQ", axis=axis
        )
        return editor.before(reader, "Reshape", [real, whole], f"{hint}/Reshape")

    def widened_int8(self, weight: Weight) -> ir.Value:
        """Cast and Mul are folded on loading. A DQ would stay, and run at every inference."""

        def make() -> ir.Value:
            hint, scales = (
                name_of(weight.source),
                self.weight_scales(weight, weight.layout.channel_shape),
            )
            steps = self.editor.after(
                self.stored_int8(weight), "Cast", [], f"{hint}/Cast", to=_FLOAT
            )
            return self.editor.after(steps, "Mul", [scales], f"{hint}/Mul")

        return self._once((weight.key, "widened"), make)

    def stored_half(self, weight: Weight) -> ir.Value:
        source = weight.source

        def make() -> ir.Value:
            return self.editor.constant(
                f"{source.name}/fp16", weight.array().astype(np.float16), source.graph
            )

        return self._once((source, "fp16"), make)

    def widened_half(self, weight: Weight) -> ir.Value:
        def make() -> ir.Value:
            return self.editor.after(
                self.stored_half(weight), "Cast", [], f"{weight.source.name}/Cast", to=_FLOAT
            )

        return self._once((weight.source, "widened"), make)

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _integer_type(qparams: QuantParams) -> ir.DataType:
    return _INT8 if qparams.signed else ir.DataType.UINT8
