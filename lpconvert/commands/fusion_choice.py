"""Which fusion rules a conversion applies, and what it tells the user about the others."""

from dataclasses import replace

import onnx_ir as ir

from lpconvert.passes.fusion import RULES, fusable, rules_for
from lpconvert.passes.fusion.attention.forms import AttentionFusion
from lpconvert.passes.fusion.rule import Rule
from lpconvert.plan import Precision, Reason
from lpconvert.precisions.plan_file import SavedPlan
from lpconvert.settings.options import Settings
from lpconvert.settings.policy import Policy
from lpconvert.target import Target
from lpconvert.wording import counted


def choose_rules(
    precision: Precision, target: Target, settings: Settings, saved: SavedPlan | None
) -> tuple[list[type[Rule]], list[str]]:
    """The rules and warnings. A plan names fused nodes, so it gets the fusions it was made with."""
    rules, notes = rules_for(precision, target) if settings.fuse else [], []
    if settings.runtime_ops and not target.fusions:
        notes.append(f"--runtime-ops has no effect with --target {target.name}.")
    if saved is None:
        return rules, notes
    planned = {x.kind for x in RULES if x.writes_runtime_ops and x.kind in saved.fusions}
    if any(target.pays(kind, precision) for kind in planned) and not target.runtime_ops:
        notes.append("The plan was made with --runtime-ops. Without it, the nodes differ.")
    elif settings.runtime_ops and target.fusions and not planned:
        notes.append("The plan was made without runtime ops, so --runtime-ops adds no fusion.")
    return [rule for rule in rules if rule.kind in saved.fusions], notes


def protecting(policy: Policy, saved: SavedPlan | None) -> Policy:
    """No fusion absorbs a node that was excluded when the plan was made."""
    decisions = saved.plan.decisions if saved else {}
    names = [name for name, x in decisions.items() if x.reason is Reason.EXCLUDED]
    excluded = (*policy.overrides.exclude_nodes, *names)
    return replace(policy, overrides=replace(policy.overrides, exclude_nodes=excluded))


def runtime_ops_hints(
    model: ir.Model, precision: Precision, target: Target, settings: Settings, policy: Policy
) -> list[str]:
    """Only for attention: ONNX Runtime makes most other fusions by itself as it loads a model."""
    is_open = settings.fuse and settings.runtime_ops is None and not target.runtime_ops
    if not is_open or not target.pays(AttentionFusion.kind, precision):
        return []
    count = len([*fusable(model, AttentionFusion, policy.keeps_as_it_is)])
    hint = (
        f"Add --runtime-ops, if you deploy on ONNX Runtime. It fuses "
        f"{counted(count, 'attention layer')}, which other runtimes then cannot read."
    )
    return [hint] if count else []
