"""The length of every axis, followed through the shape arithmetic at which onnx's inference stops.

Input axes with one name are taken to have one length, as the ONNX standard says.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.size_algebra import (
    Size,
    broadcast,
    is_length,
    least,
    product,
    quotient,
    total,
    unknown,
)
from lpconvert.analysis.size_values import MAX_ENTRIES, evaluate
from lpconvert.analysis.symbolic_shapes import axes_read
from lpconvert.graph.op_traits import SKIP_NORMS
from lpconvert.graph.walk import ENDLESS, input_at, is_op, op_name, opset_of, stored_tensor

Shape = tuple[Size, ...]
_Found = Sequence[Size | None] | None
"""None for an axis, or for them all, that a rule cannot tell."""

_NO_NAMES = (None, "", "?", "None", "-1")
_BROADCASTING = (
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"),
)
_FIRST_BROADCASTING_OPSET = 7
_LIKE_FIRST_INPUT = (
    *("Abs", "Cast", "Clip", "Cos", "CumSum", "DequantizeLinear", "Dropout", "Elu", "Erf", "Exp"),
    *("Gelu", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LayerNormalization"),
    *("LeakyRelu", "Log", "Mish", "Neg", "Not", "QuantizeLinear", "RMSNormalization"),
    *("Reciprocal", "Relu", "RotaryEmbedding", "ScatterElements", "ScatterND", "Sigmoid", "Sin"),
    *("SimplifiedLayerNormalization", "Softmax", "Softplus", "Sqrt", "Swish", "Tanh", "Trilu"),
    *(f"com.microsoft.{op}" for op in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")),
    "com.microsoft.RotaryEmbedding",
)


class Sizes:
    """It infers on demand and remembers, so it also knows the values that a rewrite adds."""

    def __init__(self, model: ir.Model, *, trusts_names: bool = True) -> None:
        self._broadcasts = opset_of(model) >= _FIRST_BROADCASTING_OPSET
        named = model.graph.inputs if trusts_names else ()
        self._input_names = {str(x) for value in named for x in value.shape or ()}
        self._shapes: dict[ir.Value, Shape | None] = {}
        self._entries: dict[ir.Value, np.ndarray | None] = {}

    def of(self, value: ir.Value | None) -> Shape | None:
        """None where not even the rank is known."""
        pending = [value] if value is not None and value not in self._shapes else []
        while pending:
            node = pending[-1].producer()
            needed = [x for x in node.inputs if x and x not in self._shapes] if node else []
            if needed:
                pending += needed
            elif (last := pending.pop()) not in self._shapes:
                self._infer(last)
        return None if value is None else self._shapes[value]

    def entries(self, value: ir.Value | None) -> np.ndarray | None:
        """The content of a small constant or of a result of shape arithmetic, as objects."""
        return None if value is None or self.of(value) is None else self._entries.get(value)

    def ints(self, node: ir.Node, attribute: str, slot: int) -> list[Size] | None:
        """Integers that are an attribute in older opsets and an input in newer ones."""
        if attribute in node.attributes:
            return list(node.attributes[attribute].as_ints())
        found = self.entries(input_at(node, slot))
        return None if found is None else list(found.reshape(-1))

    def assume(self, value: ir.Value, shape: Shape) -> None:
        if self._shapes.get(value) != shape:
            self.forget(value)
            self._shapes[value] = shape

    def forget(self, value: ir.Value) -> None:
        """With all that was inferred from it."""
        pending = [value]
        while pending:
            if (value := pending.pop()) in self._shapes:
                del self._shapes[value]
                self._entries.pop(value, None)
                pending += (x for node in value.consumers() for x in node.outputs)

    def _infer(self, value: ir.Value) -> None:
        node, declared = value.producer(), self._declared(value)
        try:
            found = None if node is None else self._by_rule(node, value.index() or 0)
        except (IndexError, KeyError, TypeError, ValueError):  # in a branch that cannot run
            found = None
        if found is None or (declared is not None and len(declared) != len(found)):
            found = declared
        if found is None:
            self._shapes[value] = None
            return
        pairs = enumerate(zip_longest(found, declared or ()))
        self._shapes[value] = shape = tuple(_better(*x, (value, axis)) for axis, x in pairs)
        fixed = tuple(size for size in shape if isinstance(size, int))
        if fixed == shape and math.prod(fixed) <= MAX_ENTRIES:
            self._entries[value] = self._content(value, fixed)

    def _declared(self, value: ir.Value) -> _Found:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        return [self._named(size) for size in value.shape]

    def _named(self, size: int | ir.SymbolicDim) -> Size | None:
        if isinstance(size, int):
            return size if size >= 0 else None
        is_named = size.value not in _NO_NAMES and size.value in self._input_names
        return unknown(size.value) if is_named else None

    def _content(self, value: ir.Value, shape: tuple[int, ...]) -> np.ndarray | None:
        if (node := value.producer()) is None:
            tensor = stored_tensor(value)
            is_plain = tensor is not None and tensor.dtype.numpy().kind in "biuf"
            return tensor.numpy().astype(object) if tensor is not None and is_plain else None
        if is_op(node, "Shape"):
            sizes = self.of(node.inputs[0])
            read = sizes and [sizes[axis] for axis in axes_read(node, len(sizes))]
            return None if sizes is None else np.array(read, object)
        operands = [y for x in node.inputs if (y := self.entries(x)) is not None]
        is_known = operands and len(operands) == len(node.inputs)
        return evaluate(node, operands, shape) if is_known else None

    def _by_rule(self, node: ir.Node, slot: int) -> _Found:
        op, shapes = op_name(node), [self.of(x) for x in node.inputs]
        known = [shape for shape in shapes if shape is not None]
        if op in _BROADCASTING:
            return _broadcast(*known) if self._broadcasts and known == shapes else None
        if op in ("ConstantOfShape", "Reshape", "Expand"):
            return self._requested(node)
        if op in SKIP_NORMS:
            return shapes[0] if slot in (0, 3) else None
        if not shapes or (first := shapes[0]) is None:
            return None
        if op in _LIKE_FIRST_INPUT:
            return first if slot == 0 else None
        if op in _OF_ALL_INPUTS:
            return _OF_ALL_INPUTS[op](node, *known) if known == shapes else None
        return _OF_FIRST_INPUT[op](self, node, first, slot) if op in _OF_FIRST_INPUT else None

    def _requested(self, node: ir.Node) -> _Found:
        """For the ops that are given a shape."""
        source, slot = self.of(node.inputs[0]), len(node.inputs) - 1
        wanted = self.ints(node, "shape", slot)
        if wanted is None:
            rank = (self.of(node.inputs[slot]) or [None])[0]
            if not isinstance(rank, int):
                return None
            wanted = [unknown((node, axis)) for axis in range(rank)]
        if is_op(node, "ConstantOfShape"):
            return wanted
        if is_op(node, "Expand"):
            return None if source is None else _broadcast(source, wanted)
        copies = not node.attributes.get_int("allowzero", 0)
        sizes: list[Size | None] = list(wanted)
        for axis, size in enumerate(wanted):
            if size == 0 and copies:
                sizes[axis] = None if source is None else source[axis]
            elif not is_length(size):
                sizes[axis] = None
        return sizes if source is None else _holding(product(source), sizes)


def _holding(count: Size, sizes: list[Size | None]) -> _Found:
    """A Reshape keeps the number of elements, so the other axes settle one that is in doubt."""
    doubtful = [i for i, size in enumerate(sizes) if size is None or not quotient(count, size)]
    if len(doubtful) == 1:
        rest = product(x for i, x in enumerate(sizes) if x is not None and i not in doubtful)
        sizes[doubtful[0]] = quotient(count, rest) or sizes[doubtful[0]]
    return sizes


def _better(inferred: Size | None, declared: Size | None, key: object) -> Size:
    """An exporter may know more: that two inputs which are added have one batch, for one."""
    if inferred is None:
        return unknown(key) if declared is None else declared
    is_vaguer = declared is not None and inferred == broadcast([inferred, declared])
    return declared if declared is not None and is_vaguer and declared != 1 else inferred


def _broadcast(*shapes: Sequence[Size]) -> list[Size]:
    return [broadcast(x) for x in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)][
        ::-1
    ]


def _axis(node: ir.Node, rank: int) -> int:
    return range(rank)[node.attributes.get_int("axis", 0)]


def _matmul(_: ir.Node, left: Shape, right: Shape) -> _Found:
    columns = right[-1:] if len(right) > 1 else ()
    return [*_broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns]


def _gemm(node: ir.Node, left: Shape, right: Shape, *_: Shape) -> _Found:
    flips = node.attributes.get_int
    return left[1 if flips("transA", 0) else 0], right[0 if flips("transB", 0) else 1]


def _gather(node: ir.Node, table: Shape, indices: Shape) -> _Found:
    axis = _axis(node, len(table))
    return *table[:axis], *indices, *table[axis + 1 :]


def _concat(node: ir.Node, *parts: Shape) -> _Found:
    axis = _axis(node, len(parts[0]))
    return *parts[0][:axis], total(x[axis] for x in parts), *parts[0][axis + 1 :]


def _einsum(node: ir.Node, *operands: Shape) -> _Found:
    given, arrow, result = (
        node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    )
    if not arrow or "." in given:
        return None
    axes = [*zip(given.replace(",", ""), (x for shape in operands for x in shape), strict=True)]
    return [broadcast(size for other, size in axes if other == label) for label in result]


_OF_ALL_INPUTS: dict[str, Callable[..., _Found]] = {
    "Concat": _concat,
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": lambda _, __, indices: indices,
    "Gemm": _gemm,
    "MatMul": _matmul,
}


def _axes(sizes: Sizes, node: ir.Node, slot: int, rank: int) -> list[int]:
    found = sizes.ints(node, "axes", slot)
    if found is None or not all(isinstance(axis, int) for axis in found):
        raise ValueError("The axes are not fixed.")
    return [range(rank)[axis] for axis in found if isinstance(axis, int)]


def _squeeze(sizes: Sizes, node: ir.Node, shape: Shape, _: int) -> _Found:
    if "axes" not in node.attributes and input_at(node, 1) is None:
        return [x for x in shape if x != 1] if all(isinstance(x, int) for x in shape) else None
    axes = _axes(sizes, node, 1, len(shape))
    return [size for axis, size in enumerate(shape) if axis not in axes]


def _unsqueeze(sizes: Sizes, node: ir.Node, shape: Shape, _: int) -> _Found:
    rank, rest = len(shape) + len(sizes.ints(node, "axes", 1) or ()), iter(shape)
    axes = _axes(sizes, node, 1, rank)
    return [1 if axis in axes else next(rest) for axis in range(rank)]


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    return list(transpose.attributes.get_ints("perm") or reversed(range(rank)))


def _flatten(_: Sizes, node: ir.Node, shape: Shape, __: int) -> _Found:
    axis = node.attributes.get_int("axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _reduce(sizes: Sizes, node: ir.Node, shape: Shape, _: int) -> _Found:
    has_axes = "axes" in node.attributes or input_at(node, 1) is not None
    axes = _axes(sizes, node, 1, len(shape)) if has_axes else range(len(shape))
    skips = node.attributes.get_int("noop_with_empty_axes", 0)
    if not axes or (skips and not has_axes):
        return None
    keeps = node.attributes.get_int("keepdims", 1)
    return [1 if i in axes else size for i, size in enumerate(shape) if keeps or i not in axes]


def _slice(sizes: Sizes, node: ir.Node, shape: Shape, _: int) -> _Found:
    result: list[Size | None] = list(shape)
    starts, ends = sizes.ints(node, "starts", 1), sizes.ints(node, "ends", 2)
    has_axes = "axes" in node.attributes or input_at(node, 3) is not None
    if starts is None and not has_axes:
        return [None] * len(shape)
    axes = _axes(sizes, node, 3, len(shape)) if has_axes else range(len(starts or ()))
    steps = [1] * len(axes) if input_at(node, 4) is None else sizes.ints(node, "steps", 4)
    for index, axis in enumerate(axes):
        result[axis] = None
        if starts and ends and steps:
            result[axis] = _cut_length(shape[axis], starts[index], ends[index], steps[index])
    return result


def _cut_length(size: Size, start: Size, end: Size, step: Size) -> Size | None:
    match size, start, end, step:
        case int(length), int(first), int(last), int(stride):
            return len(range(length)[first:last:stride])
    if (start, step) != (0, 1) or not is_length(end):
        return None
    return size if isinstance(end, int) and end >= ENDLESS else least(size, end)


def _split(sizes: Sizes, node: ir.Node, shape: Shape, slot: int) -> _Found:
    axis = _axis(node, len(shape))
    if "split" in node.attributes or input_at(node, 1) is not None:
        lengths = sizes.ints(node, "split", 1)
        length = lengths[slot] if lengths else None
    else:
        length = quotient(shape[axis], len(node.outputs))
    return *shape[:axis], length, *shape[axis + 1 :]


def _range(sizes: Sizes, node: ir.Node, *_: object) -> _Found:
    start, end, step = (None if (y := sizes.entries(x)) is None else y.item() for x in node.inputs)
    if step != 1 or any(x is None or isinstance(x, float) for x in (start, end)):
        return [None]
    length = total([end, product([start, -1])])  # type: ignore[list-item]
    return [length if is_length(length) else None]


def _tile(sizes: Sizes, node: ir.Node, shape: Shape, _: int) -> _Found:
    repeats = sizes.ints(node, "repeats", 1)
    return None if repeats is None else [*map(product, zip(shape, repeats, strict=True))]


def _attention(_: Sizes, __: ir.Node, queries: Shape, slot: int) -> _Found:
    return (*queries[:2], None) if len(queries) == 3 and slot == 0 else None


_OF_FIRST_INPUT: dict[str, Callable[[Sizes, ir.Node, Shape, int], _Found]] = {
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), _reduce),
    **dict.fromkeys(("Attention", "com.microsoft.Attention"), _attention),
    **dict.fromkeys(("Conv", "ConvTranspose"), lambda _, __, x, ___: (x[0], *[None] * len(x[1:]))),
    "com.microsoft.MultiHeadAttention": _attention,
    "Flatten": _flatten,
    "GlobalAveragePool": lambda _, __, x, ___: (*x[:2], *[1] * len(x[2:])),
    "Range": _range,
    "Shape": lambda _, node, x, __: [len(axes_read(node, len(x)))],
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": lambda _, node, x, __: [x[axis] for axis in permutation(node, len(x))],
    "Unsqueeze": _unsqueeze,
}
