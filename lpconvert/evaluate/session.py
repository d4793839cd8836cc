"""Open a model so that its results show its real rounding."""

import re

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.norm_fusion import mixed_norms
from lpconvert.errors import RunError
from lpconvert.graph.walk import all_values, is_tensor_of, producer_of
from lpconvert.passes.emulate_half import emulate_half
from lpconvert.runtime import Runtime, Session
from lpconvert.target import Target

_FP16, _BF16 = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_NO_KERNEL = re.compile("Could not find an implementation|Failed to find kernel")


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
    """Raise RunError if ONNX Runtime's rewrites break the model. None stands for any target."""
    try:
        runtime.open(model)
    except RunError as error:
        # The CPU has few bf16 kernels, but they are looked for only after all the rewrites.
        has_bf16 = any(value.dtype == _BF16 for value in all_values(model.graph))
        if not (runtime.provider == "cpu" and has_bf16 and _NO_KERNEL.search(str(error))):
            raise
    if runtime.provider == "cpu" and (target is None or target.half_ops == "kernels"):
        _check_norms(model)


def _check_norms(model: ir.Model) -> None:
    """Some norms are fused only once they are assigned to a GPU, which no load here can show."""
    for norm in mixed_norms(model):
        if norm.is_certain and _BF16 in norm.dtypes:
            raise RunError(
                f"On CUDA, ONNX Runtime fuses the norm at '{norm.scaling.name}' with its Casts "
                "into a node of two types, for which it has no kernel."
            )


def _is_stored_data(value: ir.Value) -> bool:
    if producer := producer_of(value, "Gather", "Transpose"):
        return is_constant(producer.inputs[0])
    return value.is_initializer()
