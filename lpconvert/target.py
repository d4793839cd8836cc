"""What a deployment runtime can run, as plain data, so that planning for a GPU needs none."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import yaml

from lpconvert.graph.schemas import signature
from lpconvert.plan import Precision
from lpconvert.settings.policy import CONFIGS

_TABLES = ("cuda", "cpu")


@dataclass(frozen=True)
class Kernels:
    """One ONNX Runtime provider's kernels. Ops are spelt as `graph.walk.op_name` spells them."""

    rows: Mapping[str, str]

    def types(self, op: str, opset: int) -> frozenset[str] | None:
        """The precisions of the op's kernels at an opset of its domain; None without any."""
        domain, _, op_type = op.rpartition(".")
        found = signature(domain, op_type, opset)
        return _types(self.rows.get(op, ""), found.since if found else 1)


@dataclass(frozen=True)
class Target:
    name: str
    """`cuda`, `cpu`, `tensorrt` or `generic`."""

    def runs(self, op: str, opset: int, precision: Precision) -> bool:
        """Whether a node whose schema admits a 16-bit `precision` should be given it."""
        if self.name == "cpu":
            return False
        domain, _, op_type = op.rpartition(".")
        found, on_gpu = signature(domain, op_type, opset), kernels("cuda").types(op, opset)
        has_kernel = on_gpu is not None or kernels("cpu").types(op, opset) is not None
        if found is None:
            # ONNX Runtime's kernels define its own ops. For a custom op, the user's list is all.
            return precision in (on_gpu or ()) or not (has_kernel or domain == "com.microsoft")
        if self.name != "cuda":
            return True
        if has_kernel:
            return precision in (on_gpu or ())
        # It is expanded into simpler ops, nearly all of which have fp16 kernels but not bf16 ones.
        return found.is_function and precision is Precision.FP16

    def lost_kernels(self, ops: Iterable[str], opset: int, raised: int) -> list[str]:
        """The ops that have a kernel at `opset` but not at `raised`, here or on the CPU."""
        tables = [kernels(name) for name in _TABLES if name in (self.name, "cpu")]
        return sorted(
            op for op in set(ops) if any(_loses(table, op, opset, raised) for table in tables)
        )

    def highest_safe_opset(self, ops: Iterable[str], opset: int, wanted: Iterable[int]) -> int:
        """The highest of `wanted` at which no op loses its kernel, or else `opset` itself."""
        ops = set(ops)
        safe = (new for new in wanted if new > opset and not self.lost_kernels(ops, opset, new))
        return max(safe, default=opset)


@functools.cache
def kernels(provider: str) -> Kernels:
    text = (CONFIGS / "targets" / f"{provider}.yaml").read_text(encoding="utf-8")
    return Kernels(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["kernels"])


@functools.cache
def _types(rows: str, version: int) -> frozenset[str] | None:
    found = None
    for row in filter(None, rows.split(",")):
        versions, *types = row.split()
        first, _, last = versions.partition("-")
        if int(first) <= version <= int(last or first):
            found = frozenset(types) | (found or frozenset())
    return found


def _loses(table: Kernels, op: str, opset: int, raised: int) -> bool:
    new = signature("", op, raised)
    if new is None or new.is_deprecated:  # another domain's, or replaced as the opset is raised
        return False
    before, after = table.types(op, opset), table.types(op, raised)
    return before is not None and (after is None or Precision.FP32 in before - after)
