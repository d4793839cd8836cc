"""What the search may give up for accuracy: integer arithmetic first, then narrow storage."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from lpconvert.analysis.cost import Shapes
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.graph.walk import name_of
from lpconvert.plan import Decision, FallbackGroup, Level, Plan, Precision, Reason
from lpconvert.precisions.int8.rules.layers import fits_fp16, in_float
from lpconvert.precisions.int8.rules.speed import time_saved

_FP32 = Decision(Precision.FP32, Reason.BUDGET, "Kept by the search.")
_BYTES = {Precision.INT8: 1, Precision.FP16: 2, None: 4}


def int8_fallback_groups(
    layers: Mapping[str, Layer],
    plan: Plan,
    shapes: Shapes,
    model_time: float,
    qat_layers: Collection[str],
) -> list[FallbackGroup]:
    """Layers that share a weight climb together, or the file would hold it twice."""
    groups: dict[str, list[Layer]] = {}
    for name, layer in layers.items():
        if plan[name].changes_model:
            groups.setdefault(
                name_of(layer.weights[0].source) if layer.weights else name, []
            ).append(layer)
    saved = {
        name: time_saved(layer, shapes) for name, layer in layers.items() if plan[name].is_lowered
    }
    lowered_time = max(model_time - sum(saved.values()), model_time / 4)
    fp32_bytes = 4 * sum(w.size for group in groups.values() for w in group[0].weights)

    def level(group: list[Layer], decisions: dict[str, Decision]) -> Level:
        lost = sum(
            saved.get(name, 0.0) for name, decision in decisions.items() if not decision.is_lowered
        )
        first = decisions[group[0].name]
        width = 1 if first.is_lowered else _BYTES[first.storage]
        grown = (width - 1) * sum(weight.size for weight in group[0].weights)
        return Level(decisions, lost / lowered_time + 2 * grown / max(fp32_bytes, 1))

    fallback_groups = []
    for group in groups.values():
        steps = [{layer.name: plan[layer.name] for layer in group}]
        steps.append(
            {layer.name: _without_integer_arithmetic(layer, plan[layer.name]) for layer in group}
        )
        if not any(
            layer.name in qat_layers for layer in group
        ):  # else int8 storage is already exact
            if all(layer.weights and fits_fp16(layer) for layer in group):
                steps.append(
                    {layer.name: replace(_FP32, storage=Precision.FP16) for layer in group}
                )
            steps.append({layer.name: _FP32 for layer in group})
        distinct = {
            tuple((d.precision, d.storage) for d in step.values()): step for step in reversed(steps)
        }
        levels = sorted(
            (level(group, step) for step in distinct.values()),
            key=lambda r: steps.index(dict(r.decisions)),
        )
        fallback_groups.append(FallbackGroup(group[0].name, tuple(levels)))
    return fallback_groups


def _without_integer_arithmetic(layer: Layer, decision: Decision) -> Decision:
    if not decision.is_lowered or layer.kind is LayerKind.TABLE:
        return decision
    stored = in_float(layer, _FP32.reason, _FP32.detail)
    return replace(stored, storage=Precision.INT8) if layer.weights else stored
