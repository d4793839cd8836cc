"""Where the installed onnx or ONNX Runtime is too old for a model, say which one is needed."""

import onnx
import onnx_ir as ir

from lpconvert.analysis.runtime_versions import OPTIMISER_ABORTS, unmet_needs
from lpconvert.errors import ConfigError, RunError
from lpconvert.evaluate.session import check_loads
from lpconvert.graph.walk import opset_of
from lpconvert.runtime import Runtime
from lpconvert.target import Target


def require_onnx(model: ir.Model, name: str) -> None:
    """An older opset's schemas would be used in silence, for the types and by the checker."""
    if (opset := opset_of(model)) > (newest := onnx.defs.onnx_opset_version()):
        raise ConfigError(
            f"{name} has opset {opset}, and onnx {onnx.__version__} knows up to {newest}. "
            "Upgrade onnx."
        )


def refuse_known_faults(model: ir.Model, name: str, *, optimise: bool = True) -> None:
    """No verdict may rest on a kernel that is known to be wrong, and a crash explains nothing."""
    for need in unmet_needs(model):
        if need.harm and (optimise or need.harm != OPTIMISER_ABORTS):
            raise ConfigError(f"{name} {need}, which {need.harm}. Upgrade it.")


def require_runtime(model: ir.Model, name: str, runtime: Runtime, target: Target | None) -> None:
    """Raise only if the installed release is to blame. It may run more than is known of it."""
    refuse_known_faults(model, name, optimise=target is None or not target.builds_engine)
    if needs := unmet_needs(model):
        try:
            check_loads(model, runtime, target)
        except RunError as error:
            raise ConfigError(f"{name} {needs[0]}. Upgrade it.") from error


def upgrade_notes(model: ir.Model, target: Target) -> list[str]:
    needs = [] if target.builds_engine else unmet_needs(model, target.oldest_release)
    return [f"The result {need}." for need in needs[:1]]
