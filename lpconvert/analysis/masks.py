"""What counts as a mask: a number that stands for infinity, and so is no signal."""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array

MASK = 1e8
"""Known by size alone. Exporters use 1e9 or fp32's limit; the corpus's layers read up to 2e6."""
MASK_BEFORE_SOFTMAX = 1e3
"""Milder masks, such as BERT's -1e4, are the size of real activations. Only the data flow tells."""


def holds_mask(constant: ir.Value | None) -> bool:
    array = constant_array(constant)
    return array is not None and not (np.abs(array) < MASK).all()


def is_signal(array: np.ndarray) -> np.ndarray:
    """Where a computed value is finite and not masked out. Squares may be positive and larger."""
    return (array > -MASK) & (array < np.inf)
