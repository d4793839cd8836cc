"""Compute once what a model computes again and again, as each layer does its shapes and masks."""

from collections.abc import Hashable, Iterator
from functools import cached_property, partial

import onnx_ir as ir

from lpconvert.analysis.features import unchanged_input
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.op_traits import QUANTIZERS, RANDOM_DRAWS
from lpconvert.graph.walk import all_graphs, bodies, is_op, is_tensor_of, name_of, stored_tensor
from lpconvert.passes.fusion.rule import Match, Rule
from lpconvert.plan import Precision
from lpconvert.wording import counted

# Exporters repeat Q/DQ on purpose, since a runtime fuses each pair into its one reader.
_NEVER_MERGED = (*RANDOM_DRAWS, "Dropout", "Multinomial", *QUANTIZERS)
_SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_MAX_COMPARED_BYTES = 1024
_Earlier = dict[ir.Value, ir.Value]
"""For each repeated value, the first that equals it."""


class RepeatRemoval(Rule):
    kind = "repeats"
    # int8 leaves this to the runtime, because a scales file knows each value by its name.
    precisions = (Precision.FP32, Precision.FP16, Precision.BF16)
    depends_on_shapes = True

    @cached_property
    def sizes(self) -> Sizes:
        """Exporters give one name to lengths that differ, such as a mask's and the new tokens'."""
        return Sizes(self.editor.model, trusts_names=False)

    def anchors(self) -> list[ir.Node]:
        """One match takes the whole model."""
        return list(self.editor.model.graph)[:1]

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        earlier: _Earlier = {}
        graphs = all_graphs(self.editor.model.graph)
        if repeats := [node for graph in graphs for node in self._repeats(graph, earlier)]:
            detail = f"{counted(len(repeats), 'node')} computed a value that was there already."
            yield Match(name_of(repeats[0]), repeats, detail, partial(_merge, earlier, repeats[0]))

    def _repeats(self, graph: ir.Graph, earlier: _Earlier) -> Iterator[ir.Node]:
        first: dict[Hashable, ir.Node] = {}
        for node in graph:
            if node.domain or is_op(node, *_NEVER_MERGED) or any(True for _ in bodies(node)):
                continue
            if self.is_excluded(node) or any(x.is_graph_output() for x in node.outputs):
                continue
            if is_op(node, "Cast") and (source := unchanged_input(node)):
                earlier[node.outputs[0]] = earlier.get(source, source)
                yield node
            elif (twin := first.setdefault(self._expression(node, earlier), node)) is not node:
                earlier.update(zip(node.outputs, twin.outputs, strict=True))
                yield node

    def _expression(self, node: ir.Node, earlier: _Earlier) -> Hashable:
        """Equal for two nodes that give the same results."""
        result = node.outputs[0]
        is_integer = len(node.outputs) == 1 and is_tensor_of(result, *_SIZE_TYPES)
        if is_integer and (entries := self.sizes.entries(result)) is not None:
            return result.dtype, entries.shape, *entries.flat
        inputs = tuple(_identity(x and earlier.get(x, x)) for x in node.inputs)
        attributes = frozenset((name, _content(x)) for name, x in node.attributes.items())
        outputs = tuple(bool(x.name) for x in node.outputs)
        return node.op_type, inputs, attributes, outputs


def _merge(earlier: _Earlier, repeat: ir.Node) -> ir.Node:
    """Returns the node that stands for the lot in the report."""
    for value, first in earlier.items():
        value.replace_all_uses_with(first)
    return earlier[repeat.outputs[0]].producer() or repeat


def _identity(value: ir.Value | None) -> Hashable:
    return value if (tensor := stored_tensor(value)) is None else _numbers(tensor)


def _content(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return _numbers(attribute.as_tensor())
    is_plain = isinstance(attribute.value, int | float | str | bytes | tuple | list)
    return repr(attribute.value) if is_plain else id(attribute)


def _numbers(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes > _MAX_COMPARED_BYTES:
        return id(tensor)
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
