"""Which fusion rules a conversion applies, and what it tells the user about the others."""

from lpconvert.passes.fusion import RULES, rules_for
from lpconvert.passes.fusion.rule import Rule
from lpconvert.plan import Precision
from lpconvert.precisions.plan_file import SavedPlan
from lpconvert.settings.options import Settings
from lpconvert.target import Target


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
