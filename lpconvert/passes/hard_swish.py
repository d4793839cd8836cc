"""Write a spelled-out hard swish in two ops instead of four.

    x * Clip(x + 3, 0, 6) / 6  =  x * HardSigmoid(x, alpha=1/6, beta=1/2)

Between integer convolutions these float passes over whole feature maps take much of the time.
"""

from collections.abc import Collection

import onnx_ir as ir

from lpconvert.graph.constants import constant_array
from lpconvert.graph.edit import Editor, remove_node
from lpconvert.graph.walk import all_nodes, is_fp32, is_op, name_of, required_input, sole_consumer
from lpconvert.layers import activation_bounds


def shorten_hard_swishes(model: ir.Model, spared: Collection[str], editor: Editor) -> int:
    clips = [
        node for node in all_nodes(model.graph) if is_op(node, "Clip") and is_fp32(node.outputs[0])
    ]
    return sum(_shorten(clip, spared, editor) for clip in clips)


def _scalar(value: ir.Value | None) -> float | None:
    array = constant_array(value)
    return array.item() if array is not None and array.size == 1 and array.ndim < 2 else None


def _shorten(clip: ir.Node, spared: Collection[str], editor: Editor) -> bool:
    add, bounds = required_input(clip, 0).producer(), activation_bounds(clip)
    product = sole_consumer(clip.outputs[0])
    divide = product and sole_consumer(product.outputs[0])
    if not (add and bounds and product and divide and sole_consumer(add.outputs[0])):
        return False
    chain = (divide, product, clip, add)
    if [node.op_type for node in chain] != ["Div", "Mul", "Clip", "Add"]:
        return False
    x, offset, top = required_input(add, 0), _scalar(add.inputs[1]), bounds[1]
    if offset is None or x not in product.inputs or _scalar(divide.inputs[1]) != top:
        return False
    if any(node.name in spared or node.domain or node.graph is not clip.graph for node in chain):
        return False
    gate = editor.before(
        clip, "HardSigmoid", [x], f"{name_of(clip)}/HardSigmoid", alpha=1 / top, beta=offset / top
    )
    product.replace_input_with(product.inputs.index(clip.outputs[0]), gate)
    editor.substitute(divide.outputs[0], product.outputs[0])
    for node in (divide, clip, add):
        remove_node(node)
    return True
