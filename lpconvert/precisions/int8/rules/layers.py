"""Decide each layer: integer arithmetic, float arithmetic on stored int8, or plain float."""

from collections.abc import Collection, Mapping

import numpy as np

from lpconvert.analysis.cost import Shapes
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.analysis.masks import MASK
from lpconvert.graph.walk import op_name
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.precisions.int8.rules.propagation import QdqPropagation
from lpconvert.precisions.int8.rules.speed import faster_layers
from lpconvert.settings.policy import OpList, Override, Policy

# Below these, scales take most of what int8 would save.
_MIN_STORED_ELEMENTS, _MIN_STORED_K = 128, 4
_FP16_NORMAL_RANGE = (2.0**-14, 65504.0)
_FAST_ON_CPU = (LayerKind.DENSE, LayerKind.CONV, LayerKind.BATCHED, LayerKind.LSTM)

_QUANTIZED = Decision(Precision.INT8, Reason.ALLOW, "It runs on 8-bit integers.")
_TABLE = Decision(
    Precision.INT8, Reason.ALLOW, "Its table is stored in int8, with a scale per row."
)
_DYNAMIC_LSTM = Decision(
    Precision.INT8,
    Reason.ALLOW,
    "It runs on 8-bit integers, and finds activation scales at run time.",
)


def decide_layers(
    layers: Mapping[str, Layer],
    policy: Policy,
    propagation: QdqPropagation,
    shapes: Shapes,
    pinned: Mapping[str, Decision],
    qat_layers: Collection[str],
) -> dict[str, Decision]:
    """`pinned` nodes must stay as they are; `carried` ones were quantized in training."""
    settings = policy.settings
    decisions = {name: _decide(layer, policy, pinned.get(name)) for name, layer in layers.items()}
    eligible = {
        name: layer
        for name, layer in layers.items()
        if decisions[name] in (_QUANTIZED, _DYNAMIC_LSTM)
    }
    if not settings.ignore_speed:
        fast = {name: layer for name, layer in eligible.items() if layer.kind in _FAST_ON_CPU}
        faster = (
            faster_layers(fast, layers, propagation, shapes)
            if settings.target == "cpu"
            else set(fast)
        )
        for name, layer in eligible.items():
            is_included = policy.override(name, op_name(layer.node)) is Override.INCLUDE
            is_elsewhere = settings.target != "cpu" and layer.kind is not LayerKind.PRODUCT
            if not (name in faster or name in qat_layers or is_included or is_elsewhere):
                decisions[name] = in_float(layer, Reason.SLOWER, "int8 would not make it faster.")
    for name in qat_layers:
        if decisions[name].is_lowered:
            decisions[name] = Decision(
                Precision.INT8, Reason.PREQUANTIZED, "It keeps its trained scales."
            )
    return decisions


def in_float(layer: Layer, reason: Reason, detail: str) -> Decision:
    """Float arithmetic, on weights stored in int8 where that saves space."""
    is_worthwhile = any(
        weight.size >= _MIN_STORED_ELEMENTS and weight.layout.k >= _MIN_STORED_K
        for weight in layer.weights
    )
    return Decision(Precision.FP32, reason, detail, Precision.INT8 if is_worthwhile else None)


def weight_peaks(layer: Layer) -> list[float]:
    return [
        float(np.maximum(-array.min(), array.max())) for array in (w.array() for w in layer.weights)
    ]


def fits_fp16(layer: Layer) -> bool:
    smallest, largest = _FP16_NORMAL_RANGE
    return all(peak == 0 or smallest <= peak <= largest for peak in weight_peaks(layer))


def _decide(layer: Layer, policy: Policy, pinned: Decision | None) -> Decision:
    settings, op = policy.settings, op_name(layer.node)
    override = policy.override(layer.name, op)
    if override is Override.EXCLUDE:
        return Decision(Precision.FP32, Reason.EXCLUDED, "It was excluded.")
    if pinned is not None and override is None:
        return pinned
    if (
        layer.kind is LayerKind.OTHER
    ):  # nothing says along which axis its constant may share a scale
        storage = Precision.FP16 if fits_fp16(layer) else None
        return Decision(Precision.FP32, Reason.NO_INTEGER_FORM, "It has no int8 form.", storage)
    if override is None and policy.lists.get(op) not in (OpList.ALLOW, OpList.FOLLOW):
        return Decision(Precision.FP32, Reason.DENY, "The op lists keep it in float.")
    if not all(peak < MASK for peak in weight_peaks(layer)):
        return Decision(
            Precision.FP32, Reason.CONSTANT_RANGE, "Its constant holds a mask or is not finite."
        )
    if layer.kind is LayerKind.TABLE:
        return _TABLE
    if settings.weights_only:
        return in_float(layer, Reason.WEIGHTS_ONLY, "--weights-only keeps its arithmetic in float.")
    is_cpu = settings.target == "cpu"
    lacks_kernel = is_cpu and (
        layer.kind is LayerKind.TRANSPOSED_CONV or layer.node.attributes.get_int("layout") == 1
    )
    if layer.kind is LayerKind.OTHER_RECURRENT or lacks_kernel:
        return in_float(
            layer,
            Reason.NO_INTEGER_FORM,
            "It has no integer kernel, so its arithmetic stays float.",
        )
    return _DYNAMIC_LSTM if is_cpu and layer.kind is LayerKind.LSTM else _QUANTIZED
