"""Build a result into an engine, and hold the report to what the builder made of it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.zero_points import why_not_symmetric
from lpconvert.commands.final_check import Verdict
from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.engines import build_engine, build_model, builder_name
from lpconvert.engines.culprit import first_failing_node
from lpconvert.engines.kernels import Kernel, product_kernels
from lpconvert.errors import BuildError, ModelError, SampleError, brief, first_few
from lpconvert.graph.op_traits import PRODUCTS
from lpconvert.graph.walk import label_of, op_name
from lpconvert.model_io import ModelSource
from lpconvert.plan import Precision, Reason
from lpconvert.progress import stage
from lpconvert.results import Check, EngineResult, NodeResult
from lpconvert.samples import Feed
from lpconvert.samples.synthetic import probe_candidates
from lpconvert.settings.options import Settings
from lpconvert.target import Target
from lpconvert.wording import counted

_NO_EXTRA = (
    "Nothing was built, so TensorRT may yet refuse the model. To check that without a GPU: "
    "pip install 'lpconvert[tensorrt]'"
)


@dataclass(frozen=True)
class EngineCheck:
    result: EngineResult | None = None
    """None for a target without engines."""
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    refusal: str | None = None
    """Why the result fails."""
    excuse: str | None = None
    """Why it does not build, where that is no fault of its own."""

    def applied(self, nodes: Iterable[NodeResult], verdict: Verdict) -> list[NodeResult]:
        """The nodes as the engine runs them. What is wrong with that goes into `verdict`."""
        before = list(nodes)
        after = [
            _as_built(x, self.kernels[x.name]) if x.name in self.kernels else x for x in before
        ]
        if self.refusal:
            verdict.checks.append(Check("engine", None, None, None, False, self.refusal))
        verdict.warnings += filter(None, [self.excuse])
        if missed := [y for x, y in zip(before, after, strict=True) if x.precision != y.precision]:
            shown = first_few([f"{x.name} ({x.kernel})" for x in missed])
            verdict.warnings.append(
                f"TensorRT runs {len(missed)} of the products in a wider type than the file asks "
                f"for, so rounding their operands gains no speed: {shown}."
            )
        unseen = [x.name for x in after if not x.kernel and _is_quantized_product(x)]
        if unseen and self.result is not None and self.result.built:
            verdict.warnings.append(
                f"The engine shows no kernel for {first_few(unseen)}. They may have been folded "
                "away, and are not known to run in 8 bits."
            )
        return after


def refuse_zero_points(model: ir.Model, target: Target) -> None:
    if target.refuses_zero_points and (why := why_not_symmetric(model, target.title)):
        raise ModelError(
            f"{why} Other scales would undo what the model was trained or calibrated for. Quantize "
            "the float model instead, export it with symmetric int8, or choose another --target."
        )


def check_engine(
    reference: ReferenceModel,
    model: ir.Model,
    target: Target,
    settings: Settings,
    file: ModelSource | None = None,
) -> EngineCheck:
    """With `file`, that is built as it is written, and `model` is its typed content."""
    if not target.builds_engine:
        return EngineCheck()
    builder = builder_name()
    if target.refuses_zero_points and (why := why_not_symmetric(model, target.title)):
        return EngineCheck(EngineResult(None, "Nothing was built."), refusal=why)
    if not settings.engine:
        return EngineCheck(EngineResult(None, "Nothing was built, as --no-engine asks."))
    if builder is None:
        return EngineCheck(EngineResult(None, _NO_EXTRA))
    feed = _first_feed(reference, settings.seed)
    shapes = {name: list(x.shape) for name, x in feed.items() if isinstance(x, np.ndarray)}
    try:
        with stage("Building the engine"):
            layers = build_engine(file, feed) if file else build_model(model, feed)
    except BuildError as error:
        result = EngineResult(False, f"{builder} does not build it.", builder, shapes)
        with stage("Building the original's engine"):
            own = _original_error(reference, feed)
        if own is None:
            hint = "" if file else " --no-fuse, or --exclude-nodes on that node, may get round it."
            refusal = f"The original builds, but {_told(error, model, feed)}{hint}"
            return EngineCheck(result, refusal=refusal)
        excuse = "The original does not build either, so no kernel was checked: "
        excuse += _told(own, reference.prepared, feed)
        if own.op != error.op:  # each may have a fault of its own
            excuse += f" With the result, {_told(error, model, feed)}"
        return EngineCheck(result, excuse=excuse)
    detail = (
        f"{builder} built {counted(len(layers), 'layer')} for an Ada GPU. The engine was not run."
    )
    result = EngineResult(True, detail, builder, shapes, len(layers))
    return EngineCheck(result, product_kernels(model, layers))


def _first_feed(reference: ReferenceModel, seed: int) -> Feed:
    for samples in (reference.calib, reference.eval, reference.probes):
        if samples is not None:
            return samples[0]
    with suppress(SampleError):  # a model with fixed shapes needs none
        return next(probe_candidates(reference.prepared, seed))[0]
    return {}


def _original_error(reference: ReferenceModel, feed: Feed) -> BuildError | None:
    """A flaw that preparing mends, such as nodes out of order, must not excuse the result."""
    with suppress(BuildError):
        build_engine(reference.file.path, feed)
        return None
    try:
        build_model(reference.prepared, feed)
    except BuildError as error:
        return error
    return None


def _told(error: BuildError, model: ir.Model, feed: Feed) -> str:
    if error.op:
        what = f"refuses {error.op} '{error.node}'"
    else:
        node = first_failing_node(model, feed)
        what = "fails" if node is None else f"first fails at {op_name(node)} '{label_of(node)}'"
    return f"TensorRT {what}: {brief(error).rstrip('.')}."


def _is_quantized_product(node: NodeResult) -> bool:
    return node.op_type in PRODUCTS and Precision(node.precision).is_quantized


def _as_built(node: NodeResult, kernel: Kernel) -> NodeResult:
    node, asked = replace(node, kernel=str(kernel)), Precision(node.precision)
    order = list(Precision)
    if asked is Precision.OTHER or order.index(kernel.precision) >= order.index(asked):
        return node
    return replace(
        node,
        precision=kernel.precision.value,
        storage=node.storage or asked.value,
        reason=Reason.TARGET.value,
        detail=f"The file asks for {asked}, but TensorRT runs it in {kernel.precision}.",
    )
