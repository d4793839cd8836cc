"""Open a model so that its results show its real rounding."""

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.graph.walk import all_values, is_tensor_of, producer_of
from lpconvert.passes.emulate_half import emulate_half
from lpconvert.runtime import Runtime, Session
from lpconvert.target import Target

_FP16, _BF16 = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def needs_emulation(model: ir.Model, runtime: Runtime) -> bool:
    """Whether running `model` as it is would hide its rounding, or could not be done at all."""
    if runtime.provider == "cuda":  # numpy has no bf16 to feed or fetch
        return any(is_tensor_of(x, _BF16) for x in (*model.graph.inputs, *model.graph.outputs))
    return any(
        value.dtype == _BF16 or (value.dtype == _FP16 and not _is_stored_data(value))
        for value in all_values(model.graph)
    )


def open_faithfully(model: ir.Model, runtime: Runtime, target: Target | None = None) -> Session:
    """A session whose results show the real rounding of a prepared, typed model."""
    if needs_emulation(model, runtime):
        return runtime.open(emulate_half(model), optimise=False)
    return runtime.open(model)


def check_loads(model: ir.Model, runtime: Runtime, target: Target | None) -> None:
    """Raise RunError if ONNX Runtime would refuse the model. The CPU cannot load bf16 as it is."""
    if not any(value.dtype == _BF16 for value in all_values(model.graph)):
        runtime.open(model)


def _is_stored_data(value: ir.Value) -> bool:
    if producer := producer_of(value, "Gather", "Transpose"):
        return is_constant(producer.inputs[0])
    return value.is_initializer()
