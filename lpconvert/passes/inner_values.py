"""Spell out the values that a fused op holds in its own type without giving them out.

They are a Skip norm's or a GELU's sum, and an attention's queries, keys, values and scores. Each
can overflow or round where the op's results look fine. The op keeps its name and does the rest.

Only these values get the op's type. The others that are added are fp32, without Casts between, so
a 16-bit result runs only through `emulate_half`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.graph.edit import Editor, set_inputs
from lpconvert.graph.op_traits import ATTENTION_BIAS_SLOTS, SCORES, SLICE_INPUTS_OPSET, SUM
from lpconvert.graph.walk import (
    ENDLESS,
    all_nodes,
    input_at,
    is_op,
    is_tensor_of,
    name_of,
    nodes_of,
    op_name,
    opset_of,
    rank_of,
    required_input,
)
from lpconvert.passes.raise_opset import raise_opset

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_PROJECTED = ("queries", "keys", "values")
_MULTI_HEAD = "com.microsoft.MultiHeadAttention"


class Opened(NamedTuple):
    model: ir.Model
    inner: Mapping[str, Mapping[str, ir.Value]]
    """By the fused node's name, and then by role."""
    steps: frozenset[ir.Value] = frozenset()
    """The other floats that were added."""


def fused_nodes(model: ir.Model, *dtypes: ir.DataType) -> list[ir.Node]:
    """The nodes that hold inner values of these types."""
    return [x for x in nodes_of(model, *_OPENERS) if is_tensor_of(x.outputs[0], *dtypes)]


def with_inner_values(model: ir.Model, nodes: Iterable[ir.Node]) -> Opened:
    """A new model in which the namesakes of `nodes` are opened, or without any, `model` itself."""
    if not (names := set(map(name_of, nodes))):
        return Opened(model, {})
    is_old = opset_of(model) < SLICE_INPUTS_OPSET and "" in model.opset_imports
    model = raise_opset(model, SLICE_INPUTS_OPSET) if is_old else model.clone()
    model.opset_imports.setdefault("", SLICE_INPUTS_OPSET)
    editor, inner, steps = Editor(model), {}, set[ir.Value]()
    for node in [x for x in all_nodes(model.graph) if x.name in names and is_op(x, *_OPENERS)]:
        writer = _Writer(editor, node)
        _OPENERS[op_name(node)](writer, node)
        inner[name_of(node)] = writer.inner
        steps.update(writer.steps)
    return Opened(model, inner, frozenset(steps))


