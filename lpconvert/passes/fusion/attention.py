"""Replace unmasked attention over a long sequence by ONNX Runtime's op for it.

Attention stays in float, and so takes most of a quantized model's time. The fused op works in
blocks that stay in the cache, and never writes out the whole matrix of scores.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.builder import Builder
from lpconvert.graph.walk import (
    is_fp32,
    is_op,
    name_of,
    opset_of,
    producer_of,
    required_input,
    sole_consumer,
)
from lpconvert.passes.fusion.rule import Match, Refusal, Rule
from lpconvert.plan import Precision

# With fewer scores for each head, the spelled-out form is as fast.
_MIN_SCORES = 512 * 512
_SOFTMAX_ON_LAST_AXIS_OPSET = 13
_UNKNOWN_SHAPE = Refusal(
    "unknown_shape", "The heads, lengths or widths are not fixed in the graph."
)
_BROADCAST = Refusal("broadcast", "Keys or values may be broadcast, which the fused op cannot do.")
_SLOWER = Refusal("slower", "Over so short a sequence, the spelled-out form is as fast.")


class AttentionFusion(Rule):
    kind = "attention"
    anchor_ops = ("Softmax",)
    precisions = (Precision.INT8,)
    writes_runtime_ops = True

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        default_axis = -1 if opset_of(self.editor.model) >= _SOFTMAX_ON_LAST_AXIS_OPSET else 1
        if anchor.attributes.get_int("axis", default_axis) not in (-1, 3):
            return
        scores, weights = required_input(anchor, 0), anchor.outputs[0]
        first, last = producer_of(scores, "MatMul"), sole_consumer(weights)
        if first is None or last is None or sole_consumer(scores) is None or not is_fp32(scores):
            return
        if not is_op(last, "MatMul") or last.inputs[0] is not weights:
            return
        inputs = required_input(first, 0), required_input(first, 1), required_input(last, 1)
        if any(map(is_constant, inputs)):
            return
        name, absorbed, heads = f"{name_of(last)}/Attention", [first, anchor, last], _heads(*inputs)
        if isinstance(heads, Refusal):
            yield heads.of(name, absorbed)
        else:
            detail = f"Attention of {heads} heads became one MultiHeadAttention."
            yield Match(name, absorbed, detail, partial(self._write, name, inputs, heads, last))

    def _write(self, name: str, inputs: Sequence[ir.Value], heads: int, last: ir.Node) -> ir.Node:
        editor = self.editor

        def transposed(value: ir.Value, *perm: int) -> ir.Value:
            return editor.before(last, "Transpose", [value], f"{name}/Transpose", perm=perm)

        def reshaped(value: ir.Value, *tail: int) -> ir.Value:
            shape = editor.constant(f"{name}/shape", np.array([0, 0, *tail], np.int64), last.graph)
            return editor.before(last, "Reshape", [value, shape], f"{name}/Reshape")

        perms = (0, 2, 1, 3), (0, 3, 1, 2), (0, 2, 1, 3)
        queries, keys, values = (transposed(x, *y) for x, y in zip(inputs, perms, strict=True))
        if any(map(_is_unknown, list(inputs[1].shape or ())[:2])):  # they may be broadcast
            build = Builder(editor, last)
            batch = build.gather(build.op("Shape", values), [0])
            keys = build.op("Expand", keys, build.join([batch, build.ints([1, heads, 1])], axis=0))
        # With -1 for a width, a Reshape would refuse an empty batch.
        width, value_width = (static_size(inputs[slot], 3) or -1 for slot in (0, 2))
        flat = [reshaped(x, heads * width) for x in (queries, keys)]
        flat.append(reshaped(values, heads * value_width))
        op, types = "com.microsoft.MultiHeadAttention", [ir.DataType.FLOAT]
        fused = editor.node(op, flat, name, types, num_heads=heads, scale=1.0)
        last.prepend(fused)
        by_head = reshaped(fused.outputs[0], heads, value_width)
        editor.substitute(last.outputs[0], transposed(by_head, 0, 2, 1, 3))
        return fused


def _heads(*inputs: ir.Value) -> int | Refusal:
    """Queries and values are [batch, heads, length, width]. Keys have the last two swapped."""
    queries, keys, values = (list(x.shape or ()) for x in inputs)
    # Exporters often hide the keys' shape, which is the values'.
    sizes = [size for size in (*queries[1:], *values[1:]) if isinstance(size, int)]
    if not len(queries) == len(keys) == len(values) == 4 or len(sizes) < 6:
        return _UNKNOWN_SHAPE
    keys_agree = all(_is_unknown(a) or a == b for a, b in zip(keys[:2], values[:2], strict=True))
    if queries[:2] != values[:2] or _is_unknown(queries[0]) or not keys_agree:
        return _BROADCAST
    heads, query_length, _, _, key_length, _ = sizes
    return heads if query_length * key_length >= _MIN_SCORES else _SLOWER


def _is_unknown(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and size.value is None
