"""The final measurement of a converted model, and what it means for the budget."""

import math
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import onnx_ir as ir

from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.errors import ConfigError, SampleError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.continuations import continuations
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.metrics import ErrorAccumulator, sqnr_db
from lpconvert.evaluate.output_warnings import output_warnings, unmeasured
from lpconvert.evaluate.outputs.errors import OutputErrors
from lpconvert.evaluate.per_node import Findings, gather_evidence
from lpconvert.evaluate.session import emulated_rounding, open_faithfully
from lpconvert.graph.walk import ENDLESS
from lpconvert.progress import stage, track
from lpconvert.results import Check, Continuation, HowMeasured, OutputResult
from lpconvert.runtime import Session
from lpconvert.samples import Samples
from lpconvert.samples.run import run_samples
from lpconvert.target import Target
from lpconvert.version import versions
from lpconvert.wording import counted

SYNTHETIC = "synthetic"
_TRACED_PROMPT_TOKENS = 48
_DATA_PHRASES = {
    "eval": ("evaluation sample", ""),
    "calib": ("calibration sample", ""),
    "held-out": ("calibration sample", " held out from fitting"),
    SYNTHETIC: ("synthetic input", ", which can say little about real data and gate nothing"),
}


@dataclass
class Verdict:
    measured: HowMeasured
    outputs: list[OutputResult] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    continuations: list[Continuation] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    worst_sample: int | None = None
    noise: float = 0.0
    """Over the signal, in the worst output."""
    is_complete: bool = True
    """False if a gated output gave nothing to measure."""

    @property
    def passed(self) -> bool | None:
        if not all(check.passed for check in self.checks):
            return False
        return True if self.checks and self.is_complete else None

    def report_fields(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "measured": self.measured,
            "outputs": self.outputs,
            "continuations": self.continuations,
            "checks": self.checks,
            "first_overflow": self.findings.first_overflow,
            "worst_nodes": self.findings.worst_nodes,
            "versions": versions(),
        }


def not_measured(reference: ReferenceModel, why: str) -> Verdict:
    return Verdict(HowMeasured("none", 0, "none", reference.runtime.provider, why))


@stage("Examining the outputs")
def metrics_for(
    reference: ReferenceModel, metrics: MetricSettings, budget: Budget
) -> MetricSettings:
    """With the kinds, the parts and the rows of the original's outputs."""
    sets = [x for x in (reference.calib, reference.eval, reference.probes) if x is not None]
    if reference.session is None or not sets:
        return metrics
    model, runtime = reference.model, reference.runtime
    metrics = metrics.with_parts_and_rows(model, runtime, reference.session, sets[0])
    logits = metrics.kinds.next_token
    if logits is not None and logits.output not in metrics.kinds.ungated:
        return replace(metrics, kl_per_noise=budget.kl_per_noise)
    if "max_kl" in budget.explicit:
        raise ConfigError(
            f"--max-kl applies to {logits.output}, which --gate-outputs leaves out."
            if logits
            else "--max-kl needs next-token logits: an output that scores the whole vocabulary at "
            "each position, without seeing later tokens. This model has none on these samples; "
            "use --min-sqnr or --min-top1."
        )
    return metrics


