"""The set of numbers that a value can hold, and rounding to it."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.graph.walk import BYTE_TYPES, HALF_TYPES, input_at
from lpconvert.runtime import cast_array


@dataclass(frozen=True)
class FloatFormat:
    dtype: ir.DataType

    @property
    def limits(self) -> tuple[float, float]:
        largest = float(ml_dtypes.finfo(self.dtype.numpy()).max)
        return -largest, largest

    def round(self, array: np.ndarray) -> np.ndarray:
        if self.dtype not in HALF_TYPES:
            return array
        return cast_array(cast_array(array, self.dtype), ir.DataType.FLOAT)


@dataclass(frozen=True)
class IntegerFormat:
    scale: float
    lowest: int
    highest: int
    """In steps from the zero point."""

    @property
    def limits(self) -> tuple[float, float]:
        """The extremes that round to an integer without being clipped."""
        return (self.lowest - 0.5) * self.scale, (self.highest + 0.5) * self.scale

    def round(self, array: np.ndarray) -> np.ndarray:
        steps = np.clip(np.rint(array / np.float32(self.scale)), self.lowest, self.highest)
        return np.asarray(steps * np.float32(self.scale))


NumberFormat = FloatFormat | IntegerFormat


def format_of(value: ir.Value) -> NumberFormat:
    node = value.producer()
    if (
        node is not None
        and node.op_type == "DequantizeLinear"
        and (integers := _integer_format(node))
    ):
        return integers
    return FloatFormat(value.dtype if value.dtype in HALF_TYPES else ir.DataType.FLOAT)


def _integer_format(dequantize: ir.Node) -> IntegerFormat | None:
    """None unless the whole tensor shares one constant scale and an 8-bit type."""
    data, zero_point = input_at(dequantize, 0), input_at(dequantize, 2)
    scale = constant_array(input_at(dequantize, 1))
    zero = np.zeros(1) if zero_point is None else constant_array(zero_point)
    if data is None or data.dtype not in BYTE_TYPES:
        return None
    if scale is None or zero is None or scale.size != 1 or not scale.item() > 0:
        return None
    steps, offset = np.iinfo(data.dtype.numpy()), int(zero.item())
    return IntegerFormat(float(scale.item()), steps.min - offset, steps.max - offset)
