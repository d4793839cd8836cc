"""The three fused attention ops, and what each can absorb."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.features import data_readers
from lpconvert.analysis.symbolic_shapes import static_size
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import stored_tensor
from lpconvert.model_io.tensors import RowwiseTensor
from lpconvert.passes.fusion.attention.core import Core
from lpconvert.passes.fusion.attention.fuse import Absorption, AttentionRule, Call
from lpconvert.passes.fusion.attention.layout import AxisRole, roles, size_of
from lpconvert.passes.fusion.attention.operands import ROTARY, Projection, Source, projection
from lpconvert.passes.fusion.attention.shaping import Shaper

# CUDA's kernel repeats grouped heads four numbers at a time.
_GROUPED_WIDTH_STEP = 4
# In one CUDA block. A thread moves two numbers of a head, or one if the head's width is odd.
_MOST_THREADS = 1024


class PackedAttentionFusion(AttentionRule):
    """Self-attention, with its three projections as one product inside the op."""

    kind, op = "packed_attention", "com.microsoft.Attention"

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._weights: dict[Hashable, ir.Value] = {}

    def absorptions(self, core: Core, traces: Sequence[list[Source]]) -> Iterator[Absorption]:
        ends = (_with_heads(trace, core)[-1] for trace in traces)
        found = [x for source in ends if (x := projection(source, self.sizes))]
        # CUDA's kernel copies only as much of a value as a key is wide, and in a large layer
        # refuses unlike widths.
        if len(found) < len(traces) or len({len(x.columns) for x in found}) > 1:
            return
        inner = {node for x in found for node in x.inputs[0].nodes}
        results = [value for node in inner for value in node.outputs]
        readers = {node for value in results for node in data_readers(value)}
        if readers - inner - {core.chain.first, core.chain.last}:
            return
        shared = [
            (first, second, third)
            for first in reversed(found[0].inputs)
            for second in found[1].inputs
            for third in found[2].inputs
            if _is_same_input(first, second) and _is_same_input(first, third)
        ]
        if shared and not any(value.is_graph_output() for value in results):
            yield Absorption(core, min(shared, key=lambda x: x[0].copies()), found)

    def call(self, absorption: Absorption, build: Shaper, bias: ir.Value | None) -> Call:
        source, found = absorption.operands[0], absorption.projections
        data = build.arranged(source.value, source.layout, source.by_token)
        key = build.anchor.graph, *((x.weight, x.is_transposed, x.columns.tobytes()) for x in found)
        if key not in self._weights:  # layers may share their weights, as ALBERT's do
            packed = RowwiseTensor([_columns_of(x) for x in found])
            self._weights[key] = build.constant("qkv_weight", packed)
        shift = build.floats("qkv_bias", np.concatenate([x.bias for x in found]))
        attributes = {"num_heads": absorption.core.parts[AxisRole.HEAD].size}
        return Call([data, self._weights[key], shift, None, None, bias], attributes)


class GroupedAttentionFusion(AttentionRule):
    """Fewer heads of keys and values than of queries.

    GroupQueryAttention would refuse several new tokens on a cache, in a batch of more than one.
    """

    kind, op = "grouped_attention", "Attention"
    opset = 23
    zeroes_hidden_rows = True

    def absorptions(self, core: Core, traces: Sequence[list[Source]]) -> Iterator[Absorption]:
        heads, width = traces[1][-1].part(AxisRole.HEAD), core.parts[AxisRole.WIDTH]
        if heads.size == core.parts[AxisRole.HEAD].size or width != traces[1][0].part(
            AxisRole.WIDTH
        ):
            return
        keys, values = (
            [x for x in trace if x.part(AxisRole.HEAD) == heads] for trace in traces[1:]
        )
        if values and isinstance(width.size, int) and width.size % _GROUPED_WIDTH_STEP == 0:
            yield from _by_token(core, _with_heads(traces[0], core), keys, values)

    def call(self, absorption: Absorption, build: Shaper, bias: ir.Value | None) -> Call:
        queries, keys, _ = (x.part(AxisRole.HEAD).size for x in absorption.operands)
        operands = [*_operands(absorption, build)]
        for value in operands:  # onnx's inference would take a width that it cannot see for 0
            if static_size(value, -1) is None:
                build.declare(value)
        inputs = [*operands, bias, *(x.inputs[0] for x in absorption.caches)]
        return Call(inputs, {"q_num_heads": queries, "kv_num_heads": keys})


class AttentionFusion(AttentionRule):
    """Any attention. Its projections stay as they are."""

    kind, op = "attention", "com.microsoft.MultiHeadAttention"

    def absorptions(self, core: Core, traces: Sequence[list[Source]]) -> Iterator[Absorption]:
        queries, keys, values = (_with_heads(trace, core) for trace in traces)
        has_one_width = core.parts[AxisRole.WIDTH] == keys[0].part(AxisRole.WIDTH)
        for found in _by_token(core, queries, keys, values):
            if found.caches:
                # CUDA's kernel takes the number of new keys from the queries.
                length = found.operands[1].part(AxisRole.KEY).size
                if has_one_width and length == core.parts[AxisRole.QUERY].size:
                    yield found
                continue
            plain = ([x for x in y if not (x.cache or x.rotary)] for y in (keys, values))
            by_head = [_best(trace, is_by_head=True) for trace in plain]
            copies = sum(x.copies(is_by_head=True) for x in by_head)
            if has_one_width and copies < sum(x.copies() for x in found.operands[1:]):
                yield replace(found, operands=[found.operands[0], *by_head], is_by_head=True)
            else:
                yield found

    def call(self, absorption: Absorption, build: Shaper, bias: ir.Value | None) -> Call:
        inputs = [*_operands(absorption, build), _zero_bias(absorption, build), None, bias]
        inputs += [cache.inputs[0] for cache in absorption.caches]
        return Call(inputs, {"num_heads": absorption.core.parts[AxisRole.HEAD].size})


def _zero_bias(absorption: Absorption, build: Shaper) -> ir.Value | None:
    """Where its heads exceed a block, CUDA's unfused kernel reads a bias even if there is none."""
    heads = absorption.core.parts[AxisRole.HEAD].size
    widths = [x.part(AxisRole.WIDTH).size for x in absorption.operands]
    known = [x for x in widths if isinstance(x, int)]
    if absorption.caches or absorption.is_by_head or not isinstance(heads, int) or known != widths:
        return None
    threads = heads * max(x if x % 2 else x // 2 for x in known)
    return (
        build.floats("qkv_bias", np.zeros(heads * sum(known))) if threads > _MOST_THREADS else None
    )


def _with_heads(trace: Sequence[Source], core: Core) -> list[Source]:
    return [x for x in trace if x.part(AxisRole.HEAD).size == core.parts[AxisRole.HEAD].size]


def _best(trace: Sequence[Source], *, is_by_head: bool = False) -> Source:
    """The furthest of those that need the least moving."""
    unbiased = (x for x in reversed(trace) if x.bias is None)
    return min(unbiased, key=lambda x: x.copies(is_by_head=is_by_head))


def _by_token(core: Core, queries: list[Source], *others: list[Source]) -> Iterator[Absorption]:
    """With the cache, and then without it."""
    for is_cached in (True, False):
        traces = [[x for x in trace if bool(x.cache) == is_cached] for trace in others]
        if all(traces):
            keys, values = map(_best, traces)
            is_alike = (
                keys.part(AxisRole.KEY) == values.part(AxisRole.KEY) and keys.cache != values.cache
            )
            if is_alike or not is_cached:
                yield Absorption(core, [_best(queries), keys, values])


def _operands(absorption: Absorption, build: Shaper) -> Iterator[ir.Value]:
    core = absorption.core
    for source, operand in zip(absorption.operands, core.operands, strict=True):
        value = source.value
        if operand.is_broadcast:
            shared = [
                size_of(x for x in y if x.role in (AxisRole.BATCH, AxisRole.HEAD))
                for y in operand.axes
            ]
            value = build.op("Expand", value, build.vector(shared, core.queries.value))
            build.sizes.assume(value, tuple(map(size_of, operand.axes)))
        is_by_head = absorption.is_by_head and operand is not core.queries
        value = build.arranged(
            value, source.layout, source.by_head if is_by_head else source.by_token
        )
        if (rotary := source.rotary) is not None:
            settings = {name: x.value for name, x in rotary.attributes.items()}
            settings["num_heads"] = source.part(AxisRole.HEAD).size
            value = build.op(ROTARY, value, *rotary.inputs[1:], **settings)
        yield value


def _is_same_input(of_queries: Source, other: Source) -> bool:
    """The same tokens, and not the same tensor read along another axis."""
    as_keys = [
        AxisRole.KEY if role is AxisRole.QUERY else role for role in roles(of_queries.layout)
    ]
    is_alike = [x.size for x in of_queries.layout] == [x.size for x in other.layout]
    return of_queries.value is other.value and is_alike and as_keys == roles(other.layout)


def _columns_of(found: Projection) -> ir.TensorProtocol:
    """A weight that is used whole stays on disk."""
    stored = None if found.is_transposed else stored_tensor(found.weight)
    if stored is not None and np.array_equal(found.columns, np.arange(stored.shape.numpy()[1])):
        return stored
    weight = constant_array(found.weight)
    assert weight is not None
    return ir.Tensor(np.take(weight.T if found.is_transposed else weight, found.columns, axis=1))
