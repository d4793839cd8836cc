"""Float arithmetic that yields shapes, indices, positions or scales stays in fp32.

fp16 counts exactly up to 2048 and bf16 up to 256, and an index that is off by one is just wrong.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis, is_large_weight, outputs_of
from lpconvert.analysis.output_length import CHOICES, length_values
from lpconvert.graph.flow import Values
from lpconvert.graph.op_traits import MOVES, PRODUCTS, SHAPE_READERS
from lpconvert.graph.walk import input_at, is_fp32, is_op, op_name, producer_of, required_input
from lpconvert.plan import Reason

_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)
_EXACT_SLOTS = {
    "OneHot": (0, 1),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
    "com.microsoft.Range": (0, 1, 2),
}
# A small error here moves a sample a little, which a learned layer does anyway.
_POSITION_SLOTS = {
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "NonMaxSuppression": (0,),
    "RoiAlign": (1,),
    "com.microsoft.CropAndResize": (1,),
    "com.microsoft.GridSample": (1,),
}
_DETAIL = "It computes a shape, an index, a position or a scale, which must be exact."
_LENGTH = "It decides the length of an output, which any rounding may change."
_READS_COUNT = "It reads a size or a position, which may be too large for 16 bits."


class IndexArithmetic:
    def __init__(self, analysis: GraphAnalysis) -> None:
        self._analysis = analysis
        self._exact_uses = _uses(analysis, _EXACT_SLOTS) + [
            (node, 0) for node in analysis.nodes_of("Cast") if node.outputs[0].dtype in _INDEX_TYPES
        ]
        self._position_uses = _uses(analysis, _POSITION_SLOTS)
        # Rotary and sinusoidal encodings: an angle of thousands of radians needs all its digits.
        waves = analysis.nodes_of("Sin", "Cos")
        self._position_uses += [(x, 0) for x in waves if x.outputs[0] not in analysis.features]
        self._lengths = length_values(analysis)
        positions = self._cone(self._position_uses, whole=False)
        self.values = self._lengths | self._exact_cone() | positions
        """Every fp32 value that must stay exact."""

    def constraints(self) -> Iterator[Fp32Constraint]:
        """The first for a node is its main reason."""
        analysis = self._analysis
        for value in self._lengths:
            if producer := analysis.flow.producer(value):
                yield Fp32Constraint(producer, Reason.OUTPUT_LENGTH, _LENGTH)
        for node, slot in (*self._exact_uses, *self._position_uses):
            if slot in analysis.slots[node].inputs:
                yield Fp32Constraint(node, Reason.INDEX_ARITHMETIC, _DETAIL, spreads=False)
        for value in self.values:
            if value not in self._lengths and (producer := analysis.flow.producer(value)):
                yield Fp32Constraint(producer, Reason.INDEX_ARITHMETIC, _DETAIL)
        for value in self._counts():
            for node in analysis.converting_readers(value):
                yield Fp32Constraint(node, Reason.INDEX_ARITHMETIC, _READS_COUNT, spreads=False)

    def _counts(self) -> Values:
        """Sizes and positions as floats. A probe is far shorter than a real input may be."""
        analysis = self._analysis
        casts = (x for x in analysis.nodes_of("Cast") if required_input(x, 0).dtype in _INDEX_TYPES)
        return analysis.flow.downstream(
            outputs_of(casts),
            lambda node: is_op(node, *MOVES),
            lambda value: is_fp32(value) and value not in analysis.activations,
        )

    def _exact_cone(self) -> Values:
        """All the way back, unless the index is the model's prediction.

        It is that where it comes from most of the model, or from layers that also score rows.
        """
        cone = self._cone(self._exact_uses, whole=True)
        products = list(self._analysis.nodes_of(*PRODUCTS))
        inside = [node for node in products if any(x in cone for x in node.outputs)]
        is_costly = any(is_large_weight(x) for node in inside for x in node.inputs)
        is_most = len(inside) == len(products) or (is_costly and 2 * len(inside) > len(products))
        if is_most or (is_costly and self._scores_rows(inside)):
            return self._cone(self._exact_uses, whole=False)
        return cone

    def _scores_rows(self, layers: list[ir.Node]) -> bool:
        analysis = self._analysis
        learned = (node for node in layers if any(map(is_large_weight, node.inputs)))
        reached = analysis.flow.downstream(
            outputs_of(learned), lambda node: not is_op(node, *SHAPE_READERS), lambda _: True
        )
        return any(x in reached for node in analysis.nodes_of(*CHOICES) for x in node.inputs[:2])

    def _cone(self, uses: list[tuple[ir.Node, int]], whole: bool) -> Values:
        def belongs(value: ir.Value) -> bool:
            is_layer = producer_of(value, *PRODUCTS) and value in self._analysis.features
            is_float = value.dtype == ir.DataType.FLOAT  # sequences too
            return is_float and (whole or not is_layer)

        seeds = [value for node, slot in uses if (value := input_at(node, slot)) is not None]
        return self._analysis.flow.upstream(seeds, lambda _: True, belongs)


def _uses(
    analysis: GraphAnalysis, slots: Mapping[str, tuple[int, ...]]
) -> list[tuple[ir.Node, int]]:
    return [
        (node, slot)
        for node in analysis.nodes_of(*slots)
        for slot in slots[op_name(node)]
        if is_fp32(input_at(node, slot))
    ]
