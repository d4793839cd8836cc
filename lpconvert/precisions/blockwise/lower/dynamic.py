"""int8 products that find one scale for their whole input as they run."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from lpconvert.graph.builder import Builder
from lpconvert.graph.walk import input_at, name_of, required_input
from lpconvert.precisions.blockwise.lower.writer import WeightWriter
from lpconvert.quant.quantized_weight import QuantizedWeight

_FLOAT, _UINT8 = ir.DataType.FLOAT, ir.DataType.UINT8


class DynamicWriter(WeightWriter):
    def write(self, layers: Sequence[tuple[ir.Node, QuantizedWeight]]) -> None:
        """`layers` are in graph order."""
        readers = Counter((node.inputs[0], node.graph) for node, _ in layers)
        quantized: dict[object, Sequence[ir.Value]] = {}
        # Rewriting one layer may give the next a new input.
        for key, node, weight in [((x.inputs[0], x.graph), x, y) for x, y in layers]:
            data, bias = required_input(node, 0), input_at(node, 2)
            values = self.stored(node, weight, "quantized", partial(np.asarray, weight.values))
            scales = self.stored(node, weight, "scale", weight.scales.astype(np.float32).ravel)
            if self.conventions.microsoft_ops and readers[key] == 1:
                inputs = [data, values, scales, None, bias]
                self.rewrite(node, "com.microsoft.DynamicQuantizeMatMul", inputs)
                continue
            if key not in quantized:
                hint, types = f"{name_of(data)}/quantize", [_UINT8, _FLOAT, _UINT8]
                node.prepend(new := self.editor.node("DynamicQuantizeLinear", [data], hint, types))
                quantized[key] = new.outputs
            self._product(node, quantized[key], values, scales, bias)

    def _product(
        self,
        node: ir.Node,
        data: Sequence[ir.Value],
        values: ir.Value,
        scales: ir.Value,
        bias: ir.Value | None,
    ) -> None:
        integers, scale, zero_point = data
        if self.conventions.microsoft_ops:
            inputs = [integers, values, scale, scales, zero_point, None, bias]
            self.rewrite(node, "com.microsoft.MatMulIntegerToFloat", inputs)
            return
        # ONNX Runtime fuses this spelling into the op above.
        both = Builder(self.editor, node).op("Mul", scale, scales)
        self.rewrite(node, "MatMulInteger", [integers, values, zero_point])
        result = self.then(self.then(node.outputs[0], "Cast", to=_FLOAT), "Mul", both)
        node.outputs[0].type = ir.TensorType(ir.DataType.INT32)
        if bias is not None:
            self.then(result, "Add", bias)
