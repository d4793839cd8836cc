"""ONNX Runtime's own ops for weights in blocks."""

from collections.abc import Sequence

import onnx_ir as ir

from lpconvert.graph.builder import Builder
from lpconvert.graph.walk import input_at, is_op
from lpconvert.precisions.blockwise.lower.writer import Writer
from lpconvert.quant.blocks import BlockWeight, pack

# On a CPU this rounds each block of the input to int8, and is the only fast level.
_INT8_INPUTS = 4


class MicrosoftWriter(Writer):
    def write(self, layers: Sequence[tuple[ir.Node, BlockWeight]]) -> None:
        for node, weight in layers:
            (self._lookup if is_op(node, "Gather") else self._product)(node, weight)

    def _product(self, node: ir.Node, weight: BlockWeight) -> None:
        bias, holds_bias = input_at(node, 2), self.conventions.holds_bias
        self.rewrite(
            node,
            "com.microsoft.MatMulNBits",
            [node.inputs[0], *self._parts(node, weight), None, bias if holds_bias else None],
            K=weight.k,
            N=weight.channels,
            bits=weight.format.bits,
            block_size=weight.format.block_size,
            accuracy_level=_INT8_INPUTS,
        )
        if bias is not None and not holds_bias:
            self.then(node.outputs[0], "Add", bias)

    def _lookup(self, node: ir.Node, weight: BlockWeight) -> None:
        build, form = Builder(self.editor, node), weight.format
        blocks, *beside = self._parts(node, weight)
        assert blocks is not None
        self.rewrite(
            node,
            "com.microsoft.GatherBlockQuantized",
            [build.reshape(blocks, [weight.channels, -1]), node.inputs[1], *beside],
            bits=form.bits,
            block_size=form.block_size,
            gather_axis=0,
            quantize_axis=1,
        )
        if weight.k % form.block_size:
            self.then(node.outputs[0], "Slice", *(build.ints([x]) for x in (0, weight.k, -1)))
            node.outputs[0].shape = None

    def _parts(self, node: ir.Node, weight: BlockWeight) -> list[ir.Value | None]:
        zeros, bits = weight.zero_points, weight.format.bits
        return [
            self.stored(node, weight, "quantized", lambda: weight.packed),
            self.stored(node, weight, "scale", lambda: weight.scales),
            None
            if zeros is None
            else self.stored(node, weight, "zero_point", lambda: pack(zeros, bits)),
        ]
