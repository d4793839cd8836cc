"""The set of numbers that a value can hold, and rounding to it."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lpconvert.analysis.qdq import existing_qparams
from lpconvert.graph.walk import HALF_TYPES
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
    if (qparams := existing_qparams(value, in_any_domain=True)) and qparams.scale > 0:
        steps, offset = np.iinfo(np.int8 if qparams.signed else np.uint8), qparams.zero_point
        return IntegerFormat(qparams.scale, steps.min - offset, steps.max - offset)
    return FloatFormat(value.dtype if value.dtype in HALF_TYPES else ir.DataType.FLOAT)
