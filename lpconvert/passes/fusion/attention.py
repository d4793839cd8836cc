"""Replace unmasked attention over a long sequence by ONNX Runtime's op for it.

Attention stays in float, and so takes most of a quantized model's time. The fused op works in
blocks that stay in the cache, and never writes out the whole matrix of scores.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.graph.constants import is_constant
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import (
    all_nodes,
    is_fp32,
    is_op,
    name_of,
    opset_of,
    required_input,
    sole_consumer,
)

# With fewer scores for each head, the spelled-out form is as fast.
_MIN_SCORES = 512 * 512
_SOFTMAX_ON_LAST_AXIS_OPSET = 13


class _Attention(NamedTuple):
    queries: ir.Value
    """[batch, heads, length, width], like the values."""
    keys: ir.Value
    """[batch, heads, width, length]"""
    values: ir.Value
    last: ir.Node
    heads: int


def fuse_attention(model: ir.Model, spared: Collection[str], editor: Editor) -> int:
    """The replaced nodes are left without readers, for the caller to remove."""
    default_axis = -1 if opset_of(model) >= _SOFTMAX_ON_LAST_AXIS_OPSET else 1
    found = [
        attention
        for node in all_nodes(model.graph)
        if is_op(node, "Softmax") and node.attributes.get_int("axis", default_axis) in (-1, 3)
        if (attention := _around(node, spared)) is not None
    ]
    for attention in reversed(found):  # a later one may read an earlier one's result
        _write(attention, editor)
    return len(found)


def _around(softmax: ir.Node, spared: Collection[str]) -> _Attention | None:
    scores, weights = required_input(softmax, 0), softmax.outputs[0]
    first, last = scores.producer(), sole_consumer(weights)
    if first is None or last is None or sole_consumer(scores) is None or not is_fp32(scores):
        return None
    if not (is_op(first, "MatMul") and is_op(last, "MatMul") and last.inputs[0] is weights):
        return None
    inputs = required_input(first, 0), required_input(first, 1), required_input(last, 1)
    if any(x.name in spared for x in (first, softmax, last)) or any(map(is_constant, inputs)):
        return None
    queries, keys, values = (list(x.shape or ()) for x in inputs)
    if not len(queries) == len(keys) == len(values) == 4:
        return None
    # The op does not broadcast. Exporters often hide the keys' shape, which is the values'.
    sizes = [size for size in (*queries[1:], *values[1:]) if isinstance(size, int)]
    if len(sizes) < 6 or queries[:2] != values[:2] or _is_unknown(queries[0]):
        return None
    if not all(_is_unknown(a) or a == b for a, b in zip(keys[:2], values[:2], strict=True)):
        return None
    heads, query_length, _, _, key_length, _ = sizes
    return _Attention(*inputs, last, heads) if query_length * key_length >= _MIN_SCORES else None


def _is_unknown(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and size.value is None


def _write(attention: _Attention, editor: Editor) -> None:
    last, hint = attention.last, f"{name_of(attention.last)}/Attention"

    def transposed(value: ir.Value, *perm: int) -> ir.Value:
        return editor.before(last, "Transpose", [value], f"{hint}/Transpose", perm=perm)

    def reshaped(value: ir.Value, *tail: int) -> ir.Value:
        shape = editor.constant(f"{hint}/shape", np.array([0, 0, *tail], np.int64), last.graph)
        return editor.before(last, "Reshape", [value, shape], f"{hint}/Reshape")

    inputs = [
        reshaped(transposed(attention.queries, 0, 2, 1, 3), -1),
        reshaped(transposed(attention.keys, 0, 3, 1, 2), -1),
        reshaped(transposed(attention.values, 0, 2, 1, 3), -1),
    ]
    joined = editor.before(
        last, "com.microsoft.MultiHeadAttention", inputs, hint, num_heads=attention.heads, scale=1.0
    )
    result = transposed(reshaped(joined, attention.heads, -1), 0, 2, 1, 3)
    editor.substitute(last.outputs[0], result)
