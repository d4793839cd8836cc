"""Write HardSigmoid and HardSwish with the integer kernels that ONNX Runtime's CPU provider has.

    HardSigmoid(x) = Q(slope * x + offset), since a Q that covers 0 to 1 also clamps to it
    HardSwish(x)   = x * HardSigmoid(x)

The slope goes into the scale with which x is dequantized, which leaves an Add.
"""

import numpy as np
import onnx_ir as ir

from lpconvert.graph.edit import set_inputs
from lpconvert.graph.walk import is_op, name_of, required_input
from lpconvert.precisions.int8.lower.qdq import Adapters
from lpconvert.precisions.int8.patterns import hard_gate
from lpconvert.quant.qparams import QuantParams

_GATE = QuantParams.covering(0.0, 1.0, symmetric=False)


def write_hard_gate(node: ir.Node, adapters: Adapters) -> None:
    """The node's input is dequantized, and its result is not yet quantized."""
    editor, hint, x = adapters.editor, name_of(node), required_input(node, 0)
    slope, offset = hard_gate(node)
    # A scales file may have given the gate another range, which would not clamp it.
    if slope <= 0 or (is_op(node, "HardSigmoid") and adapters.qparams(node.outputs[0]) != _GATE):
        return

    def constants(scale: float, zero_point: np.generic) -> list[ir.Value]:
        arrays = {"scale": np.float32(scale), "zero": zero_point}
        return [editor.constant(f"{hint}/{name}", y, None) for name, y in arrays.items()]

    def dequantized(integers: ir.Value, qparams: list[ir.Value]) -> ir.Value:
        return editor.before(node, "DequantizeLinear", [integers, *qparams], f"{hint}/DQ")

    given = adapters.qparams(x)
    sloped = constants(given.scale * slope, given.dtype(given.zero_point))
    sign = editor.constant(f"{hint}/offset", np.uint8(1 + np.sign(offset)), None)
    terms = [
        dequantized(adapters.quantized(x, node), sloped),
        dequantized(sign, constants(abs(offset) or 1.0, np.uint8(1))),
    ]
    if is_op(node, "HardSwish"):
        total = editor.before(node, "Add", terms, f"{hint}/gate")
        unit = constants(_GATE.scale, np.uint8(0))
        gate = editor.before(node, "QuantizeLinear", [total, *unit], f"{hint}/Q", unit[1].dtype)
        terms = [x, dequantized(gate, unit)]
    node.op_type = "Mul" if is_op(node, "HardSwish") else "Add"
    node.attributes.clear()
    set_inputs(node, terms)
