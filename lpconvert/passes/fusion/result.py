"""What a fusion did, or why it was refused."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fusion:
    """One rewrite, applied or refused."""

    kind: str  # "linear" or "cell"
    node: str  # the recurrent node that results, or would result
    absorbed: tuple[str, ...]
    applied: bool
    reason: str  # "fused", or a stable code for the refusal
    detail: str
    key: str  # the same on every clone of the model


@dataclass(frozen=True)
class Refusal:
    reason: str
    detail: str

    def of(self, kind: str, node: str, absorbed: tuple[str, ...], key: str) -> Fusion:
        return Fusion(kind, node, absorbed, False, self.reason, self.detail, key)
