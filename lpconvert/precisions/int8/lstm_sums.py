"""Keep the integer sums of an LSTM's input product inside fp16, by coarser weight scales.

A matrix product gets fp32 scales instead, but an LSTM's would put its recurrent product in fp32.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.analysis.layers import Layer, LayerKind, Weight
from lpconvert.graph.walk import name_of
from lpconvert.plan import Precision
from lpconvert.quant.observers import ProductPeaks, Watches
from lpconvert.quant.qparams import QuantParams

_Uses = Sequence[tuple[Layer, Weight]]
_ROOM_FOR_NEW_SAMPLES = 1.5
# Without samples: six deviations of unrelated inputs that fill a quarter of their range.
_UNSEEN_SPREAD = 6 / 4


def sum_watches(uses: _Uses) -> Watches:
    return {
        (layer.name, "sums"): (name_of(layer.data), ProductPeaks(weight.matrices()))
        for layer, weight in _input_products(uses)
    }


def sums_floor(
    uses: _Uses, seen: Mapping[object, ProductPeaks], activations: Mapping[str, QuantParams]
) -> np.ndarray | None:
    """The smallest weight scales at which the sums fit."""
    floors, largest = [], HALF_FORMATS[Precision.FP16].largest
    for layer, weight in _input_products(uses):
        if (qparams := activations.get(name_of(layer.data))) is None:
            continue
        norms, reach = np.linalg.norm(weight.matrices(), axis=1), _UNSEEN_SPREAD * qparams.high
        if (found := seen.get((layer.name, "sums"))) is not None:
            # The next input may line up with any channel as well as one has with some channel.
            reach = _ROOM_FOR_NEW_SAMPLES * float((found.peaks / (norms + 1e-30)).max())
        floors.append(reach * norms / (qparams.scale * largest))
    return np.max(floors, axis=0) if floors else None


def _input_products(uses: _Uses) -> _Uses:
    return [(x, weight) for x, weight in uses if x.kind is LayerKind.LSTM and weight.slot == 1]
