"""What the user wants for each node: the op lists, and the overrides that beat them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase

import onnx_ir as ir

from lpconvert.errors import ConfigError, suggestion
from lpconvert.graph.walk import name_of, op_name
from lpconvert.settings.options import Overrides, flag_of


class OpList(StrEnum):
    ALLOW = "allow"
    FOLLOW = "follow"
    CLEAR = "clear"
    DENY = "deny"


class Override(StrEnum):
    INCLUDE = "include"
    EXCLUDE = "exclude"


@dataclass(frozen=True)
class Policy:
    lists: Mapping[str, OpList] = field(default_factory=dict)
    """By op name, as `graph.walk.op_name` spells it."""
    unlisted: str = "warn"
    skip_rules: tuple[str, ...] = ()
    overrides: Overrides = field(default_factory=Overrides)
    named_ops: frozenset[str] = frozenset()
    """Those that the user's own files put in a list."""
    remainder: "Policy | None" = None
    """For what int8 leaves to fp16: the same files, over fp16's preset in place of int8's."""

    def override(self, node: str, op: str) -> Override | None:
        """A choice of nodes beats a choice of ops, and between equals exclusion wins."""
        given = self.overrides
        if any(matches_glob(node, glob) for glob in given.exclude_nodes):
            return Override.EXCLUDE
        if any(matches_glob(node, glob) for glob in given.include_nodes):
            return Override.INCLUDE
        if op in given.exclude_ops:
            return Override.EXCLUDE
        return Override.INCLUDE if op in given.include_ops else None

    def uses(self, rule: str) -> bool:
        return rule not in self.skip_rules

    def excludes(self, node: ir.Node) -> bool:
        return self.override(name_of(node), op_name(node)) is Override.EXCLUDE

    def keeps_as_it_is(self, node: ir.Node) -> bool:
        """Whether the user excluded it, or denied its op by name and did not include it."""
        op = op_name(node)
        if (override := self.override(name_of(node), op)) is not None:
            return override is Override.EXCLUDE
        return op in self.named_ops and self.lists[op] is OpList.DENY

    def check_overrides(self, nodes: Iterable[str], ops: Iterable[str]) -> None:
        """Refuse an override that matches nothing, since it is almost always a typing error."""
        known = {"node": set(nodes), "op": set(ops)}
        for option in ("exclude_ops", "include_ops", "exclude_nodes", "include_nodes"):
            kind = option.partition("_")[2].removesuffix("s")
            for pattern in getattr(self.overrides, option):
                globs = kind == "node" and any(matches_glob(x, pattern) for x in known[kind])
                if not globs and pattern not in known[kind]:
                    hint = suggestion(pattern, known[kind])
                    raise ConfigError(
                        f"{flag_of(option)} '{pattern}' matches no {kind} in the model.{hint}"
                    )

    def check_unlisted(self, ops: Iterable[str]) -> list[str]:
        """Apply `unlisted` to the model's float ops, and return the warnings."""
        names = ", ".join(sorted(set(ops) - set(self.lists)))
        if names and self.unlisted == "error":
            raise ConfigError(f"no op list holds {names}. Add each to a list under 'ops'.")
        warns = names and self.unlisted == "warn"
        return [f"No op list holds {names}; such ops stay in fp32."] if warns else []


def matches_glob(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)
