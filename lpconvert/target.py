"""What a deployment runtime can run, as plain data, so that planning for a GPU needs none."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import yaml

from lpconvert.graph.schemas import signature
from lpconvert.plan import Precision
from lpconvert.settings.options import CONFIGS, TARGETS


@dataclass(frozen=True)
class Int8Conventions:
    """How a target wants int8 written. docs/how-it-works.md explains each key."""

    symmetric: bool = False
    integer_results: bool = False
    saturates: bool = False
    microsoft_ops: bool = False
    cpu_kernels: bool = False
    dynamic: bool = False
    float_only: Collection[str] = ()
    fp16_remainder: bool = False
    needs_adjacent_dequantize: bool = False
    quantizes_residuals: bool = False
    sums_in_scale_type: bool = False
    precision: Precision = Precision.INT8
    """No key of the file. fp8 is written as int8 is, in another number format."""


_FP8 = Int8Conventions(
    symmetric=True,
    fp16_remainder=True,
    sums_in_scale_type=True,
    needs_adjacent_dequantize=True,
    precision=Precision.FP8,
)


@dataclass(frozen=True)
class BlockConventions:
    """How a target wants block-wise weights written. docs/how-it-works.md explains each key."""

    sizes: Sequence[int] = (32, 16, 64, 128, 256)
    microsoft_ops: bool = False
    holds_bias: bool = False
    packs_at_load: bool = False
    symmetric: bool = False
    whole_blocks: bool = False
    int8_by_channel: bool = False
    needs_adjacent_dequantize: bool = False
    fp16_remainder: bool = False


@dataclass(frozen=True)
class Target:
    """One file of configs/targets. Ops are spelt as `graph.walk.op_name` spells them."""

    name: str
    version: int
    title: str
    half_ops: Literal["kernels", "built", "schema", "none"]
    provider: str | None = None
    default_for: Collection[str] = ()
    fusions: Mapping[str, Collection[str]] = field(default_factory=dict)
    int8: Int8Conventions = field(default_factory=Int8Conventions)
    blocks: BlockConventions = field(default_factory=BlockConventions)
    tf32: bool = False
    rounds_each_step: bool = False
    builds_engine: bool = False
    refuses_zero_points: bool = False
    no_int8: str | None = None
    no_fp8: str | None = None
    oldest_release: Mapping[str, int] = field(default_factory=dict)
    kernels: Mapping[str, str] = field(default_factory=dict)
    built_ops: Mapping[str, Collection[str]] = field(default_factory=dict)
    one_float_type: Collection[str] = ()
    in_place_ops: Collection[str] = ()
    guards_loops: bool = False
    runtime_ops: bool = False
    """The user's choice, and no key of the file."""

    @property
    def computes_in_half(self) -> bool:
        return self.half_ops != "none"

    def leaves_half(self, precision: Precision) -> bool:
        """Whether a conversion's result has 16-bit arithmetic."""
        if precision is Precision.INT4:
            return self.blocks.fp16_remainder
        if precision.is_quantized:
            return self.int8.fp16_remainder
        return precision is not Precision.FP32 and self.computes_in_half

    def pays(self, fusion: str, precision: Precision) -> bool:
        """Whether the file lists a fusion for the arithmetic that a conversion leaves."""
        is_storage = precision in (Precision.FP16, Precision.BF16) and not self.computes_in_half
        return (Precision.FP32 if is_storage else precision) in self.fusions.get(fusion, ())

    def runs(self, op: str, opset: int, precision: Precision) -> bool:
        """Whether a node whose schema admits a 16-bit `precision` should be given it."""
        if not self.computes_in_half:
            return False
        domain, _, op_type = op.rpartition(".")
        found = signature(domain, op_type, opset)
        if found is not None and self.half_ops == "schema":
            return True
        if self.half_ops == "built" and (found is not None or op in self.built_ops):
            return precision in self.built_ops.get(op, ())
        # ONNX Runtime's kernels define its own ops, which have no schema.
        types = (self if self.kernels else _of_provider("cuda"))._kernel_types(op, opset)
        if types is not None or _of_provider("cpu")._kernel_types(op, opset) is not None:
            return precision in (types or ())
        if found is None:
            return domain != "com.microsoft"  # for a custom op, the user's list is all
        # It is expanded into simpler ops, nearly all of which have fp16 kernels but not bf16 ones.
        return found.is_function and precision is Precision.FP16

    def runs_with(self, op: str, optional_input: str, precision: Precision) -> bool:
        """Whether an op that it `runs` still does when it is given that input."""
        return precision in self.built_ops.get(with_input(op, optional_input), [precision])

    def lacks(self, op: str, opset: int, precision: Precision) -> bool:
        """Whether an op has kernels here, but none in this precision."""
        types = self._kernel_types(op, opset)
        return types is not None and precision not in types

    def lost_kernels(self, ops: Iterable[str], opset: int, raised: int) -> list[str]:
        """The ops that have a kernel at `opset` but not at `raised`, here or on the CPU."""
        targets = self, _of_provider("cpu")
        return sorted(op for op in set(ops) if any(x._loses(op, opset, raised) for x in targets))

    def highest_safe_opset(self, ops: Iterable[str], opset: int, wanted: Iterable[int]) -> int:
        """The highest of `wanted` at which no op loses its kernel, or else `opset` itself."""
        ops = set(ops)
        safe = (new for new in wanted if new > opset and not self.lost_kernels(ops, opset, new))
        return max(safe, default=opset)

    def _kernel_types(self, op: str, opset: int) -> frozenset[str] | None:
        """The precisions of the op's kernels at an opset of its domain; None without any."""
        domain, _, op_type = op.rpartition(".")
        found = signature(domain, op_type, opset)
        return _types(self.kernels.get(op, ""), found.since if found else 1)

    def _loses(self, op: str, opset: int, raised: int) -> bool:
        new = signature("", op, raised)
        if new is None or new.is_deprecated:  # another domain's, or replaced as the opset is raised
            return False
        before, after = self._kernel_types(op, opset), self._kernel_types(op, raised)
        return before is not None and (after is None or Precision.FP32 in before - after)


