"""For each node, a precision and the reason for it."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType


class Precision(StrEnum):
    """From the most exact to the least. Some are only ever found in other tools' models."""

    FP32 = "fp32"
    INT16 = "int16"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    FP8 = "fp8"
    INT4 = "int4"
    FP4 = "fp4"
    INT2 = "int2"
    OTHER = "other"

    @property
    def is_quantized(self) -> bool:
        """Whether its numbers mean something only with a scale."""
        return self not in (Precision.FP32, Precision.FP16, Precision.BF16, Precision.OTHER)


# Reports count nodes in these always, and in the others where a model has them.
ALWAYS_COUNTED = (Precision.FP32, Precision.FP16, Precision.BF16, Precision.INT8, Precision.OTHER)


def widest(precisions: Iterable[Precision]) -> Precision:
    return min(precisions, key=list(Precision).index)


def narrowest(precisions: Iterable[str | None]) -> Precision:
    """The least exact of these, or fp32. `other` and None are passed over."""
    present = set(precisions) - {Precision.OTHER}
    return next((x for x in reversed(Precision) if x in present), Precision.FP32)


class Reason(StrEnum):
    """Reports and plan files store these codes, so one is never renamed or removed."""

    # Why a node was lowered.
    ALLOW = "allow"
    FOLLOW = "follow"
    CLEAR = "clear"
    INCLUDED = "included"
    DYNAMIC = "dynamic"
    # The lists and overrides.
    DENY = "deny"
    UNLISTED = "unlisted"
    EXCLUDED = "excluded"
    AFTER_FP32 = "after_fp32"
    NOT_FED = "not_fed"
    SAVES_CASTS = "saves_casts"
    ISLAND = "island"
    # What ONNX and the target can run.
    SCHEMA = "schema"
    TARGET = "target"
    SEQUENCE = "sequence"
    UNKNOWN_TYPE = "unknown_type"
    SLOWER = "slower"
    NO_INTEGER_FORM = "no_integer_form"
    # Numerical safety.
    NORMALISATION = "normalisation"
    ACCUMULATION = "accumulation"
    INDEX_ARITHMETIC = "index_arithmetic"
    OUTPUT_LENGTH = "output_length"
    MASK = "mask"
    CONSTANT_RANGE = "constant_range"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    UNLIKE_RANGES = "unlike_ranges"
    NOT_MEASURED = "not_measured"
    NEVER_VARIED = "never_varied"
    BUDGET = "budget"
    # Nodes about which there was nothing to decide.
    WEIGHTS_ONLY = "weights_only"
    PREQUANTIZED = "prequantized"
    NOT_FLOAT = "not_float"
    ADAPTER = "adapter"
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Decision:
    precision: Precision
    """The precision of the node's arithmetic."""
    reason: Reason
    detail: str
    """One sentence for the report."""
    storage: Precision | None = None
    """How the node's large weights are stored, where that is narrower than its arithmetic."""
    block_size: int | None = None
    """How many of its weights share a scale, where they are stored in blocks."""

    @property
    def is_lowered(self) -> bool:
        return self.precision not in (Precision.FP32, Precision.OTHER)

    @property
    def changes_model(self) -> bool:
        return self.is_lowered or self.storage is not None

    @property
    def form(self) -> tuple[Precision, Precision | None, int | None]:
        """All that lowering reads."""
        return self.precision, self.storage, self.block_size

    def stores(self, precision: Precision) -> bool:
        return precision in (self.precision, self.storage)


@dataclass(frozen=True)
class Plan:
    decisions: Mapping[str, Decision]
    """By node name."""
    is_dynamic: bool = False
    """Whether it is one of `--dynamic`, with no weight in blocks."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "decisions", MappingProxyType(dict(self.decisions)))

    def __reduce__(self) -> tuple[type, tuple[dict[str, Decision], bool]]:
        return Plan, (dict(self.decisions), self.is_dynamic)

    def __getitem__(self, node: str) -> Decision:
        return self.decisions[node]

    @property
    def changes_model(self) -> bool:
        return any(decision.changes_model for decision in self.decisions.values())

    @property
    def is_blockwise(self) -> bool:
        """Whether block-wise quantizing made it, though every layer may have come to one scale."""
        decisions = () if self.is_dynamic else self.decisions.values()
        return any(x.block_size or x.reason is Reason.DYNAMIC for x in decisions)


@dataclass(frozen=True)
class Level:
    """One way to treat a group of nodes."""

    decisions: Mapping[str, Decision]
    cost: float
    """What it gives up against the lowest level: a share of run time plus a share of file size."""
    added_bytes: float = 0.0
    """To the file, against the lowest level. 0 where the precision does not say."""
    weight_noise: float = 0.0
    input_noise: float = 0.0
    """Noise over signal at the layer's own result, from rounding each, where that is known."""


@dataclass(frozen=True)
class Border:
    """A value that has to be converted unless the nodes on it are all lowered, or none is."""

    sides: frozenset[str]
    """The names of fallback groups. Any other name stands for a node that is never lowered."""
    cost: float


@dataclass(frozen=True)
class FallbackGroup:
    """The search's choices for one group of nodes, from the planner's own up to plain fp32."""

    name: str
    levels: tuple[Level, ...]
    borders: tuple[Border, ...] = ()
    """With any, `name` is that of a node in every level."""
    role: Hashable = None
    """Groups that do the same job at different depths of the model share one."""
