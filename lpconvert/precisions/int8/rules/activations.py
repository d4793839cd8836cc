"""Which ops between convolutions stay in float from the start.

That is settled before the layers are, since it decides which of them pay and can be smoothed.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.channel_regions import axes_after_channels
from lpconvert.analysis.layers import LayerKind
from lpconvert.graph.walk import is_op, name_of
from lpconvert.plan import Decision, Plan, Precision, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.quant.moments import ChannelStats
from lpconvert.quant.observers import Observe

# Past this ratio of the widest channel to the median one, most channels lose over three bits.
_UNLIKE_CHANNELS = 8.0

_INT8 = Decision(Precision.INT8, Reason.ALLOW, "")
_AS_SAVED = Decision(
    Precision.FP32, Reason.NO_INTEGER_FORM, "It had no int8 form when the plan was first saved."
)
_NO_SCALE = Decision(Precision.FP32, Reason.NOT_MEASURED, "The scales file has no scale for it.")


def refuse_as_saved(graph: Int8Graph, saved: Plan) -> dict[str, Decision]:
    """A plan from a release that could not quantize an op was made for the model round it."""
    formless = {x for x, y in saved.decisions.items() if y.reason is Reason.NO_INTEGER_FORM}
    return dict.fromkeys(formless & set(map(name_of, graph.propagation.allowed)), _AS_SAVED)


def refuse_unscaled(graph: Int8Graph, scaled: Collection[str]) -> dict[str, Decision]:
    return {
        name_of(node): _NO_SCALE
        for node in _between_convolutions(graph)
        if any(value.name not in scaled for value in graph.values_of(node))
    }


def refuse_unlike_channels(graph: Int8Graph, observe: Observe) -> dict[str, Decision]:
    """No scale for each channel passes through a gate, so smoothing needs a Mul in float."""
    products = {
        x.outputs[0]: x for x in _between_convolutions(graph) if is_op(x, "HardSwish", "Mul")
    }
    watches = {
        name_of(products[x.data]): (
            name_of(x.data),
            ChannelStats(-1 - axes_after_channels(x), x.input_channels),
        )
        for x in graph.layers.values()
        if x.kind is LayerKind.CONV and x.data in products
    }
    refused = {}
    for name, stats in observe(watches, "Measuring activations").items():
        low, high = stats.extremes([0, 1])
        peaks = np.maximum(-low, high)
        if (widest := peaks.max()) > _UNLIKE_CHANNELS * (median := np.median(peaks)):
            detail = f"One channel reaches {widest:.3g}, and half of them only {median:.3g}."
            refused[name] = Decision(Precision.FP32, Reason.UNLIKE_RANGES, detail)
    return refused


def _between_convolutions(graph: Int8Graph) -> list[ir.Node]:
    plan = graph.plan(dict.fromkeys(graph.layers, _INT8))
    return [x for x in graph.propagation.allowed if plan[name_of(x)].is_lowered]
