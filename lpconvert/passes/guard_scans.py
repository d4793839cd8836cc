"""Keep a Scan's slices apart from the Casts in its body.

TensorRT's builder fails an internal check where an fp32 slice reaches a Cast to 16 bits directly,
or through changes of layout alone. It builds once an Identity stands between them.
"""

import onnx_ir as ir

from lpconvert.graph.edit import Editor
from lpconvert.graph.flow import carried_states
from lpconvert.graph.walk import all_nodes, is_fp32, is_op, nodes_of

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
    if not any(is_op(x, "Cast") and x.outputs[0].dtype in _HALVES for x in all_nodes(body)):
        return []
    return [x for x in body.inputs[len(carried_states(scan)) :] if is_fp32(x) and x.uses()]
