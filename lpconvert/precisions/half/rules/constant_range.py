"""A constant that does not fit is saturated where that changes nothing; else its reader stays."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis, least_of, outputs_of, peak_of
from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.graph.op_traits import (
    BLOCK_LOOKUP,
    BLOCK_PRODUCT,
    MOVES,
    QUANTIZERS,
    RECURRENT,
    SKIP_NORMS,
)
from lpconvert.graph.walk import is_op, op_name, stored_tensor
from lpconvert.model_io import read_chunks
from lpconvert.plan import Precision, Reason
from lpconvert.precisions.half.rules.masks import Masks
from lpconvert.runtime import cast_array

# In these slots one tiny element is enough to spoil the result.
_DIVISOR_SLOTS = {
    "BatchNormalization": 4,
    "DequantizeLinear": 1,
    "Div": 1,
    "Log": 0,
    "Mod": 1,
    "QuantizeLinear": 1,
    "Reciprocal": 0,
    "Sqrt": 0,
}
_BIAS_SLOTS = {
    **dict.fromkeys(("com.microsoft.BiasGelu", "com.microsoft.FastGelu"), (1,)),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "LayerNormalization"), (2,)),
    **dict.fromkeys((*RECURRENT, "com.microsoft.MultiHeadAttention"), (3,)),
    **dict.fromkeys(SKIP_NORMS, (3, 4)),
    "com.microsoft.Attention": (2,),
}


class ConstantRanges:
    def __init__(self, analysis: GraphAnalysis, half: HalfFormat) -> None:
        self._analysis, self._half = analysis, half
        self.masks = Masks(analysis, half, self._is_bound)

    def fits(self, node: ir.Node, slot: int, constant: ir.Value) -> bool:
        return self._misfit(node, slot, constant) is None

    def constraints(self) -> Iterator[Fp32Constraint]:
        yield from self.masks.constraints()
        unfit = [(node, number) for node in self._analysis.nodes if (number := self._worst(node))]
        for node, number in unfit:
            if is_op(node, *QUANTIZERS):
                detail = f"Its scale, {number:.3g}, does not fit {self._half.precision}."
                yield Fp32Constraint(node, Reason.CONSTANT_RANGE, detail, spreads=False)
            else:
                detail = f"Its constant {number:.3g} is out of {self._half.precision}'s range."
                yield Fp32Constraint(node, Reason.CONSTANT_RANGE, detail)
        carriers = (node for node, _ in unfit if is_op(node, *MOVES, "Constant", "ConstantOfShape"))
        moved = self._analysis.flow.downstream(outputs_of(carriers), lambda x: is_op(x, *MOVES))
        detail = f"It reads a constant that is out of {self._half.precision}'s range."
        for value in (x for x in moved if x not in self.masks.scores):
            for node in self._analysis.converting_readers(value):
                if not self.masks.saturates(node, value):
                    yield Fp32Constraint(node, Reason.CONSTANT_RANGE, detail)

    def _worst(self, node: ir.Node) -> float | None:
        """A magnitude among the node's constants that does not fit."""
        for slot, value in self._analysis.constant_inputs(node):
            if (number := self._misfit(node, slot, value)) and not self._saturates(node, slot):
                return number
        return next((x for x in _attribute_magnitudes(node) if self._is_outside(x)), None)

    def _misfit(self, node: ir.Node, slot: int, constant: ir.Value) -> float | None:
        op, peak, tensor = op_name(node), self._analysis.peak(constant), constant.const_value
        assert tensor is not None
        if peak > self._half.largest:
            return peak
        if op in QUANTIZERS and self._half.precision is Precision.BF16:
            # An error of 2^-9 in the scale moves an int8 value by up to half a step.
            is_exact = not (np.ascontiguousarray(tensor.numpy()).view(np.uint32) & 0xFFFF).any()
            return None if is_exact else peak
        if slot in _BIAS_SLOTS.get(op, ()):
            return None  # it is lost only where the result underflows too
        least = least_of(tensor) if _DIVISOR_SLOTS.get(op) == slot else peak
        if not 0 < least < self._half.smallest:
            return None
        return None if _scales_weights(node, slot) and _is_exact(tensor, self._half) else least

    def _is_outside(self, magnitude: float) -> bool:
        return magnitude > self._half.largest or 0 < magnitude < self._half.smallest

    def _saturates(self, node: ir.Node, slot: int) -> bool:
        return self.masks.saturates(node, node.inputs[slot]) or self._is_bound(node, slot)

    def _is_bound(self, node: ir.Node, slot: int) -> bool:
        """Whether the constant is a bound that no 16-bit value reaches."""
        tensor = stored_tensor(node.inputs[slot])
        if tensor is None or not is_op(node, "Clip", "Max", "Min"):
            return False
        if is_op(node, "Clip") and slot == 0:
            return False
        is_lower_bound = is_op(node, "Max") or (is_op(node, "Clip") and slot == 1)
        bounds = tensor.numpy() if is_lower_bound else -tensor.numpy()
        tiny = least_of(tensor) < self._half.smallest
        return not tiny and bool((bounds <= self._half.largest).all())


def _scales_weights(node: ir.Node, slot: int) -> bool:
    if is_op(node, "DequantizeLinear"):
        return stored_tensor(node.inputs[0]) is not None
    return is_op(node, BLOCK_PRODUCT, BLOCK_LOOKUP) and slot == 2


def _is_exact(tensor: ir.TensorProtocol, half: HalfFormat) -> bool:
    return all(np.array_equal(x, cast_array(x, half.dtype)) for x in read_chunks(tensor))


def _attribute_magnitudes(node: ir.Node) -> Iterator[float]:
    """Numbers in attributes that take the type of the node's tensors."""
    if is_op(node, "Constant", "ConstantOfShape"):
        tensor = node.attributes.get_tensor("value")
        if tensor is not None and tensor.dtype == ir.DataType.FLOAT:
            yield peak_of(tensor)
    elif is_op(node, "Pad"):
        yield abs(node.attributes.get_float("value", 0.0))
    elif is_op(node, "Gemm", "com.microsoft.FusedMatMul"):
        yield from (abs(node.attributes.get_float(name, 1.0)) for name in ("alpha", "beta"))
    elif is_op(node, "Clip"):  # a bound beyond the range is harmless on the side that it guards
        low, high = node.attributes.get_float("min", 0.0), node.attributes.get_float("max", 0.0)
        yield from (abs(max(low, -1.0)), abs(min(high, 1.0)))
