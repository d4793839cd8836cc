"""Rewrite LSTM, GRU and RNN as a Scan over their cells, in the node's own type.

A GPU's kernel stores its gates and its state in that type at every step, where the CPU's keeps
them in fp32. Spelled out, they are values that an emulation can round.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor, remove_node
from lpconvert.graph.op_traits import RECURRENT
from lpconvert.graph.walk import all_nodes, input_at, name_of, nodes_of, opset_of, required_input

_FIRST_OPSET = 9  # of Where, and of Scan without a batch axis
_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
_ARITHMETIC = ("Add", "MatMul", "Mul", "Sigmoid", "Sub", "Tanh")
_BIAS, _LENGTHS, _INITIAL_STATE, _PEEPHOLES = 3, 4, 5, 7
_INT32 = ir.DataType.INT32


def plain_recurrent_nodes(model: ir.Model) -> list[ir.Node]:
    """Those that cuDNN can run: no clipping, peepholes or unusual activations."""
    if opset_of(model) < _FIRST_OPSET:
        return []
    return [
        node
        for node in nodes_of(model, *RECURRENT)
        if required_input(node, 0).dtype is not None
        and "hidden_size" in node.attributes
        and "clip" not in node.attributes
        and not any(node.attributes.get_int(name, 0) for name in ("input_forget", "layout"))
        and input_at(node, _PEEPHOLES) is None
        and _activations(node) in (_ACTIVATIONS[node.op_type] * n for n in (0, 1, 2))
    ]


def spell_out_recurrent(model: ir.Model) -> set[str]:
    """Returns the names of the values that were computed inside the kernels."""
    editor, before = Editor(model), set(all_nodes(model.graph))
    for node in plain_recurrent_nodes(model):
        build, direction = Builder(editor, node), node.attributes.get_string("direction", "forward")
        passes = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        results = [_scan(node, build, index, reverse) for index, reverse in enumerate(passes)]
        for slot, output in enumerate(node.outputs):
            if output.name:
                axis = int(slot == 0)
                parts = [build.unsqueeze(result[slot], axis) for result in results]
                editor.substitute(output, build.join(parts, axis))
        remove_node(node)
    return {name_of(x.outputs[0]) for x in nodes_of(model, *_ARITHMETIC) if x not in before}


def _activations(node: ir.Node) -> tuple[str, ...]:
    return tuple(name.lower() for name in node.attributes.get_strings("activations", ()))


class _Body:
    """Appends nodes to the graph of one step."""

    def __init__(self, node: ir.Node, build: Builder) -> None:
        self.graph = ir.Graph([], [], nodes=[], name=build.editor.fresh_name("step"))
        self._hint, self._editor = f"{name_of(node)}/step", build.editor

    def input(self, like: ir.Value) -> ir.Value:
        value = ir.Value(name=self._editor.fresh_name(self._hint), type=like.type)
        self.graph.inputs.append(value)
        return value

    def __call__(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        dtype = ir.DataType.BOOL if op == "Less" else inputs[-1 if op == "Where" else 0].dtype
        self.graph.append(node := self._editor.node(op, inputs, self._hint, [dtype], **attributes))
        return node.outputs[0]


def _scan(node: ir.Node, build: Builder, index: int, reverse: bool) -> list[ir.Value]:
    """One direction's sequence and final states."""
    x, size = required_input(node, 0), node.attributes["hidden_size"].as_int()
    assert x.dtype is not None
    dtype = x.dtype.numpy()
    count = {"LSTM": 4, "GRU": 3, "RNN": 1}[node.op_type]

    def own(slot: int) -> ir.Value | None:
        value = input_at(node, slot)
        return None if value is None else build.gather(value, index)

    def gates(value: ir.Value, first: int = 0) -> list[ir.Value]:
        return [build.rows(value, at * size, (at + 1) * size) for at in range(first, first + count)]

    w, r = (build.gather(required_input(node, slot), index) for slot in (1, 2))
    w_gates, r_gates = ([build.op("Transpose", gate) for gate in gates(y)] for y in (w, r))
    bias = own(_BIAS) or build.constant("bias", np.zeros(2 * count * size, dtype))
    from_input = [
        build.op("Add", build.op("MatMul", x, weight), shift)
        for weight, shift in zip(w_gates, gates(bias), strict=True)
    ]
    zero = build.constant("zero", np.zeros((), dtype))
    zeros = build.op("Expand", zero, build.gather(build.op("Shape", from_input[0]), [1, 2]))
    initial = [own(_INITIAL_STATE + at) or zeros for at in range(1 + (node.op_type == "LSTM"))]

    body, r_biases = _Body(node, build), gates(bias, count)
    old, steps = [body.input(state) for state in initial], [body.input(y) for y in from_input]

    def recur(gate: int, state: ir.Value) -> ir.Value:
        return body("Add", body("MatMul", state, r_gates[gate]), r_biases[gate])

    new = _cell(node, body, steps, old, recur)
    emitted, scanned = new[0], from_input
    if (lengths := input_at(node, _LENGTHS)) is not None:
        times, limits = _times(x, build), build.unsqueeze(lengths, 1)
        is_live, scanned = body("Less", body.input(times), limits), [*scanned, times]
        emitted = body("Where", is_live, emitted, zero)
        new = [body("Where", is_live, *pair) for pair in zip(new, old, strict=True)]
    body.graph.outputs.extend([*new, body("Identity", emitted)])
    for value in body.graph.outputs:  # ONNX Runtime's Scan needs their ranks
        value.shape = ir.Shape([None, size])
    scan = build.editor.node(
        "Scan",
        [*initial, *scanned],
        f"{name_of(node)}/steps",
        [x.dtype] * len(body.graph.outputs),
        body=body.graph,
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(reverse)] * len(scanned),
        scan_output_directions=[int(reverse)],
    )
    node.prepend(scan)
    *final, sequence = scan.outputs
    if lengths is not None:  # an empty sequence ends in zeros, and not in its initial state
        first = build.constant("first", np.zeros((), np.int32))
        has_run = build.editor.before(node, "Less", [first, limits], "has_run", ir.DataType.BOOL)
        final = [
            build.editor.before(node, "Where", [has_run, y, zero], "final", x.dtype) for y in final
        ]
    return [sequence, *final]


