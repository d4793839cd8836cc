"""A quantized product and its DequantizeLinear nodes take one type, with no Cast between them.

A target that finds its kernels by that pattern would otherwise run the product in float.
"""

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis
from lpconvert.graph.op_traits import PRODUCTS
from lpconvert.graph.walk import is_op, producer_of
from lpconvert.plan import Reason

_BESIDE_FP32 = "A Cast after its DequantizeLinear would cost it its 8-bit kernel."
_WIDE_SUMS = "Its scales stay in fp32, since its unscaled sums take their type."


def dequantizers_of_products(analysis: GraphAnalysis) -> dict[ir.Node, list[ir.Node]]:
    """For each product of two quantized operands, the nodes from their DequantizeLinear on."""
    found = {}
    for node in analysis.nodes_of(*PRODUCTS):
        moves = [producer_of(x, "Transpose") for x in node.inputs[:2]]
        operands = [x.inputs[0] if x else y for x, y in zip(moves, node.inputs, strict=False)]
        sources = [producer_of(x, "DequantizeLinear") for x in operands]
        if all(sources):
            found[node] = [x for x in (*sources, *moves) if x is not None]
    return found


def wide_sums(dequantizers: Mapping[ir.Node, list[ir.Node]]) -> Iterator[Fp32Constraint]:
    """Five products of 127 and 127 pass 65504, and so does one in fp8.

    A convolution's sums are always in fp32. An LSTM's type is that of its recurrent product too,
    so its scales are chosen to keep its sums in range instead.
    """
    for node in dequantizers:
        if is_op(node, "Gemm", "MatMul"):
            yield Fp32Constraint(node, Reason.PREQUANTIZED, _WIDE_SUMS, spreads=False)


def beside_fp32(
    dequantizers: Mapping[ir.Node, list[ir.Node]], is_fp32: Callable[[ir.Node], bool]
) -> Iterator[Fp32Constraint]:
    """Products may share a DequantizeLinear, so one in fp32 can hold others there."""
    units = [{node, *others} for node, others in dequantizers.items()]
    kept = {node for unit in units for node in unit if is_fp32(node)}
    while more := set[ir.Node]().union(*(x for x in units if x & kept)) - kept:
        kept |= more
        yield from (Fp32Constraint(x, Reason.PREQUANTIZED, _BESIDE_FP32, False) for x in more)
