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
    mask_floor: float
    """The magnitude that the masks on one score may have together."""

    @cached_property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(self.dtype.numpy()).max)

    @property
    def largest_score(self) -> float:
        """Such scores neither overflow beside the floor nor outweigh it."""
        return self.mask_floor / 4

    @cached_property
    def smallest(self) -> float:
        """Below this, numbers lose precision on their way to zero."""
        return float(ml_dtypes.finfo(self.dtype.numpy()).smallest_normal)


# fp16's floor leaves a quarter of the range to the scores, and its steps of 32 swallow small ones,
# as fp32's own limit does. bf16's leaves room for kernels that multiply scores by log2(e).
HALF_FORMATS = {
    Precision.FP16: HalfFormat(Precision.FP16, ir.DataType.FLOAT16, 6, mask_floor=49152.0),
    Precision.BF16: HalfFormat(Precision.BF16, ir.DataType.BFLOAT16, 13, mask_floor=2.0**100),
}
