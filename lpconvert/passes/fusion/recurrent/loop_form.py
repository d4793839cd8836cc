"""One description for a Scan, and for a Loop whose number of trips is known before it starts."""

from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.analysis.symbolic_shapes import Size, entries, sizes_of
from lpconvert.graph.flow import carried_states
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import ENDLESS, input_at, is_op, producer_of, rank_of, required_input
from lpconvert.passes.fusion.recurrent.layout import original
from lpconvert.passes.fusion.recurrent.sequence import frame_of

# tf2onnx compares counters as floats.
_COUNTER_TYPES = {ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT}


@dataclass(frozen=True)
class Carried:
    """A state that each trip hands to the next."""

    initial: ir.Value
    before: ir.Value  # the body's input
    slot: int  # among the body's outputs
    final: ir.Value


@dataclass(frozen=True)
class Stacked:
    """A value that is collected from every trip."""

    each: ir.Value
    result: ir.Value
    axis: int
    backwards: bool


@dataclass(frozen=True)
class Scanned:
    """A sequence of which each trip reads one position."""

    sequence: ir.Value
    axis: int
    backwards: bool
    prefix: int | None = None  # how many positions are read, if not all


@dataclass(frozen=True)
class LoopForm:
    node: ir.Node
    body: ir.Graph
    carried: list[Carried]
    stacked: list[Stacked]

    def after(self, state: Carried) -> ir.Value:
        return original(self.body.outputs[state.slot])

    def scanned(self, value: ir.Value) -> Scanned | None:
        """The sequence outside the body from which each trip takes `value`."""
        return _scan_input(self, value) if is_op(self.node, "Scan") else _loop_input(self, value)


def loop_form(node: ir.Node) -> LoopForm:
    body, states = node.attributes["body"].as_graph(), carried_states(node)
    count, extra_outputs = len(states), int(is_op(node, "Loop"))
    carried = [
        Carried(required_input(node, 2 * extra_outputs + at), before, extra_outputs + at, final)
        for at, ((before, _), final) in enumerate(zip(states, node.outputs, strict=False))
    ]
    stacked = [
        Stacked(
            original(body.outputs[extra_outputs + count + at]),
            result,
            _setting(node, "scan_output_axes", at) % 3,
            bool(_setting(node, "scan_output_directions", at)),
        )
        for at, result in enumerate(node.outputs[count:])
    ]
    return LoopForm(node, body, carried, stacked)


def _setting(node: ir.Node, name: str, index: int) -> int:
    settings = node.attributes.get_ints(name)
    return settings[index] if settings else 0


def _scan_input(loop: LoopForm, value: ir.Value) -> Scanned | None:
    elements = list(loop.body.inputs[len(loop.carried) :])
    if value not in elements:
        return None
    at = elements.index(value)
    sequence = required_input(loop.node, len(loop.carried) + at)
    if rank_of(sequence) != 3:
        return None
    axis = _setting(loop.node, "scan_input_axes", at) % 3
    return Scanned(sequence, axis, bool(_setting(loop.node, "scan_input_directions", at)))


def _loop_input(loop: LoopForm, value: ir.Value) -> Scanned | None:
    frame, trips = frame_of(value), _trips(loop)
    if frame is None or trips is None or isinstance(frame.index, int):
        return None
    sizes = sizes_of(frame.sequence)
    if sizes is None or frame.sequence.graph is loop.body:
        return None
    forwards = _counts_trips(loop, frame.index)
    if sizes[frame.axis] == trips and (forwards or _counts_down(loop, frame.index, trips)):
        return Scanned(frame.sequence, frame.axis, not forwards)
    if forwards and isinstance(trips, int) and 0 < trips < ENDLESS:
        return Scanned(frame.sequence, frame.axis, False, trips)
    return None


def _trips(loop: LoopForm) -> Size | None:
    """The number of trips, if only counting can end the loop."""
    limit, starts = input_at(loop.node, 0), input_at(loop.node, 1)
    limits = [] if limit is None else [_scalar(limit)]
    limits += _limits(loop, loop.body.outputs[0])
    finite = {x for x in limits if not (isinstance(x, int) and x >= ENDLESS)}
    if len(finite) != 1:
        return None
    trips = finite.pop()
    return trips if starts is None or _holds_at_first(starts, trips) else None


def _limits(loop: LoopForm, condition: ir.Value) -> list[Size | None]:
    """Each n of a condition that says `trips so far < n`. None stands for any other test."""
    if _is_true(condition) or original(condition) is loop.body.inputs[1]:
        return []
    match _operation(condition):
        case "And", [left, right]:
            return _limits(loop, left) + _limits(loop, right)
        case "Less", [count, limit] if _counts_trips(loop, _minus_one(count)):
            return [_scalar(limit)]
    return [None]


def _holds_at_first(condition: ir.Value, trips: Size | None) -> bool:
    match _operation(condition):
        case "And", [left, right]:
            return _holds_at_first(left, trips) and _holds_at_first(right, trips)
        case "Less", [count, limit]:
            bound = _scalar(limit)
            is_positive = isinstance(bound, int) and bound > 0
            return _scalar(count) == 0 and (bound == trips or is_positive)
    return _is_true(condition)


def _counts_trips(loop: LoopForm, value: ir.Value | None) -> bool:
    """Whether a value is 0 on the first trip, and one more on each of the next."""
    value = value and _unwrapped(value)
    return value is loop.body.inputs[0] or any(
        value is state.before
        and _scalar(state.initial) == 0
        and _minus_one(loop.after(state)) is value
        for state in loop.carried
    )


def _counts_down(loop: LoopForm, value: ir.Value, trips: Size) -> bool:
    """Whether a value is `trips - 1 - trip`."""
    match _operation(value):
        case "Sub", [last, trip] if _counts_trips(loop, trip):
            if isinstance(trips, int):
                return _scalar(last) == trips - 1
            op, operands = _operation(last)
            return op == "Sub" and list(map(_scalar, operands)) == [trips, 1]
    return False


def _minus_one(value: ir.Value) -> ir.Value | None:
    """The x of `x + 1`."""
    match _operation(value):
        case "Add", [left, right]:
            return left if _scalar(right) == 1 else right if _scalar(left) == 1 else None
    return None


def _operation(value: ir.Value) -> tuple[str, list[ir.Value]]:
    node = _unwrapped(value).producer()
    if node is None or node.domain:
        return "", []
    return node.op_type, [_unwrapped(x) for x in node.inputs if x is not None]


def _unwrapped(value: ir.Value) -> ir.Value:
    """The counter behind changes of rank and of type."""
    while node := producer_of(value, "Cast", "Identity", *RESHAPES):
        if is_op(node, "Cast") and not _casts_counter(node):
            break
        value = required_input(node, 0)
    return value


def _casts_counter(cast: ir.Node) -> bool:
    source = required_input(cast, 0).dtype
    return source != ir.DataType.FLOAT and {source, cast.outputs[0].dtype} <= _COUNTER_TYPES


def _scalar(value: ir.Value) -> Size | None:
    array = constant_array(value)
    if array is not None and array.size == 1 and float(array.item()).is_integer():
        return int(array.item())
    found = entries(value)
    return found[0] if found is not None and len(found) == 1 else None


def _is_true(value: ir.Value) -> bool:
    array = constant_array(value)
    if node := producer_of(value, "Constant"):  # as a body's output, it stays a node
        tensor = node.attributes.get_tensor("value")
        array = None if tensor is None else tensor.numpy()
    return array is not None and bool(array.all())
