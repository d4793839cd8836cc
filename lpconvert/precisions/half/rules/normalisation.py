"""Normalisations accumulate in fp32 and keep their epsilon in fp32.

One that is spelled out is recognised by what happens to the data, in whichever ops:

    [x - mean(x)] -> square -> sum -> [+ epsilon] -> root -> multiply or divide x
"""

from collections.abc import Iterator
from enum import IntEnum

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis, outputs_of
from lpconvert.graph.op_traits import ADDITIONS, ARITHMETIC, AVERAGE_POOLS, MOVES, PRODUCTS, VIEWS
from lpconvert.graph.walk import input_at, is_fp32, is_op, producer_of, stored_tensor
from lpconvert.plan import Reason
from lpconvert.precisions.half.rules.spectrum import spectrum_layers

_WITH_STASH_TYPE = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_ONE_OP = (
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LRN"),
    *("LpNormalization", "MeanVarianceNormalization", "com.microsoft.EmbedLayerNormalization"),
    *("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm"),
)
_SUMS = (*AVERAGE_POOLS, "CumSum", "ReduceMean", "ReduceSum")
_LENGTHS = ("GlobalLpPool", "LpPool", "ReduceL1", "ReduceL2")
_ADJUSTMENTS = (*MOVES, *ARITHMETIC, "Exp", "Mean", "Reciprocal", "Relu")
_MAX_STEPS_BACK = 8


class _Stage(IntEnum):
    NONE = 0
    MEAN = 1
    CENTRED = 2
    SQUARED = 3
    PAIRED = 4  # squares added element by element, as in a power spectrum
    SUMMED = 5
    ROOTED = 6


_Stages = dict[ir.Value | None, _Stage]


def normalisations(analysis: GraphAnalysis) -> Iterator[Fp32Constraint]:
    for node in analysis.nodes_of(*_ONE_OP, *_WITH_STASH_TYPE):
        stash = node.attributes.get_int("stash_type", ir.DataType.FLOAT)
        if is_op(node, *_ONE_OP) or stash != ir.DataType.FLOAT:
            detail = "Its kernel is free to keep the statistics and epsilon in 16 bits."
            yield Fp32Constraint(node, Reason.NORMALISATION, detail)
    stages, ends = _spelled_out(analysis)
    detail = "It is part of a normalisation, whose squares, sums and epsilon need fp32."
    for node in _with_earlier_stages(ends, stages, analysis):
        yield Fp32Constraint(node, Reason.NORMALISATION, detail)
    squares = {x for x, stage in stages.items() if x is not None and stage >= _Stage.SQUARED}
    powers = outputs_of(node for node in ends if _gives_power(node, stages))
    layers = spectrum_layers(analysis, squares, powers)
    detail = "It makes or filters a spectrum or a sum of squares, whose range needs fp32."
    for node in _with_earlier_stages(layers, stages, analysis):
        yield Fp32Constraint(node, Reason.NORMALISATION, detail)


def _spelled_out(analysis: GraphAnalysis) -> tuple[_Stages, list[ir.Node]]:
    """What each value is, and the nodes that complete a sum of squares, a root or a norm."""
    stages: _Stages = {}
    ends: list[ir.Node] = []
    for node in analysis.nodes:
        if not node.outputs or not is_fp32(node.outputs[0]):
            continue
        data = [stages.get(x, _Stage.NONE) for x in node.inputs if _is_data(x, analysis)]
        if _applies(node, data, stages):
            ends.append(node)
        elif data and (stage := _next_stage(node, data)):
            stages.update(dict.fromkeys(node.outputs, stage))
            # Squares overflow and underflow whether or not a root follows their sum.
            is_sum = stage is _Stage.PAIRED or (stage is _Stage.SUMMED and _adds_up(node))
            if is_sum or stage is _Stage.ROOTED:
                ends.append(node)
    return stages, ends


def _gives_power(end: ir.Node, stages: _Stages) -> bool:
    """A sum of squares, or a magnitude that is squared again."""
    stage = stages.get(end.outputs[0])
    return stage in (_Stage.PAIRED, _Stage.SUMMED) or (stage is _Stage.ROOTED and _squares(end))


def _adds_up(node: ir.Node) -> bool:
    is_dot_product = is_op(node, *PRODUCTS) and _multiplies_by_itself(node)
    return is_dot_product or is_op(node, *_SUMS, "ReduceSumSquare")


