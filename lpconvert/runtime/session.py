"""Running a loaded model."""

import copy
import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.errors import RunError, brief, raise_if_out_of_memory
from lpconvert.runtime.library import ort

_BF16, _BF16_TENSOR = ir.DataType.BFLOAT16, "tensor(bfloat16)"


class Session:
    """A loaded model that takes and returns numpy arrays by name."""

    def __init__(self, native: Any, keep_alive: object = None) -> None:
        self.native, self.keep_alive = native, keep_alive
        self._fixed: Mapping[str, Any] = {}
        self._input_types = {arg.name: arg.type for arg in native.get_inputs()}
        self.output_names: list[str] = [arg.name for arg in native.get_outputs()]
        self.output_types: list[str] = [arg.type for arg in native.get_outputs()]

    def with_inputs(self, fixed: Mapping[str, Any]) -> "Session":
        """The same loaded model, with these added to every feed."""
        session = copy.copy(self)
        session._fixed = fixed
        return session

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        feed = {**feed, **self._fixed}
        inputs = {
            name: self._fitted(name, feed[name]) for name in feed if name in self._input_types
        }
        try:
            return dict(zip(self.output_names, self._results(inputs), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise_if_out_of_memory(error)
            raise RunError(f"ONNX Runtime cannot run the model: {brief(error)}") from error

    def close(self) -> None:
        """Free its memory, whoever still holds it. It cannot run again."""
        self.native = self.keep_alive = None

    def _results(self, inputs: dict[str, Any]) -> list[Any]:
        if _BF16_TENSOR not in self.output_types:
            return list(self.native.run(None, inputs))
        wrap = ort().OrtValue.ortvalue_from_numpy
        values = {x: wrap(y) if isinstance(y, np.ndarray) else y for x, y in inputs.items()}
        return [_to_numpy(x) for x in self.native.run_with_ort_values(None, values)]

    def _fitted(self, name: str, data: Any) -> Any:
        """One sample feeds both models, though only one may have 16-bit inputs."""
        if self._input_types[name] == _BF16_TENSOR:
            bits = np.asarray(data, _BF16.numpy(), order="C")
            return ort().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(_BF16))
        wanted = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
        wanted |= {"tensor(double)": np.float64}
        dtype = wanted.get(self._input_types[name])
        with np.errstate(over="ignore"):
            return data if dtype is None else np.asarray(data, dtype)


def _to_numpy(value: Any) -> Any:
    """ONNX Runtime does not know numpy's bf16, so such a result is copied out and widened."""
    if value.data_type() != _BF16_TENSOR:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), math.prod(value.shape()) * _BF16.bitwidth // 8)
    return np.frombuffer(data, _BF16.numpy()).reshape(value.shape()).astype(np.float32)
