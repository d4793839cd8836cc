"""An activation's quantization parameters: real = scale * (integer - zero_point)."""

from dataclasses import dataclass

import numpy as np

# For a tensor that is always zero. It is small so that an int32 bias keeps its precision.
_EMPTY_SCALE = 2.0**-16
_MIN_SCALE = 1e-20


@dataclass(frozen=True)
class QuantParams:
    scale: float
    zero_point: int
    signed: bool

    @classmethod
    def covering(cls, low: float, high: float, *, symmetric: bool) -> "QuantParams":
        """Symmetric int8, or uint8. Zero is always representable, since padding must be exact."""
        low, high = min(low, 0.0), max(high, 0.0)
        step = max(-low, high) / 127 if symmetric else (high - low) / 255
        scale = float(np.float32(max(step, _MIN_SCALE) if step else _EMPTY_SCALE))
        return cls(scale, 0 if symmetric else min(round(-low / scale), 255), symmetric)

    @property
    def dtype(self) -> type[np.generic]:
        return np.int8 if self.signed else np.uint8

    @property
    def low(self) -> float:
        return self.scale * ((-127 if self.signed else 0) - self.zero_point)

    @property
    def high(self) -> float:
        return self.scale * ((127 if self.signed else 255) - self.zero_point)
