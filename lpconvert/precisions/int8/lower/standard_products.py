"""Write ONNX Runtime's integer product in standard ops, for a model that must have no others.

MatMulIntegerToFloat(x, W, sx, sW, zx, zW, b)  =  Cast(MatMulInteger(x, W, zx, zW)) sx sW + b
"""

from collections.abc import Collection

import onnx_ir as ir

from lpconvert.graph.edit import Editor, remove_node
from lpconvert.graph.walk import all_nodes, input_at, nodes_of

INTEGER_PRODUCT = "com.microsoft.MatMulIntegerToFloat"


def spell_out_products(model: ir.Model, names: Collection[str]) -> None:
    """Each MatMulInteger takes its product's name."""
    products = [node for node in nodes_of(model, INTEGER_PRODUCT) if node.name in names]
    if not products:
        return
    editor = Editor(model)
    for node in products:
        _spell_out(node, editor)
    if all(node.domain != products[0].domain for node in all_nodes(model.graph)):
        del model.opset_imports[products[0].domain]


def _spell_out(node: ir.Node, editor: Editor) -> None:
    x, weight, *scales, x_zero, weight_zero, bias = (input_at(node, slot) for slot in range(7))
    operands = [x, weight, x_zero, *filter(None, [weight_zero])]
    product = editor.node("MatMulInteger", operands, f"{node.name}/sums", [ir.DataType.INT32])
    node.prepend(product)
    result = editor.before(node, "Cast", product.outputs, f"{node.name}/Cast", to=ir.DataType.FLOAT)
    scale = editor.before(node, "Mul", scales, f"{node.name}/scales")
    result = editor.before(node, "Mul", [result, scale], f"{node.name}/Mul")
    if bias is not None:
        result = editor.before(node, "Add", [result, bias], f"{node.name}/Add")
    editor.substitute(node.outputs[0], result)
    product.name = node.name
    remove_node(node)
