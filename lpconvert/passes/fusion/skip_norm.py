"""Let a norm add the residual, and the bias before it: norm(x + bias + skip).

ONNX Runtime's Skip norms also give the sum, as their fourth output, to a block that reads it again.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from lpconvert.analysis.features import Biased, as_biased, data_readers, sole_data_reader
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.edit import move_shape_readers
from lpconvert.graph.walk import (
    is_fp32,
    is_op,
    name_of,
    producer_of,
    required_input,
    sole_consumer,
    stored_tensor,
)
from lpconvert.passes.fusion.biases import take_bias
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

_RANKS = (2, 3)
_UNKNOWN_SHAPE = Refusal("unknown_shape", "The shapes of the two terms are unknown.")
_BROADCAST = Refusal("broadcast", "The graph does not show that the two terms have one shape.")
_OTHER_AXES = Refusal("other_axes", "The op takes only the last of two or three axes.")
_NOT_CONSTANT = Refusal("weights_not_constant", "The scale and bias are not stored vectors.")
_USED_ELSEWHERE = Refusal("used_elsewhere", "The norm's mean or deviation has a reader.")


class _Residual(NamedTuple):
    total: ir.Value
    add: ir.Node
    data: ir.Value
    skip: ir.Value
    biased: Biased | None


class SkipNormFusion(Rule):
    kind = "skip_norm"
    anchor_ops = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
    writes_runtime_ops = True
    depends_on_shapes = True

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        residual = _as_residual(required_input(anchor, 0), self.sizes)
        if residual is None or residual.total.graph is not anchor.graph:
            return
        name = f"{anchor.name}/Skip"
        absorbed = [*([residual.biased.add] if residual.biased else []), residual.add, anchor]
        if refusal := self._refusal(anchor, residual):
            yield refusal.of(name, absorbed)
        else:
            detail = f"The norm adds the residual{' and the bias' * bool(residual.biased)} itself."
            yield Match(name, absorbed, detail, partial(self._replace, anchor, residual, name))

    def _refusal(self, norm: ir.Node, residual: _Residual) -> Refusal | None:
        if any(x.uses() or x.is_graph_output() for x in norm.outputs[1:]):
            return _USED_ELSEWHERE
        sizes, skipped = self.sizes.of(residual.data), self.sizes.of(residual.skip)
        if sizes is None or skipped is None:
            return _UNKNOWN_SHAPE
        if sizes != skipped:
            return _BROADCAST
        rank = len(sizes)
        if rank not in _RANKS or norm.attributes.get_int("axis", -1) % rank != rank - 1:
            return _OTHER_AXES
        tensors = [stored_tensor(x) if is_fp32(x) else None for x in norm.inputs[1:] if x]
        are_vectors = all(x is not None and x.shape.numpy() == sizes[-1:] for x in tensors)
        return None if are_vectors else _NOT_CONSTANT

    def _replace(self, norm: ir.Node, residual: _Residual, name: str) -> ir.Node:
        total, is_centred = residual.total, is_op(norm, "LayerNormalization")
        inputs = [residual.data, residual.skip, *(*norm.inputs, None)[1 : 2 + is_centred]]
        if residual.biased is not None:
            inputs.append(take_bias(residual.biased, self.editor))
        while inputs[-1] is None:
            inputs.pop()
        gives_sum = total.is_graph_output() or data_readers(total) != [norm]
        fused = self.editor.node(
            f"com.microsoft.Skip{'' if is_centred else 'Simplified'}LayerNormalization",
            inputs,
            name,
            [ir.DataType.FLOAT, *([None, None, ir.DataType.FLOAT] if gives_sum else [])],
            epsilon=norm.attributes.get_float("epsilon", 1e-5),
        )
        for statistic in fused.outputs[1:3]:
            statistic.name = ""
        residual.add.prepend(fused)
        for value in (total, residual.add.outputs[0]):
            move_shape_readers(value, residual.skip)
        self.editor.substitute(norm.outputs[0], fused.outputs[0])
        if gives_sum:
            self.editor.substitute(total, fused.outputs[3])
        return fused


class ResidualSum(Rule):
    """Where the Skip kernel is the slower, keep ONNX Runtime from making one as it loads."""

    kind = "residual_sum"
    anchor_ops = ("LayerNormalization",)
    opset = 8  # the first whose Sum broadcasts
    writes_runtime_ops = True  # Sum is standard, but it would cost other runtimes their fusion

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        total = required_input(anchor, 0)
        add = producer_of(total, "Add")
        if add is not None and sole_consumer(total) and _as_residual(total, self.sizes):
            detail = "As a Sum, the residual Add stays out of a slower fused kernel."
            yield Match(name_of(add), [add], detail, partial(_as_sum, add))


def _as_sum(add: ir.Node) -> ir.Node:
    add.op_type = "Sum"
    return add


def _as_residual(total: ir.Value, sizes: Sizes) -> _Residual | None:
    """A sum of two tensors, with a bias on one of them or on the sum."""
    outer = as_biased(total, sizes)
    if outer is not None and sole_data_reader(outer.data) is None:
        return None
    add = producer_of(outer.data if outer else total, "Add")
    if add is None or add.attributes or not is_fp32(total):
        return None
    first, second = required_input(add, 0), required_input(add, 1)
    if stored_tensor(first) is not None or stored_tensor(second) is not None:
        return None
    for data, skip in ((first, second), (second, first)) if outer is None else ():
        if (biased := as_biased(data, sizes)) and sole_data_reader(data) and data is not skip:
            return _Residual(total, add, biased.data, skip, biased)
    return _Residual(total, add, first, second, outer)
