"""Seeded synthetic inputs, for when the user gave no samples.

What an input should hold is read from how the graph uses it, and failing that from its name.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.errors import SampleError
from lpconvert.graph.op_traits import RECURRENT, SELECTIONS
from lpconvert.graph.walk import input_at, is_op, name_of, stored_tensor
from lpconvert.samples import Feed

_MAX_ELEMENTS = 1 << 25
_END_ROWS = (1, 2, 3, 0, -1, 4, 5, -2)
_PASS_THROUGH = (*SELECTIONS, "Cast", "Concat", "Pad")


class _Sizes(NamedTuple):
    """One guess at the dynamic dimensions."""

    length: int
    """Of a sequence of tokens or frames."""
    side: int
    """Of an image."""
    wave: int
    """Of a float input with one dynamic axis besides the batch, which may be raw audio."""


_GUESSES = (
    _Sizes(32, 64, 512),
    _Sizes(32, 48, 576),
    _Sizes(128, 224, 16000),
    _Sizes(16, 32, 16),
    _Sizes(77, 256, 256),
    _Sizes(3000, 640, 1536),
    _Sizes(1, 1, 1),
)


@dataclass
class _Role:
    """How the graph uses an input."""

    limit: int | None = None
    """It indexes a table of this many rows."""
    compared_with: list[int] = field(default_factory=list)
    is_mask: bool = False
    is_length: bool = False
    is_state: bool = False


class _Draw(NamedTuple):
    """How to fill one probe of a pair."""

    rng: np.random.Generator
    is_second: bool
    flips: bool
    """Whether flags take their less usual value."""
    length: int
    """For inputs that say how much of a sequence is not padding."""


def probe_candidates(model: ir.Model, seed: int) -> Iterator[list[Feed]]:
    """Sets of probes with different dynamic sizes, to try in order until one runs."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    roles = {value: _role_of(value) for value in inputs}
    # Bold probes try both values of a flag, and full lengths, which a model may refuse.
    may_be_bold = any(_is_switch(x, role) or role.is_length for x, role in roles.items())
    seen = set()
    for bold in (True, False) if may_be_bold else (False,):
        for sizes in _GUESSES:
            for side_inputs_are_state in (False, True):
                shapes = _shapes(roles, sizes, side_inputs_are_state)
                key = bold, tuple(shapes.values())
                if key in seen or any(np.prod(s, dtype=float) > _MAX_ELEMENTS for s in key[1]):
                    continue
                seen.add(key)
                rng, length = np.random.default_rng(seed), _shortest_axis(shapes) if bold else 1
                draws = (
                    _Draw(rng, is_second=False, flips=False, length=length),
                    _Draw(rng, is_second=True, flips=bold, length=length),
                )
                yield [
                    {name_of(x): _fill(x, roles[x], shapes[x], draw) for x in inputs}
                    for draw in draws
                ]
    if not seen:
        raise SampleError("the model's inputs are too large for synthetic probes.")


def _role_of(source: ir.Value) -> _Role:
    name = name_of(source).lower()
    role = _Role(
        is_mask="mask" in name,
        is_length=bool(re.search(r"len(gth)?s?($|_)", name)),
        is_state=bool(re.search(r"(^|_)state$|^(initial_)?[hc]_?(0|n|in)?$", name)),
    )
    pending, seen = [source], {source}
    while pending:
        for node, slot in pending.pop().uses():
            _note_use(role, node, slot)
            if is_op(node, *_PASS_THROUGH) and (slot == 0 or is_op(node, "Concat")):
                fresh = [value for value in node.outputs if value not in seen]
                seen.update(fresh)
                pending.extend(fresh)
    return role


def _note_use(role: _Role, node: ir.Node, slot: int) -> None:
    if rows := _rows_indexed(node, slot):
        role.limit = min(role.limit or rows, rows)
    elif is_op(node, "Equal"):
        array = _small_constant(input_at(node, 1 - slot))
        if array is not None and array.dtype.kind in "iuf" and np.isfinite(array).all():
            role.compared_with.extend(int(x) for x in np.unique(array))
    elif is_op(node, "Sub") and slot == 1:
        array = _small_constant(node.inputs[0])
        role.is_mask |= array is not None and array.size == 1 and array.item() == 1
    elif is_op(node, *RECURRENT):
        role.is_length |= slot == 4
        role.is_state |= slot in (5, 6)


def _small_constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = stored_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.size <= 1 << 16 else None


def _rows_indexed(node: ir.Node, slot: int) -> int | None:
    if is_op(node, "OneHot") and slot == 0:
        depth = _small_constant(node.inputs[1])
        return None if depth is None else int(depth.reshape(-1)[0])
    table, axis = None, 0
    if is_op(node, "Gather", "GatherElements", "com.microsoft.GatherBlockQuantized") and slot == 1:
        table, axis = node.inputs[0], node.attributes.get_int("axis", 0)
    elif is_op(node, "com.microsoft.EmbedLayerNormalization") and slot < 2:
        table = input_at(node, 2 + 2 * slot)
    rows = table.shape[axis] if table is not None and table.shape else None
    return rows if isinstance(rows, int) else None


