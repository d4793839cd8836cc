"""Put an op that changes nothing where TensorRT's builder would fail on a loop's sliced input."""

from collections.abc import Sequence

import onnx_ir as ir

from lpconvert.graph.edit import Editor
from lpconvert.graph.flow import Flow, carried_states
from lpconvert.graph.op_traits import RECURRENT
from lpconvert.graph.walk import all_values, is_fp32, nodes_of, producer_of, required_input

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def guard_loops(model: ir.Model) -> None:
    slices = [value for scan in nodes_of(model, "Scan") for value in _slices_at_risk(scan)]
    layers = _layers_at_risk(model)
    if not slices and not layers:
        return
    editor = Editor(model)

    def guard(
        value: ir.Value, uses: Sequence[tuple[ir.Node, int]], op: str, *rest: ir.Value
    ) -> None:
        same = editor.after(value, op, rest, f"{value.name}/guard", value.dtype)
        same.shape = value.shape
        for reader, slot in uses:
            reader.replace_input_with(slot, same)

    for value in slices:
        guard(value, list(value.uses()), "Identity")
    for layer in layers:
        sequence = required_input(layer, 0)
        guard(sequence, [(layer, 0)], "Max", sequence)  # here it sees through an Identity


def _slices_at_risk(scan: ir.Node) -> list[ir.Value]:
    """It fails where a slice reaches a Cast to 16 bits, or a constant's slice a product."""
    body = scan.attributes["body"].as_graph()
    if not any(value.dtype in _HALVES for value in all_values(body)):
        return []
    slices = body.inputs[len(carried_states(scan)) :]
    return [x for x in slices if x.dtype in (ir.DataType.FLOAT, *_HALVES) and x.uses()]


def _layers_at_risk(model: ir.Model) -> list[ir.Node]:
    """It fails where an fp32 recurrent layer's sequence was widened, and at most moved since."""
    layers = [
        node
        for node in nodes_of(model, *RECURRENT)
        if is_fp32(node.inputs[0]) and not producer_of(node.inputs[0], "DequantizeLinear")
    ]
    if not layers:
        return []
    halves = (value for value in all_values(model.graph) if value.dtype in _HALVES)
    after_half = Flow(model.graph).downstream(halves, lambda _: True, lambda _: True)
    return [node for node in layers if node.inputs[0] in after_half]
