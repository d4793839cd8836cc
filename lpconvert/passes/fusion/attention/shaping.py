"""Write the nodes that read sizes at run time, and that bring a tensor into another layout."""

from collections.abc import Container, Iterator, Sequence
from functools import partial, reduce

import onnx_ir as ir

from lpconvert.analysis.size_algebra import Dynamic, Size, Sum, factors, quotient, unknown
from lpconvert.analysis.size_inference import Sizes
from lpconvert.graph.builder import Builder
from lpconvert.graph.edit import Editor
from lpconvert.passes.fusion.attention.layout import Layout, joined, size_of

_MAX_SEARCHED = 100
# A number, an axis of a value, or an op over more of these.
_SizeFormula = int | tuple[ir.Value, int] | tuple[str, list["_SizeFormula"]]


class SizeFinder:
    """Where a size can be read, other than from nodes that are about to go."""

    def __init__(self, sizes: Sizes, absorbed: Container[ir.Node] = ()) -> None:
        self.sizes, self._absorbed = sizes, absorbed
        self._known: dict[Size, _SizeFormula] = {}

    def learn(self, size: Size, near: ir.Value) -> bool:
        """Whether it can be read. If so, any product of such sizes can, after `near`."""
        if (found := self.formula(size, near)) is not None and isinstance(size, Dynamic):
            self._known.setdefault(size, found)
        return found is not None

    def of_known(self, size: Size) -> _SizeFormula | None:
        if isinstance(size, int) or size in self._known:
            return size if isinstance(size, int) else self._known[size]
        for factor, formula in self._known.items():
            if (rest := quotient(size, factor)) and (other := self.of_known(rest)):
                return "Mul", [formula, other]
        return None

    def formula(self, size: Size, near: ir.Value) -> _SizeFormula | None:
        """From `near` or what it is computed from, so it is there wherever `near` is."""
        if isinstance(size, int):
            return size
        for value in self._upstream(near):
            if value.producer() not in self._absorbed and size in (self.sizes.of(value) or ()):
                return self._earliest(value, size)
        factor, unknowns = factors(size)
        pieces: list[Size] = [*map(unknown, unknowns.elements()), *[factor] * (factor != 1)]
        op, whole = "Mul", next(iter(unknowns))
        if len(pieces) == 1:
            op, pieces = "Add", list(whole.terms) if isinstance(whole, Sum) else []
        found = [x for piece in pieces if (x := self.formula(piece, near)) is not None]
        return (op, sorted(found, key=_order)) if found and len(found) == len(pieces) else None

    def _upstream(self, start: ir.Value) -> Iterator[ir.Value]:
        found = [start]
        for value in found:
            yield value
            if (node := value.producer()) and len(found) < _MAX_SEARCHED:
                data = (x for x in node.inputs if x and self.sizes.entries(x) is None)
                found += [x for x in dict.fromkeys(data) if x not in found]

    def _earliest(self, value: ir.Value, size: Size) -> tuple[ir.Value, int]:
        """Mostly a model's input, where a Shape stands in the way of no other fusion."""
        while node := value.producer():
            holders = (x for x in node.inputs if size in (self.sizes.of(x) or ()))
            if (earlier := next(holders, None)) is None:
                break
            value = earlier
        return value, (self.sizes.of(value) or ()).index(size)


def _order(formula: _SizeFormula) -> str:
    """Sets have no order that lasts from one run to the next."""
    match formula:
        case (ir.Value() as value, axis):
            return f"{value.name}:{axis}"
        case (op, list(operands)):
            return f"{op}{[*map(_order, operands)]}"
    return str(formula)


class Shaper(Builder):
    def __init__(self, editor: Editor, anchor: ir.Node, finder: SizeFinder) -> None:
        super().__init__(editor, anchor)
        self.finder, self.sizes = finder, finder.sizes

    def vector(self, shape: Sequence[Size], *near: ir.Value) -> ir.Value:
        """Each size is read near the value in its place, or else near the last one given."""
        if not any(isinstance(size, Dynamic) for size in shape):
            return self.ints([size for size in shape if isinstance(size, int)])
        places = (near[min(axis, len(near) - 1)] for axis in range(len(shape)))
        finder, pairs = self.finder, zip(shape, places, strict=True)
        formulas = (finder.formula(size, x) or finder.of_known(size) for size, x in pairs)
        return self.join([self._computed(x) for x in formulas], axis=0)

    def _computed(self, formula: _SizeFormula | None) -> ir.Value:
        match formula:
            case int(number):
                return self.ints([number])
            case (ir.Value() as value, int(axis)):
                return self.gather(self.op("Shape", value), [axis])
            case (str(op), list(operands)):
                return reduce(partial(self.op, op), map(self._computed, operands))
        raise ValueError("A size was not checked before the rewrite.")

    def declare(self, value: ir.Value) -> None:
        """Write its fixed sizes into the model."""
        sizes = self.sizes.of(value) or ()
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])

    def shaped(self, value: ir.Value, shape: Sequence[Size], *near: ir.Value) -> ir.Value:
        old = self.sizes.of(value) or ()
        if old == tuple(shape):
            return value
        # In a Reshape, 0 copies the size.
        asked = [
            0 if isinstance(size, Dynamic) and old[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(shape)
        ]
        result = self.op("Reshape", value, self.vector(asked, *near or [value]))
        self.sizes.assume(result, tuple(shape))
        return result

    def arranged(
        self, value: ir.Value, layout: Layout, axes: Sequence[Layout], near: ir.Value | None = None
    ) -> ir.Value:
        """With these axes, and without the pieces that are not chosen."""
        wanted, near = joined(axes), near or value
        if layout != wanted:
            value = self.shaped(value, [part.size for part in layout], near)
            for axis, part in reversed([*enumerate(layout)]):
                if part.chosen is not None:
                    value = self.gather(value, part.chosen, axis)
            kept = [part for part in layout if part.chosen is None]
            if kept != list(wanted):
                value = self.op("Transpose", value, perm=[kept.index(part) for part in wanted])
        return self.shaped(value, [size_of(parts) for parts in axes], near)
