"""The two 16-bit formats."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import onnx_ir as ir

from lpconvert.plan import Precision


@dataclass(frozen=True)
class HalfFormat:
    precision: Precision
    dtype: ir.DataType
    first_opset: int
    """From here on, Cast converts to and from it."""

    @cached_property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype.numpy()).max)

    @cached_property
    def smallest(self) -> float:
        """Below this, numbers lose precision on their way to zero."""
        return float(ml_dtypes.finfo(self.dtype.numpy()).smallest_normal)


HALF_FORMATS = {
    Precision.FP16: HalfFormat(Precision.FP16, ir.DataType.FLOAT16, first_opset=6),
    Precision.BF16: HalfFormat(Precision.BF16, ir.DataType.BFLOAT16, first_opset=13),
}
