"""ONNX Runtime's own ops for weights in blocks."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from lpconvert.graph.builder import Builder
from lpconvert.graph.op_traits import BLOCK_LOOKUP, BLOCK_PRODUCT
from lpconvert.graph.walk import input_at, is_op
from lpconvert.precisions.blockwise.lower.writer import WeightWriter
from lpconvert.quant.blocks import BlockWeight, pack

# On a CPU this rounds each block of the input to int8, and is the only fast level.
_INT8_INPUTS = 4


class MicrosoftWriter(WeightWriter):
    def write(self, layers: Sequence[tuple[ir.Node, BlockWeight]]) -> None:
        for node, weight in layers:
            (self._lookup if is_op(node, "Gather") else self._product)(node, weight)

    def _product(self, node: ir.Node, weight: BlockWeight) -> None:
        bias, holds_bias = input_at(node, 2), self.conventions.holds_bias
        parts: Sequence[ir.Value | None] = self._parts(node, weight)
        if self.conventions.packs_at_load and node.graph is not self.editor.model.graph:
            # Up to 1.28, ONNX Runtime packs a weight from outside a body wrongly, and says nothing.
            # What it folds out of a Reshape counts as the body's.
            build = Builder(self.editor, node)
            parts = [x and build.reshape(x, [0] * len(x.shape or ())) for x in parts]
        self.rewrite(
            node,
            BLOCK_PRODUCT,
            [node.inputs[0], *parts, None, bias if holds_bias else None],
            K=weight.k,
            N=weight.channels,
            bits=weight.format.bits,
            block_size=weight.format.block_size,
            accuracy_level=_INT8_INPUTS,
        )
        if bias is not None and not holds_bias:
            self.then(node.outputs[0], "Add", bias)

    def _lookup(self, node: ir.Node, weight: BlockWeight) -> None:
        """What leads up to it is folded at load, so the file holds a tied table once.

        Kernels differ on the default zero point, and on where a row's zero points start if it ends
        in half a byte. Neither is left to them.
        """
        build, form = Builder(self.editor, node), weight.format
        blocks, scales, zeros = self._parts(node, weight)
        count = form.blocks(weight.k)
        if count * form.bits % 8:
            order, count = [*range(count), 0], count + 1
            blocks, scales = (build.gather(x, order, axis=1) for x in (blocks, scales))
        if zeros is None:
            middle = build.constant("zero_point", pack(np.full(2, form.middle), form.bits)[:1])
            zeros = build.op(
                "Expand", middle, build.ints([weight.channels, count * form.bits // 8])
            )
        self.rewrite(
            node,
            BLOCK_LOOKUP,
            [build.reshape(blocks, [weight.channels, -1]), node.inputs[1], scales, zeros],
            bits=form.bits,
            block_size=form.block_size,
            gather_axis=0,
            quantize_axis=1,
        )
        if count * form.block_size > weight.k:
            padded = node.outputs[0]
            self.then(padded, "Slice", *(build.ints([x]) for x in (0, weight.k, -1)))
            padded.shape = None

    def _parts(
        self, node: ir.Node, weight: BlockWeight
    ) -> tuple[ir.Value, ir.Value, ir.Value | None]:
        blocks = self.stored(node, weight, "quantized", lambda: weight.packed)
        scales = self.stored(node, weight, "scale", lambda: weight.scales)
        if (zeros := weight.zero_points) is None:
            return blocks, scales, None
        packed = self.stored(node, weight, "zero_point", lambda: pack(zeros, weight.format.bits))
        return blocks, scales, packed
