"""Shorten the work on attention's scores, in standard ops.

softmax(scores + a + b)           ->  softmax(scores + (a + b)), with the sum shared by layers
softmax(scores + zeros)           ->  softmax(scores)
where(isnan(weights), 0, weights) ->  weights, or weights * (the rows that see some key)
"""

from collections.abc import Hashable, Iterator
from functools import partial, reduce

import onnx_ir as ir

from lpconvert.analysis.features import sole_data_reader
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor, remove_node
from lpconvert.graph.walk import is_op, name_of, required_input
from lpconvert.passes.fusion.attention.mask_values import is_idle, spelling, stays_finite
from lpconvert.passes.fusion.attention.masks import Bias, guarded
from lpconvert.passes.fusion.attention.scores import Step, nan_guard, softmax_axes, steps_to
from lpconvert.passes.fusion.rule import Match, Rule


class MaskFusion(Rule):
    kind = "attention_mask"
    anchor_ops = ("Softmax",)
    opset = 11
    depends_on_shapes = True

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._written: dict[Hashable, Bias] = {}

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        sizes, rank = self.sizes, len(self.sizes.of(anchor.inputs[0]) or ())
        if not rank or (found := steps_to(anchor, sizes)) is None:
            return
        steps, added = found[1], list[Step]()
        while steps and is_op(steps[-1].node, "Add"):
            if sole_data_reader(steps[-1].node.outputs[0]) is None:
                break
            added.insert(0, steps.pop())
        kept = [x for x in added if not self._does_nothing(x)]
        is_on_keys = softmax_axes(anchor, rank, self.editor.model) == slice(rank - 1, rank)
        is_plain = is_on_keys and all(step.mask is None for step in steps)
        guard = nan_guard(anchor.outputs[0], sizes) if is_plain else []
        if not all(sizes.of(x.mask) for x in kept):  # rows are found along a mask's last axis
            guard = []
        # Summed for one layer alone, masks would cost as much as they did.
        is_shared = all(x.mask is not None and len(x.mask.uses()) > 1 for x in kept)
        is_summed = len(kept) > 1 and (is_shared or self._key(kept, guard, anchor) in self._written)
        if guard or is_summed or len(kept) < len(added):
            detail = "Its masks are prepared once, and nothing looks for NaN in its weights."
            rewrite = partial(self._rewrite, anchor, added, kept, guard)
            absorbed = [*(step.node for step in added), *guard]
            yield Match(name_of(anchor), absorbed, detail, rewrite, edited=[anchor], variant="mask")

    def _does_nothing(self, step: Step) -> bool:
        shape = self.sizes.of(step.scores)
        keeps_shape = shape is not None and shape == self.sizes.of(step.node.outputs[0])
        return keeps_shape and is_idle(step, self.sizes)

    def _key(self, kept: list[Step], guard: list[ir.Node], softmax: ir.Node) -> Hashable:
        return softmax.graph, bool(guard), *(spelling(x.mask, self.sizes) for x in kept)

    def _rewrite(
        self, softmax: ir.Node, added: list[Step], kept: list[Step], guard: list[ir.Node]
    ) -> ir.Node:
        bias = None
        if kept:
            adder, key = added[-1].node, self._key(kept, guard, softmax)
            if (bias := self._written.get(key)) is None:
                build = Builder(self.editor, adder)
                term = reduce(partial(build.op, "Add"), (x.mask for x in kept if x.mask))
                is_safe = not guard or stays_finite(kept, self.sizes)
                bias = self._written[key] = Bias(term) if is_safe else Bias(*guarded(build, term))
            adder.replace_input_with(0, added[0].scores)
            adder.replace_input_with(1, bias.term)
        elif added:
            softmax.replace_input_with(0, added[0].scores)
        if guard:
            weights = required_input(guard[0], 0)
            if bias is not None and bias.live_rows is not None:
                weights = Builder(self.editor, guard[-1]).op("Mul", weights, bias.live_rows)
            self.editor.substitute(guard[-1].outputs[0], weights)
            for node in guard[::-1]:
                remove_node(node)
        return softmax
