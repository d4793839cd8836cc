"""The float type in which a model was published."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.graph.op_traits import ATTENTIONS, PRODUCTS
from lpconvert.graph.walk import HALF_TYPES, all_nodes, is_op, is_tensor_of, stored_tensor

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, *HALF_TYPES)
# Smaller constants are settings, and say nothing about where the work is done.
_MIN_WEIGHT_ELEMENTS = 1024


def main_type(model: ir.Model) -> ir.DataType:
    """The type in which most weights are used: the products', or failing those, any op's."""
    nodes = [x for x in all_nodes(model.graph) if x.outputs and not is_constant(x.outputs[0])]
    products = [node for node in nodes if is_op(node, *PRODUCTS, *ATTENTIONS)]
    if sizes := _weight_sizes(products, 1) or _weight_sizes(nodes, _MIN_WEIGHT_ELEMENTS):
        return max(_FLOATS, key=sizes.__getitem__)
    computed = {x.dtype for node in nodes if not is_op(node, "Cast") for x in node.outputs}
    return next((dtype for dtype in _FLOATS if dtype in computed), ir.DataType.FLOAT)


def _weight_sizes(nodes: Iterable[ir.Node], least: int) -> Counter[ir.DataType | None]:
    sizes: Counter[ir.DataType | None] = Counter()
    for value in {x for node in nodes for x in node.inputs if x is not None}:
        is_weight = is_tensor_of(value, *_FLOATS) and is_constant(value)
        if is_weight and (size := _stored_size(value)) >= least:
            sizes[value.dtype] += size
    return sizes


def _stored_size(constant: ir.Value | None) -> int:
    if constant is not None and (node := constant.producer()) is not None:
        return max(map(_stored_size, dict.fromkeys(node.inputs)), default=0)
    tensor = stored_tensor(constant)
    return 0 if tensor is None else tensor.size