def _times(x: ir.Value, build: Builder) -> ir.Value:
    """0, 1, 2 and so on along the first axis of `x`. Range needs a later opset."""
    editor, anchor = build.editor, build.anchor
    one = build.constant("one", np.ones((), np.int64))
    ones = build.op("Expand", one, build.gather(build.op("Shape", x), [0]))
    places = build.gather(build.op("NonZero", ones), 0)
    return editor.before(anchor, "Cast", [places], "times", _INT32, to=int(_INT32))


def _cell(
    node: ir.Node,
    op: _Body,
    inputs: Sequence[ir.Value],
    states: Sequence[ir.Value],
    recur: Callable[[int, ir.Value], ir.Value],
) -> list[ir.Value]:
    """The next states, from each gate's share of the input."""
    h = states[0]

    def gate(index: int, activation: str, state: ir.Value = h) -> ir.Value:
        return op(activation, op("Add", inputs[index], recur(index, state)))

    if node.op_type == "RNN":
        return [gate(0, "Tanh")]
    if node.op_type == "LSTM":
        write, read, keep = (gate(index, "Sigmoid") for index in range(3))
        cell = op("Add", op("Mul", keep, states[1]), op("Mul", write, gate(3, "Tanh")))
        return [op("Mul", read, op("Tanh", cell)), cell]
    keep, reset = gate(0, "Sigmoid"), gate(1, "Sigmoid")
    if node.attributes.get_int("linear_before_reset", 0):
        fresh = op("Tanh", op("Add", inputs[2], op("Mul", reset, recur(2, h))))
    else:
        fresh = gate(2, "Tanh", op("Mul", reset, h))
    return [op("Add", fresh, op("Mul", keep, op("Sub", h, fresh)))]
