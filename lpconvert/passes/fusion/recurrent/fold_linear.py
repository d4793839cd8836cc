"""Fold the linear layers in front of an LSTM, GRU or RNN into its input weights.

    Recurrent(move(x·A + b), W, Wb)  =  Recurrent(move(x), W·Aᵀ, Wb + W·b)

`move` is any change of layout that leaves feature vectors whole.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.symbolic_shapes import axes_read, slice_ranges, static_size
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor, set_inputs
from lpconvert.graph.inference import infer_types
from lpconvert.graph.op_traits import CUTS, LAYOUT, QUANTIZERS, RECURRENT
from lpconvert.graph.walk import input_at, is_fp32, is_op, name_of, required_input
from lpconvert.passes.fusion.recurrent.layout import (
    LayoutChange,
    match_layout_change,
    repeat_layout_change,
)
from lpconvert.passes.fusion.recurrent.match_linear import Features, LinearMap, match_linear_map
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

_LAYERS = ("MatMul", "Gemm", "Conv", "BatchNormalization")
# How far behind an obstacle a layer is still worth reporting.
_LOOK_BEHIND = 8
_X, _W, _B = 0, 1, 3

# The way back from the recurrent node's input: each link, with the tensor that it produces.
_Chain = Sequence[tuple[LinearMap | LayoutChange, Features]]


class LinearFold(Rule):
    kind = "linear"
    anchor_ops = RECURRENT
    check_samples = 8  # shapes and directions give it many ways to be wrong

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        x, weights = required_input(anchor, _X), required_input(anchor, _W)
        width = static_size(weights, 2) or static_size(x, 2)
        if width is None or not is_fp32(weights):
            return
        chain = _match(Features(x, -1, width, 3))
        outcome = _check(anchor, chain, chain[-1][0].source.value if chain else x)
        if isinstance(outcome, Refusal):
            yield outcome.of(name_of(anchor), _layers(chain))
        elif outcome is not None:
            read = outcome[-1][0].source.width
            detail = f"The {anchor.op_type} now reads {read} features, not {width}."
            rewrite = partial(_rewrite, self.editor, anchor, outcome)
            yield Match(name_of(anchor), _layers(outcome), detail, rewrite)

    def tidy(self, written: Sequence[ir.Node]) -> None:
        super().tidy(written)
        infer_types(self.editor.model)


def is_projection(sequence: ir.Value, width: int) -> bool:
    """Whether a sequence comes from a product that an LSTM reading it could take in."""
    chain = _match(Features(sequence, -1, width, 3))
    return any(isinstance(link, LinearMap) and link.matrix is not None for link, _ in chain)


def _layers(chain: _Chain) -> list[ir.Node]:
    return [link.node for link, _ in reversed(chain) if isinstance(link, LinearMap)]


def _match(features: Features) -> _Chain:
    chain: list[tuple[LinearMap | LayoutChange, Features]] = []
    while link := match_linear_map(features) or match_layout_change(features):
        chain.append((link, features))
        features = link.source
    return chain


def _check(node: ir.Node, chain: _Chain, end: ir.Value) -> _Chain | Refusal | None:
    """The part of the chain whose folding saves the most work."""
    cuts = _cuts(chain)
    if not cuts:
        return _obstacle(end)
    if not (cuts := [cut for cut in cuts if not _may_widen(chain[cut - 1 :])]):
        return Refusal("broadcast", "The layer's constant may broadcast its input's features.")
    weights, bias = constant_array(node.inputs[_W]), input_at(node, _B)
    if weights is None or (bias is not None and not is_constant(bias)):
        return Refusal("weights_not_constant", f"The {node.op_type}'s weights are not constants.")
    reader = node
    for length, (link, result) in enumerate(chain):
        if _is_used_elsewhere(result, reader) or any(x.uses() for x in link.node.outputs[1:]):
            cuts = [cut for cut in cuts if cut <= length]
            if not cuts:
                return Refusal("used_elsewhere", f"'{result.value.name}' is also used elsewhere.")
            break
        reader = link.node

    def work(cut: int) -> tuple[int, int]:
        layers = sum(link.work for link, _ in chain[:cut] if isinstance(link, LinearMap))
        units = weights.shape[0] * weights.shape[1]
        return weights.size + layers, units * chain[cut - 1][0].source.width

    best = max(reversed(cuts), key=lambda cut: work(cut)[0] - work(cut)[1])
    before, after = work(best)
    if after > before:
        detail = f"Folding would raise a step's input products from {before} to {after} multiplies."
        return Refusal("adds_work", detail)
    return chain[:best]


def _cuts(chain: _Chain) -> list[int]:
    """The lengths at which the chain may end: after a layer, but not between it and its bias."""
    layers = [(at + 1, link) for at, (link, _) in enumerate(chain) if isinstance(link, LinearMap)]
    cuts = [length for length, layer in layers if not layer.only_shifts]
    if cuts and layers[-1][1].only_shifts:
        cuts.append(layers[-1][0])
    return cuts


def _may_widen(chain: _Chain) -> bool:
    """Whether the first link is elementwise, on features of which there may be only one."""
    for link, _ in chain:
        fixes_width = is_op(link.node, *_LAYERS)
        if fixes_width or static_size(link.source.value, link.source.axis) is not None:
            return False
    constants = map(constant_array, chain[0][0].node.inputs)
    return any(array is not None and array.size > 1 for array in constants)


def _is_used_elsewhere(result: Features, reader: ir.Node) -> bool:
    return result.value.is_graph_output() or not all(
        (user is reader and (slot == 0 or not is_op(user, *RECURRENT)))
        or (is_op(user, "Shape") and result.rank is not None)
        for user, slot in result.value.uses()
    )


def _obstacle(value: ir.Value) -> Refusal | None:
    """Why a layer further back is out of reach, if there is one."""
    between: list[ir.Node] = []
    while (node := value.producer()) is not None and not is_op(node, *_LAYERS):
        data = [x for x in node.inputs if x is not None and not is_constant(x)]
        if len(between) == _LOOK_BEHIND or not data or is_op(node, *RECURRENT):
            return None
        between.append(node)
        value = data[0]
    if node is None:
        return None
    layer = f"{node.op_type} '{node.name}'"
    weight_sources = [x.producer() for x in node.inputs[1:] if x is not None]
    for other in (*between, *weight_sources):
        if other is not None and is_op(other, *QUANTIZERS):
            return Refusal("quantizer_between", f"{layer} is quantized by '{other.name}'.")
    if not between:
        return Refusal("not_pointwise", f"{layer} is not one constant map of each feature vector.")
    for other in between:
        if not is_op(other, *LAYOUT, *CUTS, "Add", "Identity"):
            detail = f"{other.op_type} '{other.name}' lies between it and {layer}."
            return Refusal("nonlinear_between", detail)
    detail = f"{between[0].op_type} '{between[0].name}' mixes or alters the features of {layer}."
    return Refusal("features_mixed", detail)


def _rewrite(editor: Editor, node: ir.Node, chain: _Chain) -> ir.Node:
    source = chain[-1][0].source
    data = source.value
    for link, result in reversed(chain):
        build = Builder(editor, link.node)
        if isinstance(link, LayoutChange):
            data = repeat_layout_change(build, link, result, data, source.width)
        elif link.source.axis != result.axis:
            data = build.op("Transpose", data, perm=[1, 0])
        for user in result.value.consumers():
            if is_op(user, "Shape"):
                _redirect_shape(editor, user, result, data)

    weights, bias = _folded_weights(node, [x for x, _ in chain if isinstance(x, LinearMap)])
    build = Builder(editor, node)
    inputs = [*node.inputs, *[None] * (_B + 1 - len(node.inputs))]
    inputs[_X], inputs[_W] = data, build.floats("W", weights)
    inputs[_B] = build.floats("B", bias)
    set_inputs(node, inputs)
    return node


def _folded_weights(node: ir.Node, layers: Sequence[LinearMap]) -> tuple[np.ndarray, np.ndarray]:
    weights = np.array(constant_array(node.inputs[_W]), np.float64)
    directions, units, _ = weights.shape
    bias = np.zeros((directions, 2 * units))
    if (stored := constant_array(input_at(node, _B))) is not None:
        bias += stored
    for layer in layers:
        if layer.offset is not None:
            bias[:, :units] += weights @ layer.offset
        if layer.scale is not None:
            weights = weights * layer.scale
        if layer.matrix is not None:
            weights = weights @ layer.matrix.T
    return weights, bias


def _redirect_shape(editor: Editor, node: ir.Node, old: Features, new: ir.Value) -> None:
    """Exporters read the batch size from the layer's result, which is about to go."""
    assert old.rank is not None
    axes, shape = axes_read(node, old.rank), node.outputs[0]
    position = old.rank + old.axis
    if position not in axes or not _reads_entry(shape, len(axes), axes.index(position)):
        node.replace_input_with(0, new)
        return
    build = Builder(editor, node)
    whole = build.with_entry(build.op("Shape", new), old.rank, position, old.width)
    editor.substitute(shape, whole if len(axes) == old.rank else build.gather(whole, axes))


def _reads_entry(vector: ir.Value, length: int, index: int) -> bool:
    def reads(user: ir.Node) -> bool:
        if is_op(user, "Gather") and (at := constant_array(user.inputs[1])) is not None:
            return bool((at % length == index).any())
        if is_op(user, "Slice") and (ranges := slice_ranges(user)):
            return any(index in range(length)[taken] for taken in ranges.values())
        return True

    return vector.is_graph_output() or any(map(reads, vector.consumers()))
