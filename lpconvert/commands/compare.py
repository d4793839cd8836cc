"""The compare command: a verdict on a model that any tool has converted."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from lpconvert.commands.as_written import open_as_written
from lpconvert.commands.destinations import (
    check_destinations,
    describe_file,
    input_files,
    resolved_config,
    write_reports,
)
from lpconvert.commands.engine_check import EngineCheck, check_engine
from lpconvert.commands.final_check import Verdict, add_evidence, judge, metrics_for, not_measured
from lpconvert.commands.inspect import infer_what_can_be
from lpconvert.commands.old_versions import require_onnx, require_runtime
from lpconvert.commands.on_device import add_gpu_findings
from lpconvert.commands.reference_model import ReferenceModel, open_reference
from lpconvert.errors import ConfigError, ModelError, RunError, naming_memory_errors
from lpconvert.evaluate.budget import Budget, size_check
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.op_precisions import count_ops, describe_nodes
from lpconvert.evaluate.session import check_loads, needs_emulation
from lpconvert.graph.walk import name_of
from lpconvert.model_io import LoadedModel, ModelSource, load_model, path_of
from lpconvert.passes.prepare import prepare
from lpconvert.plan import Precision, narrowest
from lpconvert.progress import stage
from lpconvert.results import Check, ModelFile, NodeResult, Report
from lpconvert.settings.config import Config
from lpconvert.settings.options import BudgetOptions
from lpconvert.target import Target, load_target


@naming_memory_errors()
@stage("Comparing")
def compare(original: ModelSource, converted: ModelSource, config: Config) -> Report:
    settings = config.settings
    if settings.eval is None and settings.loader is None:
        raise ConfigError("compare needs samples: add --eval DATA.")
    if isinstance(converted, Path) and not converted.is_file():
        load_model(converted)  # raises the error that says what is there instead
    reference = open_reference(original, settings, None, loader_is_eval=True)
    assert reference.eval is not None
    size = converted.stat().st_size if isinstance(converted, Path) else converted.size
    described = ModelFile(str(converted), size, "", 0)
    inputs = [*reference.file.files, path_of(converted), *input_files(config, original)]
    # Only a target with a builder of its own has a say in how another tool's file is checked.
    named = load_target(settings.target) if settings.target else None
    target = named if named is not None and named.builds_engine else None
    engine, nodes = EngineCheck(), list[NodeResult]()
    try:
        file = load_model(converted)
        described, inputs = describe_file(file), [*inputs, *file.files]
        typed = load_model(converted).model
        infer_what_can_be(typed)
        nodes = describe_nodes(typed, None)
        check_destinations(settings.report, inputs)
        require_onnx(typed, str(converted))
        require_runtime(typed, str(converted), reference.runtime, target)
        if target is not None:
            engine = check_engine(reference, typed, target, settings, converted)
        # Inference may mend a declared type, but only its types show what bf16 does on a GPU.
        has_bf16 = Precision.BF16 in _precisions(nodes)
        check_loads(typed if has_bf16 else file.model, reference.runtime, target)
        verdict = _measure(reference, file, nodes, config, target)
    except (ModelError, RunError) as error:
        check_destinations(settings.report, inputs)
        verdict = not_measured(reference, "The converted model is invalid.")
        verdict.checks = [_invalid(error)]
    nodes = engine.applied(nodes, verdict)
    ratio = described.size_bytes / reference.file.size
    if settings.max_size is not None:
        verdict.checks.append(size_check(ratio, settings.max_size))
    report = Report(
        command="compare",
        changed=described.hash != reference.file.digest,
        original=describe_file(reference.file),
        model=described,
        size_ratio=ratio,
        sources=reference.sources,
        warnings=[*reference.notes, *verdict.warnings],
        target=None if target is None else target.name,
        engine=engine.result,
        ops=count_ops(nodes),
        nodes=[replace(x, evidence=verdict.findings.by_node.get(x.name)) for x in nodes],
        config=resolved_config(config, "compare"),
        **verdict.report_fields(),
    )
    write_reports(report, settings.report)
    return report


def _measure(
    reference: ReferenceModel,
    file: LoadedModel,
    nodes: list[NodeResult],
    config: Config,
    target: Target | None,
) -> Verdict:
    assert reference.eval is not None
    model, present = file.model, _precisions(nodes)
    lowest = narrowest(present - _precisions(describe_nodes(reference.model, None)) or present)
    limits = config.settings.only(BudgetOptions)
    budget = Budget.from_options(limits, lowest)
    metrics = MetricSettings.for_model(reference.model, limits)
    # These checks come before prepare, which would repair faults that a runtime will not.
    disorder = _check_any_order(model, reference)
    session = open_as_written(file.path, reference.runtime, optimise=target is None).session
    prepare(model)
    _check_interface(reference.model, model)
    if file.digest != reference.file.digest:  # a copy has the same quirks as its original
        reference.unfuse_quantizers(beside_half=needs_emulation(model, reference.runtime))
    metrics = metrics_for(reference, metrics, budget)
    verdict = judge(reference, model, reference.eval, "eval", budget, metrics, session=session)
    add_gpu_findings(verdict, reference, model, reference.eval, metrics, target)
    add_evidence(verdict, reference, reference.model, model, reference.eval)
    if disorder is not None:
        verdict.checks.append(_invalid(disorder))
    return verdict


def _check_interface(original: ir.Model, converted: ir.Model) -> None:
    """A number may change its type, but not into text."""
    for side in ("inputs", "outputs"):
        wanted, found = (
            {(name_of(x), x.dtype == ir.DataType.STRING) for x in getattr(model.graph, side)}
            for model in (original, converted)
        )
        if missing := sorted(found - wanted if side == "inputs" else wanted - found):
            names = ", ".join(name for name, _ in missing)
            raise ModelError(f"the two models differ in their {side}: {names}.")


def _precisions(nodes: list[NodeResult]) -> set[str | None]:
    found = {node.precision for node in nodes} | {node.storage for node in nodes}
    return found - {None, Precision.FP32, Precision.OTHER}


def _check_any_order(model: ir.Model, reference: ReferenceModel) -> ModelError | None:
    """Nodes out of order are invalid too, but ONNX Runtime runs them, so they can be measured."""
    try:
        reference.check_valid(model)
    except ModelError as error:
        with suppress(ValueError):  # a cycle, which the checker reports again
            model.graph.sort()
        reference.check_valid(model)
        return error
    return None


def _invalid(error: Exception) -> Check:
    return Check("valid", None, None, None, False, f"The converted model is invalid: {error}")
