"""What calibration produces and lowering writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lpconvert.quant.gptq import WeightLimits, round_weights
from lpconvert.quant.layout import Layout
from lpconvert.quant.qparams import QuantParams

WeightKey = tuple[str, Layout]
"""A stored weight's name, and the way in which it is read."""

# Half of int32's range, which leaves the other half for the products that a bias is added to.
BIAS_LIMIT = 2**30


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight as `values * scales`. The scales broadcast against the values."""

    values: np.ndarray
    scales: np.ndarray

    @classmethod
    def rounded(
        cls,
        weight: np.ndarray,
        layout: Layout,
        limits: WeightLimits,
        moments: np.ndarray | None = None,
        min_scales: np.ndarray | None = None,
    ) -> "QuantizedWeight":
        floor = None if min_scales is None else min_scales.reshape(layout.groups, -1)
        values, scales = round_weights(
            layout.to_matrices(weight), limits, moments, floor, is_recurrent=layout.channel_rank > 1
        )
        return cls(layout.from_matrices(values), scales.reshape(layout.channel_shape))


@dataclass(frozen=True)
class CalibrationResult:
    activations: Mapping[str, QuantParams] = field(default_factory=dict)
    """By value name."""
    weights: Mapping[WeightKey, QuantizedWeight] = field(default_factory=dict)
    bias_corrections: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By node name: the mean error that rounding the weight leaves in each output channel."""
    masks: frozenset[str] = frozenset()
    """Values that got no scale because they hold a mask."""
    unvaried: frozenset[str] = frozenset()
    """Values that get no scale because the samples never varied them."""
