"""What the search may give up for accuracy: integer arithmetic first, then narrow storage."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.cost import ELEMENT_COST, Shapes, elements, model_time
from lpconvert.analysis.features import data_readers
from lpconvert.analysis.gates import activation_nodes
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.graph.walk import all_nodes, name_of
from lpconvert.plan import Border, Decision, FallbackGroup, Level, Plan, Precision, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.patterns import data_inputs
from lpconvert.precisions.int8.rules.layers import fits_fp16
from lpconvert.precisions.int8.rules.speed import break_time, time_saved_with_activation

_FP32 = Decision(Precision.FP32, Reason.BUDGET, "Kept by the search.")
_BYTES = {Precision.INT8: 1, Precision.FP8: 1, Precision.FP16: 2, None: 4}
# For each element, what a float result and activation take more than integer ones. It was measured
# at 0.4 to 1.5 times ELEMENT_COST on pointwise convolutions of 24 to 384 channels.
_FLOAT_RESULT_COST = ELEMENT_COST
_IN_FLOAT = ""


def int8_fallback_groups(
    graph: Int8Graph, plan: Plan, shapes: Shapes, qat_layers: Collection[str]
) -> list[FallbackGroup]:
    """Layers that share a weight fall back together, or the file would hold it twice."""
    layers, fp32_time = graph.layers, model_time(graph.model, shapes)
    groups: dict[str, dict[str, Layer]] = {}
    for name, layer in layers.items():
        if plan[name].changes_model:
            key = name_of(layer.weights[0].source) if layer.weights else name
            groups.setdefault(key, {})[name] = layer
    lowered = {name for name, decision in plan.decisions.items() if decision.is_lowered}
    saved = {
        x: time_saved_with_activation(layers[x], lowered, shapes) for x in layers if x in lowered
    }
    lowered_time = max(fp32_time - sum(saved.values()), fp32_time / 4)
    leaders = [next(iter(group)) for group in groups.values()]
    sizes = {name: sum(weight.size for weight in layers[name].weights) for name in leaders}

    leader_of = {name: next(iter(group)) for group in groups.values() for name in group}
    borders: dict[str, list[Border]] = {}
    for value, sides in _sides(graph, lowered, leader_of).items():
        for side in sides:
            border = Border(frozenset(sides), break_time(value, shapes) / lowered_time)
            borders.setdefault(side, []).append(border)

    def level(decisions: dict[str, Decision]) -> Level:
        lost = sum(saved.get(name, 0.0) for name, x in decisions.items() if not x.is_lowered)
        lost += _FLOAT_RESULT_COST * sum(
            elements(layers[name].node.outputs[0], shapes)
            for name in decisions
            if name in layers and _has_float_result(graph, layers[name], decisions)
        )
        name, first = next(iter(decisions.items()))
        grown = 0 if first.is_lowered else (_BYTES[first.storage] - 1) * sizes[name]
        return Level(decisions, lost / lowered_time + 2 * grown / max(4 * sum(sizes.values()), 1))

    return [
        FallbackGroup(
            name,
            tuple(map(level, _levels(graph, group, plan, qat_layers))),
            tuple(borders.get(name, ())),
        )
        for name, group in zip(leaders, groups.values(), strict=True)
    ]


def with_float_results(graph: Int8Graph, plan: Plan) -> set[str]:
    """The convolutions whose activation the search has raised, to spare their result a rounding.

    Only the reason tells it from one that is in float because its readers are. The ranking lowers
    each layer alone, and must see the rounding there.
    """
    return {
        x for x, layer in graph.layers.items() if _has_float_result(graph, layer, plan.decisions)
    }


def _has_float_result(graph: Int8Graph, layer: Layer, decisions: Mapping[str, Decision]) -> bool:
    """Only a pointwise one has a float result about as fast, since it needs no patches."""
    window = layer.window
    if window is None or window.groups > 1 or max(window.kernel) > 1:
        return False
    raised = [decisions.get(name_of(x)) for x in activation_nodes(layer.node.outputs[0])]
    is_raised = any(x and x.reason is Reason.BUDGET for x in raised)
    return is_raised and decisions[layer.name].is_lowered and graph.conventions.microsoft_ops


def _sides(
    graph: Int8Graph, lowered: Collection[str], leader_of: Mapping[str, str]
) -> dict[ir.Value, set[str]]:
    """For each value in a chain of convolutions, the groups that write and read it.

    An op between layers goes with the last layer that feeds it.
    """
    side_of: dict[ir.Node | None, str] = {}
    position = {name: index for index, name in enumerate(graph.layers)}
    for node in all_nodes(graph.model.graph) if graph.conventions.cpu_kernels else ():
        layer, sources = graph.layers.get(name_of(node)), data_inputs(node)
        if node.name in lowered and layer is None:
            fed_by = [side_of[x.producer()] for x in sources if x.producer() in side_of]
            side_of |= {node: max(fed_by, key=position.__getitem__)} if fed_by else {}
        elif node.name in lowered and layer is not None and layer.kind is LayerKind.CONV:
            side_of[node] = leader_of[layer.name]
    sides = {}
    for node in filter(None, side_of):
        for value in (*data_inputs(node), *node.outputs):
            readers = data_readers(value)
            sides[value] = {side_of.get(x, _IN_FLOAT) for x in (value.producer(), *readers)}
    return {value: found for value, found in sides.items() if len(found) > 1}


def _levels(
    graph: Int8Graph, group: Mapping[str, Layer], plan: Plan, qat_layers: Collection[str]
) -> list[dict[str, Decision]]:
    first = {name: plan[name] for name in group}
    followers = (name_of(x) for y in group.values() for x in activation_nodes(y.node.outputs[0]))
    raised = {name: _FP32 for name in followers if plan[name].is_lowered}
    levels = [first | {name: plan[name] for name in raised}]
    if any(_has_float_result(graph, layer, first | raised) for layer in group.values()):
        levels.append(first | raised)
    levels.append({name: _without_integer_arithmetic(x, plan[name]) for name, x in group.items()})
    if group.keys().isdisjoint(qat_layers):  # else int8 storage is already exact
        if all(layer.weights and fits_fp16(layer) for layer in group.values()):
            levels.append(dict.fromkeys(group, replace(_FP32, storage=Precision.FP16)))
        levels.append(dict.fromkeys(group, _FP32))
    levels[1:] = [level | raised for level in levels[1:]]
    forms = [[decision.form for decision in level.values()] for level in levels]
    return [level for at, level in enumerate(levels) if forms[at] not in forms[:at]]


def _without_integer_arithmetic(layer: Layer, decision: Decision) -> Decision:
    if not decision.is_lowered or layer.kind is LayerKind.TABLE:
        return decision
    return replace(_FP32, storage=decision.precision if layer.weights else None)
