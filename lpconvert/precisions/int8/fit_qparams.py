"""Calibrate: a scale and zero point for each activation, and rounded weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind, Weight
from lpconvert.analysis.masks import MASK
from lpconvert.analysis.qdq import existing_qparams
from lpconvert.graph.walk import name_of
from lpconvert.plan import Plan, Reason
from lpconvert.precisions.base import Context
from lpconvert.precisions.int8.activation_ranges import useful_range
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.lstm_sums import sum_watches, sums_floor
from lpconvert.progress import track
from lpconvert.quant.fp8 import Fp8Params
from lpconvert.quant.gptq import SEVEN_BITS, WeightLimits
from lpconvert.quant.moments import Gram, Window, block_count, rows_per_sample
from lpconvert.quant.observers import Histogram, Range
from lpconvert.quant.qparams import QuantParams
from lpconvert.quant.quantized_weight import (
    BIAS_LIMIT,
    CalibrationResult,
    QuantizedWeight,
    WeightKey,
)
from lpconvert.quant.ranges import choose_range
from lpconvert.settings.options import QuantizationOptions

# Second moments grow with the square of a layer's K. Past the first limit a layer is rounded
# to nearest, and past the second the samples are streamed again for the next layers.
_MAX_GPTQ_K = 8192
_GRAM_BYTES_PER_PASS = 1 << 30

Uses = list[tuple[Layer, Weight]]


def why_no_scale(seen: Range) -> Reason | None:
    if seen.non_finite > 0 or seen.peak >= MASK:
        return Reason.MASK
    if not seen.count:
        return Reason.NOT_MEASURED
    return Reason.NEVER_VARIED if seen.low == seen.high else None


def choose_qparams(
    value: ir.Value,
    histogram: Histogram,
    options: QuantizationOptions,
    *,
    symmetric: bool,
    headroom: float = 1.0,
) -> QuantParams:
    low, high = choose_range(histogram, options.method, options.percentile, symmetric=symmetric)
    if options.method == "auto" and headroom > 1:
        low = min(low, histogram.range.low * headroom)
        high = max(high, histogram.range.high * headroom)
    return QuantParams.covering(*useful_range(value, low, high), symmetric=symmetric)


def _fp8_qparams(histogram: Histogram, options: QuantizationOptions) -> Fp8Params:
    if options.method not in ("minmax", "percentile"):
        return Fp8Params.with_room(histogram.range.peak)
    low, high = choose_range(histogram, options.method, options.percentile, symmetric=True)
    return Fp8Params.filled_by(max(-low, high))


def calibrate_plan(
    graph: Int8Graph,
    plan: Plan,
    known: CalibrationResult,
    headrooms: Mapping[str, float],
    options: QuantizationOptions,
    limits: WeightLimits,
    context: Context,
) -> CalibrationResult:
    """`known`, with whatever else `plan` needs."""
    has_narrow_sums = graph.conventions.sums_in_scale_type
    sources = len(set(context.groups)) or math.inf
    activations, weights = dict(known.activations), dict(known.weights)
    corrections, masks, unvaried = dict[str, np.ndarray](), set(), set(known.unvaried)
    settled = activations.keys() | unvaried
    values = {x: y for x, y in graph.quantized_values(plan).items() if x not in settled}
    for batch in _passes(unrounded_weights(graph, plan, known), context):
        watches: dict[Any, Any] = {
            key: (key[0], _empty_gram(uses, key[1], context))
            for uses in batch
            for key in _gram_keys(uses)
            if key[0] not in unvaried
        }
        for uses in batch if has_narrow_sums else ():
            watches |= sum_watches(uses)
        watches |= {x: (x, Histogram()) for x in values}
        seen = context.observe(graph.model, watches, "Calibrating")
        for name in filter(seen.__contains__, values):
            reason = why_no_scale(seen[name].range)
            if reason is Reason.MASK:
                masks.add(name)
            elif reason is Reason.NEVER_VARIED:
                unvaried.add(name)
            elif reason is None and limits.is_fp8:
                activations[name] = _fp8_qparams(seen[name], options)
            elif reason is None:
                symmetric, headroom = graph.conventions.symmetric, headrooms.get(name, 1.0)
                activations[name] = choose_qparams(
                    values[name], seen[name], options, symmetric=symmetric, headroom=headroom
                )
        values = {}  # the first pass serves them all
        for uses in track(batch, "Rounding weights", len(batch)):
            grams = [seen.get(x, Gram()) for x in _gram_keys(uses)]
            floor = None if limits.is_fp8 else _bias_floor(uses, activations)
            if has_narrow_sums and uses[0][0].kind is LayerKind.LSTM:
                floor = sums_floor(uses, seen, activations)
            weights[uses[0][1].key], errors = _round(
                uses, grams, _limits(uses, plan, limits), floor, sources
            )
            corrections |= errors
    return CalibrationResult(
        activations, weights, corrections, frozenset(masks), frozenset(unvaried)
    )


def unrounded_weights(graph: Int8Graph, plan: Plan, known: CalibrationResult) -> list[Uses]:
    """The uses of each weight that `plan` stores in 8 bits and `known` lacks."""
    found: dict[WeightKey, Uses] = {}
    for name, layer in graph.layers.items():
        for weight in layer.weights:
            if plan[name].stores(graph.precision) and weight.key not in known.weights:
                found.setdefault(weight.key, []).append((layer, weight))
    return list(found.values())


def _passes(weights: list[Uses], context: Context) -> Iterator[list[Uses]]:
    batch, held = list[Uses](), 0
    for uses in weights:
        layout = uses[0][1].layout
        blocks = (_empty_gram(uses, window, context).blocks for _, window in _gram_keys(uses))
        size = sum(4 * layout.groups * layout.k**2 // count for count in blocks)
        if batch and held + size > _GRAM_BYTES_PER_PASS:
            yield batch
            batch, held = [], 0
        batch.append(uses)
        held += size
    yield batch


def _gram_keys(uses: Uses) -> list[tuple[str, Any]]:
    """One for each use, or none. A table's rows are read as they are, not summed."""
    is_product = all(x.is_linear or (x.kind is LayerKind.LSTM and w.slot == 1) for x, w in uses)
    if not is_product or uses[0][1].layout.k > _MAX_GPTQ_K:
        return []
    return [(name_of(layer.data), layer.window) for layer, _ in uses]


