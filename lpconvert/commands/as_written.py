"""Run a user's file as it is written, so that a mistake in `prepare` cannot cancel out."""

from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.wide_offsets import offset_arithmetic
from lpconvert.errors import ModelError, RunError
from lpconvert.evaluate.session import needs_emulation, open_faithfully
from lpconvert.graph.tensor_slots import tensor_slots
from lpconvert.graph.walk import HALF_TYPES, all_nodes, all_values
from lpconvert.model_io import ModelSource, load_model
from lpconvert.passes.exact_block_products import exact_block_products
from lpconvert.passes.prepare import normalise
from lpconvert.passes.published_types import to_fp32
from lpconvert.runtime import Runtime, Session


@dataclass(frozen=True)
class OpenedFile:
    session: Session
    is_emulated: bool = False
    refusal: str = ""
    """Why ONNX Runtime did not load the file itself, where a copy runs in its place."""


def open_as_written(
    path: ModelSource, runtime: Runtime, *, optimise: bool = True, emulate: bool = True
) -> OpenedFile:
    """A file's session. Where a copy has to run instead, no constant of it is folded or merged."""
    file = load_model(path)
    if emulate and _may_hold_half(file.model):
        normalise(typed := load_model(path).model)
        if needs_emulation(typed, runtime):
            return OpenedFile(open_faithfully(typed, runtime), is_emulated=True)
    try:
        return OpenedFile(runtime.open_file(file, optimise=optimise))
    except RunError as error:
        refusal = error
    if file.has_external_data:  # ONNX Runtime follows fewer links to data than the loader does
        with suppress(RunError):
            return OpenedFile(runtime.open(file.model, optimise=optimise))
    with suppress(ModelError, RunError):
        normalise(file.model)
        # Many ops have no float64 kernel.
        to_fp32(file.model, [ir.DataType.DOUBLE], offset_arithmetic(file.model))
        return OpenedFile(runtime.open(file.model, optimise=optimise), refusal=str(refusal))
    raise refusal


def open_with_exact_inputs(path: ModelSource, runtime: Runtime) -> Session:
    """A file whose block-wise products read their inputs as they are, as in an emulated model."""
    normalise(model := load_model(path).model)
    return runtime.open(exact_block_products(model), optimise=False)


def _may_hold_half(model: ir.Model) -> bool:
    """Whether types are worth inferring. A 16-bit type is declared, stored or an attribute."""
    named = (
        attribute.value
        for node in all_nodes(model.graph)
        for name, attribute in node.attributes.items()
        if name == "to" or name.endswith("type")
    )
    return (
        bool(model.functions)
        or any(value.dtype in HALF_TYPES for value in all_values(model.graph))
        or any(slot.tensor.dtype in HALF_TYPES for slot in tensor_slots(model))
        or any(code in HALF_TYPES for code in named)
    )
