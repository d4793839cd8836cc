"""The fusion stage: fuse, check against the original, and undo what disagrees."""

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.commands.reference_model import ReferenceModel
from lpconvert.errors import LpconvertError
from lpconvert.evaluate.budget import FP32_SQNR_DB
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.graph.inference import check_valid
from lpconvert.graph.walk import all_nodes, name_of
from lpconvert.passes.fusion.recurrent import Fusion, fuse_recurrent, may_fuse
from lpconvert.results import FusionResult
from lpconvert.samples.run import first_samples, run_samples
from lpconvert.settings.config import Config
from lpconvert.target import Target

Simplify = Callable[[ir.Model, Collection[str], bool], int]
"""Rewrites a model in place for a target, sparing the named nodes, and counts its rewrites."""

# A fusion guesses at a cell's roles, where simplifying is plain algebra.
_SAMPLES_FOR_FUSION, _SAMPLES_FOR_ALGEBRA = 8, 2
_MAX_SEARCHES = 8
# The noise of random ops is estimated from few samples, so it varies too.
_NOISE_MARGIN = 10
_TOLERATED_NOISE = 10 ** (-FP32_SQNR_DB / 10)


@dataclass(frozen=True)
class Fused:
    model: ir.Model
    results: list[FusionResult]
    notes: list[str]
    changed: bool


def fuse_checked(
    reference: ReferenceModel, config: Config, target: Target | None, simplify: Simplify | None
) -> Fused:
    if not config.settings.fuse:
        return Fused(reference.model, [], [], changed=False)
    spared = {
        name_of(node) for node in all_nodes(reference.model.graph) if config.policy.excludes(node)
    }
    model, results = (
        _fuse_recurrent(reference, spared) if may_fuse(reference.model) else (reference.model, [])
    )
    notes = [
        f"The fusion into {result.node} changed the outputs and was undone."
        for result in results
        if result.status == "undone"
    ]
    changed = any(result.status in ("verified", "not_verified") for result in results)
    if simplify is not None and simplify(
        simpler := model.clone(), spared, bool(target and target.fusions)
    ):
        if _agrees(reference, simpler, _SAMPLES_FOR_ALGEBRA) is False:
            notes.append(
                "Folding scales, shifts and activations changed the outputs and was undone."
            )
        else:
            model, changed = simpler, True
    return Fused(model, results, notes, changed)


def _fuse_recurrent(
    reference: ReferenceModel, spared: Collection[str]
) -> tuple[ir.Model, list[FusionResult]]:
    """Start afresh after each rejection: a narrower fusion may take a rejected one's place."""
    rejected: dict[str, FusionResult] = {}
    for attempt in itertools.count():
        model = reference.model.clone()
        fusions = fuse_recurrent(model, skip=rejected)
        applied = [fusion for fusion in fusions if fusion.applied]
        if excluded := [x for x in applied if any(name in spared for name in x.absorbed)]:
            why = "refused", "excluded", "It would absorb an excluded node."
            rejected |= {x.key: _result(x, *why) for x in excluded}
            continue
        agrees = _agrees(reference, model) if applied else None
        if agrees is not False:
            break
        undone = [_first_wrong(reference, applied)] if attempt < _MAX_SEARCHES else applied
        why = "undone", "disagrees", "It changed the model's outputs."
        rejected |= {x.key: _result(x, *why) for x in undone}
    status = "verified" if agrees else "not_verified"
    results = [
        _result(x, status if x.applied else "refused", x.reason, x.detail)
        for x in fusions
        if x.key not in rejected
    ]
    return model if applied else reference.model, [*results, *rejected.values()]


@dataclass(frozen=True)
class _AllBut:
    keys: Collection[str]

    def __contains__(self, key: object) -> bool:
        return key not in self.keys


def _first_wrong(reference: ReferenceModel, applied: Sequence[Fusion]) -> Fusion:
    """A fusion builds only on those before it, so any first few can be tried by themselves."""

    def spoils(last: int) -> bool:
        model = reference.model.clone()
        fuse_recurrent(model, skip=_AllBut({fusion.key for fusion in applied[: last + 1]}))
        return _agrees(reference, model) is False

    return applied[bisect.bisect_left(range(len(applied) - 1), True, key=spoils)]


def _result(fusion: Fusion, status: str, reason: str, detail: str) -> FusionResult:
    return FusionResult(fusion.kind, fusion.node, list(fusion.absorbed), status, reason, detail)


def _agrees(
    reference: ReferenceModel, fused: ir.Model, count: int = _SAMPLES_FOR_FUSION
) -> bool | None:
    """None where nothing can be run or repeated. Evaluation samples never inform a decision."""
    samples = reference.probes if reference.calib is None else reference.calib
    if reference.session is None or samples is None:
        return None
    samples = first_samples(samples, count)
    expected = list(run_samples(reference.session, samples))
    try:
        check_valid(fused)
        session = reference.open_alike(fused)
        measurement = MetricSettings({}).measure(expected, session, samples)
    except LpconvertError:
        return False
    if measurement.noise_ratio <= _TOLERATED_NOISE:
        return True
    return None if measurement.noise_ratio <= _NOISE_MARGIN * reference.own_noise else False
