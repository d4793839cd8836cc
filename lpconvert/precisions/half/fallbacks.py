"""What the search may change: each lowered product with its followers, and each stored weight."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, float_time, model_time
from lpconvert.graph.op_traits import ATTENTIONS, PRODUCTS
from lpconvert.graph.walk import all_nodes, all_values, is_op, name_of, nodes_of
from lpconvert.plan import Decision, FallbackGroup, Level, Plan, Precision, Reason
from lpconvert.precisions.half.planner import PartialPlan

_KEPT = Decision(Precision.FP32, Reason.BUDGET, "It stays in fp32 to meet the accuracy budget.")
_WEIGHTS_KEPT = replace(_KEPT, detail="Its weights stay in fp32 to meet the accuracy budget.")


def half_fallback_groups(
    model: ir.Model, partial: PartialPlan, plan: Plan, shapes: Shapes
) -> list[FallbackGroup]:
    total_time = model_time(model, shapes)
    times = {name_of(x): float_time(x, shapes) / total_time for x in all_nodes(model.graph)}
    # However small it is, an fp32 product leaves the 16-bit kernels and adds Casts on both sides.
    products = [name_of(node) for node in nodes_of(model, *PRODUCTS, *ATTENTIONS)]
    for name in products:
        times[name] += 1 / len(products)
    tensors = (x.const_value for x in all_values(model.graph) if x.const_value is not None)
    total_bytes = max(sum(tensor.nbytes for tensor in tensors), 1)

    groups = _groups(partial, plan)
    # One reader in plain fp32 keeps a weight exact for all. Were each free to be that reader, none
    # would show the weight's rounding when tried alone, and each would be charged for its bytes.
    # So the group that is cheapest to raise owns the weight, and decides how it is stored.
    owners: dict[str, str] = {}
    for group in sorted(groups, key=lambda x: sum(times[y] for y in x if plan[y].is_lowered)):
        owners = dict.fromkeys(_weights(group, partial), group[0]) | owners
    # A lookup in a 16-bit table rounds its rows, whatever the other readers do.
    lookups = {name_of(node) for node in all_nodes(model.graph) if is_op(node, "Gather")}

    def fallback_group(group: list[str]) -> FallbackGroup:
        weights = _weights(group, partial)
        owned = {weight: size for weight, size in weights.items() if owners[weight] == group[0]}

        def level(decisions: Mapping[str, Decision]) -> Level:
            """16 bits at best halve a node's time and a weight's size."""
            raised = [x for x in group if plan[x].is_lowered and not decisions[x].is_lowered]
            exact = _weights([x for x in group if not decisions[x].changes_model], partial)
            widened = sum(owned.get(weight, 0) for weight in exact)
            return Level(decisions, (sum(times[x] for x in raised) + widened / total_bytes) / 2)

        may_widen = bool(owned) or not weights or not lookups.isdisjoint(group)
        return FallbackGroup(group[0], tuple(map(level, _levels(group, partial, plan, may_widen))))

    return [x for x in map(fallback_group, groups) if len(x.levels) > 1]


def _weights(nodes: list[str], partial: PartialPlan) -> dict[str, int]:
    return {name: size for node in nodes for name, size in partial.weights.get(node, {}).items()}


def _groups(partial: PartialPlan, plan: Plan) -> list[list[str]]:
    """A follower joins the latest of the groups that feed it."""
    groups: list[list[str]] = []
    place: dict[str, int] = {}
    for name, decided in partial.decisions.items():
        decision = plan[name]
        if not decision.changes_model:
            continue
        fed_from = [place[feeder] for feeder in partial.cast_graph.feeders(name) if feeder in place]
        if decided is None and name not in partial.weights:
            if fed_from:
                place[name] = max(fed_from)
        elif decision.reason is Reason.FOLLOW and fed_from:
            place[name] = max(fed_from)
            groups[place[name]].append(name)
        else:
            if decision.is_lowered:
                place[name] = len(groups)
            groups.append([name])
    return groups


def _levels(
    group: list[str], partial: PartialPlan, plan: Plan, may_widen: bool
) -> Iterator[dict[str, Decision]]:
    head, *followers = group
    lowest = {name: plan[name] for name in group}
    yield lowest
    if not plan[head].is_lowered:
        if may_widen:
            yield {head: _WEIGHTS_KEPT}
        return
    if followers:
        yield lowest | {name: partial.stored(name, _KEPT) for name in followers}
    # For a node that only moves a weight, 16-bit storage is what the levels below already are.
    if not may_widen or (partial.decisions[head] is not None and _weights(group, partial)):
        yield {name: partial.stored(name, _KEPT) for name in group}
    if may_widen:
        yield dict.fromkeys(group, _KEPT)
