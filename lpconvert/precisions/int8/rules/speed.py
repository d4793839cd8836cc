"""Which layers ONNX Runtime's CPU provider runs faster in int8, by a static model.

Times are in fp32 multiply-adds. The constants are round figures for x86 without VNNI, where int8
gains least, so what pays here pays on newer processors too.
"""

import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from lpconvert.analysis.cost import ELEMENT_COST, Shapes, elements, multiply_adds
from lpconvert.analysis.gates import activation_nodes
from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.graph.walk import is_op, name_of
from lpconvert.plan import Decision, Plan, Precision, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.patterns import data_inputs
from lpconvert.precisions.int8.rules.propagation import QdqPropagation

_SAVED_SHARE = 0.5
# With few rows a product waits for memory, and int8 reads a quarter as much.
_COST_OF_READING_A_WEIGHT = 3.0
_NODE_OVERHEAD = 10_000.0
# Entering or leaving an integer convolution takes a Q or a DQ, and a change of layout.
_CROSSING_COST = 1.5 * ELEMENT_COST
# A float convolution inside a chain needs its own blocked layout too, and the activation before it
# is not fused. On YOLOX, leaving the chain took 7 times ELEMENT_COST, and coming back 3.
_BREAK_COST = 5 * ELEMENT_COST
# The integer Sigmoid and LeakyRelu look up one byte at a time, where the float ones are vectorised.
# On YOLOX that takes 1 ns more for each element, and a multiply-add takes 0.05 ns.
_LOOKUP_COST = 2 * ELEMENT_COST
# A grouped integer convolution copies each group's channels for every output and kernel position.
_GROUP_OVERHEAD = 150.0
_MAX_IM2COL_POSITIONS = 7
# One pass finds an input's range, and another quantizes it.
_DYNAMIC_INPUT_COST = 2 * ELEMENT_COST
# On one row, a dynamic product drew level with fp32 at about 65,000 weights, with VNNI and without.
_DYNAMIC_PRODUCT_OVERHEAD = 10 * _NODE_OVERHEAD
# An LSTM quantizes its state at each step, and drew level at 64 units. One of 128 units, called for
# a single step among other layers, was still slower.
_DYNAMIC_LSTM_OVERHEAD, _DYNAMIC_STEP_OVERHEAD = 20 * _NODE_OVERHEAD, 1.5 * _NODE_OVERHEAD
# A convolution also loses its fused activation and sum, so it must gain this many times its costs.
_DYNAMIC_CONV_MARGIN = 2.0
_INT8 = Decision(Precision.INT8, Reason.ALLOW, "")
_FLOAT = Decision(Precision.FP32, Reason.SLOWER, "")


def time_saved(layer: Layer, shapes: Shapes) -> float:
    """By the integer kernel alone, before the cost of getting values in and out of it."""
    if layer.is_depthwise:
        return 0.0
    stored = _COST_OF_READING_A_WEIGHT * sum(weight.size for weight in layer.weights)
    work = multiply_adds(layer.node, shapes)
    saved = _SAVED_SHARE * max(work, stored)
    if layer.kind is LayerKind.CONV and (layout := layer.layout).groups > 1:
        blocks = work * layout.groups**2 / (layer.input_channels * layout.channels)
        saved -= _GROUP_OVERHEAD * blocks
    return saved


def time_saved_with_activation(layer: Layer, passing: Collection[str], shapes: Shapes) -> float:
    """`passing` names the ops between layers that run on integers."""
    result = layer.node.outputs[0]
    looks_up = any(
        node.name in passing and is_op(node, "LeakyRelu", "Sigmoid")
        for node in activation_nodes(result)
    )
    return time_saved(layer, shapes) - looks_up * _LOOKUP_COST * elements(result, shapes)


def break_time(value: ir.Value, shapes: Shapes) -> float:
    """Of breaking a chain of integer convolutions at this value."""
    return _NODE_OVERHEAD + _BREAK_COST * elements(value, shapes)