def _empty_gram(uses: Uses, window: Window | None, context: Context) -> Gram:
    """It depends on the input alone, since layers that read the same one share it."""
    k, effort, is_grouped = uses[0][1].layout.k, context.effort, window and window.groups > 1
    longest = effort.dense_inputs if window is None else effort.convolution_inputs
    blocks = 1 if is_grouped else block_count(k, longest)
    rows = rows_per_sample(len(context.samples or ()), effort.rows_per_input, k // blocks)
    return Gram(window, rows, blocks)


def _round(
    uses: Uses, grams: list[Gram], limits: WeightLimits, floor: np.ndarray | None, sources: float
) -> tuple[QuantizedWeight, dict[str, np.ndarray]]:
    """The weight, and by layer the correction that its bias needs."""
    layout, array = uses[0][1].layout, uses[0][1].array()
    has_biases = all(layer.is_linear and not layer.lacks_bias_slot for layer, _ in uses)
    parts = [gram.moments(centred=has_biases, sources=sources) for gram in grams]
    known = [part for part in parts if part is not None]
    moments = sum(known[1:], known[0]) if known and len(known) == len(parts) else None
    if moments is not None and uses[0][0].kind is LayerKind.LSTM and layout.groups > 1:
        moments = np.repeat(moments, layout.groups, axis=0)  # both directions read one input
    try:
        rounded = QuantizedWeight.rounded(array, layout, limits, moments, floor)
    except np.linalg.LinAlgError:  # float32 lost the moments' smallest directions
        rounded = QuantizedWeight.rounded(array, layout, limits, None, floor)
    if not has_biases or moments is None:
        return rounded, {}
    error = layout.to_matrices(array - rounded.values * rounded.scales)
    return rounded, {
        layer.name: (gram.mean.astype(np.float32).reshape(layout.groups, 1, -1) @ error).reshape(-1)
        for (layer, _), gram in zip(uses, grams, strict=True)
    }


def _limits(uses: Uses, plan: Plan, limits: WeightLimits) -> WeightLimits:
    """Only a weight that meets the paired multiply has to give up range."""
    lowered = [x for x, _ in uses if plan[x.name].is_lowered and x.kind is not LayerKind.TABLE]
    unpaired = [x for x in lowered if x.is_depthwise and x.layout.channels == x.input_channels]
    paired = [layer for layer in lowered if not (limits.pairs and layer in unpaired)]
    if not paired:
        return limits if limits.is_fp8 else replace(limits, peak=WeightLimits.peak, pairs=False)
    is_order_known = all(layer.is_linear or layer.kind is LayerKind.LSTM for layer in paired)
    return limits if is_order_known or not limits.pairs else SEVEN_BITS


def _bias_floor(uses: Uses, activations: Mapping[str, QuantParams]) -> np.ndarray | None:
    """The smallest weight scales at which each bias still fits int32."""
    floors = []
    for layer, _ in uses:
        if (bias := layer.bias()) is not None:
            qparams = existing_qparams(layer.data) or activations.get(name_of(layer.data))
            floors += [np.abs(bias) / (qparams.scale * BIAS_LIMIT)] if qparams else []
    return np.max(floors, axis=0) if floors else None
