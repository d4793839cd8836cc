"""Let the slices of a Scan that computes in 16 bits pass an Identity.

TensorRT's builder fails an internal check where a slice reaches a Cast to 16 bits, or a constant's
slice reaches a product, through changes of layout alone. It builds with an Identity in between.
"""

import onnx_ir as ir

from lpconvert.graph.edit import Editor
from lpconvert.graph.flow import carried_states
from lpconvert.graph.walk import all_values, nodes_of

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def guard_scans(model: ir.Model) -> None:
    if slices := [value for scan in nodes_of(model, "Scan") for value in _slices_at_risk(scan)]:
        editor = Editor(model)
        for value in slices:
            uses = list(value.uses())
            copy = editor.after(value, "Identity", [], f"{value.name}/guard", value.dtype)
            copy.shape = value.shape
            for reader, slot in uses:
                reader.replace_input_with(slot, copy)


def _slices_at_risk(scan: ir.Node) -> list[ir.Value]:
    body = scan.attributes["body"].as_graph()
    if not any(value.dtype in _HALVES for value in all_values(body)):
        return []
    slices = body.inputs[len(carried_states(scan)) :]
    return [x for x in slices if x.dtype in (ir.DataType.FLOAT, *_HALVES) and x.uses()]