def faster_layers(eligible: Mapping[str, Layer], graph: Int8Graph, shapes: Shapes) -> set[str]:
    """Without a cost model for the target, all that have a weight."""
    if not graph.conventions.cpu_kernels:
        return {name for name, layer in eligible.items() if layer.weights}
    layers, propagation = graph.layers, graph.propagation
    faster = {
        name
        for name, layer in eligible.items()
        if layer.kind in (LayerKind.DENSE, LayerKind.BATCHED, LayerKind.LSTM)
        and time_saved(layer, shapes) > _NODE_OVERHEAD + ELEMENT_COST * elements(layer.data, shapes)
    }
    convolutions = {name: layer for name, layer in eligible.items() if layer.kind is LayerKind.CONV}
    # A convolution pays or not together with its neighbours, since chains have fewer crossings.
    decisions = dict.fromkeys(layers, _FLOAT) | dict.fromkeys([*convolutions, *faster], _INT8)
    passing = {name for name, x in propagation.settle(decisions).items() if x.is_lowered}
    for chain in _chains(convolutions, passing, propagation):
        faster |= _worthwhile(chain, convolutions, propagation, shapes)
    return faster


def im2col_convolutions(graph: Int8Graph, plan: Plan, shapes: Shapes) -> frozenset[str]:
    """Those whose result only float ops read, and whose patches are cheap to cut out."""
    im2col = set()
    for name, layer in graph.layers.items():
        window = layer.window
        if window is None or not plan[name].is_lowered or not has_patches(layer):
            continue
        readers = graph.propagation.result(layer.node).consumers()
        if any(plan[name_of(x)].is_lowered or is_op(x, "QuantizeLinear") for x in readers):
            continue
        positions = math.prod(window.kernel)
        cutting = _cutting_time(positions)
        is_tiny = multiply_adds(layer.node, shapes) > 0 and time_saved(layer, shapes) < cutting
        if positions <= _MAX_IM2COL_POSITIONS and not is_tiny:
            im2col.add(name)
    return frozenset(im2col)


def has_patches(layer: Layer) -> bool:
    """Whether it is a convolution that can be written as one product over its patches."""
    if (window := layer.window) is None or window.groups > 1:
        return False
    return not window.auto_pad.startswith("SAME") or max(window.kernel) == 1


def _cutting_time(positions: int) -> float:
    """A Slice for each position, a Pad and a Concat, which a tiny layer cannot pay for."""
    return (positions + 2) * _NODE_OVERHEAD if positions > 1 else 0.0


def is_faster_dynamically(layer: Layer, graph: Int8Graph, shapes: Shapes) -> bool:
    """Where nothing gives its sizes, it must be so on a single row."""
    size = sum(weight.size for weight in layer.weights)
    read, written, work = layer.input_channels, layer.layout.channels, float(size)
    ends = layer.data, layer.node.outputs[0]
    if all(x.name in shapes for x in ends):
        read, written = (elements(x, shapes) for x in ends)
        work = multiply_adds(layer.node, shapes)
    saved = _SAVED_SHARE * max(work, _COST_OF_READING_A_WEIGHT * size)
    if layer.kind is LayerKind.LSTM:
        steps = work / size * layer.layout.groups
        return saved > _DYNAMIC_LSTM_OVERHEAD + _DYNAMIC_STEP_OVERHEAD * steps
    spent = _DYNAMIC_PRODUCT_OVERHEAD + _DYNAMIC_INPUT_COST * read + ELEMENT_COST * written
    if (window := layer.window) is None:
        return saved > spent
    positions = math.prod(window.kernel)
    spent += _cutting_time(positions) + _BREAK_COST * (read + written)
    is_priced = graph.conventions.cpu_kernels and positions <= _MAX_IM2COL_POSITIONS
    return is_priced and saved > _DYNAMIC_CONV_MARGIN * spent


