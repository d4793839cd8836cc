"""Rewrite a model so that, in place of each output, it tells where each of its values came from.

A part is what a Concat takes in. Each is replaced by a tensor that holds its number, and the nodes
that only move values run on those tensors as they did on the parts.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.op_traits import PRODUCTS, SELECTIONS
from lpconvert.graph.walk import bodies, is_op, name_of, op_name, producer_of

_SCATTERS = ("ScatterElements", "ScatterND")
_MOVES_FIRST = (*SELECTIONS, "Compress", "GatherElements", "GatherND", "Pad", "Trilu")
_RESCALES = ("Add", "Clip", "Div", "Mul", "Neg", "Sub")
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
            if all(tracer.parts[number].is_label for number in origin.parts):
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
        self.parts = [Part("the rest", "", is_label=False)]
        self._numbers: dict[Hashable, int] = {}
        self._origins: dict[ir.Value, _Origin] = {}

    def origin(self, value: ir.Value, depth: int) -> _Origin:
        if value not in self._origins:
            node = value.producer() if depth else None
            found = node and self._through(node, value, depth - 1)
            self._origins[value] = found or self._new_part(value)
        return self._origins[value]

    def _new_part(self, value: ir.Value) -> _Origin:
        number = self._numbers.setdefault(_computation(value), len(self.parts))
        if number == len(self.parts):
            is_float = value.dtype is None or value.dtype.is_floating_point()
            op = op_name(node) if (node := value.producer()) else ""
            self.parts.append(Part(name_of(value), op, is_label=not is_float))
        return _Origin((number,))

    def _through(self, node: ir.Node, value: ir.Value, depth: int) -> _Origin | None:
        if is_op(node, "If"):
            return self._through_branches(node, value, depth)
        slots = _moved_slots(node)
        moved = {slot: x for slot, x in enumerate(node.inputs) if x is not None and slot in slots}
        origins = {slot: self.origin(x, depth) for slot, x in moved.items()}
        parts = tuple(dict.fromkeys(number for x in origins.values() for number in x.parts))
        if len(parts) < 2:
            # A slice of one layer's result is a part of its own, but a label stays a label.
            stays = any(self.parts[x].is_label for x in parts) and not is_op(node, *_RESCALES)
            return _Origin(parts) if stays or is_op(node, "Concat", "Cast") else None
        numbers = {slot: self._numbered(moved[slot], x) for slot, x in origins.items()}
        if is_op(node, "Concat") and self._repeats_a_layout(node, list(origins.values())):
            parts = origins[0].parts
            numbers = {x: self._renumbered(numbers[x], origins[x].parts, parts) for x in numbers}
        if is_op(node, "Cast", *_RESCALES):
            return _Origin(parts, self._spread(next(iter(numbers.values())), over=value))
        inputs = [numbers.get(slot, x) for slot, x in enumerate(node.inputs)]
        if is_op(node, "Pad") and len(inputs) > 2:
            inputs[2] = None
        attributes = {k: x for k, x in node.attributes.items() if k not in ("value", "reduction")}
        twin = self.editor.node(op_name(node), inputs, "parts", [_FLOAT] * len(node.outputs))
        twin.attributes.update(attributes)
        node.prepend(twin)
        return _Origin(parts, twin.outputs[value.index() or 0])

    def _through_branches(self, node: ir.Node, value: ir.Value, depth: int) -> _Origin | None:
        results = {body: body.outputs[value.index() or 0] for body in bodies(node)}
        origins = {body: self.origin(result, depth) for body, result in results.items()}
        parts = tuple(dict.fromkeys(number for x in origins.values() for number in x.parts))
        if all(x.numbers is None for x in origins.values()):
            return _Origin(parts[:1]) if all(self.parts[x].is_label for x in parts) else None
        for body, result in results.items():
            numbers = self._numbered(result, origins[body])
            body.outputs.append(self._spread(numbers, over=result))
        node.resize_outputs(len(node.outputs) + 1)
        added = node.outputs[-1]
        added.name, added.type = self.editor.fresh_name("parts"), ir.TensorType(_FLOAT)
        return _Origin(parts, added)

    def _repeats_a_layout(self, concat: ir.Node, origins: list[_Origin]) -> bool:
        """A detector joins boxes and scores at each of its scales, and then joins the scales."""
        axis = concat.attributes.get_int("axis")
        inner = (producer_of(x, "Concat") for x in concat.inputs)
        if any(x is not None and x.attributes.get_int("axis") == axis for x in inner):
            return False
        layouts = {tuple(self.parts[number].op for number in x.parts) for x in origins}
        return len(layouts) == 1 and len(origins[0].parts) > 1

    def _numbered(self, value: ir.Value, origin: _Origin) -> ir.Value:
        if origin.numbers is not None:
            return origin.numbers
        number = self.editor.constant("part", np.float32(origin.parts[0]), None)
        return self._spread(number, over=value)

    def _renumbered(
        self, numbers: ir.Value, old: tuple[int, ...], new: tuple[int, ...]
    ) -> ir.Value:
        table = np.zeros(len(self.parts), np.float32)
        table[list(old)] = new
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
        dtype: ir.DataType = _FLOAT,
        **attributes: int,
    ) -> ir.Value:
        """Anywhere in the neighbour's graph, which is sorted in the end."""
        node = self.editor.node(op, inputs, "parts", [dtype], **attributes)
        assert neighbour.graph is not None
        neighbour.graph.append(node)
        return node.outputs[0]


def _moved_slots(node: ir.Node) -> range | tuple[int, ...]:
    """The inputs whose values keep their identity in the result."""
    if is_op(node, "Concat"):
        return range(len(node.inputs))
    if is_op(node, *_SCATTERS):  # as an assignment to a slice is exported
        return (0, 2)
    if is_op(node, "Where", *_RESCALES):
        data = [(slot, x) for slot, x in enumerate(node.inputs) if x is not None]
        computed = [slot for slot, x in data[is_op(node, "Where") :] if not is_constant(x)]
        return tuple(computed) if len(computed) == 1 else ()
    return (0,) if is_op(node, "Cast", *_MOVES_FIRST) else ()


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