def _is_switch(value: ir.Value, role: _Role) -> bool:
    """A single flag or mode, which may choose between the branches of an If."""
    is_single = value.shape is not None and all(size == 1 for size in value.shape)
    return is_single and (value.dtype == ir.DataType.BOOL or bool(role.compared_with))


def _shapes(
    roles: dict[ir.Value, _Role], sizes: _Sizes, side_inputs_are_state: bool
) -> dict[ir.Value, tuple[int, ...]]:
    named: dict[str, int] = {}
    shapes = {}
    for place, (value, role) in enumerate(roles.items()):
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        is_state = role.is_state or (side_inputs_are_state and place > 0 and is_float)
        declared = list(value.shape) if value.shape is not None else [None, None]
        shape = []
        for axis, dim in enumerate(declared):
            if isinstance(dim, int) and dim > 0:
                shape.append(dim)
                continue
            label = dim.value if isinstance(dim, ir.SymbolicDim) else None
            is_signal = is_float and not role.is_mask
            size = 1 if is_state else _guess(label or "", axis, len(declared), is_signal, sizes)
            shape.append(named.setdefault(label, size) if label and label != "?" else size)
        shapes[value] = tuple(shape)
    return shapes


def _guess(label: str, axis: int, rank: int, is_signal: bool, sizes: _Sizes) -> int:
    label = label.lower()
    if "past" in label and "+" not in label:
        return 0  # an empty cache agrees with any mask length
    if "batch" in label or (axis == 0 and not re.search("seq|len|time|step|sample", label)):
        return 1
    if rank >= 4 and is_signal:
        return 3 if "chan" in label or (axis == 1 and not label) else sizes.side
    return sizes.wave if is_signal and axis == rank - 1 else sizes.length


def _shortest_axis(shapes: dict[ir.Value, tuple[int, ...]]) -> int:
    """Of the dynamic axes other than the batch."""
    lengths = (
        size
        for value, shape in shapes.items()
        for dim, size in zip(value.shape or (), shape, strict=False)
        if not isinstance(dim, int) and size != 1
    )
    return max(min(lengths, default=1), 1)


def _fill(value: ir.Value, role: _Role, shape: tuple[int, ...], draw: _Draw) -> Any:
    dtype = value.dtype
    if dtype is None or not (dtype.is_floating_point() or dtype.numpy().kind in "iub"):
        kind = "strings" if dtype == ir.DataType.STRING else "values of its type"
        raise SampleError(f"no plausible {kind} can be made for input '{value.name}'.")
    if _is_switch(value, role):
        usual = role.compared_with[0] if role.compared_with else 1
        data = np.full(shape, (usual // 2 if usual else 1) if draw.flips else usual)
    elif dtype.is_floating_point():
        data = _floats(role, shape, draw)
    else:
        data = _integers(value, role, shape, draw)
    array = np.asarray(data).astype(np.float32 if dtype == ir.DataType.BFLOAT16 else dtype.numpy())
    return [array, array] if isinstance(value.type, ir.SequenceType) else array


def _floats(role: _Role, shape: tuple[int, ...], draw: _Draw) -> Any:
    if role.limit:
        return _ids(role.limit, shape, draw)
    if role.is_mask:
        return np.ones(shape)
    if role.is_state:
        return np.zeros(shape)
    return draw.rng.random(shape) if draw.is_second else draw.rng.standard_normal(shape)


def _integers(value: ir.Value, role: _Role, shape: tuple[int, ...], draw: _Draw) -> Any:
    if "position" in name_of(value).lower() and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (role.limit or shape[-1] or 1), shape)
    if role.limit:
        return _ids(role.limit, shape, draw)
    if role.is_mask:
        return np.ones(shape)
    if len(role.compared_with) > 2:  # a one-hot encoding, spelled out
        return draw.rng.choice(role.compared_with, shape)
    if role.is_length:
        return np.full(shape, draw.length)
    if value.dtype == ir.DataType.UINT8:
        return draw.rng.integers(0, 256, shape)
    return np.ones(shape)  # also the one index that suits any size


def _ids(rows: int, shape: tuple[int, ...], draw: _Draw) -> np.ndarray:
    """Language models reach their largest values on special and very common tokens.

    Vocabularies put special tokens at either end, and common ones early.
    """
    if draw.is_second:
        ids = ((rows + 1) ** draw.rng.random(shape)).astype(np.int64) - 1  # Zipf's law
    else:
        ids = draw.rng.integers(0, rows, shape)
    ids = np.array(ids).reshape(-1)
    ends = np.array(_END_ROWS[: ids.size // 4], np.int64) % rows
    ids[ids.size - len(ends) :] = ends[::-1]
    return ids.reshape(shape)
