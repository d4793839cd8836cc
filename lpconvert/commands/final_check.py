"""The final measurement of a converted model, and what it means for the budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.errors import SampleError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import Measurement, MetricSettings
from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.evaluate.per_node import Findings, gather_evidence
from lpconvert.evaluate.session import needs_emulation, open_faithfully
from lpconvert.progress import track
from lpconvert.results import Check, HowMeasured, OutputResult
from lpconvert.samples import Samples
from lpconvert.samples.run import run_samples
from lpconvert.target import Target
from lpconvert.version import versions

SYNTHETIC = "synthetic"
_DATA_PHRASES = {
    "eval": "evaluation samples",
    "calib": "calibration samples",
    "held-out": "calibration samples held out from fitting",
    SYNTHETIC: "synthetic inputs, which say little about real data and gate nothing",
}
# Fewer equal predictions than this deserve a warning even where the budget holds.
_WORRYING_AGREEMENT = 0.95


@dataclass
class Verdict:
    measured: HowMeasured
    outputs: list[OutputResult] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    worst_sample: int | None = None

    @property
    def passed(self) -> bool | None:
        return all(check.passed for check in self.checks) if self.checks else None

    def report_fields(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "measured": self.measured,
            "outputs": self.outputs,
            "checks": self.checks,
            "first_overflow": self.findings.first_overflow,
            "worst_nodes": self.findings.worst_nodes,
            "versions": versions(),
        }


def not_measured(reference: ReferenceModel, why: str) -> Verdict:
    return Verdict(HowMeasured("none", 0, "none", reference.runtime.provider, why))


def judge(
    reference: ReferenceModel,
    converted: ir.Model,
    samples: Samples,
    role: str,
    budget: Budget,
    metrics: MetricSettings,
    target: Target | None = None,
) -> Verdict:
    """`role` says what the samples are: eval, calib, held-out or synthetic."""
    assert reference.session is not None
    emulated = needs_emulation(converted, reference.runtime)
    session = open_faithfully(converted, reference.runtime, target)
    expected = track(run_samples(reference.session, samples), "Measuring", len(samples))
    try:
        measurement = metrics.measure(expected, session, samples)
    except SampleError as error:
        for _ in run_samples(reference.session, samples):  # raises if the sample itself is at fault
            pass
        verdict = not_measured(reference, f"Only the original runs on {error}")
        if role != SYNTHETIC:
            verdict.checks.append(Check("valid", None, None, None, False, verdict.measured.detail))
        return verdict
    detail = f"Measured on {len(samples)} {_DATA_PHRASES[role]}"
    detail += ", with 16-bit rounding emulated between nodes." if emulated else "."
    method, provider = "emulated" if emulated else "native", reference.runtime.provider
    verdict = Verdict(
        HowMeasured(role, len(samples), method, provider, detail, measurement.metric),
        [x.result() for x in measurement.outputs],
        worst_sample=measurement.worst_sample,
    )
    if role != SYNTHETIC:
        budget.require_measurable(measurement)
        verdict.checks = budget.checks(measurement)
    if reference.own_noise:
        verdict.warnings.append(_randomness_warning(reference.own_noise))
    verdict.warnings += _warnings(measurement, metrics, budget, role)
    return verdict


def add_evidence(
    verdict: Verdict,
    reference: ReferenceModel,
    fp32: ir.Model,
    converted: ir.Model,
    samples: Samples,
) -> None:
    if verdict.outputs:
        if verdict.worst_sample is not None and not samples.state:  # only a few samples are traced
            others = [[at] for at in range(min(len(samples), 16)) if at != verdict.worst_sample]
            samples = samples.select([[verdict.worst_sample], *others])
        verdict.findings = gather_evidence(fp32, converted, samples, reference.runtime)
        verdict.warnings += verdict.findings.notes


def _randomness_warning(noise: float) -> str:
    gap = f"agree to only {sqnr_db(1.0, noise):.0f} dB" if math.isfinite(noise) else "differ"
    return (
        f"The model draws random numbers, so two runs of the original itself {gap}, and no "
        "result can measure better. Use samples that switch the noise off, or export without it."
    )


def _warnings(
    measurement: Measurement, metrics: MetricSettings, budget: Budget, role: str
) -> Iterator[str]:
    if metrics.mask is not None and not any(x.masked_samples for x in measurement.outputs):
        yield f"No output's leading axes match --mask {metrics.mask}, so it had no effect."
    advice = "Gate on that with --min-top1."
    for output in (x.result() for x in measurement.outputs):
        name, agreement, equal = output.name, output.top1_agreement, output.equal_share
        if role == SYNTHETIC and output.new_non_finite:
            yield f"{name} is not finite on synthetic inputs. Check with --calib."
        elif role != SYNTHETIC and budget.min_top1 is None:
            if agreement is not None and agreement < _WORRYING_AGREEMENT:
                yield f"{1 - agreement:.0%} of the top-1 predictions in {name} changed. {advice}"
            if equal is not None and equal < 1:
                yield f"{1 - equal:.2%} of the values in {name} changed. {advice}"
