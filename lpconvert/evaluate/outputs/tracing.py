"""Rewrite a model so that, in place of each output, it tells where each of its values came from.

A part is what a Concat takes in. Each is replaced by a tensor that holds its number, and the nodes
that only move values run on those tensors as they did on the parts. Elementwise nodes leave the
numbers where they are.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.evaluate.outputs.carriers import (
    ELEMENTWISE,
    RESCALES,
    SUMS,
    LayerFlow,
    is_float,
    is_probability,
    moved_inputs,
    operands,
)
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.flow import carried_states
from lpconvert.graph.op_traits import PRODUCTS
from lpconvert.graph.walk import bodies, is_op, name_of, op_name, producer_of

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
# Beyond this many nodes from the output a value is one part, which bounds the recursion.
_MAX_DEPTH = 100


class Part(NamedTuple):
    name: str
    """Of the value that it was in the graph."""
    op: str
    is_label: bool
    """It was not a float there, so it is right or wrong."""


@dataclass(frozen=True)
class Traced:
    parts: list[Part]
    """By number. Number 0 is whatever came from no part, such as padding."""
    outputs: dict[str, str]
    """For each output that has several parts, the new output that numbers its values."""
    labels: frozenset[str]
    """The outputs that hold nothing but labels, whatever their type."""


class _Origin(NamedTuple):
    parts: tuple[int, ...]
    numbers: ir.Value | None = None
    """None where the value is all one part."""


def trace_parts(model: ir.Model) -> Traced:
    """In place. The model keeps only the outputs that `Traced.outputs` maps to."""
    tracer, outputs, labels = _Tracer(model), {}, set()
    for value in model.graph.outputs:
        if isinstance(value.type, ir.TensorType):
            origin = tracer.origin(value, _MAX_DEPTH)
            if tracer.are_labels(origin.parts):
                labels.add(name_of(value))
            if origin.numbers is not None:
                outputs[name_of(value)] = origin.numbers
    model.graph.outputs[:] = list(dict.fromkeys(outputs.values()))
    model.graph.sort()
    remove_unused(model)
    names = {name: name_of(numbers) for name, numbers in outputs.items()}
    return Traced(tracer.parts, names, frozenset(labels))


class _Tracer:
    def __init__(self, model: ir.Model) -> None:
        self.editor = Editor(model)
        self.layers = LayerFlow(model.graph)
        self.parts = [Part("the rest", "", is_label=False)]
        self._numbers: dict[Hashable, int] = {}
        self._sources: dict[int, ir.Value] = {}
        self._origins: dict[ir.Value, _Origin] = {}

    def origin(self, value: ir.Value, depth: int) -> _Origin:
        if value not in self._origins:
            node = value.producer() if depth else None
            found = node and self._through(node, value, depth - 1)
            self._origins[value] = found or self._new_part(value)
        return self._origins[value]

    def _new_part(self, value: ir.Value, *, is_quantity: bool = False) -> _Origin:
        number = self._numbers.setdefault(_computation(value), len(self.parts))
        if number == len(self.parts):
            op = op_name(node) if (node := value.producer()) else ""
            self.parts.append(Part(name_of(value), op, not (is_quantity or is_float(value))))
            self._sources[number] = value
        return _Origin((number,))

    def are_labels(self, parts: tuple[int, ...]) -> bool:
        return all(self.parts[number].is_label for number in parts)

    def _moved_whole(self, value: ir.Value, parts: tuple[int, ...]) -> _Origin:
        """A slice of a layer's result is a new part. Labels and pixels stay what they are."""
        if self.are_labels(parts):
            return _Origin(parts[:1])
        return self._new_part(value, is_quantity=True)

    def _through(self, node: ir.Node, value: ir.Value, depth: int) -> _Origin | None:
        if is_op(node, "If", "Loop"):
            return self._through_bodies(node, value, depth)
        if is_op(node, *ELEMENTWISE):
            return self._through_elementwise(node, value, depth)
        moved = moved_inputs(node)
        origins = {slot: self.origin(x, depth) for slot, x in moved.items()}
        parts = tuple(dict.fromkeys(number for x in origins.values() for number in x.parts))
        if not parts:
            return None
        if len(parts) == 1:
            is_same = is_op(node, "Concat", "Cast")
            return _Origin(parts) if is_same else self._moved_whole(value, parts)
        numbers = {slot: self._numbered(moved[slot], x) for slot, x in origins.items()}
        if is_op(node, "Concat") and (same := self._repeated_scores(node, list(origins.values()))):
            parts = tuple(dict.fromkeys(same.get(number, number) for number in parts))
            numbers = {slot: self._renumbered(x, same) for slot, x in numbers.items()}
        if is_op(node, "Cast"):
            return _Origin(parts, numbers[0])
        inputs = [numbers.get(slot, x) for slot, x in enumerate(node.inputs)]
        if is_op(node, "ConcatFromSequence"):
            inputs = [self._add(value, "SequenceConstruct", list(numbers.values()), None)]
        if is_op(node, "Pad") and len(inputs) > 2:
            inputs[2] = None
        attributes = {k: x for k, x in node.attributes.items() if k not in ("value", "reduction")}
        twin = self.editor.node(op_name(node), inputs, "parts", [_FLOAT] * len(node.outputs))
        twin.attributes.update(attributes)
        node.prepend(twin)
        return _Origin(parts, twin.outputs[value.index() or 0])

    def _through_elementwise(self, node: ir.Node, value: ir.Value, depth: int) -> _Origin | None:
        """The parts are those of the layers' results, not of a mask or a scale that meets them."""
        computed = operands(node)
        results = [x for x in computed if x in self.layers.results] or computed
        origins = [self.origin(x, depth) for x in results]
        found = next((x for x in origins if x.numbers is not None), None)
        if found is None or found.numbers is None:
            clamps_integers = is_op(node, "Clip", "Max", "Min") and not is_float(value)
            keeps_kind = len(computed) == 1 and (clamps_integers or is_op(node, "Where"))
            return self._moved_whole(value, origins[0].parts) if keeps_kind else None
        if is_op(node, *SUMS) and any(len(x.parts) != len(found.parts) for x in origins):
            return None  # as in a residual connection, another layer's result blends them
        only_rescales = len(computed) == 1 and is_op(node, *RESCALES)
        if not only_rescales and (self.are_labels(found.parts) or self._are_features(found.parts)):
            return None
        return _Origin(found.parts, self._spread(found.numbers, over=value))

    def _are_features(self, parts: tuple[int, ...]) -> bool:
        """Layers go on to read most of them, so the Concat is an inner one and joins no heads."""
        return 2 * sum(self._sources[number] in self.layers.read for number in parts) > len(parts)

    def _through_bodies(self, node: ir.Node, value: ir.Value, depth: int) -> _Origin | None:
        index = value.index() or 0
        if is_op(node, "Loop"):
            if index < len(carried_states(node)):
                return None
            index += 1  # the body's first output is its condition
        results = {body: body.outputs[index] for body in bodies(node)}
        origins = {body: self.origin(result, depth) for body, result in results.items()}
        parts = tuple(dict.fromkeys(number for x in origins.values() for number in x.parts))
        if all(x.numbers is None for x in origins.values()):
            return self._moved_whole(value, parts)
        for body, result in results.items():
            numbers = self._numbered(result, origins[body])
            body.outputs.append(self._spread(numbers, over=result))
        node.resize_outputs(len(node.outputs) + 1)
        added = node.outputs[-1]
        added.name, added.type = self.editor.fresh_name("parts"), ir.TensorType(_FLOAT)
        return _Origin(parts, added)

    def _repeated_scores(self, concat: ir.Node, origins: list[_Origin]) -> dict[int, int]:
        """A detector joins boxes and scores at each of its scales, and then joins the scales.

        At a scale with no object every score is next to zero, so the scores share a number. Only
        probabilities and labels do: other values may differ in size from one scale to the next.
        """
        axis = concat.attributes.get_int("axis")
        inner = (producer_of(x, "Concat") for x in concat.inputs)
        if any(x is not None and x.attributes.get_int("axis") == axis for x in inner):
            return {}
        layouts = {tuple(self.parts[number].op for number in x.parts) for x in origins}
        if len(layouts) > 1 or len(origins[0].parts) < 2:
            return {}
        return {
            number: alike[0]
            for alike in zip(*(x.parts for x in origins), strict=True)
            if self.are_labels(alike) or all(is_probability(self._sources[x]) for x in alike)
            for number in alike
        }

    def _numbered(self, value: ir.Value, origin: _Origin) -> ir.Value:
        if origin.numbers is not None:
            return origin.numbers
        number = self.editor.constant("part", np.float32(origin.parts[0]), None)
        return self._spread(number, over=value)

    def _renumbered(self, numbers: ir.Value, new: dict[int, int]) -> ir.Value:
        table = np.array([new.get(x, x) for x in range(len(self.parts))], np.float32)
        indices = self._add(numbers, "Cast", [numbers], _INT64, to=int(_INT64))
        return self._add(numbers, "Gather", [self.editor.constant("parts", table, None), indices])

    def _spread(self, numbers: ir.Value, over: ir.Value) -> ir.Value:
        """With the shape of `over`. A known shape spares running the layers that lead to it."""
        if over.shape is not None and over.shape.is_static():
            shape = self.editor.constant("shape", np.array(over.shape.numpy(), np.int64), None)
        else:
            shape = self._add(over, "Shape", [over], _INT64)
        return self._add(over, "Expand", [numbers, shape])

    def _add(
        self,
        neighbour: ir.Value,
        op: str,
        inputs: list[ir.Value],
        dtype: ir.DataType | None = _FLOAT,
        **attributes: int,
    ) -> ir.Value:
        """Anywhere in the neighbour's graph, which is sorted in the end."""
        node = self.editor.node(op, inputs, "parts", [dtype], **attributes)
        assert neighbour.graph is not None
        neighbour.graph.append(node)
        return node.outputs[0]


def _computation(value: ir.Value) -> Hashable:
    """Equal for values that the same layer makes in the same way, as at each step of a cell."""
    steps: list[Hashable] = []
    current = value
    while len(steps) < _MAX_DEPTH and (node := current.producer()) is not None:
        constants = [x for x in node.inputs if x is not None and is_constant(x)]
        computed = [x for x in node.inputs if x is not None and x not in constants]
        steps.append((op_name(node), current.index(), *constants, str(node.attributes.values())))
        if is_op(node, *PRODUCTS) and constants:
            return tuple(steps)
        if not computed:
            break
        current = computed[0]
    return value