def with_input(op: str, optional_input: str) -> str:
    """The key of such a row in `built_ops`."""
    return f"{op} with {optional_input}"


@functools.cache
def load_target(name: str) -> Target:
    text = (CONFIGS / "targets" / f"{name}.yaml").read_bytes()
    content = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    int8 = Int8Conventions(**content.pop("int8", {}))
    return Target(name, int8=int8, blocks=BlockConventions(**content.pop("blocks", {})), **content)


def all_targets() -> list[Target]:
    return [load_target(name) for name in TARGETS]


def cpu_target() -> Target:
    return _of_provider("cpu")


def choose_target(
    name: str | None, precision: Precision, runtime_ops: bool | None = None
) -> Target:
    """The named one, or else the precision's default, with or without its runtime's own ops."""
    defaults = (target for target in all_targets() if precision in target.default_for)
    target = load_target(name) if name else next(defaults)
    if runtime_ops is None:
        # Their quantized ops need ONNX Runtime anyway.
        own = {
            Precision.INT8: target.int8.microsoft_ops,
            Precision.INT4: target.blocks.microsoft_ops,
        }
        runtime_ops = own.get(precision, False)
    blocks = replace(target.blocks, microsoft_ops=False)
    if runtime_ops and target.blocks.microsoft_ops:
        blocks = replace(target.blocks, int8_by_channel=False)
    int8 = replace(target.int8, microsoft_ops=runtime_ops and target.int8.microsoft_ops)
    int8 = _FP8 if precision is Precision.FP8 else int8
    return replace(target, runtime_ops=runtime_ops, int8=int8, blocks=blocks)


@functools.cache
def _of_provider(provider: str) -> Target:
    return next(target for target in all_targets() if target.provider == provider)


@functools.cache
def _types(rows: str, version: int) -> frozenset[str] | None:
    found = None
    for row in filter(None, rows.split(",")):
        versions, *types = row.split()
        first, _, last = versions.partition("-")
        if int(first) <= version <= int(last or first):
            found = frozenset(types) | (found or frozenset())
    return found
