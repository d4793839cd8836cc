"""Turn what a value or a node's attributes hold in other float types into fp32."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lpconvert.model_io import ConvertedTensor
from lpconvert.runtime import cast_array

_FLOAT = ir.DataType.FLOAT
_TYPE_ATTRIBUTES = (
    *("to", "dtype", "output_dtype", "output_datatype"),
    *("precision", "softmax_precision", "stash_type"),
)


def retype_value(value: ir.Value, dtypes: Collection[ir.DataType]) -> None:
    if value.type is not None and value.dtype in dtypes:
        value.type = _fp32_type(value.type)
        if value.const_value is not None:
            value.const_value = _fp32_tensor(value.const_value)


def retype_attributes(node: ir.Node, dtypes: Collection[ir.DataType]) -> None:
    for name, attribute in list(node.attributes.items()):
        kind, value = attribute.type, attribute.value
        if kind == ir.AttributeType.INT and name in _TYPE_ATTRIBUTES and value in dtypes:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif kind == ir.AttributeType.TENSOR and value.dtype in dtypes:
            node.attributes[name] = ir.AttrTensor(name, _fp32_tensor(value))
        elif kind == ir.AttributeType.TYPE_PROTO and value.type.dtype in dtypes:
            wide = ir.TypeAndShape(_fp32_type(value.type), value.shape)
            node.attributes[name] = ir.AttrTypeProto(name, wide)


def _fp32_type(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_fp32_type(kind.elem_type))
    return ir.TensorType(_FLOAT)


def _fp32_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ConvertedTensor(tensor, _FLOAT, _as_fp32)


def _as_fp32(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.float64:  # a mask of -1e308 must stay finite
        largest = float(np.finfo(np.float32).max)
        array = np.where(np.isinf(array), array, np.clip(array, -largest, largest))
    return cast_array(array, _FLOAT)
