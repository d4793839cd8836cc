"""The fusion stage: fuse, check against the original, and undo what disagrees."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.budget import FP32_SQNR_DB
from lpconvert.errors import LpconvertError
from lpconvert.graph.inference import check_valid
from lpconvert.graph.walk import all_nodes, name_of, op_name
from lpconvert.measure import Yardstick, open_faithfully
from lpconvert.passes.fusion import Fusion, fuse_recurrent, may_fuse
from lpconvert.policy import Override, Policy
from lpconvert.results import FusionResult
from lpconvert.streams import first_samples, run_samples
from lpconvert.subject import Subject

Simplify = Callable[[ir.Model, Collection[str], str | None], int]
"""Rewrites a model in place for a target, sparing the named nodes, and counts its rewrites."""

_SAMPLES_TO_CHECK = 8
_MAX_SINGLE_CHECKS = 16


@dataclass(frozen=True)
class Fused:
    model: ir.Model
    results: list[FusionResult]
    notes: list[str]
    changed: bool


def fuse_checked(subject: Subject, policy: Policy, simplify: Simplify | None) -> Fused:
    if not policy.settings.fuse:
        return Fused(subject.model, [], [], changed=False)
    spared = {
        name_of(node)
        for node in all_nodes(subject.model.graph)
        if policy.override(name_of(node), op_name(node)) is Override.EXCLUDE
    }
    model, results = (
        _fuse_recurrent(subject, spared) if may_fuse(subject.model) else (subject.model, [])
    )
    notes = [
        f"The fusion into {result.node} changed the outputs and was undone."
        for result in results
        if result.status == "undone"
    ]
    changed = any(result.status in ("verified", "not_verified") for result in results)
    if simplify is not None and simplify(simpler := model.clone(), spared, policy.settings.target):
        if _agrees(subject, simpler) is False:
            notes.append(
                "Folding scales, shifts and activations changed the outputs and was undone."
            )
        else:
            model, changed = simpler, True
    return Fused(model, results, notes, changed)


def _fuse_recurrent(
    subject: Subject, spared: Collection[str]
) -> tuple[ir.Model, list[FusionResult]]:
    def without(skipped: Collection[Fusion]) -> tuple[ir.Model, list[Fusion]]:
        model = subject.model.clone()
        return model, fuse_recurrent(model, skip=[fusion.key for fusion in skipped])

    model, fusions = without([])
    excluded = [f for f in fusions if f.applied and any(name in spared for name in f.absorbed)]
    if excluded:
        model, fusions = without(excluded)
    applied = [fusion for fusion in fusions if fusion.applied]
    agrees, undone = _agrees(subject, model) if applied else None, []
    if agrees is False:
        for fusion in applied[:_MAX_SINGLE_CHECKS]:
            others = [other for other in applied if other is not fusion]
            if not _agrees(subject, without([*excluded, *others])[0]):
                undone.append(fusion)
        model, fusions = without([*excluded, *undone])
        if not (agrees := _agrees(subject, model)):
            fusions, undone = [], applied
    if not any(fusion.applied for fusion in fusions):
        model = subject.model
    status = "verified" if agrees else "not_verified"
    skipped = {fusion.key for fusion in (*excluded, *undone)}
    return model, [
        *(
            _result(f, status if f.applied else "refused", f.reason, f.detail)
            for f in fusions
            if f.key not in skipped
        ),
        *(_result(f, "refused", "excluded", "It would absorb an excluded node.") for f in excluded),
        *(_result(f, "undone", "disagrees", "It changed the model's outputs.") for f in undone),
    ]


def _result(fusion: Fusion, status: str, reason: str, detail: str) -> FusionResult:
    return FusionResult(fusion.kind, fusion.node, list(fusion.absorbed), status, reason, detail)


def _agrees(subject: Subject, fused: ir.Model) -> bool | None:
    """None where nothing can be run. Evaluation samples never inform a decision."""
    samples = subject.probes if subject.calib is None else subject.calib
    if subject.session is None or samples is None:
        return None
    samples = first_samples(samples, _SAMPLES_TO_CHECK)
    reference = list(run_samples(subject.session, samples))
    try:
        check_valid(fused)
        session = open_faithfully(fused, subject.runtime)
        measurement = Yardstick({}).measure(reference, session, samples)
    except LpconvertError:
        return False
    return measurement.noise_ratio <= 10 ** (-FP32_SQNR_DB / 10)
