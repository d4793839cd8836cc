"""What counts as a mask: a number that stands for infinity, and so is no signal."""

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.graph.flow import Flow, Values
from lpconvert.graph.op_traits import (
    ADDITIONS,
    ATTENTIONS,
    CONTROL_FLOW,
    PRODUCTS,
    SHAPE_READERS,
    VIEWS,
)
from lpconvert.graph.walk import is_op, nodes_of

MASK = 1e8
"""Known by size alone. Exporters use 1e9 or fp32's limit; the corpus's layers read up to 2e6."""
MASK_BEFORE_SOFTMAX = 1e3
"""Milder masks, such as BERT's -1e4, are the size of real activations. Only the data flow tells."""
_MASK_FOR_ARRAYS = np.float32(MASK)  # numpy would cast a Python float to fp16, and overflow
_FP16_MASK = float(np.finfo(np.float16).max) / 2
_ENDS_MASKS = (*ATTENTIONS, *PRODUCTS, *SHAPE_READERS, "Sigmoid", "Softmax", "Tanh")


def holds_mask(constant: ir.Value | None) -> bool:
    array = constant_array(constant)
    return array is not None and not (np.abs(array) < _MASK_FOR_ARRAYS).all()


def may_hold_fp16_mask(value: ir.Value) -> bool:
    """Whether a number near fp16's limit may reach it from a constant, an input or a subgraph."""
    pending, seen = [value], {value}
    while pending:
        node = (value := pending.pop()).producer()
        if value.dtype is not None and not value.dtype.is_floating_point():
            continue
        if is_constant(value):
            array = constant_array(value)
            if array is None or (np.isfinite(array) & (np.abs(array) >= _FP16_MASK)).any():
                return True
        elif node is None or is_op(node, "ConstantOfShape", *CONTROL_FLOW):
            return True
        elif not is_op(node, *_ENDS_MASKS):
            pending += (found := {x for x in node.inputs if x is not None} - seen)
            seen |= found
    return False


def masked_scores(model: ir.Model) -> Values:
    """The values from where a mask may have met the scores up to their Softmax."""
    inputs = (x for node in nodes_of(model, "Softmax") for x in node.inputs if x is not None)
    makers = (*ADDITIONS, *VIEWS, "Cast", "Max", "Where")
    return Flow(model.graph).upstream(
        inputs, lambda _: True, lambda x: is_op(x.producer(), *makers)
    )


def is_signal(array: np.ndarray) -> np.ndarray:
    """Where a computed value is finite and not masked out. Squares may be positive and larger."""
    return (array > -_MASK_FOR_ARRAYS) & (array < np.inf)
