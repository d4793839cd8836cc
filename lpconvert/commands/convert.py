"""One conversion, stage by stage.

load -> prepare -> fuse -> calibrate -> plan -> lower -> measure -> report, save
                                          ^---- search ----'
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import onnx_ir as ir

from lpconvert.analysis.runtime_versions import oldest_runtime
from lpconvert.commands.cache_types import cache_hints, cache_notes
from lpconvert.commands.checked_fusion import Fused, fuse_checked
from lpconvert.commands.cpu_speed import cpu_speed_notes
from lpconvert.commands.destinations import (
    Destination,
    check_destinations,
    describe_file,
    input_files,
    resolved_config,
    write_reports,
)
from lpconvert.commands.engine_check import check_engine, refuse_zero_points
from lpconvert.commands.final_check import (
    SYNTHETIC,
    Verdict,
    add_evidence,
    metrics_for,
    not_measured,
)
from lpconvert.commands.fusion_choice import choose_rules, protecting, runtime_ops_hints
from lpconvert.commands.interrupted import save_interrupted
from lpconvert.commands.lowering import Lowered, LoweringStages
from lpconvert.commands.old_versions import require_runtime, upgrade_notes
from lpconvert.commands.on_device import add_gpu_findings, add_speed
from lpconvert.commands.reference_model import ReferenceModel, open_reference
from lpconvert.commands.tf32_check import judge_on_target
from lpconvert.errors import ConfigError, LpconvertError, ModelError, RunError, naming_memory_errors
from lpconvert.evaluate.budget import Budget, size_check
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.op_precisions import count_ops, describe_nodes
from lpconvert.evaluate.session import check_loads, open_faithfully
from lpconvert.graph.gc_threshold import collecting_in_step_with
from lpconvert.graph.walk import all_nodes, name_of, op_name, opset_of
from lpconvert.model_io import ModelSource, path_of, stage_model, write_text
from lpconvert.model_io.temporary import temporary_folder
from lpconvert.plan import Plan, Precision
from lpconvert.precisions.blockwise.options import asks_for_blocks, check_block_options
from lpconvert.precisions.int8.kernel_check import integer_kernels
from lpconvert.precisions.int8.prepare import check_dynamic_options, check_int8_options
from lpconvert.precisions.plan_file import SavedPlan, plan_text, read_plan, structure_hash
from lpconvert.progress import stage
from lpconvert.results import Check, ModelFile, NodeResult, Report
from lpconvert.samples import Samples
from lpconvert.search.trials import SearchInterrupted
from lpconvert.settings.config import Config
from lpconvert.settings.options import BudgetOptions, QuantizationOptions, flag_of
from lpconvert.target import choose_target


@dataclass(frozen=True)
class _Conversion:
    precision: Precision
    ending: str


_CONVERSIONS = {
    "fp16": _Conversion(Precision.FP16, "fp16.onnx"),
    "bf16": _Conversion(Precision.BF16, "bf16.onnx"),
    "int8": _Conversion(Precision.INT8, "int8.onnx"),
    "fp8": _Conversion(Precision.FP8, "fp8.onnx"),
    "int4": _Conversion(Precision.INT4, "int4.onnx"),
    "fuse": _Conversion(Precision.FP32, "fused.onnx"),
}
_NO_OUTPUT = (
    "a ModelProto has no folder for its result to go to. Give output='NAME.onnx', and read it "
    "with onnx.load, or dry_run=True for the report alone."
)


@naming_memory_errors()
def convert(command: str, path: ModelSource, config: Config) -> Report:
    conversion = _Pipeline(command, path, config)
    with collecting_in_step_with(conversion.reference.model):
        return conversion.run()


class _Pipeline:
    def __init__(self, command: str, path: ModelSource, config: Config) -> None:
        self.name, given = command, config.settings
        self.command = _CONVERSIONS[given.format if command == "quantize" else command]
        self.target = choose_target(given.target, self.command.precision, given.runtime_ops)
        self.settings = replace(given, target=self.target.name)
        # `fuse` changes no arithmetic, so what a target's kernels round is no part of its verdict.
        self.measured_for = None if self.command.precision is Precision.FP32 else self.target
        self.config = replace(config, settings=self.settings)
        limits = self.settings.only(BudgetOptions)
        self.budget = Budget.from_options(limits, self.command.precision)
        self.destination = Destination.for_input(path, self.command.ending, self.settings.output)
        if path_of(path) is None and self.settings.output is None and not self.settings.dry_run:
            raise ConfigError(_NO_OUTPUT)
        self._check_settings()
        self.reference: ReferenceModel = open_reference(path, self.settings, self.command.precision)
        self.budget = Budget.from_options(limits, self.reference.coarsest(self.command.precision))
        self.metrics = MetricSettings.for_model(self.reference.model, limits)

    def run(self) -> Report:
        self._check_destinations()
        refuse_zero_points(self.reference.model, self.target)
        as_deployed = self.reference.session
        if self.name != "fuse":
            self.reference.unfuse_quantizers(
                beside_half=self.target.leaves_half(self.command.precision)
            )
        self.metrics = metrics_for(self.reference, self.metrics, self.budget)
        file = self.settings.plan
        saved = read_plan(file, *self._plan_identity()) if file else None
        rules, notes = choose_rules(self.command.precision, self.target, self.settings, saved)
        policy = protecting(self.config.policy, saved)
        fused = fuse_checked(self.reference, rules, policy, self.target)
        fused = replace(fused, notes=[*notes, *fused.notes])
        nodes = [*all_nodes(self.reference.model.graph), *all_nodes(fused.model.graph)]
        self.config.policy.check_overrides(map(name_of, nodes), map(op_name, nodes))
        try:
            lowered = self._stages().lower(fused.model, saved.plan if saved else None)
        except SearchInterrupted as best:
            self._check_loads(model := self.reference.as_published(best.model, is_converted=True))
            path, source = self.destination.interrupted_model, self.reference.file
            message = save_interrupted(model, best.outcome, path, source, self.settings)
            raise KeyboardInterrupt(message) from None
        is_converted = lowered.recipe is not None
        lowered.model = self.reference.as_published(lowered.model, is_converted=is_converted)
        if not is_converted:  # nothing was lowered, so both sides have the same quirks
            self.reference.session = as_deployed
        self._check_loads(lowered.model)
        return self._save(fused, lowered, self._judge(lowered))

    def _check_settings(self) -> None:
        settings = self.settings
        options = settings.only(QuantizationOptions)
        has_calib = settings.calib is not None or settings.loader is not None
        if options.dynamic and self.command.precision.is_quantized:
            check_dynamic_options(self.target, options)
        if asks_for_blocks(options):
            check_block_options(
                self.target, options, has_samples=has_calib, may_run=settings.verify
            )
        elif self.command.precision.is_quantized:
            check_int8_options(self.target, options, has_samples=has_calib, may_run=settings.verify)
        if self.budget.explicit:
            flag = flag_of(self.budget.explicit[0])
            if not settings.verify:
                raise ConfigError(f"{flag} cannot be measured with --no-verify.")
            if all(source is None for source in (settings.calib, settings.eval, settings.loader)):
                raise ConfigError(f"{flag} needs samples to be measured on: add --calib or --eval.")

    def _check_destinations(self) -> None:
        settings, to = self.settings, self.destination
        if not settings.dry_run:
            results = [to.model, to.report, to.failed_report, settings.save_plan]
            results += [to.failed_model] * settings.keep_failed
            results += [path for path in settings.report if path.resolve() != to.report.resolve()]
            file = self.reference.file
            check_destinations(results, [*file.files, *input_files(self.config, file.path)])

    def _stages(self) -> LoweringStages:
        return LoweringStages(
            self.reference,
            self.command.precision,
            self.target,
            self.settings,
            self.config.policy,
            self.budget,
            self.metrics,
        )

    def _plan_identity(self) -> tuple[Precision, str, str]:
        return self.command.precision, self.target.name, structure_hash(self.reference.prepared)

    @stage("Checking the result")
    def _check_loads(self, model: ir.Model) -> None:
        """A failure here is lpconvert's own. Measuring then loads the emulated form, if any."""
        runtime = self.reference.runtime
        try:
            self.reference.check_valid(model)
            if self.reference.session is not None:
                require_runtime(model, "the result", runtime, self.measured_for)
                check_loads(model, runtime, self.measured_for)
                if self._verdict_samples(None) is None:
                    open_faithfully(model, runtime, self.measured_for)
        except (ModelError, RunError) as error:
            raise LpconvertError(
                f"the converted model is invalid, so nothing was written: {error} This is a bug "
                "in lpconvert; --exclude-nodes on the node named may get round it."
            ) from error

    def _verdict_samples(self, held_out: Samples | None) -> tuple[Samples, str] | None:
        reference = self.reference
        ranked = {
            "eval": reference.eval,
            # A single stream is replayed whole, and fitting saw most of it.
            "held-out": None if held_out is reference.calib else held_out,
            "calib": reference.calib,
            SYNTHETIC: reference.probes,
        }
        found = [(samples, role) for role, samples in ranked.items() if samples is not None]
        return found[0] if found and reference.session is not None else None

    def _judge(self, lowered: Lowered) -> Verdict:
        reference, chosen = self.reference, self._verdict_samples(lowered.held_out)
        if chosen is None:
            return not_measured(reference, reference.not_measured)
        samples, role = chosen
        metrics = replace(self.metrics, metric=None) if role == SYNTHETIC else self.metrics
        verdict = judge_on_target(
            reference, lowered.model, samples, role, self.budget, metrics, self.measured_for
        )
        verdict.checks += [Check("search", None, None, None, False, x) for x in lowered.failures]
        add_gpu_findings(verdict, reference, lowered.model, samples, metrics, self.measured_for)
        if lowered.recipe is not None:
            add_evidence(verdict, reference, lowered.fp32, lowered.model, samples)
        if self._has_cpu_kernels(lowered) and verdict.outputs:
            add_speed(verdict, reference, lowered.model, samples, reference.runtime.on_cpu())
        return verdict

    def _has_cpu_kernels(self, lowered: Lowered) -> bool:
        if lowered.recipe is None or self.reference.session is None:
            return False
        return self.command.precision.is_quantized and self.target.int8.cpu_kernels

    @stage("Describing the nodes")
    def _nodes(self, lowered: Lowered, verdict: Verdict) -> list[NodeResult]:
        recipe, plan, findings = lowered.recipe, lowered.plan, verdict.findings
        scales = recipe.scales(plan) if recipe is not None and plan is not None else {}
        runtime = self.reference.runtime
        kernels = integer_kernels(lowered.model, runtime) if self._has_cpu_kernels(lowered) else {}
        return [
            replace(
                node,
                kernel=kernels.get(node.name),
                scales=dict(scales[node.name]) if node.name in scales else node.scales,
                evidence=findings.by_node.get(node.name),
            )
            for node in describe_nodes(lowered.model, lowered.explained or plan)
        ]

    def _save(self, fused: Fused, lowered: Lowered, verdict: Verdict) -> Report:
        settings, to, source = self.settings, self.destination, self.reference.file
        engine = check_engine(self.reference, lowered.model, self.target, settings)
        nodes = engine.applied(self._nodes(lowered, verdict), verdict)
        changed = bool(fused.kinds) or lowered.recipe is not None
        warnings = [*self.reference.notes, *fused.notes, *lowered.notes, *verdict.warnings]
        misses = any(check.output and not check.passed for check in verdict.checks)
        if misses and lowered.recipe and self.reference.calib is None and settings.plan is None:
            warnings.append("--eval only judges. With --calib, a search tries to meet the budget.")
        warnings += cache_notes(lowered.model, settings)
        warnings += upgrade_notes(lowered.model, self.target)
        if self.name == "fuse" and not changed:
            warnings.append("There was nothing to fuse.")
        warnings += cpu_speed_notes(lowered.model, self.command.precision, self.target)
        with stage("Writing the model"), ExitStack() as stack:
            place = to.model
            if settings.dry_run:  # the size and hash are those of real bytes, even so
                place = stack.enter_context(temporary_folder()) / place.name
            external = settings.external_data or source.has_external_data
            staged = stack.enter_context(
                stage_model(lowered.model, place, external_data=external, protect=source.files)
            )
            ratio = staged.size / source.size
            if settings.max_size is not None:
                verdict.checks.append(size_check(ratio, settings.max_size))
            failed = verdict.passed is False
            path = to.failed_model if failed and settings.keep_failed else to.model
            staged.rename(place.with_name(path.name))
            report = Report(
                command=self.name,
                changed=changed,
                original=describe_file(source),
                model=ModelFile(str(path), staged.size, staged.digest, opset_of(lowered.model)),
                written=not settings.dry_run and (settings.keep_failed or not failed),
                size_ratio=ratio,
                target=settings.target,
                sources=self.reference.sources,
                warnings=warnings,
                hints=cache_hints(self.name, lowered.model, settings)
                + runtime_ops_hints(
                    self.reference.model,
                    self.command.precision,
                    self.target,
                    settings,
                    self.config.policy,
                ),
                min_onnxruntime=oldest_runtime(lowered.model, self.target.oldest_release),
                engine=engine.result,
                ops=count_ops(nodes),
                fusions=fused.results,
                search=lowered.search,
                nodes=nodes,
                config=resolved_config(self.config, self.name),
                **verdict.report_fields(),
            )
            if report.written:
                staged.commit()
        if not settings.dry_run:
            self._write_beside(report, lowered.plan, fused.kinds)
        return report

    @stage("Writing the reports")
    def _write_beside(self, report: Report, plan: Plan | None, fusions: list[str]) -> None:
        settings, to = self.settings, self.destination
        if report.passed is False:
            others = [path for path in settings.report if path.resolve() != to.report.resolve()]
            write_reports(report, [to.failed_report, *others])
            return
        write_reports(report, [to.report, *settings.report])
        if not to.failed_model.exists():  # else the old report still describes a file
            to.failed_report.unlink(missing_ok=True)
        if settings.save_plan is not None and plan is not None:
            text = plan_text(SavedPlan(plan, fusions), *self._plan_identity())
            write_text(settings.save_plan, text)
