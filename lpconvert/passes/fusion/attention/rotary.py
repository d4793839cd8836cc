"""Replace a spelled-out rotary embedding by ONNX Runtime's op for it.

    x * [cos, cos] + [-x2, x1] * [sin, sin]    or    [x1 * cos - x2 * sin, x2 * cos + x1 * sin]

The op looks its angles up by position. Here the model's own angles are its table, with a row for
each token, so any way of computing them is kept.
"""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import constant_array, is_constant
from lpconvert.analysis.size_algebra import product, quotient
from lpconvert.graph.edit import Editor
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import is_fp32, is_op, name_of, producer_of, required_input
from lpconvert.passes.fusion.attention.layout import equal_cut, scaling
from lpconvert.passes.fusion.attention.mask_values import spelling
from lpconvert.passes.fusion.attention.operands import ROTARY
from lpconvert.passes.fusion.attention.shaping import Shaper, SizeFinder
from lpconvert.passes.fusion.rule import Match, Refusal, Rule

_ANGLES = Refusal("unlike_angles", "Its angles may differ between heads, or between halves of one.")


class _Rotation(NamedTuple):
    data: ir.Value
    cos: ir.Value
    sin: ir.Value
    nodes: list[ir.Node]
    """The last gives the result."""


class RotaryFusion(Rule):
    kind = "rotary"
    anchor_ops = ("Concat",)
    opset = 11
    writes_runtime_ops = True
    depends_on_shapes = True

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._tables: dict[Hashable, list[ir.Value]] = {}

    def matches(self, anchor: ir.Node) -> Iterator[Match]:
        is_joining = len(anchor.inputs) == 2 and anchor.attributes.get_int("axis", 0) in (-1, 3)
        if not is_joining or not is_fp32(anchor.outputs[0]):
            return
        rotation = self._whole(anchor) or self._by_halves(anchor)
        if rotation is None:
            return
        name = f"{name_of(rotation.nodes[-1])}/RotaryEmbedding"
        if (head_axis := self._head_axis(rotation)) is None:
            yield _ANGLES.of(name, rotation.nodes)
        else:
            detail = f"{len(rotation.nodes)} nodes spelled out a rotary embedding."
            yield Match(name, rotation.nodes, detail, partial(self._write, rotation, head_axis))

    def _halved(self, first: ir.Value | None, second: ir.Value | None) -> ir.Value | None:
        """The tensor of four axes whose halves these are."""
        one, two = equal_cut(first, self.sizes), equal_cut(second, self.sizes)
        if one is None or two is None or (one[1:], two) != ((3, 2, 0), (one.source, 3, 2, 1)):
            return None
        shape = self.sizes.of(one.source) or ()
        return one.source if len(shape) == len(self.sizes.of(first) or ()) == 4 else None

    def _whole(self, join: ir.Node) -> _Rotation | None:
        negation, first = producer_of(join.inputs[0], "Neg"), join.inputs[1]
        if negation is None or (data := self._halved(first, negation.inputs[0])) is None:
            return None
        for turned in join.outputs[0].consumers():
            sin = _factor(turned.outputs[0], join.outputs[0])
            for total in turned.outputs[0].consumers() if sin is not None else ():
                for kept in total.inputs if is_op(total, "Add") else ():
                    if sin and (cos := _factor(kept, data)) and total.graph is join.graph:
                        inner = first, negation.inputs[0], *join.inputs[:1], *join.outputs
                        return _Rotation(
                            data, cos, sin, _makers(*inner, *total.inputs, *total.outputs)
                        )
        return None

    def _by_halves(self, join: ir.Node) -> _Rotation | None:
        lower, upper = producer_of(join.inputs[0], "Sub"), producer_of(join.inputs[1], "Add")
        terms = [producer_of(x, "Mul") for x in lower.inputs] if lower else []
        if lower is None or upper is None or terms[0] is None or terms[1] is None:
            return None
        for first, cos in (terms[0].inputs, terms[0].inputs[::-1]):
            for second, sin in (terms[1].inputs, terms[1].inputs[::-1]):
                if not (cos and sin and (data := self._halved(first, second))):
                    continue
                for a, b in (upper.inputs, upper.inputs[::-1]):
                    if _factor(a, second) is cos and _factor(b, first) is sin:
                        inner = first, second, *lower.inputs, *upper.inputs, *join.inputs
                        return _Rotation(data, cos, sin, _makers(*inner, *join.outputs))
        return None

    def _head_axis(self, rotation: _Rotation) -> int | None:
        """The axis, after the batch, along which the angles do not change."""
        shape = self.sizes.of(rotation.data) or ()
        is_whole = is_op(rotation.nodes[-1], "Add")
        width = shape[3] if is_whole else quotient(shape[3], 2)
        axes = {x for x in (1, 2) if isinstance(shape[x], int)}
        for table in (rotation.cos, rotation.sin):
            given = self.sizes.of(table) or ()
            if not 0 < len(given) <= 4 or given[-1] != width:
                return None
            given = (1,) * (4 - len(given)) + given
            grows = any(a == 1 != b for a, b in zip(shape, given, strict=True))
            if grows or (is_whole and not self._repeats(table)):
                return None
            axes = {axis for axis in axes if given[axis] == 1}
        return min(axes, default=None)

    def _repeats(self, table: ir.Value) -> bool:
        """Whether the two halves of the last axis are equal."""
        node, width = table.producer(), (self.sizes.of(table) or ())[-1:]
        if is_constant(table) and (array := constant_array(table)) is not None:
            lower, upper = np.split(array, 2, axis=-1)
            return np.array_equal(lower, upper)
        if node is None or not node.inputs:
            return False
        source = found[0] if (found := scaling(node, self.sizes)) else required_input(node, 0)
        shape = self.sizes.of(source) or ()
        is_on_last = node.attributes.get_int("axis", 0) in (-1, len(shape) - 1)
        if is_op(node, "Concat"):
            return is_on_last and list(node.inputs) == [source, source]
        cuts_rows = is_op(node, "Slice") and self.sizes.ints(node, "steps", 4) in (None, [1])
        keeps_rows = is_op(node, *RESHAPES, "Cast", "Cos", "Expand", "Identity", "Sin") or cuts_rows
        keeps_rows = keeps_rows or bool(found) or (is_op(node, "Gather") and not is_on_last)
        return keeps_rows and shape[-1:] == width and self._repeats(source)

    def _write(self, rotation: _Rotation, head_axis: int) -> ir.Node:
        last, data = rotation.nodes[-1], rotation.data
        build = Shaper(self.editor, last, SizeFinder(self.sizes))
        shape = self.sizes.of(data) or ()
        batch, length = shape[0], shape[3 - head_axis]
        angles = (spelling(x, self.sizes) for x in (rotation.cos, rotation.sin))
        key = last.graph, head_axis, batch, length, *angles
        if key not in self._tables:
            self._tables[key] = self._write_tables(rotation, head_axis, build)
        if head_axis == 2:
            data = build.shaped(data, [batch, length, product(shape[2:])])
        result = build.op(ROTARY, data, *self._tables[key], num_heads=shape[head_axis])
        self.editor.substitute(last.outputs[0], build.shaped(result, shape))
        fused = result.producer()
        assert fused is not None
        return fused

    def _write_tables(self, rotation: _Rotation, head_axis: int, build: Shaper) -> list[ir.Value]:
        """The positions, cosines and sines."""
        shape = list(self.sizes.of(rotation.data) or ())
        half = quotient(shape[3], 2) or 0
        tokens = build.vector([shape[0], shape[3 - head_axis]], rotation.data)
        count = build.op("ReduceProd", tokens, keepdims=0)
        rows = build.op("Range", build.ints(0), count, build.ints(1))
        tables = [build.op("Reshape", rows, tokens)]
        by_token = build.join([build.unsqueeze(count, 0), build.vector([half])], axis=0)
        shape[head_axis] = shape[3] = 1
        for table in (rotation.cos, rotation.sin):
            if (self.sizes.of(table) or ())[-1] != half:
                table = build.op("Slice", table, *(build.vector([x]) for x in (0, half, -1)))
            table = build.op("Expand", table, build.vector(shape, rotation.data))
            tables.append(build.op("Reshape", table, by_token))
        return tables


def _factor(value: ir.Value | None, known: ir.Value | None) -> ir.Value | None:
    """What `known` is multiplied by to give `value`."""
    node = producer_of(value, "Mul")
    if node is None or known not in node.inputs:
        return None
    return node.inputs[1 - node.inputs.index(known)]


def _makers(*values: ir.Value | None) -> list[ir.Node]:
    return list(dict.fromkeys(node for x in values if x and (node := x.producer())))
