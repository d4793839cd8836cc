"""What the search may change: each lowered product with its followers, and each stored weight."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, float_time, model_time
from lpconvert.graph.op_traits import PRODUCTS
from lpconvert.graph.walk import all_nodes, all_values, is_op, name_of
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
    products = [name_of(node) for node in all_nodes(model.graph) if is_op(node, *PRODUCTS)]
    for name in products:
        times[name] += 1 / len(products)
    tensors = (x.const_value for x in all_values(model.graph) if x.const_value is not None)
    total_bytes = max(sum(tensor.nbytes for tensor in tensors), 1)

    def cost(decisions: Mapping[str, Decision]) -> float:
        """16 bits at best halve a node's time and a weight's size."""
        raised = [x for x, new in decisions.items() if plan[x].is_lowered and not new.is_lowered]
        widened = {
            weight: size
            for node, new in decisions.items()
            if not new.changes_model
            for weight, size in partial.weights.get(node, {}).items()
        }
        return (sum(times[node] for node in raised) + sum(widened.values()) / total_bytes) / 2

    return [
        FallbackGroup(group[0], tuple(Level(x, cost(x)) for x in _levels(group, partial, plan)))
        for group in _groups(partial, plan)
    ]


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


def _levels(group: list[str], partial: PartialPlan, plan: Plan) -> Iterator[dict[str, Decision]]:
    head, *followers = group
    lowest = {name: plan[name] for name in group}
    yield lowest
    if not plan[head].is_lowered:
        yield {head: _WEIGHTS_KEPT}
        return
    if followers:
        yield lowest | {name: partial.stored(name, _KEPT) for name in followers}
    # For a node that only moves a weight, 16-bit storage is what the levels below already are.
    if partial.decisions[head] is not None and any(name in partial.weights for name in group):
        yield {name: partial.stored(name, _KEPT) for name in group}
    yield dict.fromkeys(group, _KEPT)
