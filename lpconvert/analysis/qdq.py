"""What a model's own QuantizeLinear and DequantizeLinear nodes say about a value."""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.graph.walk import BYTE_TYPES, input_at, is_op, required_input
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


def constant_operands(node: ir.Node) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """A Q or DQ node's constant data, scale and zero point, shaped to broadcast."""
    data, scale, zero = (constant_array(input_at(node, slot)) for slot in range(3))
    if data is None or scale is None or scale.ndim > 1 or node.outputs[0].is_graph_output():
        return None
    if node.attributes.get_int("block_size", 0) or (zero is None and input_at(node, 2) is not None):
        return None
    shape = [1] * data.ndim
    if scale.size > 1:
        shape[node.attributes.get_int("axis", 1)] = -1
    zero = np.zeros(scale.shape) if zero is None else zero
    return data, scale.reshape(shape), zero.reshape(shape)


def is_quantized_already(value: ir.Value) -> bool:
    """Whether only the model's own quantizers read it."""
    readers = value.consumers()
    return bool(readers) and all(is_op(reader, "QuantizeLinear") for reader in readers)
