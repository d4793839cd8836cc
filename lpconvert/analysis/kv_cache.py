"""The inputs and outputs through which a decoder hands its keys and values to its next call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.graph.walk import input_at, is_op, name_of

_PAST = re.compile(r"past(?:_key_values?(?=[._]\d))?(.*)", re.IGNORECASE)
_PRESENT = re.compile(r"present(?:_key_values?(?=[._]\d))?(.*)", re.IGNORECASE)
_OF_ENCODER = re.compile(r"encoder|cross", re.IGNORECASE)
_SWITCH = "use_cache_branch"


@dataclass(frozen=True)
class KeyValueCache:
    pairs: tuple[tuple[str, str], ...]
    """Each input, and the output that feeds it."""
    of_encoder: frozenset[str] = frozenset()
    """The inputs that hold an encoder's keys and values. Those without a pair must be given."""
    switch: str | None = None
    """The input of a merged decoder that says whether to read the cache."""

    @property
    def names(self) -> frozenset[str]:
        """Of all its inputs and outputs."""
        return self.of_encoder.union(*self.pairs)


def find_cache(model: ir.Model, given: Sequence[tuple[str, str]] = ()) -> KeyValueCache | None:
    """By name: `past_key_values.0.key` pairs with `present.0.key`, `past_0` with `present_0`.

    `given` are further pairs, which the user named.
    """
    inputs = [x for x in model.graph.inputs if not x.is_initializer()]
    past = _by_suffix(_PAST, inputs)
    present = _by_suffix(_PRESENT, list(model.graph.outputs))
    named = {name: present[suffix] for suffix, name in past.items() if suffix in present}
    pairs = tuple((named | dict(given)).items())
    if not pairs:
        return None
    of_encoder = frozenset(filter(_OF_ENCODER.search, [*past.values(), *dict(given)]))
    return KeyValueCache(pairs, of_encoder, _SWITCH if _SWITCH in map(name_of, inputs) else None)


def _by_suffix(pattern: re.Pattern[str], values: list[ir.Value]) -> dict[str, str]:
    floats = (x for x in values if isinstance(x.type, ir.TensorType) and _holds_states(x))
    return {match[1]: match[0] for x in floats if (match := pattern.fullmatch(name_of(x)))}


def _holds_states(value: ir.Value) -> bool:
    """Unlike a length or a mask. A quantized cache holds bytes."""
    dtype = value.dtype
    return dtype is not None and (dtype.is_floating_point() or dtype == ir.DataType.INT8)


def head_shape(past: ir.Value) -> tuple[int, int] | None:
    """The number and size of a cache's heads, as the GroupQueryAttention that reads it has them."""
    for node in past.consumers():
        if is_op(node, "Cast"):
            return head_shape(node.outputs[0])
        if is_op(node, "com.microsoft.GroupQueryAttention") and (width := _width(node.inputs[0])):
            heads, shared = (node.attributes.get_int(x, 1) for x in ("num_heads", "kv_num_heads"))
            is_packed = input_at(node, 1) is None
            return shared, width // (heads + 2 * shared * is_packed)
    return None


def _width(value: ir.Value | None) -> int | None:
    """The size of the last axis. Shape inference stops at ONNX Runtime's own ops."""
    while value is not None:
        if value.shape and isinstance(size := value.shape[-1], int):
            return size
        if (node := value.producer()) is None:
            break
        if is_op(node, "com.microsoft.MatMulNBits"):
            return node.attributes.get_int("N")
        value = input_at(node, int(is_op(node, "MatMul")))
    return None
