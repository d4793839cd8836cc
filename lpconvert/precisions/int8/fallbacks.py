"""What the search may give up for accuracy: integer arithmetic first, then narrow storage."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lpconvert.analysis.cost import Shapes, model_time
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.graph.walk import name_of
from lpconvert.plan import Decision, FallbackGroup, Level, Plan, Precision, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.rules.layers import fits_fp16, in_float
from lpconvert.precisions.int8.rules.speed import time_saved

_FP32 = Decision(Precision.FP32, Reason.BUDGET, "Kept by the search.")
_BYTES = {Precision.INT8: 1, Precision.FP16: 2, None: 4}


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
    saved = {name: time_saved(x, shapes) for name, x in layers.items() if plan[name].is_lowered}
    lowered_time = max(fp32_time - sum(saved.values()), fp32_time / 4)
    leaders = [next(iter(group)) for group in groups.values()]
    sizes = {name: sum(weight.size for weight in layers[name].weights) for name in leaders}

    def level(decisions: dict[str, Decision]) -> Level:
        lost = sum(saved.get(name, 0.0) for name, x in decisions.items() if not x.is_lowered)
        name, first = next(iter(decisions.items()))
        grown = 0 if first.is_lowered else (_BYTES[first.storage] - 1) * sizes[name]
        return Level(decisions, lost / lowered_time + 2 * grown / max(4 * sum(sizes.values()), 1))

    return [
        FallbackGroup(next(iter(group)), tuple(map(level, _levels(group, plan, qat_layers))))
        for group in groups.values()
    ]


def _levels(
    group: Mapping[str, Layer], plan: Plan, qat_layers: Collection[str]
) -> list[dict[str, Decision]]:
    levels = [{name: plan[name] for name in group}]
    levels.append({name: _without_integer_arithmetic(x, plan[name]) for name, x in group.items()})
    if group.keys().isdisjoint(qat_layers):  # else int8 storage is already exact
        if all(layer.weights and fits_fp16(layer) for layer in group.values()):
            levels.append(dict.fromkeys(group, replace(_FP32, storage=Precision.FP16)))
        levels.append(dict.fromkeys(group, _FP32))
    forms = [[decision.form for decision in level.values()] for level in levels]
    return [level for at, level in enumerate(levels) if forms[at] not in forms[:at]]


def _without_integer_arithmetic(layer: Layer, decision: Decision) -> Decision:
    if not decision.is_lowered or layer.kind is LayerKind.TABLE:
        return decision
    stored = in_float(layer, _FP32.reason, _FP32.detail)
    return replace(stored, storage=Precision.INT8) if layer.weights else stored
