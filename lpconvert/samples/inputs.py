"""What a model's inputs accept, and converting arrays to it without loss."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from lpconvert.errors import SampleError

Feed = dict[str, np.ndarray]
# A fixed size, the name of a free one, or None for a free one without a name.
Dim = int | str | None

_BATCH_NAME = re.compile(r".*batch.*|b|bs", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    # None if even the rank is unknown. For a sequence, those of its elements.
    dims: tuple[Dim, ...] | None
    is_optional: bool = False
    is_sequence: bool = False

    @property
    def batch_axis(self) -> int:
        """The first axis that is named like a batch, else axis 0."""
        names = enumerate(map(str, self.dims or ()))
        return next((axis for axis, name in names if _BATCH_NAME.fullmatch(name)), 0)

    @property
    def fixed_batch(self) -> int | None:
        size = self.dims[self.batch_axis] if self.dims and not self.is_sequence else None
        return size if isinstance(size, int) else None

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.dims is None:
            return True
        pairs = zip(self.dims, shape, strict=False)
        return len(shape) == len(self.dims) and all(
            wanted == size for wanted, size in pairs if isinstance(wanted, int)
        )

    def describe(self) -> str:
        tensor = describe(self.dtype, self.dims)
        return f"a sequence of {tensor}" if self.is_sequence else tensor

    def mismatch(self, label: str, found: str, fix: str = "") -> SampleError:
        message = f"{label}: input '{self.name}' expects {self.describe()}, but found {found}."
        return SampleError(f"{message} {fix}".rstrip())

    def convert(self, array: np.ndarray, label: str) -> np.ndarray:
        """A fresh array of this input's type. Floats may be rounded; nothing else may change."""
        if self.dtype.hasobject:
            return self._to_strings(array, label)
        source = _as_native(array)
        if source.dtype.kind not in ("biufc" if self.dtype.kind == "c" else "biuf"):
            raise self.mismatch(label, describe(array.dtype, array.shape))
        if source.dtype.kind in "fc" and np.isnan(source).any():
            where = _first(np.isnan(source))
            raise self.mismatch(label, f"NaN at {list(where)}", "Fix or remove the sample.")
        with np.errstate(all="ignore"):
            result = source.astype(self.dtype, order="C")
            lost = None if source.dtype == self.dtype else _lost(source, _as_native(result))
        if lost is not None and lost.any():
            where = _first(lost)
            found = f"the {array.dtype.name} value {source[where]} at {list(where)}"
            raise self.mismatch(label, f"{found}, which {self.dtype.name} cannot hold")
        return result

    def _to_strings(self, array: np.ndarray, label: str) -> np.ndarray:
        if array.dtype.kind not in "OSU":
            raise self.mismatch(label, describe(array.dtype, array.shape))
        try:
            texts = [x.decode() if isinstance(x, bytes) else x for x in array.reshape(-1).tolist()]
        except (UnicodeError, SystemError) as error:  # SystemError: a code point past Unicode
            raise self.mismatch(label, "text that is not valid Unicode") from error
        return np.array(texts, object).reshape(array.shape)


def inputs_of(model: ir.Model) -> tuple[Input, ...]:
    return tuple(_input(value) for value in model.graph.inputs if not value.is_initializer())


def describe(dtype: np.dtype, dims: Sequence[Dim] | None) -> str:
    """Such as `float32[batch, 3, ?]`."""
    name = "string" if dtype.kind in "OSU" else dtype.name
    sizes = ["..."] if dims is None else ["?" if size is None else str(size) for size in dims]
    return f"{name}[{', '.join(sizes)}]"


def size_in_memory(spec: Input, dtype: np.dtype, shape: Sequence[int]) -> int:
    return math.prod(shape) * max(dtype.itemsize, spec.dtype.itemsize)


def _input(value: ir.Value) -> Input:
    kind, name = value.type, value.name or ""
    is_optional = isinstance(kind, ir.OptionalType)
    kind = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
    is_sequence = isinstance(kind, ir.SequenceType)
    kind = kind.elem_type if isinstance(kind, ir.SequenceType) else kind
    if not isinstance(kind, ir.TensorType) or kind.dtype == ir.DataType.UNDEFINED:
        raise SampleError(
            f"samples cannot feed the input '{name}': it is not a tensor or a sequence of them."
        )
    dims = None if value.shape is None else tuple(_dim(size) for size in value.shape)
    return Input(name, kind.dtype.numpy(), dims, is_optional, is_sequence)


def _dim(size: int | ir.SymbolicDim) -> Dim:
    if isinstance(size, int):
        return size if size >= 0 else None  # some exporters write -1
    return None if size.value in (None, "", "?") else str(size.value)


def _as_native(array: np.ndarray) -> np.ndarray:
    """The same values in one of numpy's own types, which bfloat16 and the like are not."""
    if array.dtype.type.__module__ != ml_dtypes.__name__:
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def _lost(source: np.ndarray, result: np.ndarray) -> np.ndarray:
    if source.dtype.kind in "fc" and result.dtype.kind in "fc":
        return np.isfinite(source) & ~np.isfinite(result)
    # Neither test is enough alone: a cast back can wrap round, and a comparison can round.
    return (result != source) | (result.real.astype(source.dtype) != source)


def _first(mask: np.ndarray) -> tuple[int, ...]:
    return tuple(int(at) for at in np.unravel_index(np.argmax(mask), mask.shape))
