"""Which layers find their input's scale as they run, for `--dynamic`.

Only an integer matrix product can, so a convolution must be written as one over its patches.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, elements
from lpconvert.analysis.layers import Layer, LayerKind, written_op
from lpconvert.analysis.qdq import existing_qparams
from lpconvert.graph.walk import name_of, producer_of
from lpconvert.plan import Decision, Plan, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.rules.layers import DYNAMIC, in_float
from lpconvert.precisions.int8.rules.smoothing import Placement, SmoothingStep
from lpconvert.precisions.int8.rules.speed import has_patches, is_faster_dynamically
from lpconvert.quant.row_scales import SHARE_BELOW_ZERO
from lpconvert.quant.smoothquant import Smoothing
from lpconvert.settings.policy import Override

_GELUS = ("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
_LEAST_GELU = -0.171
# Over fewer, one scale serves nearly as well, and the passes that rows need would not be repaid.
_MANY_ROWS = 128
_SLOWER = "Finding its input's scale at run time would not make it faster."
_NO_KERNEL = "It has no integer kernel that finds a scale at run time."


def decide_dynamic(
    graph: Int8Graph,
    decisions: Mapping[str, Decision],
    shapes: Shapes,
    wanted: Collection[str],
) -> dict[str, Decision]:
    """For the layers that `decisions` lowers. Those in `wanted` need not be faster."""
    decided = {}
    for name, layer in graph.layers.items():
        is_trained = decisions[name].reason is Reason.PREQUANTIZED and existing_qparams(layer.data)
        if is_trained or not (decisions[name].is_lowered and layer.data_slots):
            continue
        override = graph.policy.override(name, written_op(layer.node))
        is_wanted = name in wanted or override is Override.INCLUDE
        has_kernel = _has_kernel(layer, graph)
        if has_kernel and (is_wanted or is_faster_dynamically(layer, graph, shapes)):
            decided[name] = DYNAMIC
        elif has_kernel or (layer.kind is LayerKind.CONV and not is_wanted):
            decided[name] = in_float(layer, graph.precision, Reason.SLOWER, _SLOWER)
        else:
            decided[name] = in_float(layer, graph.precision, Reason.NO_INTEGER_FORM, _NO_KERNEL)
    return decided


def _has_kernel(layer: Layer, graph: Int8Graph) -> bool:
    if layer.kind is LayerKind.LSTM:
        return graph.conventions.microsoft_ops
    return layer.kind in (LayerKind.DENSE, LayerKind.BATCHED) or has_patches(layer)


def row_scales_after_gelu(graph: Int8Graph, plan: Plan, shapes: Shapes) -> list[SmoothingStep]:
    """A few tokens of a long sequence are far louder there than the others.

    A Gelu's least value is known, so a scale for each row needs no samples.
    """
    readers: dict[ir.Value, list[str]] = {}
    for name, value in graph.dynamic_inputs(plan).items():
        layer, is_dense = graph.layers[name], graph.layers[name].kind is LayerKind.DENSE
        is_long = elements(value, shapes) >= _MANY_ROWS * layer.input_channels
        if is_dense and is_long and value.name in shapes and producer_of(value, *_GELUS):
            readers.setdefault(value, []).append(name)
    by_row = Smoothing(np.ones(0), None, 1.0, 0.0, -_LEAST_GELU / SHARE_BELOW_ZERO)
    return [SmoothingStep(Placement.NOWHERE, by_row, name_of(x), 0, y) for x, y in readers.items()]
