"""Say what the search kept, and share its measured gain out among those nodes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from lpconvert.evaluate.metrics import EXACT_DB
from lpconvert.evaluate.op_precisions import describe_nodes
from lpconvert.plan import Decision, FallbackGroup, Plan, Reason
from lpconvert.results import Fallback, SearchResult
from lpconvert.search.greedy import Found


def fallbacks_of(
    found: Found, groups: Sequence[FallbackGroup], plan: Plan, lowered: ir.Model
) -> list[Fallback]:
    """Largest gain first. Each has the share of the total that it had of the noise removed.

    An output that is broken outright has no SQNR, and counts as 0 dB.
    """
    removed: dict[int, float] = defaultdict(float)
    for promotion in found.promotions:
        removed[promotion.group] += promotion.gain
    moved = {index: nodes for index in removed if (nodes := _moved(groups[index], plan))}
    shares = {index: max(removed[index], 0.0) for index in moved}
    if not any(shares.values()):
        shares = dict.fromkeys(moved, 1.0)
    total_db = (found.after.sqnr_db or 0.0) - (found.before.sqnr_db or 0.0)
    total_kl = _kl_removed(found.before.kl, found.after.kl)
    # Whatever a node's decision allows, a weight that it shares may have stayed in fp32.
    written = {node.name: node.storage for node in describe_nodes(lowered, plan)}
    fallbacks = []
    for index in sorted(moved, key=lambda index: -shares[index]):
        first, share = moved[index][0], shares[index] / sum(shares.values())
        storage = plan[first].storage and written.get(first, plan[first].storage)
        gains = total_db * share, None if total_kl is None else total_kl * share
        fallbacks.append(Fallback(moved[index], plan[first].precision, storage, *gains))
    return fallbacks


def explained(plan: Plan, result: SearchResult) -> Plan:
    """The plan, with each kept node's gain in its detail."""
    total = f"{sum(fallback.gain_db for fallback in result.kept):z.1f} dB in all"
    if result.sqnr_db_before is None:
        total += ", counting the broken output that it began with as 0 dB"
    if result.sqnr_db_after == EXACT_DB:
        total += f", where an exact result counts as {EXACT_DB:g} dB"
    decisions: dict[str, Decision] = dict(plan.decisions)
    for fallback in result.kept:
        others = len(fallback.nodes) - 1
        by = f"this node and {others} more" if others else "this node"
        gain = f"{fallback.gain_db:z.1f} dB"
        detail = f"Kept by the search, which gained about {gain} by {by}, of {total}."
        if fallback.kl_removed is not None:
            detail = (
                f"Kept by the search, which took the KL divergence from {result.kl_before:.3g} to "
                f"{result.kl_after:.3g}, about {fallback.kl_removed:.2g} of that by {by}."
            )
        for node in fallback.nodes:
            decisions[node] = replace(plan[node], reason=Reason.BUDGET, detail=detail)
    return replace(plan, decisions=decisions)


def _kl_removed(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None or math.isinf(before) else before - after


def _moved(group: FallbackGroup, plan: Plan) -> list[str]:
    return [name for name, x in group.levels[0].decisions.items() if plan[name].form != x.form]
