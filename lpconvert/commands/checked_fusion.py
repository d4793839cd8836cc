"""The fusion stage: fuse, check against the original, and undo what disagrees."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from lpconvert.analysis.runtime_versions import loads_opset
from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.errors import LpconvertError, ModelError, ResourceError, RunError, SampleError
from lpconvert.evaluate.budget import FP32_SQNR_DB
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.graph.inference import infer_types
from lpconvert.graph.walk import nodes_of, op_names, opset_of
from lpconvert.passes.fusion import Fusion, apply_rules, fusable
from lpconvert.passes.fusion.rule import Rule
from lpconvert.passes.prepare import prepare
from lpconvert.passes.raise_opset import raise_opset
from lpconvert.passes.split_fused_ops import FUSED_PRODUCTS, split_fused_ops
from lpconvert.plan import Precision
from lpconvert.progress import stage
from lpconvert.results import FusionResult
from lpconvert.samples import Samples, open_feeds
from lpconvert.samples.run import SampleResult, first_calls, run_samples
from lpconvert.samples.variations import variations
from lpconvert.settings.policy import Policy
from lpconvert.target import Target

# Every runtime in use reads this one, and it is the first with LayerNormalization.
_PORTABLE_OPSET = 17
# After this many wrong fusions were found singly, the next one takes all of its kind with it.
_MAX_SEARCHES = 8
# The noise of random ops is estimated from few samples, so it varies too.
_NOISE_MARGIN = 10
_APPLIED = ("verified", "not_verified")
_DISAGREES = "It changed the model's outputs."
_SUSPECT = "Too many of its kind changed the outputs."
_TOLERATED_NOISE = 10 ** (-FP32_SQNR_DB / 10)
_Expected = tuple[Samples, list[SampleResult]]


@dataclass(frozen=True)
class Fused:
    model: ir.Model
    results: list[FusionResult]
    notes: list[str]

    @property
    def kinds(self) -> list[str]:
        """Of the fusions that the model holds."""
        return list(dict.fromkeys(x.kind for x in self.results if x.status in _APPLIED))


@stage("Fusing")
def fuse_checked(
    reference: ReferenceModel, rules: Sequence[type[Rule]], policy: Policy, target: Target
) -> Fused:
    """Start afresh after each rejection: a narrower fusion may take a rejected one's place."""
    unfused = with_plain_products(reference, policy)
    if not rules:
        return Fused(unfused, [], [])
    start = _at_needed_opset(unfused, rules, policy, target)
    expected = functools.cache(functools.partial(_expected, reference, unfused))

    def attempt(admits: Callable[[str], bool]) -> tuple[ir.Model, list[Fusion], bool | None]:
        model = start.clone()
        fusions = apply_rules(model, rules, policy.keeps_as_it_is, admits)
        kinds = {fusion.kind for fusion in fusions if fusion.applied}
        if not kinds:
            return unfused, fusions, None
        infer_types(model)
        used = [rule for rule in rules if rule.kind in kinds]
        count, varies = max(x.check_samples for x in used), any(x.depends_on_shapes for x in used)
        return model, fusions, _agrees(reference, model, expected(count, varies))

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
    if (old := opset_of(unfused)) != (new := opset_of(model)):
        notes.append(f"The opset was raised from {old} to {new} for fused ops.")
    return Fused(model, results, notes)


def _at_needed_opset(
    model: ir.Model, rules: Sequence[type[Rule]], policy: Policy, target: Target
) -> ir.Model:
    opset = opset_of(model)
    allowed = (rule for rule in rules if rule.opset <= _PORTABLE_OPSET or rule.writes_runtime_ops)
    newer = (rule for rule in allowed if 0 < opset < rule.opset and loads_opset(rule.opset))
    wanted = {rule.opset for rule in newer if any(fusable(model, rule, policy.keeps_as_it_is))}
    try:
        return raise_opset(model, target.highest_safe_opset(op_names(model), opset, wanted))
    except ModelError:
        return model


def _result(x: Fusion, status: str) -> FusionResult:
    return FusionResult(x.kind, x.node, list(x.absorbed), status, x.reason, x.detail)


def with_plain_products(reference: ReferenceModel, policy: Policy) -> ir.Model:
    if reference.precision is Precision.FP32 or not nodes_of(reference.model, *FUSED_PRODUCTS):
        return reference.model
    model = reference.model.clone()
    split_fused_ops(model, policy.keeps_as_it_is)
    prepare(model)
    return model


def _expected(
    reference: ReferenceModel, unfused: ir.Model, count: int, varies: bool
) -> list[_Expected]:
    """Not the file's results: a mistake in `prepare` is no fusion's, and is left to the verdict.

    Evaluation samples never inform a decision.
    """
    samples = reference.probes if reference.calib is None else reference.calib
    if reference.session is None or samples is None:
        return []
    samples = first_calls(samples, count)
    try:
        session = reference.open_alike(unfused)
        expected = [(samples, results := list(run_samples(session, samples)))]
    except (RunError, SampleError):
        return []
    seeds = results[: 1 + samples.are_passages] if varies else []  # a prompt, and a step
    feeds = (x for y in seeds for x in variations(unfused, y.feed, is_costly=samples.are_passages))
    for feed in feeds:
        with suppress(RunError, SampleError):  # it need not be one that the original takes
            varied = open_feeds([feed], unfused)
            expected.append((varied, list(run_samples(session, varied))))
    return expected


def _agrees(reference: ReferenceModel, fused: ir.Model, expected: list[_Expected]) -> bool | None:
    """None where nothing can be run or repeated."""
    if not expected:
        return None
    try:
        reference.check_valid(fused)
        session = reference.open_alike(fused)
        measure = MetricSettings({}).measure
        noise = max(measure(results, session, x).noise_ratio for x, results in expected)
    except ResourceError:
        raise
    except LpconvertError:
        return False
    if noise <= _TOLERATED_NOISE:
        return True
    return None if noise <= _NOISE_MARGIN * reference.own_noise else False
