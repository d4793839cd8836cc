"""Turn samples into grids for activations and codes for weights."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind, Weight
from lpconvert.analysis.masks import MASK
from lpconvert.calibrate import observe
from lpconvert.graph.walk import is_op, name_of
from lpconvert.precisions.base import Context
from lpconvert.precisions.int8.patterns import activation_bounds, qat_qparams
from lpconvert.progress import track
from lpconvert.quant.gptq import WeightLimits
from lpconvert.quant.moments import Gram
from lpconvert.quant.observers import Histogram
from lpconvert.quant.qparams import QuantParams
from lpconvert.quant.quantized_weight import (
    BIAS_LIMIT,
    CalibrationResult,
    QuantizedWeight,
    WeightKey,
)
from lpconvert.quant.ranges import choose_range
from lpconvert.settings.options import Settings

# Second moments grow with the square of a layer's depth. Past the first limit a layer is rounded
# to nearest, and past the second the samples are streamed again for the next layers.
_MAX_GPTQ_K = 8192
_GRAM_BYTES_PER_PASS = 1 << 30
_SEVEN_BITS = WeightLimits(peak=64)

Uses = list[tuple[Layer, Weight]]


def is_mask(histogram: Histogram) -> bool:
    return histogram.range.non_finite > 0 or histogram.range.peak >= MASK


def choose_qparams(
    value: ir.Value, histogram: Histogram, settings: Settings, headroom: float = 1.0
) -> QuantParams:
    symmetric = settings.target == "tensorrt"
    low, high = choose_range(histogram, settings.method, settings.percentile, symmetric=symmetric)
    if settings.method == "auto" and headroom > 1:
        low, high = (
            min(low, histogram.range.low * headroom),
            max(high, histogram.range.high * headroom),
        )
    if (bounds := activation_bounds(value.producer())) is not None:
        high = min(high, bounds[1])
    return QuantParams.covering(low, high, symmetric=symmetric)


class Fitter:
    def __init__(
        self, model: ir.Model, layers: Collection[Layer], context: Context, limits: WeightLimits
    ) -> None:
        self.model, self.context, self.limits = model, context, limits
        self.uses: dict[WeightKey, Uses] = {}
        for layer in layers:
            for weight in layer.weights:
                self.uses.setdefault(weight.key, []).append((layer, weight))

    def calibration(
        self,
        calibration: CalibrationResult,
        values: Mapping[str, ir.Value],
        headrooms: Mapping[str, float],
        integer: Collection[str],
    ) -> dict[str, Histogram]:
        """Add what `fit` lacks: grids for `values`, and codes. `integer` names the int8 layers."""
        histograms: dict[str, Histogram] = {}
        wanted = {
            name: (name, Histogram()) for name in values if name not in calibration.activations
        }
        for keys in self._passes([key for key in self.uses if key not in calibration.weights]):
            grams = {key: self._gram_keys(self.uses[key]) for key in keys}
            watches: dict[Any, Any] = {
                x: (x[0], Gram(x[1])) for needed in grams.values() for x in needed
            }
            seen = self._observe(watches | wanted)
            for name in [name for name in wanted if name in seen]:
                histograms[name] = histogram = seen[name]
                if histogram.range.count and not is_mask(histogram):
                    settings, headroom = self.context.policy.settings, headrooms.get(name, 1.0)
                    calibration.activations[name] = choose_qparams(
                        values[name], histogram, settings, headroom
                    )
            wanted = {}
            for key in track(keys, "Rounding weights", len(keys)):
                self._round(
                    calibration, self.uses[key], [seen[x] for x in grams[key] if x in seen], integer
                )
        return histograms

    def _observe(self, watches: Mapping[Any, Any]) -> dict[Any, Any]:
        context = self.context
        if context.samples is None or not watches:
            return {}
        return observe(self.model, context.samples, watches, context.runtime, context.executor)

    def _passes(self, keys: list[WeightKey]) -> Iterator[list[WeightKey]]:
        batch, held = list[WeightKey](), 0
        for key in keys:
            size = 4 * key[1].groups * key[1].k ** 2 * len(self._gram_keys(self.uses[key]))
            if batch and held + size > _GRAM_BYTES_PER_PASS:
                yield batch
                batch, held = [], 0
            batch.append(key)
            held += size
        yield batch

    def _gram_keys(self, uses: Uses) -> list[tuple[str, Any]]:
        """One for each use, or none. A table's rows are read as they are, not summed."""
        is_product = all(
            layer.is_linear or (layer.kind is LayerKind.LSTM and weight.slot == 1)
            for layer, weight in uses
        )
        if not is_product or uses[0][1].layout.k > _MAX_GPTQ_K:
            return []
        return [(name_of(layer.data), layer.window) for layer, _ in uses]

    def _round(
        self,
        calibration: CalibrationResult,
        uses: Uses,
        grams: list[Gram],
        integer: Collection[str],
    ) -> None:
        weight = uses[0][1]
        layout, array = weight.layout, weight.array()
        has_biases = all(
            x.is_linear and (x.bias_slot() or not is_op(x.node, "MatMul")) for x, _ in uses
        )
        parts = [gram.moments(centred=has_biases) for gram in grams]
        known = [part for part in parts if part is not None]
        moments = sum(known[1:], known[0]) if known and len(known) == len(parts) else None
        if moments is not None:
            moments = np.broadcast_to(moments, (layout.groups, layout.k, layout.k))
        limits, floor = self._limits(uses, integer), _bias_floor(calibration, uses)
        try:
            codes = QuantizedWeight.rounded(array, layout, limits, moments, floor)
        except np.linalg.LinAlgError:  # float32 lost the moments' smallest directions
            codes = QuantizedWeight.rounded(array, layout, limits, None, floor)
        calibration.weights[weight.key] = codes
        if has_biases and moments is not None:
            error = layout.to_matrices(array - codes.values * codes.scales)
            for (layer, _), gram in zip(uses, grams, strict=True):
                calibration.bias_corrections[layer.name] = (
                    gram.mean.astype(np.float32)[:, None] @ error
                ).reshape(-1)

    def _limits(self, uses: Uses, integer: Collection[str]) -> WeightLimits:
        """Only a weight that meets the paired multiply has to give up range."""
        paired = [x for x, _ in uses if x.name in integer and x.kind is not LayerKind.TABLE]
        if self.limits.pairs:
            paired = [
                x
                for x in paired
                if not (x.is_depthwise and x.weights[0].layout.channels == x.input_channels)
            ]
        if not paired:
            return WeightLimits()
        is_order_known = all(layer.is_linear or layer.kind is LayerKind.LSTM for layer in paired)
        return self.limits if is_order_known or not self.limits.pairs else _SEVEN_BITS


def _bias_floor(calibration: CalibrationResult, uses: Uses) -> np.ndarray | None:
    """The smallest weight scales at which each bias still fits int32."""
    floors = []
    for layer, _ in uses:
        if (bias := layer.bias()) is not None:
            qparams = qat_qparams(layer.data) or calibration.activations.get(name_of(layer.data))
            floors += [np.abs(bias) / (qparams.scale * BIAS_LIMIT)] if qparams else []
    return np.max(floors, axis=0) if floors else None
