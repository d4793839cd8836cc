"""Keras 2's layer norm: a BatchNormalization of [1, rows, width, 1] by its own moments."""

from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, int_list
from lpconvert.analysis.features import sole_data_reader, width_of
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import is_op, producer_of, required_input

_ALL_BUT_ROWS = [0, 2, 3]


class KerasNorm(NamedTuple):
    source: ir.Value
    result: ir.Value
    """Without a scale or a bias, in the source's shape."""
    nodes: list[ir.Node]


def as_keras_norm(norm: ir.Node, sizes: Sizes) -> KerasNorm | None:
    into, back = producer_of(norm.inputs[0], "Reshape"), sole_data_reader(norm.outputs[0])
    if into is None or back is None or not is_op(back, "Reshape") or len(norm.outputs) > 1:
        return None
    source, rows = required_input(into, 0), into.outputs[0]
    shape, width = sizes.of(source), width_of(source, sizes)
    if shape is None or width is None or sizes.of(back.outputs[0]) != shape:
        return None
    if [x for axis, x in enumerate(sizes.of(rows) or ()) if axis != 1] != [1, width, 1]:
        return None
    is_plain = _is_filled(norm.inputs[1], 1) and _is_filled(norm.inputs[2], 0)
    moments = _moments(norm, rows, width, sizes) if is_plain else None
    return KerasNorm(source, back.outputs[0], [into, *moments, norm, back]) if moments else None


def _moments(norm: ir.Node, rows: ir.Value, width: int, sizes: Sizes) -> list[ir.Node] | None:
    """The nodes that give the norm each row's mean and variance."""
    flat, variance = producer_of(norm.inputs[3], *RESHAPES), producer_of(norm.inputs[4], "Div")
    if flat is None or variance is None:
        return None
    mean = producer_of(flat.inputs[0], "ReduceMean")
    squares = producer_of(variance.inputs[0], "ReduceSumSquare")
    centred = squares and producer_of(squares.inputs[0], "Sub")
    if mean is None or squares is None or centred is None:
        return None
    count = sizes.entries(variance.inputs[1])
    is_exact = (
        (*mean.inputs[:1], *centred.inputs) == (rows, rows, mean.outputs[0])
        and int_list(mean, "axes", 1) == int_list(squares, "axes", 1) == _ALL_BUT_ROWS
        and mean.attributes.get_int("keepdims", 1) == 1
        and count is not None
        and count.reshape(-1).tolist() == [width]
    )
    return [mean, centred, squares, flat, variance] if is_exact else None


def _is_filled(value: ir.Value | None, number: int) -> bool:
    expand = producer_of(value, "Expand")
    array = constant_array(expand.inputs[0] if expand else value)
    return array is not None and bool((array == number).all())
