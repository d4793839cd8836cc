"""Find which value of a converted model stands for which value of its reference."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.masks import masked_scores
from lpconvert.evaluate.op_precisions import Precisions
from lpconvert.evaluate.per_node.formats import NumberFormat, format_of
from lpconvert.graph.op_traits import CLAMPS, QUANTIZERS, SELECTIONS
from lpconvert.graph.walk import (
    HALF_TYPES,
    all_nodes,
    is_fp32,
    is_op,
    is_tensor_of,
    name_of,
    sole_consumer,
)
from lpconvert.passes.inner_values import Opened

_ADAPTERS = (*QUANTIZERS, "Cast", "DynamicQuantizeLinear")
# These pass numbers on, or pick among them, so they add no error to what they are given.
_EXACT = (*SELECTIONS, *CLAMPS, "Concat", "If", "MaxPool")
_LONGEST_STRETCH = 8


@dataclass(frozen=True, eq=False)
class Pair:
    reference: ir.Value
    converted: ir.Value
    owner: ir.Node
    """The converted node that answers for the value: not the Cast or DQ that hands it over."""
    format: NumberFormat
    is_selection: bool = False
    """Whether the owner only selects among computed values."""
    is_adapter: bool = False
    """A narrowing Cast of another pair's value or of an input. It is watched only for range."""
    feeds_softmax: bool = False
    """Whether it is scores with their mask, of which any very negative number means the same."""


def pair_values(
    reference: ir.Model,
    converted: ir.Model,
    precisions: Precisions,
    left_out: Container[ir.Value] = (),
) -> list[Pair]:
    """Pairs in the converted model's graph order, for all reference values but `left_out`."""
    found = _match(reference, converted, precisions)
    matches = {value: original for value, original in found.items() if original not in left_out}
    inputs = {name_of(value): value for value in reference.graph.inputs if is_fp32(value)}
    scores, pairs = masked_scores(reference), []
    for node in all_nodes(converted.graph):
        for value in node.outputs:
            if (original := matches.get(value)) is not None:
                owner = _owner(list(_stretch(value, matches)), original, precisions)
                selects = owner.op_type in _EXACT and not is_constant(owner.inputs[0])
                pair = Pair(original, value, owner, format_of(value), selects)
                pairs.append(replace(pair, feeds_softmax=original in scores))
            elif is_op(node, "Cast") and value.dtype in HALF_TYPES and (wide := node.inputs[0]):
                original = matches.get(wide) or inputs.get(name_of(wide))
                if original is not None and is_fp32(wide):
                    pairs.append(Pair(original, value, node, format_of(value), is_adapter=True))
    return pairs


def pair_with_inner_values(
    reference: Opened, converted: Opened, precisions: Precisions, left_out: set[ir.Value]
) -> list[Pair]:
    """As `pair_values`. A fused node answers for its inner values, not for the steps between."""
    nodes = {name_of(node): node for node in all_nodes(converted.model.graph)}
    owners = {x: nodes[name] for name, roles in converted.inner.items() for x in roles.values()}
    pairs = pair_values(reference.model, converted.model, precisions, left_out | reference.steps)
    return [replace(pair, owner=owners.get(pair.converted, pair.owner)) for pair in pairs]


def _match(
    reference: ir.Model, converted: ir.Model, precisions: Precisions
) -> dict[ir.Value, ir.Value]:
    """Reference values, by the converted value that stands for each."""
    nodes = {name_of(node): node for node in all_nodes(reference.graph)}
    originals = {name_of(x): x for node in nodes.values() for x in node.outputs if _is_float(x)}
    computed = [x for node in all_nodes(converted.graph) for x in node.outputs if _is_float(x)]
    matches: dict[ir.Value, ir.Value] = {}
    for value in computed:
        if value.name in originals:
            matches[_settled(value, originals, precisions)] = originals[name_of(value)]
    taken = set(matches.values())
    # Only 16-bit values are matched by their node. A quantizer may have rescaled the others.
    for node in all_nodes(converted.graph):
        twin = nodes.get(name_of(node))
        if twin is not None and twin.op_type == node.op_type and node.op_type not in _ADAPTERS:
            for value, original in zip(node.outputs, twin.outputs, strict=False):
                is_free = value.name and value not in matches and original not in taken
                if is_free and is_tensor_of(value, *HALF_TYPES) and _is_float(original):
                    matches[value] = original
    return matches


def _is_float(value: ir.Value) -> bool:
    """True as well for the untyped result of an unknown op, which running the model settles."""
    is_float = value.type is None or is_tensor_of(value, ir.DataType.FLOAT, *HALF_TYPES)
    return is_float and bool(value.name)


def _settled(
    value: ir.Value, originals: Mapping[str, ir.Value], precisions: Precisions
) -> ir.Value:
    """The value in the format that its node really produces, where the name is on another."""
    node = value.producer()
    assert node is not None
    if is_op(node, "Cast") and (narrow := node.inputs[0]) and narrow.dtype in HALF_TYPES:
        source = narrow.producer()
        is_own = source is not None and narrow.name not in originals
        return narrow if is_own and is_fp32(value) and not is_op(source, "Cast") else value
    if not precisions[node].is_quantized or node.op_type in _ADAPTERS:
        return value
    # An integer kernel never makes the float ahead of its Q, which may also lack a removed Relu.
    quantize = sole_consumer(value)
    if quantize is None or quantize.op_type != "QuantizeLinear":
        return value
    restores = (x for x in quantize.outputs[0].consumers() if x.op_type == "DequantizeLinear")
    return next((x.outputs[0] for x in restores if x.outputs[0].name not in originals), value)


def _stretch(value: ir.Value, matches: Mapping[ir.Value, ir.Value]) -> Iterator[ir.Node]:
    """The nodes that lead to a matched value from the one before it, last first."""
    node = value.producer()
    for _ in range(_LONGEST_STRETCH):
        if node is None:
            return
        yield node
        data = next((x for x in node.inputs if x is not None and not is_constant(x)), None)
        node = None if data is None or data in matches else data.producer()
        if node is not None and not _may_lead_to_float(node):
            return


def _may_lead_to_float(node: ir.Node) -> bool:
    """False for index and mask arithmetic, which no precision touches."""
    return node.outputs[0].dtype not in (ir.DataType.INT64, ir.DataType.BOOL)


def _owner(stretch: list[ir.Node], original: ir.Value, precisions: Precisions) -> ir.Node:
    working = [node for node in stretch if node.op_type not in _ADAPTERS]
    integer = [node for node in working if precisions[node].is_quantized]
    arithmetic = [node for node in integer if node.op_type not in _EXACT]
    source = original.producer()
    namesakes = [node for node in stretch if source is not None and node.name == source.name]
    return (arithmetic or namesakes or integer or working or stretch)[0]
