"""What a model's own QuantizeLinear and DequantizeLinear nodes say about a value."""

import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.graph.walk import BYTE_TYPES, input_at, required_input
from lpconvert.quant.qparams import QuantParams


def existing_qparams(value: ir.Value, *, in_any_domain: bool = False) -> QuantParams | None:
    """Those of a value that is dequantized from 8 bits with one constant scale."""
    node = value.producer()
    if node is None or node.op_type != "DequantizeLinear" or (node.domain and not in_any_domain):
        return None
    dtype, zero_point = required_input(node, 0).dtype, input_at(node, 2)
    scale, zero = constant_array(node.inputs[1]), constant_array(zero_point)
    if dtype not in BYTE_TYPES or scale is None or scale.size != 1 or (zero_point and zero is None):
        return None
    return QuantParams(scale.item(), 0 if zero is None else zero.item(), dtype == ir.DataType.INT8)
