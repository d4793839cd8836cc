"""The layers on either side of a power or magnitude spectrum.

    signal -> [transform] -> square -> sum -> [root] -> [filter bank] -> [logarithm]

How far a spectrum reaches depends on the signal's scale, which no probe knows: 16-bit audio has a
power of 1e9 and more. And a logarithm lifts the transform's rounding out of the quiet bins.
"""

from collections.abc import Container, Iterable

import onnx_ir as ir

from lpconvert.analysis.dataflow import GraphAnalysis, outputs_of
from lpconvert.graph.op_traits import ADDITIONS, ARITHMETIC, LINEAR, MOVES, PRODUCTS
from lpconvert.graph.walk import is_op

_SCALINGS = (*MOVES, *ARITHMETIC, "Relu")
_LINEAR_IN_ALL = (*MOVES, *ADDITIONS, "DFT", "ReduceMean", "STFT")
_LINEAR_IN_ONE = (*LINEAR, "Div", "Einsum", "Mul")


def spectrum_layers(
    analysis: GraphAnalysis, squares: Container[ir.Value], powers: Iterable[ir.Value]
) -> list[ir.Node]:
    """`squares` holds squares, their sums and the roots of those; `powers`, the sums alone."""
    flow, is_square = analysis.flow, squares.__contains__
    scaled = flow.downstream(powers, lambda x: is_op(x, *_SCALINGS), is_square)
    logarithms = _inputs_of(analysis.nodes_of("Log"))
    logged = flow.upstream(logarithms, lambda x: is_op(x, *_SCALINGS, "Sqrt"))
    banks = [
        node
        for node in analysis.nodes_of(*PRODUCTS)
        if any(x in scaled or (x in squares and node.outputs[0] in logged) for x in node.inputs)
    ]
    spectra = flow.upstream([*logged, *_inputs_of(banks)], lambda _: True, is_square)
    squared = _inputs_of(filter(None, map(flow.producer, spectra)))
    signals = flow.upstream(squared, lambda _: True, _linear_in_inputs(analysis).__contains__)
    bands = flow.downstream(outputs_of(banks), lambda _: True, logged.__contains__)
    logs = (x for x in analysis.nodes_of("Log") if x.inputs[0] in bands)
    return [*banks, *logs, *filter(None, map(flow.producer, [*signals, *bands]))]


def _linear_in_inputs(analysis: GraphAnalysis) -> set[ir.Value]:
    """A network has activation functions, so its layers are not among these."""
    linear = set(analysis.model.graph.inputs)
    for node in analysis.nodes:
        data = [x for x in node.inputs if x in analysis.activations]
        is_linear = is_op(node, *_LINEAR_IN_ALL) or (is_op(node, *_LINEAR_IN_ONE) and len(data) < 2)
        if data and is_linear and linear.issuperset(data):
            linear.update(node.outputs)
    return linear


def _inputs_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.inputs if value is not None]
