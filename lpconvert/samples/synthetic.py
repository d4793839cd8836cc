"""Seeded synthetic inputs, for when the user gave no samples."""

import math
import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.errors import SampleError
from lpconvert.graph.walk import name_of
from lpconvert.samples import Feed
from lpconvert.samples.input_roles import Role, input_roles

_MAX_ELEMENTS = 1 << 25
_END_ROWS = (1, 2, 3, 0, -1, 4, 5, -2)
# An input this small holds settings, such as a speed or a Resize's scales.
_MAX_SETTINGS = 8


class _SizeGuess(NamedTuple):
    """One guess at the dynamic dimensions."""

    length: int
    """Of a sequence of tokens or frames."""
    side: int
    """Of an image."""
    wave: int
    """Of a float input with one dynamic axis besides the batch, which may be raw audio."""


_GUESSES = (
    _SizeGuess(32, 64, 512),
    _SizeGuess(32, 48, 576),
    _SizeGuess(128, 224, 16000),
    _SizeGuess(16, 32, 16),
    _SizeGuess(77, 256, 256),
    _SizeGuess(3000, 640, 1536),
    _SizeGuess(1, 1, 1),
)


class _Care(IntEnum):
    """How much variety a draw gives up, after those before it did not run."""

    NONE = 0
    MILD = 1
    """Factors are 1, other floats are between 0 and 1, and ids come from a table's first half."""
    UTMOST = 2
    """Integers that lead to an index are 0 too."""


class _Draw(NamedTuple):
    """How to fill one probe of a pair."""

    rng: np.random.Generator
    is_second: bool
    flips: bool
    """Whether flags take their less usual value."""
    length: int
    """For inputs that say how much of a sequence is not padding."""
    care: _Care


def probe_candidates(model: ir.Model, seed: int) -> Iterator[list[Feed]]:
    """Sets of probes with different dynamic sizes and values, to try in order until one runs."""
    roles = input_roles(model)
    # Bold probes try both values of a flag, and full lengths, which a model may refuse.
    may_be_bold = any(_is_switch(x, role) or role.is_length for x, role in roles.items())
    has_indices = any(role.feeds_index and not _is_float(x) for x, role in roles.items())
    cares = list(_Care) if has_indices else [_Care.NONE, _Care.MILD]
    layouts = _layouts(roles)
    for bold, shapes, care in product((True, False) if may_be_bold else (False,), layouts, cares):
        rng, length = np.random.default_rng(seed), _shortest_axis(shapes) if bold else 1
        draws = (
            _Draw(rng, is_second=False, flips=False, length=length, care=care),
            _Draw(rng, is_second=True, flips=bold, length=length, care=care),
        )
        yield [{name_of(x): _fill(x, roles[x], shapes[x], draw) for x in roles} for draw in draws]


def _layouts(roles: dict[ir.Value, Role]) -> list[dict[ir.Value, tuple[int, ...]]]:
    """The different shapes that the guesses give the inputs."""
    guessed = (_shapes(roles, *guess) for guess in product(_GUESSES, (False, True)))
    layouts = {
        tuple(shapes.values()): shapes
        for shapes in guessed
        if all(math.prod(shape) <= _MAX_ELEMENTS for shape in shapes.values())
    }
    if not layouts:
        raise SampleError("the model's inputs are too large for synthetic probes.")
    return list(layouts.values())


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _is_switch(value: ir.Value, role: Role) -> bool:
    """A single flag or mode, which may choose between the branches of an If."""
    is_single = value.shape is not None and all(size == 1 for size in value.shape)
    return is_single and (value.dtype == ir.DataType.BOOL or bool(role.compared_with))


def _shapes(
    roles: dict[ir.Value, Role], sizes: _SizeGuess, side_inputs_are_state: bool
) -> dict[ir.Value, tuple[int, ...]]:
    named: dict[str, int] = {}
    shapes = {}
    for place, (value, role) in enumerate(roles.items()):
        is_float = _is_float(value)
        is_state = role.is_state or (side_inputs_are_state and place > 0 and is_float)
        declared = list(value.shape) if value.shape is not None else [None, None]
        shape = []
        for axis, dim in enumerate(declared):
            if isinstance(dim, int) and dim >= 0:
                shape.append(dim)
                continue
            label = dim.value if isinstance(dim, ir.SymbolicDim) else None
            is_signal = is_float and not role.is_mask
            size = 1 if is_state else _guess(label or "", axis, len(declared), is_signal, sizes)
            shape.append(named.setdefault(label, size) if label and label != "?" else size)
        shapes[value] = tuple(shape)
    return shapes


def _guess(label: str, axis: int, rank: int, is_signal: bool, sizes: _SizeGuess) -> int:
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


def _fill(value: ir.Value, role: Role, shape: tuple[int, ...], draw: _Draw) -> Any:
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


def _floats(role: Role, shape: tuple[int, ...], draw: _Draw) -> Any:
    if role.limit:
        return _ids(role.limit, shape, draw)
    if role.is_mask:
        return np.ones(shape)
    if role.is_state:
        return np.zeros(shape)
    if _is_factor(role, shape):
        is_varied = draw.is_second and draw.care is _Care.NONE
        return draw.rng.uniform(1, 1.25, shape) if is_varied else np.ones(shape)
    is_positive = draw.is_second or draw.care > _Care.NONE
    return draw.rng.random(shape) if is_positive else draw.rng.standard_normal(shape)


def _is_factor(role: Role, shape: tuple[int, ...]) -> bool:
    """It stays near 1 from the start: a speed near 0 would not fail, but use up the memory."""
    if math.prod(shape) > _MAX_SETTINGS:
        return role.is_divisor and role.feeds_size
    return role.is_divisor or role.feeds_size


def _integers(value: ir.Value, role: Role, shape: tuple[int, ...], draw: _Draw) -> Any:
    if draw.care is _Care.UTMOST and role.feeds_index and not (role.is_mask or role.is_length):
        return np.full(shape, int(role.is_divisor))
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
    if value.dtype == ir.DataType.UINT8 and not _is_factor(role, shape):
        return draw.rng.integers(int(role.is_divisor), 256, shape)
    return np.ones(shape)


def _ids(rows: int, shape: tuple[int, ...], draw: _Draw) -> np.ndarray:
    """Language models reach their largest values on special and very common tokens.

    Vocabularies put special tokens at either end, and common ones early.
    """
    if draw.care > _Care.NONE:  # the graph may add an offset to them
        rows = (rows + 1) // 2
    if draw.is_second:
        ids = ((rows + 1) ** draw.rng.random(shape)).astype(np.int64) - 1  # Zipf's law
    else:
        ids = draw.rng.integers(0, rows, shape)
    ids = np.array(ids).reshape(-1)
    ends = np.array(_END_ROWS[: ids.size // 4], np.int64) % rows
    ids[ids.size - len(ends) :] = ends[::-1]
    return ids.reshape(shape)