def explicit_products(graph: Int8Graph, plan: Plan, shapes: Shapes) -> set[str]:
    """The integer op adds a bias for nothing, and needs no zero point for each weight column."""

    def pays(layer: Layer) -> bool:
        if layer.name in graph.excluded_biases:
            return False
        result = layer.node.outputs[0]
        ends_in_float = not any(plan[name_of(x)].is_lowered for x in result.consumers())
        return ends_in_float and ELEMENT_COST * elements(result, shapes) > 4 * _NODE_OVERHEAD

    if not graph.conventions.microsoft_ops:
        return set()
    dense = (x for x in graph.layers.values() if x.kind is LayerKind.DENSE)
    return {
        x.name for x in dense if is_op(x.node, "MatMul") and plan[x.name].is_lowered and pays(x)
    }


def residuals_to_keep_unfused(graph: Int8Graph) -> frozenset[str]:
    """ONNX Runtime would fuse Add and LayerNormalization into a CPU kernel slower than both."""
    return frozenset(
        name_of(node)
        for node in graph.propagation.allowed
        if is_op(node, "Add")
        and any(is_op(x, "LayerNormalization") and slot == 0 for x, slot in node.outputs[0].uses())
    )


def free_to_fold(graph: Int8Graph, plan: Plan) -> frozenset[str]:
    """The Slices, Concats and convolutions that the user does not keep as they are."""
    moves = (name_of(x) for x in graph.propagation.allowed if is_op(x, "Concat", "Slice"))
    convolutions = (name for name, x in graph.layers.items() if x.kind is LayerKind.CONV)
    return frozenset([*moves, *(name for name in convolutions if plan[name].changes_model)])


def _chains(
    convolutions: Mapping[str, Layer], passing: set[str], propagation: QdqPropagation
) -> list[list[ir.Node]]:
    """Convolutions and the ops between them, grouped where 8-bit values connect them."""
    chains, seen = [], set[ir.Node]()
    for layer in convolutions.values():
        chain, pending = [], [layer.node]
        while pending:
            node = pending.pop()
            if node in seen or not (node.name in convolutions or node.name in passing):
                continue
            seen.add(node)
            chain.append(node)
            producers = [value.producer() for value in data_inputs(node)]
            pending += [*filter(None, producers), *node.successors()]
        chains += [chain] if chain else []
    return chains


def _worthwhile(
    chain: list[ir.Node],
    convolutions: Mapping[str, Layer],
    propagation: QdqPropagation,
    shapes: Shapes,
) -> set[str]:
    members = set(chain)

    def crossings(values: set[ir.Value]) -> float:
        """The cost of those values that are made on one side and read on the other."""
        crossing = [
            value
            for value in values
            if any((user in members) != (value.producer() in members) for user in value.consumers())
            or (value.is_graph_output() and value.producer() in members)
        ]
        return sum(_NODE_OVERHEAD + _CROSSING_COST * elements(value, shapes) for value in crossing)

    def ends(node: ir.Node) -> set[ir.Value]:
        return {*data_inputs(node), *filter(name_of, node.outputs)}

    layers = [convolutions[name_of(node)] for node in chain if node.name in convolutions]
    passing = set(map(name_of, chain))
    saved = {layer.node: time_saved_with_activation(layer, passing, shapes) for layer in layers}
    is_shrinking = True
    while is_shrinking:
        is_shrinking = False
        for node in [node for node in saved if node in members]:
            followers = propagation.activation(node), *activation_nodes(node.outputs[0])
            unit = {node, *members.intersection(followers)}
            values = {value for part in unit for value in ends(part)}
            inside = crossings(values)
            members -= unit
            if inside - crossings(values) > saved[node]:
                is_shrinking = True
            else:
                members |= unit
    # Ops between convolutions run on a quarter of the bytes.
    passed = sum(elements(x.outputs[0], shapes) for x in members if is_op(x, "Add", "MaxPool"))
    gain = sum(saved.get(node, 0.0) for node in members) + ELEMENT_COST / 2 * passed
    if gain <= crossings({value for node in members for value in ends(node)}):
        return set()
    return {name_of(node) for node in members if node in saved}
