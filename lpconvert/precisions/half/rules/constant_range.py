"""A constant that does not fit is saturated where that changes nothing; else its reader stays.

Masks are the usual case. One that replaces scores can be saturated, since Softmax turns any very
negative score into zero. One that is added cannot: the sum would overflow.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis, least_of, outputs_of, peak_of
from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.analysis.masks import MASK_BEFORE_SOFTMAX
from lpconvert.graph.flow import Values
from lpconvert.graph.op_traits import (
    ADDITIONS,
    ARITHMETIC,
    ATTENTIONS,
    MOVES,
    PRODUCTS,
    QUANTIZERS,
    VIEWS,
)
from lpconvert.graph.walk import is_op, op_name, sole_consumer, stored_tensor
from lpconvert.plan import Precision, Reason

_MASK_ARITHMETIC = (*MOVES, *ARITHMETIC, "ReduceMax")
_SOFTMAXES = ("Exp", "LogSoftmax", "ReduceLogSumExp", "Softmax", "com.microsoft.BiasSoftmax")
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
_BIAS_SLOTS = {"Conv": 2, "ConvTranspose": 2, "GRU": 3, "Gemm": 2, "LSTM": 3, "RNN": 3}


class ConstantRanges:
    def __init__(self, analysis: GraphAnalysis, half: HalfFormat) -> None:
        self._analysis, self._half = analysis, half
        self.selected_scores: Values = {}
        """Scores that hold a saturated mask, so that their fp32 range says nothing."""
        for node in analysis.nodes_of("Where"):
            self.selected_scores |= self._select_mask_results(node)

    def fits(self, node: ir.Node, slot: int, constant: ir.Value) -> bool:
        return self._misfit(node, slot, constant) is None

    def constraints(self) -> Iterator[Fp32Constraint]:
        yield from self._masks()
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
        for value in moved:
            for node in self._analysis.converting_readers(value):
                detail = f"It reads a constant that is out of {self._half.precision}'s range."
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
        if _BIAS_SLOTS.get(op) == slot:
            return None  # it is lost only where the result underflows too
        least = least_of(tensor) if _DIVISOR_SLOTS.get(op) == slot else peak
        return least if 0 < least < self._half.smallest else None

    def _is_outside(self, magnitude: float) -> bool:
        return magnitude > self._half.largest or 0 < magnitude < self._half.smallest

    def _saturates(self, node: ir.Node, slot: int) -> bool:
        """Whether the constant is a bound that no 16-bit value reaches, or a select mask."""
        if is_op(node, "Where"):
            return node.outputs[0] in self.selected_scores
        tensor = stored_tensor(node.inputs[slot])
        if tensor is None or not is_op(node, "Clip", "Max", "Min"):
            return False
        if is_op(node, "Clip") and slot == 0:
            return False
        is_lower_bound = is_op(node, "Max") or (is_op(node, "Clip") and slot == 1)
        bounds = tensor.numpy() if is_lower_bound else -tensor.numpy()
        tiny = least_of(tensor) < self._half.smallest
        return not tiny and bool((bounds <= self._half.largest).all())

    def _select_mask_results(self, node: ir.Node) -> Values:
        """For `Softmax(Where(keep, scores, -huge))`, the values between the two."""
        fills = [tensor for x in node.inputs[1:] if (tensor := stored_tensor(x)) is not None]
        if len(fills) != 1 or fills[0].dtype != ir.DataType.FLOAT or fills[0].size != 1:
            return {}
        results: Values = {node.outputs[0]: None}
        reader = sole_consumer(node.outputs[0])
        while reader is not None and is_op(reader, *VIEWS):
            results[reader.outputs[0]] = None
            reader = sole_consumer(reader.outputs[0])
        is_mask = fills[0].numpy().item() <= -MASK_BEFORE_SOFTMAX and is_op(reader, "Softmax")
        return results if is_mask else {}

    def _masks(self) -> Iterator[Fp32Constraint]:
        """The nodes between a huge constant and the softmax that it is meant for."""
        analysis, flow = self._analysis, self._analysis.flow
        readers = list(analysis.nodes_of(*_SOFTMAXES, *ATTENTIONS))
        scores = flow.upstream(
            (x for node in readers for x in node.inputs if x is not None),
            lambda node: is_op(node, *_MASK_ARITHMETIC),
        )
        makers = [
            node
            for node in analysis.nodes_of(*_MASK_ARITHMETIC, "ConstantOfShape")
            if node.outputs[0] in scores and self._makes_mask(node)
        ]
        masked = flow.downstream(
            outputs_of([*makers, *self._adding_given_masks(scores)]),
            lambda node: is_op(node, *_MASK_ARITHMETIC),
            scores.__contains__,
        )
        detail = "It handles an additive mask, which 16 bits would round or turn into infinity."
        producers = [node for value in masked if (node := flow.producer(value))]
        for node in producers + [x for x in readers if any(y in masked for y in x.inputs)]:
            yield Fp32Constraint(node, Reason.MASK, detail)

    def _makes_mask(self, node: ir.Node) -> bool:
        magnitudes = [
            self._analysis.peak(value)
            for slot, value in self._analysis.constant_inputs(node)
            if self._analysis.peak(value) >= MASK_BEFORE_SOFTMAX and not self._saturates(node, slot)
        ]
        return max([*magnitudes, *_attribute_magnitudes(node)], default=0) >= MASK_BEFORE_SOFTMAX

    def _adding_given_masks(self, scores: Values) -> Iterator[ir.Node]:
        """A float input that is added to scores as it comes may hold any number at all."""
        analysis = self._analysis
        given = analysis.flow.downstream(analysis.model.graph.inputs, lambda x: is_op(x, *MOVES))
        products = analysis.flow.downstream(
            outputs_of(analysis.nodes_of(*PRODUCTS)), lambda x: is_op(x, *_MASK_ARITHMETIC)
        )
        for node in analysis.nodes_of(*ADDITIONS):
            is_score = node.outputs[0] in products and node.outputs[0] in scores
            if is_score and any(x in given for x in node.inputs):
                yield node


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