class _Writer:
    """Inserts nodes ahead of a fused one."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node, self.dtype = editor, node, node.outputs[0].dtype or _FLOAT
        self.inner: dict[str, ir.Value] = {}
        self.steps: list[ir.Value] = []

    def held(self, role: str, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        hint = f"{self.node.name}/{role}"
        self.inner[role] = self.editor.before(self.node, op, inputs, hint, self.dtype, **attributes)
        return self.inner[role]

    def exact(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        hint = f"{self.node.name}/inside"
        self.steps.append(self.editor.before(self.node, op, inputs, hint, _FLOAT, **attributes))
        return self.steps[-1]

    def count(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        hint = f"{self.node.name}/size"
        return self.editor.before(self.node, op, inputs, hint, _INT64, **attributes)

    def constant(self, data: np.ndarray | np.generic) -> ir.Value:
        return self.editor.constant(f"{self.node.name}/number", data, self.node.graph)

    def ints(self, *numbers: int) -> ir.Value:
        return self.constant(np.array(numbers, np.int64))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self.count("Gather", self.count("Shape", value), self.ints(axis))

    def reshape(self, value: ir.Value, *sizes: ir.Value) -> ir.Value:
        return self.exact("Reshape", value, self.count("Concat", *sizes, axis=0))

    def zeros_like(self, value: ir.Value) -> ir.Value:
        """With a NaN for each infinity."""
        return self.exact("Mul", value, self.constant(np.float32(0)))

    def thirds(self, value: ir.Value, width: ir.Value) -> list[ir.Value]:
        """Two parts of this width along the last axis, and the rest."""
        cuts = [self.ints(0), width, self.count("Add", width, width), self.ints(ENDLESS)]
        return [self.exact("Slice", value, *cuts[at : at + 2], self.ints(-1)) for at in range(3)]


def _open_skip_norm(write: _Writer, node: ir.Node) -> None:
    bias_slot = 4 if node.op_type == "SkipLayerNormalization" else 3
    total = write.held(SUM, "Sum", *filter(None, (*node.inputs[:2], input_at(node, bias_slot))))
    set_inputs(node, [total, write.zeros_like(total), *node.inputs[2:bias_slot]])


def _open_gelu(write: _Writer, node: ir.Node) -> None:
    if (bias := input_at(node, 1)) is not None:
        set_inputs(node, [write.held(SUM, "Add", required_input(node, 0), bias)])
        node.op_type = node.op_type.removeprefix("Bias")


def _open_packed_attention(write: _Writer, node: ir.Node) -> None:
    weight, bias = required_input(node, 1), input_at(node, 2)
    packed = write.held("projections", "MatMul", required_input(node, 0), weight)
    total, widths = write.size(weight, 1), node.attributes.get_ints("qkv_hidden_sizes")
    width = write.ints(widths[0]) if widths else write.count("Div", total, write.ints(3))
    parts = _biased(write, write.thirds(packed, width), bias, width)
    has_more = any(input_at(node, slot) for slot in (3, 4, 6)) or len(node.outputs) > 1
    if has_more or node.attributes.get_int("do_rotary"):
        # No other op takes these masks and caches, so it stays, with a weight that changes nothing.
        square = write.exact("ConstantOfShape", write.count("Concat", total, total, axis=0))
        inputs = [write.exact("Concat", *parts, axis=2), write.exact("EyeLike", square)]
        set_inputs(node, [*inputs, bias and write.zeros_like(bias), *node.inputs[3:]])
        _watch(write, node, _scores(write, node, *parts[:2]))
        return
    node.op_type = "MultiHeadAttention"
    for name in set(node.attributes) - {"num_heads", "scale", "unidirectional"}:
        del node.attributes[name]
    set_inputs(node, [*parts, None, None, input_at(node, 5)])
    _open_multi_head_attention(write, node)


def _open_multi_head_attention(write: _Writer, node: ir.Node) -> None:
    parts = list(filter(None, node.inputs[:3]))
    if len(parts) < 3:  # packed forms, which only CUDA runs
        return
    if (bias := input_at(node, 3)) is not None:
        # Keys and values that come by head have their bias already.
        count = 1 if rank_of(parts[1]) == 4 else 3
        parts[:count] = _biased(write, parts[:count], bias, write.size(parts[0], 2))
        set_inputs(node, [*parts, None, *node.inputs[4:]])
    if input_at(node, 8) is not None:  # the cache is a buffer, of which only a part counts
        _watch(write, node, _scores(write, node, *parts[:2]))
    elif error := _scores(write, node, parts[0], parts[1], input_at(node, 6)):
        slot = ATTENTION_BIAS_SLOTS[_MULTI_HEAD]
        mask = input_at(node, slot)
        node.resize_inputs(max(len(node.inputs), slot + 1))
        node.replace_input_with(slot, error if mask is None else write.exact("Add", error, mask))


def _open_standard_attention(write: _Writer, node: ir.Node) -> None:
    queries, keys = required_input(node, 0), required_input(node, 1)
    _watch(write, node, _scores(write, node, queries, keys, input_at(node, 4)))


def _biased(
    write: _Writer, parts: list[ir.Value], bias: ir.Value | None, width: ir.Value
) -> list[ir.Value]:
    terms = [[]] * 3 if bias is None else [[x] for x in write.thirds(bias, width)]
    roles = zip(_PROJECTED, parts, terms, strict=False)
    return [write.held(role, "Sum", part, *term) for role, part, term in roles]


def _scores(
    write: _Writer, node: ir.Node, queries: ir.Value, keys: ir.Value, past: ir.Value | None = None
) -> ir.Value | None:
    """Compute the scores beside the op. Returns their rounding error, if they have any."""
    heads = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads")
    width = write.size(queries, -1)
    if heads:
        hidden = write.count("Mul", _leading_heads(write, queries), width)
        width = write.count("Div", hidden, write.ints(heads))
    queries, keys = _by_head(write, queries, width), _by_head(write, keys, width)
    if past is not None:
        keys = write.exact("Concat", past, keys, axis=2)
    if is_op(node, "Attention"):  # several heads of queries may share one of keys
        queries = write.reshape(queries, write.ints(0), write.size(keys, 1), write.ints(-1), width)
    if scale := node.attributes.get_float("scale"):
        queries = write.exact("Mul", queries, write.constant(np.float32(scale)))
    else:
        root = write.exact("Sqrt", write.exact("Cast", width, to=int(_FLOAT)))
        queries = write.exact("Div", queries, root)
    exact = write.exact("MatMul", queries, write.exact("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = write.held(SCORES, "Cast", exact, to=int(write.dtype))
    return None if write.dtype == _FLOAT else write.exact("Sub", scores, exact)


def _by_head(write: _Writer, value: ir.Value, width: ir.Value) -> ir.Value:
    """[batch, heads, length, width], from that or [batch, length, hidden]. Ranks may be unknown."""
    outer, inner = _leading_heads(write, value), write.count("Div", write.size(value, -1), width)
    batch, length = write.ints(0), write.size(value, -2)
    apart = write.reshape(value, batch, outer, length, inner, width)
    ordered = write.exact("Transpose", apart, perm=[0, 1, 3, 2, 4])
    return write.reshape(ordered, batch, write.count("Mul", outer, inner), length, width)


def _leading_heads(write: _Writer, value: ir.Value) -> ir.Value:
    """The size of the heads' own axis, or 1 where there is none."""
    middle = write.count("Slice", write.count("Shape", value), write.ints(1), write.ints(-2))
    return write.count("ReduceProd", write.count("Concat", middle, write.ints(1), axis=0))


def _watch(write: _Writer, node: ir.Node, error: ir.Value | None) -> None:
    """Where the op cannot be given its scores' error, an overflow still turns its result to NaN."""
    if error is not None:
        alarm = write.exact("ReduceSum", write.zeros_like(error), keepdims=0)
        node.replace_input_with(0, write.exact("Add", required_input(node, 0), alarm))


_OPENERS: dict[str, Callable[[_Writer, ir.Node], None]] = {
    "Attention": _open_standard_attention,
    "com.microsoft.Attention": _open_packed_attention,
    "com.microsoft.BiasGelu": _open_gelu,
    "com.microsoft.FastGelu": _open_gelu,
    _MULTI_HEAD: _open_multi_head_attention,
    "com.microsoft.SkipLayerNormalization": _open_skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _open_skip_norm,
}
