"""Quantizers that a runtime with only signed, symmetric numbers cannot take."""

import onnx_ir as ir

from lpconvert.analysis.constants import constant_array
from lpconvert.graph.op_traits import QUANTIZERS
from lpconvert.graph.walk import all_nodes, input_at, label_of

_UNSIGNED = (ir.DataType.UINT4, ir.DataType.UINT8, ir.DataType.UINT16)


def why_not_symmetric(model: ir.Model, runtime: str) -> str | None:
    """About the first such node of a typed model."""
    for node in (x for x in all_nodes(model.graph) if x.op_type in QUANTIZERS):
        where, zero_point = f"{node.op_type} '{label_of(node)}'", constant_array(input_at(node, 2))
        if zero_point is not None and (others := zero_point[zero_point != 0]).size:
            return f"{where} has the zero point {others[0]}, and {runtime} takes only 0."
        integers = node.outputs[0] if node.op_type == QUANTIZERS[0] else node.inputs[0]
        if integers is not None and integers.dtype in _UNSIGNED:
            return (
                f"{where} is unsigned, and {runtime} would read it as signed, "
                "which loses the upper half of its range."
            )
    return None