@stage("Verifying")
def judge(
    reference: ReferenceModel,
    converted: ir.Model,
    samples: Samples,
    role: str,
    budget: Budget,
    metrics: MetricSettings,
    target: Target | None = None,
    session: Session | None = None,
) -> Verdict:
    """`role` says what the samples are: eval, calib, held-out or synthetic.

    `session` runs the converted model where that is a file, which must be run as it is written.
    """
    assert reference.session is not None
    emulated = ", and ".join(emulated_rounding(converted, reference.runtime, target))
    session = session or open_faithfully(converted, reference.runtime, target)
    metrics = replace(metrics, by_channel=role != SYNTHETIC)
    expected = track(run_samples(reference.session, samples), "Measuring", len(samples))
    try:
        measurement = metrics.measure(expected, session, samples)
        logits = measurement.logits
        can_write = logits and not logits.is_broken and role != SYNTHETIC
        kind = metrics.kinds.next_token if can_write else None
        written = list(continuations(reference.session, session, samples, kind)) if kind else []
    except SampleError as error:
        for _ in run_samples(reference.session, samples):  # raises if the sample itself is at fault
            pass
        verdict = not_measured(reference, f"Only the original runs on {error}")
        if role != SYNTHETIC:
            verdict.checks.append(Check("valid", None, None, None, False, verdict.measured.detail))
        return verdict
    noun, remark = _DATA_PHRASES[role]
    detail = f"Measured on {counted(samples.count, noun)}{remark}"
    detail += f", emulating {emulated}." if emulated else "."
    detail += " For a verdict, add --eval DATA." * (role == SYNTHETIC)
    method, provider = "emulated" if emulated else "native", reference.runtime.provider
    verdict = Verdict(
        HowMeasured(role, samples.count, method, provider, detail, measurement.metric),
        [_result(errors, metrics, samples) for errors in measurement.by_output.values()],
        continuations=written,
        worst_sample=_sample_at(max(x.worst_sample() for x in measurement.outputs)[1], samples),
        noise=measurement.noise_ratio,
    )
    if measurement.cache is not None:
        pooled = replace(measurement.cache.result(), worst_sample_sqnr_db=None, gated=False)
        verdict.outputs.append(pooled)
    if role != SYNTHETIC:
        budget.require_measurable(measurement)
        verdict.checks = budget.checks(measurement)
        verdict.is_complete = budget.min_metric is not None or not unmeasured(measurement)
    was_told = reference.calib is not None and reference.calib.leaves_cache_untried
    if role == "held-out" and samples.leaves_cache_untried and not was_told:
        verdict.warnings.append(
            "The held-out samples are too short for steps on the cache, so they say little of how "
            "the model generates. Remove the shortest samples, or add longer ones with --eval."
        )
    if reference.own_noise:
        verdict.warnings.append(_randomness_warning(reference.own_noise))
    verdict.warnings += output_warnings(measurement, metrics, budget, is_real=role != SYNTHETIC)
    return verdict


def _result(errors: OutputErrors, metrics: MetricSettings, samples: Samples) -> OutputResult:
    def described(source: ErrorAccumulator) -> OutputResult:
        result = source.result()
        worst = samples.label(_sample_at(source.worst_sample()[1], samples))
        return replace(
            result,
            worst_sample=None if result.worst_sample_sqnr_db is None else worst,
            is_spectrogram=source.name in metrics.kinds.audio,
            gated=source.name not in metrics.kinds.ungated,
        )

    whole, *parts = map(described, errors.accumulators)
    return replace(whole, parts=parts)


def _sample_at(step: int, samples: Samples) -> int:
    return next(islice(chain.from_iterable(samples.streams), step, None))


def add_evidence(
    verdict: Verdict,
    reference: ReferenceModel,
    fp32: ir.Model,
    converted: ir.Model,
    samples: Samples,
) -> None:
    """This closes the original's session, to make room for the weights that tracing loads."""
    if not verdict.outputs:
        return
    assert reference.session is not None
    reference.session.close()
    if samples.are_passages or not samples.state:  # only a few samples are traced
        worst = [x for x in samples.streams if verdict.worst_sample in x]
        samples = samples.select([*worst, *(x for x in samples.streams[:16] if x not in worst)])
    # An overflow at any token may be what failed it.
    tokens = ENDLESS if verdict.passed is False else _TRACED_PROMPT_TOKENS
    verdict.findings = gather_evidence(fp32, converted, samples, reference.runtime, tokens)
    verdict.warnings += verdict.findings.notes


def _randomness_warning(noise: float) -> str:
    gap = f"agree to only {sqnr_db(1.0, noise):.0f} dB" if math.isfinite(noise) else "differ"
    return (
        f"The model draws random numbers, so two runs of the original itself {gap}, and no "
        "result can measure better. Use samples that switch the noise off, or export without it."
    )