def _with_earlier_stages(
    ends: list[ir.Node], stages: _Stages, analysis: GraphAnalysis
) -> Iterator[ir.Node]:
    seeds = [x for node in ends for x in node.inputs if x is not None]
    yield from ends
    for value in analysis.flow.upstream(seeds, lambda _: True, stages.__contains__):
        if producer := value.producer():
            yield producer


def _is_data(value: ir.Value | None, analysis: GraphAnalysis) -> bool:
    return is_fp32(value) and (value in analysis.activations or value in analysis.features)


def _applies(node: ir.Node, data: list[_Stage], stages: _Stages) -> bool:
    if not is_op(node, "Mul", "Div") or len(data) < 2 or min(data) >= _Stage.SQUARED:
        return False
    divisor = stages.get(node.inputs[1]) if is_op(node, "Div") else None
    divides_by_sum = divisor in (_Stage.PAIRED, _Stage.SUMMED)
    return divides_by_sum or max(data) is _Stage.ROOTED


def _next_stage(node: ir.Node, data: list[_Stage]) -> _Stage:
    """What a node's result is, given what its non-constant inputs are."""
    stage = max(data)
    if is_op(node, *_LENGTHS):
        return _Stage.ROOTED
    if is_op(node, "Sqrt", "Pow", "Log") and stage >= _Stage.PAIRED:
        return _Stage.ROOTED
    if is_op(node, "ReduceSumSquare") or (is_op(node, *PRODUCTS) and _multiplies_by_itself(node)):
        return _Stage.SUMMED
    if _squares(node):
        return max(stage, _Stage.SQUARED)
    if is_op(node, *_SUMS):
        return max(stage, _Stage.SUMMED) if stage >= _Stage.SQUARED else _Stage.MEAN
    if is_op(node, *PRODUCTS) and stage in (_Stage.SQUARED, _Stage.PAIRED):
        return _Stage.SUMMED
    if is_op(node, *ADDITIONS, "Mean") and data.count(_Stage.SQUARED) > 1:
        return max(stage, _Stage.PAIRED)
    if is_op(node, "Sub", "Add") and sorted(data) == [_Stage.NONE, _Stage.MEAN]:
        return _Stage.CENTRED
    # A mask or a count may weight the squares, but other data ends a mean or a root.
    is_weighted = is_op(node, "Mul", "Div") and _Stage.SQUARED <= stage <= _Stage.SUMMED
    if is_op(node, *_ADJUSTMENTS) and (is_weighted or min(data) > _Stage.NONE):
        return stage
    return _Stage.NONE


def _squares(node: ir.Node) -> bool:
    if is_op(node, "Pow"):
        exponent = stored_tensor(input_at(node, 1))
        return exponent is None or exponent.size != 1 or exponent.numpy().item() > 1
    return is_op(node, "Abs") or (is_op(node, "Mul") and _multiplies_by_itself(node))


def _multiplies_by_itself(node: ir.Node) -> bool:
    left, right = (_origin(input_at(node, slot)) for slot in (0, 1))
    if left is None or right is None or left is right:
        return left is right
    first, second = left.producer(), right.producer()
    if first is None or second is None or first is second or first.op_type != second.op_type:
        return False
    if is_op(first, "Sub"):  # a repeated `x - mean`
        return first.inputs[0] is second.inputs[0]
    return is_op(first, "Gather", "Slice") and _arguments(first) == _arguments(second)


def _arguments(node: ir.Node) -> list[object]:
    """Equal for two nodes that cut the same part, as exporters write `z[0] * z[0]`."""
    inputs = (x if (t := stored_tensor(x)) is None else t.numpy().tobytes() for x in node.inputs)
    return [*inputs, {name: x.value for name, x in node.attributes.items()}]


def _origin(value: ir.Value | None) -> ir.Value | None:
    """The value before it was reshaped, or scaled by a constant."""
    for _ in range(_MAX_STEPS_BACK):
        if (producer := producer_of(value, *VIEWS, "Mul", "Div")) is None:
            break
        computed = [x for x in producer.inputs if stored_tensor(x) is None]
        if is_op(producer, "Mul", "Div") and len(computed) != 1:
            break
        value = producer.inputs[0] if is_op(producer, *VIEWS) else computed[0]
    return value
