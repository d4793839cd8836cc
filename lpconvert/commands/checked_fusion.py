"""The fusion stage: fuse, check against the original, and undo what disagrees."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.errors import LpconvertError, RunError, SampleError
from lpconvert.evaluate.budget import FP32_SQNR_DB
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.graph.walk import nodes_of
from lpconvert.passes.fusion import Fusion, apply_rules
from lpconvert.passes.fusion.rule import Rule
from lpconvert.passes.prepare import prepare
from lpconvert.passes.split_fused_ops import FUSED_PRODUCTS, split_fused_ops
from lpconvert.plan import Precision
from lpconvert.results import FusionResult
from lpconvert.samples import Samples
from lpconvert.samples.run import SampleResult, first_samples, run_samples
from lpconvert.settings.policy import Policy

# After this many wrong fusions were found singly, the next one takes all of its kind with it.
_MAX_SEARCHES = 8
# The noise of random ops is estimated from few samples, so it varies too.
_NOISE_MARGIN = 10
_DISAGREES = "It changed the model's outputs."
_SUSPECT = "Too many of its kind changed the outputs."
_TOLERATED_NOISE = 10 ** (-FP32_SQNR_DB / 10)
_Expected = tuple[Samples, list[SampleResult]]


@dataclass(frozen=True)
class Fused:
    model: ir.Model
    results: list[FusionResult]
    notes: list[str]
    changed: bool


def fuse_checked(reference: ReferenceModel, rules: Sequence[type[Rule]], policy: Policy) -> Fused:
    """Start afresh after each rejection: a narrower fusion may take a rejected one's place."""
    start = with_plain_products(reference, policy)
    if not rules:
        return Fused(start, [], [], changed=False)

    expected = functools.cache(functools.partial(_expected, reference, start))

    def attempt(admits: Callable[[str], bool]) -> tuple[ir.Model, list[Fusion], bool | None]:
        model = start.clone()
        fusions = apply_rules(model, rules, policy.excludes, admits)
        kinds = {fusion.kind for fusion in fusions if fusion.applied}
        if not kinds:
            return start, fusions, None
        count = max(rule.check_samples for rule in rules if rule.kind in kinds)
        return model, fusions, _agrees(reference, model, expected(count))

    def first_wrong(applied: Sequence[Fusion]) -> Fusion:
        """A fusion builds only on those before it, so any first few can be tried by themselves."""

        def spoils(last: int) -> bool:
            return attempt({x.key for x in applied[: last + 1]}.__contains__)[2] is False

        return applied[bisect.bisect_left(range(len(applied) - 1), True, key=spoils)]

    undone: dict[str, Fusion] = {}
    for searches in itertools.count():
        model, fusions, agrees = attempt(lambda key: key not in undone)
        applied = [fusion for fusion in fusions if fusion.applied]
        if agrees is not False:
            break
        wrong = first_wrong(applied)
        alike = [x for x in applied if x.kind == wrong.kind and searches >= _MAX_SEARCHES]
        undone.update({x.key: replace(x, reason="disagrees", detail=_SUSPECT) for x in alike})
        undone[wrong.key] = replace(wrong, reason="disagrees", detail=_DISAGREES)
    status = "verified" if agrees else "not_verified"
    results = [_result(x, status if x.applied else "refused") for x in fusions]
    results += [_result(x, "undone") for x in undone.values()]
    notes = [f"The fusion into {x.node} was undone. {x.detail}" for x in undone.values()]
    return Fused(model, results, notes, changed=bool(applied))


def _result(x: Fusion, status: str) -> FusionResult:
    return FusionResult(x.kind, x.node, list(x.absorbed), status, x.reason, x.detail)


def with_plain_products(reference: ReferenceModel, policy: Policy) -> ir.Model:
    if reference.precision is Precision.FP32 or not nodes_of(reference.model, *FUSED_PRODUCTS):
        return reference.model
    model = reference.model.clone()
    split_fused_ops(model, policy.keeps_as_it_is)
    prepare(model)
    return model


def _expected(reference: ReferenceModel, unfused: ir.Model, count: int) -> _Expected | None:
    """Not the file's results: a mistake in `prepare` is no fusion's, and is left to the verdict.

    Evaluation samples never inform a decision.
    """
    samples = reference.probes if reference.calib is None else reference.calib
    if reference.session is None or samples is None:
        return None
    samples = first_samples(samples, count)
    try:
        return samples, list(run_samples(reference.open_alike(unfused), samples))
    except (RunError, SampleError):
        return None


def _agrees(reference: ReferenceModel, fused: ir.Model, expected: _Expected | None) -> bool | None:
    """None where nothing can be run or repeated."""
    if expected is None:
        return None
    samples, results = expected
    try:
        reference.check_valid(fused)
        session = reference.open_alike(fused)
        measurement = MetricSettings({}).measure(results, session, samples)
    except LpconvertError:
        return False
    if measurement.noise_ratio <= _TOLERATED_NOISE:
        return True
    return None if measurement.noise_ratio <= _NOISE_MARGIN * reference.own_noise else False
