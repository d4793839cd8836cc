"""What to do where a GPU's TF32, which the original suffers too, leaves no room in the budget.

Raising nodes to fp32 cannot help there, since their products run in TF32. The result is then held
to the budget with TF32 switched off, and the report says so.
"""

from dataclasses import replace

import onnx_ir as ir

from lpconvert.commands.final_check import Verdict, judge
from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.errors import SampleError
from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.evaluate.session import open_faithfully
from lpconvert.passes.emulate_tf32 import tf32_operands
from lpconvert.progress import track
from lpconvert.samples import Samples
from lpconvert.samples.run import first_samples, run_samples
from lpconvert.search.reference_cache import within_token_limit
from lpconvert.search.trials import confirming_limit
from lpconvert.target import Target

# TF32 has fp16's digits. Past half of the noise allowed, next to nothing could be lowered as well.
_MOST_OF_BUDGET = 0.5
_OPTION = "the CUDA provider's option use_tf32=0"


def search_target(
    reference: ReferenceModel, budget: Budget, metrics: MetricSettings, target: Target
) -> Target:
    """`target`, or a copy without TF32 if that leaves no room on the calibration samples."""
    noise = _crowding_noise(reference, reference.calib, budget, metrics, target)
    return target if noise is None else replace(target, tf32=False)


def judge_on_target(
    reference: ReferenceModel,
    converted: ir.Model,
    samples: Samples,
    role: str,
    budget: Budget,
    metrics: MetricSettings,
    target: Target | None,
) -> Verdict:
    """As `judge`, with a second look at a result that fails only in TF32."""
    default = judge(reference, converted, samples, role, budget, metrics, target)
    if default.passed is not False or target is None or not target.tf32:
        return default
    if not any(tf32_operands(converted)):
        return default
    exact = judge(reference, converted, samples, role, budget, metrics, replace(target, tf32=False))
    if not exact.passed:
        return default
    sets = dict.fromkeys([samples, reference.calib])
    noises = (_crowding_noise(reference, x, budget, metrics, target) for x in sets)
    if (noise := next((x for x in noises if x is not None), None)) is None:
        default.warnings.append(f"The result would hold the budget with {_OPTION}.")
        return default
    miss = next(check.detail for check in default.checks if not check.passed)
    exact.measured = replace(exact.measured, detail=f"{exact.measured.detail} TF32 was off.")
    exact.warnings.insert(
        0,
        f"The budget holds only with {_OPTION}. By default, GPUs since Ampere run fp32 products "
        f"in TF32, where the original itself scores {sqnr_db(1.0, noise):.1f} dB, and the result "
        f"fails: {miss}",
    )
    return exact


def _crowding_noise(
    reference: ReferenceModel,
    samples: Samples | None,
    budget: Budget,
    metrics: MetricSettings,
    target: Target,
) -> float | None:
    """The original's noise ratio in TF32, if that takes up too much of the budget."""
    if not target.tf32 or samples is None or reference.session is None:
        return None
    samples = within_token_limit(first_samples(samples, confirming_limit(samples)), metrics)
    expected = track(run_samples(reference.session, samples), "Measuring in TF32", len(samples))
    session = open_faithfully(reference.model, reference.runtime, target)
    try:
        measured = metrics.measure(expected, session, samples)
    except SampleError:  # a sample that does not run is reported where it is used
        return None
    has_room = budget.holds(measured) and budget.excess(measured) <= _MOST_OF_BUDGET
    return None if has_room else measured.noise_ratio
