"""Which kernel ONNX Runtime's CPU provider really runs for each quantized node.

A Q/DQ pattern that does not fuse runs slower than fp32, and nothing warns of it. The only proof is
the optimised graph.
"""

import re

import onnx_ir as ir

from lpconvert.graph.op_traits import LINEAR, QUANTIZERS
from lpconvert.graph.serde import proto_graphs
from lpconvert.graph.walk import all_nodes, is_op, name_of
from lpconvert.runtime import Runtime

_ADAPTERS = (*QUANTIZERS, "Transpose", "Reshape", "ReorderInput", "ReorderOutput")
# Their kernels take any type, and so keep their names.
_MOVES = ("Resize", "Slice", "Split")
_IN_BLOCKS = ("MatMulNBits", "GatherBlockQuantized")
# What the optimiser appends to the name of a node that it replaces.
_SUFFIX = re.compile(r"(_token_\d+|_nhwc|_nchwc|/\w+Fusion/?|_quant|/)$")


def is_integer_kernel(kernel: str) -> bool:
    is_named_so = kernel.startswith(("Q", "DynamicQuantize", "Nhwc")) or "Integer" in kernel
    return (is_named_so and kernel != "QuickGelu") or kernel in _IN_BLOCKS


def integer_kernels(model: ir.Model, runtime: Runtime) -> dict[str, str]:
    """By node name, for the nodes that read quantized values. A float kernel means a fallback."""
    by_name: dict[str, str] = {}
    by_input: dict[str, str] = {}
    by_output: dict[str, str] = {}
    for graph in proto_graphs(runtime.optimised_graph(model)):
        in_float = {x.output[0] for x in graph.node if x.op_type == "DequantizeLinear"}
        for kernel in graph.node:
            if kernel.op_type in _MOVES and kernel.input[0] in in_float:
                continue
            name = kernel.name.removeprefix("fused ")
            by_name[name] = by_output[kernel.output[0]] = kernel.op_type
            while kernel.op_type not in _ADAPTERS and (stem := _SUFFIX.sub("", name)) != name:
                by_name.setdefault(name := stem, kernel.op_type)
            if kernel.op_type not in _ADAPTERS and is_integer_kernel(kernel.op_type):
                by_input |= dict.fromkeys(kernel.input, kernel.op_type)
    kernels = {}
    for node in all_nodes(model.graph):
        restores = [x.producer() if x else None for x in node.inputs[:2]]
        weight = restores[-1] if restores else None
        if is_integer_kernel(node.op_type) and node.op_type not in _ADAPTERS:
            kernels[name_of(node)] = node.op_type
        elif is_op(node, *_MOVES):
            if is_op(restores[0], "DequantizeLinear") and node.name in by_name:
                kernels[name_of(node)] = node.op_type
        elif weight is not None and is_op(node, *LINEAR) and "block_size" in weight.attributes:
            kernels[name_of(node)] = by_name.get(name_of(node)) or by_output.get(
                name_of(node.outputs[0]), node.op_type
            )
        elif weight is not None and all(is_op(x, "DequantizeLinear") for x in restores):
            constants = (x for x in weight.inputs[:2] if x and x.shape and x.is_initializer())
            stored = [by_input.get(name_of(x)) for x in constants]
            is_product = is_op(node, *LINEAR)
            # An activation's scale is also an input of the kernels on either side of it.
            own = (x for x in stored if x and (is_product or x.endswith(node.op_type)))
            found = by_name.get(name_of(node)) or next(own, None)
            is_integer = found is not None and is_integer_kernel(found)
            if is_integer or is_product:
                kernels[name_of(node)] = found or node.op_type
    return kernels
