"""Carry out smoothing steps. The result is still fp32, and exact."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.channel_regions import find_region
from lpconvert.analysis.layers import find_layers
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.inference import infer_types
from lpconvert.graph.walk import all_values, name_of
from lpconvert.passes import rescale_channels
from lpconvert.passes.normalise_rows import normalise_rows
from lpconvert.passes.split_outlier_channels import split_outlier_channels
from lpconvert.precisions.int8.rules.smoothing import Placement, SmoothingStep
from lpconvert.quant.qparams import QuantParams
from lpconvert.quant.row_scales import SHARE_BELOW_ZERO

_NORMALISED = QuantParams.covering(-SHARE_BELOW_ZERO, 1.0, symmetric=False)


class Smoothed(NamedTuple):
    model: ir.Model
    headrooms: Mapping[str, float]
    """By name, what the smoothed values' ranges need."""
    qparams: Mapping[str, QuantParams]
    """For the values whose range follows from how they are made."""


def apply_smoothing(model: ir.Model, steps: Sequence[SmoothingStep]) -> Smoothed:
    model = model.clone()
    editor, by_name = Editor(model), find_layers(model)
    values = {name_of(value): value for value in all_values(model.graph)}
    headrooms: dict[ir.Value, float] = {}
    for step in steps:
        layers, scale = [by_name[name] for name in step.layers], step.smoothing.scale
        # An earlier step may have put a bias in the place of the readers' input.
        value = layers[0].data if layers[0].data.name == step.value else values[step.value]
        smoothed = []
        if step.placement is Placement.FOLDED:  # found anew, since earlier steps add nodes
            region = find_region(value, scale.size, step.axes_after)
            rescale_channels.rescale_region(region, scale, editor)
            smoothed = [x for x in region.axes_after if x.name in step.quantized]
        elif step.placement is Placement.AFTER_PRODUCER:
            rescale_channels.rescale_result(layers[0], value, scale, editor)
            smoothed = [value]
        if (shift := step.smoothing.shift) is not None:
            is_scaled = step.placement is not Placement.BEFORE_READERS
            rescale_channels.shift_input(layers, shift / scale if is_scaled else shift, editor)
            smoothed = [layers[0].data]
        if step.placement is Placement.BEFORE_READERS:  # last, or its Mul would hide a free offset
            if step.outliers.size:
                split_outlier_channels(layers, step.outliers, editor)
            rescale_channels.rescale_input(layers, scale, editor, step.outliers)
            smoothed = [layers[0].data]
        headrooms |= dict.fromkeys(smoothed, step.smoothing.headroom)
    normalised = []
    for step in steps:  # last, since no scale or shift passes the ops that this adds
        if step.smoothing.least_peak is not None:
            layers = [by_name[name] for name in step.layers]
            normalise_rows(layers, step.smoothing.least_peak, editor)
            normalised.append(layers[0].data)
    remove_unused(model)
    infer_types(model)
    return Smoothed(
        model,
        {name_of(value): headroom for value, headroom in headrooms.items()},
        dict.fromkeys(map(name_of, normalised), _NORMALISED),
    )
