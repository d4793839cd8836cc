"""Scales and rounding for fp8 in its E4M3 form, which has four significant bits up to 448.

Its error is relative, so a range that is too wide costs nothing until values fall below 2^-6.
"""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from lpconvert.quant.qparams import QuantParams

E4M3 = ml_dtypes.float8_e4m3fn
LARGEST = 448
PEAK = LARGEST // 2
"""What a tensor's largest value is scaled to, so that new samples and GPTQ have room."""
_LEAST_EXPONENT = -60


@dataclass(frozen=True)
class Fp8Params(QuantParams):
    zero_point: int = 0
    signed: bool = True

    @classmethod
    def with_room(cls, peak: float) -> "Fp8Params":
        """A power of two, by which scaling is exact."""
        exponent = math.ceil(math.log2(peak / PEAK)) if peak else _LEAST_EXPONENT
        return cls(2.0 ** max(exponent, _LEAST_EXPONENT))

    @classmethod
    def filled_by(cls, peak: float) -> "Fp8Params":
        return cls(max(float(np.float32(peak / LARGEST)), 2.0**_LEAST_EXPONENT))

    @property
    def dtype(self) -> type[np.generic]:
        return E4M3

    @property
    def low(self) -> float:
        return -self.high

    @property
    def high(self) -> float:
        return self.scale * LARGEST


def nearest_fp8(steps: np.ndarray) -> np.ndarray:
    """A cast alone would turn a value beyond the range into NaN."""
    return np.clip(steps, -LARGEST, LARGEST).astype(E4M3)
