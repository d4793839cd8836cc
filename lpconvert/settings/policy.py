"""The validated configuration: op lists, overrides and options."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx

from lpconvert.errors import ConfigError, suggestion
from lpconvert.settings.files import read_yaml
from lpconvert.settings.options import Settings, applies_to, flag_of, parse_options

CONFIG_VERSION = 1
# A wheel holds the presets inside the package; a checkout holds them beside it.
_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

RULES = (
    *("normalisation", "fine_arithmetic", "index_arithmetic", "constant_range"),
    *("observed_range", "island"),
)
_UNLISTED = ("warn", "error", "ignore")
_CONFIG_KEYS = ("version", "extends", "ops", "rest", "deny_from", "unlisted", "skip_rules")
_PRESET_OF_COMMAND = {"bf16": "bf16", "quantize": "int8", "calibrate": "int8"}
_PAIRS = {"include_ops": "exclude_ops", "include_nodes": "exclude_nodes", "calib": "loader"}
_RIVALS = _PAIRS | {second: first for first, second in _PAIRS.items()}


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
    settings: Settings = field(default_factory=Settings)
    lists: Mapping[str, OpList] = field(default_factory=dict)
    """By op name, as `graph.walk.op_name` spells it."""
    unlisted: str = "warn"
    skip_rules: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    """The user's config files that were read."""

    def override(self, node: str, op: str) -> Override | None:
        """A choice of nodes beats a choice of ops, and between equals exclusion wins."""
        settings = self.settings
        if any(_matches(node, glob) for glob in settings.exclude_nodes):
            return Override.EXCLUDE
        if any(_matches(node, glob) for glob in settings.include_nodes):
            return Override.INCLUDE
        if op in settings.exclude_ops:
            return Override.EXCLUDE
        return Override.INCLUDE if op in settings.include_ops else None

    def check_overrides(self, nodes: Iterable[str], ops: Iterable[str]) -> None:
        """Refuse an override that matches nothing, since it is almost always a typing error."""
        known = {"node": set(nodes), "op": set(ops)}
        for option in ("exclude_ops", "include_ops", "exclude_nodes", "include_nodes"):
            kind = option.partition("_")[2].removesuffix("s")
            for pattern in getattr(self.settings, option):
                globs = kind == "node" and any(_matches(name, pattern) for name in known[kind])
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


def resolve_policy(command: str, options: Mapping[str, Any]) -> Policy:
    """The caller's options beat the config file, which beats the preset that it extends."""
    given = parse_options(options)
    for name in given:
        if not applies_to(name, command):
            raise ConfigError(f"{flag_of(name)} does not apply to {command}.")
    preset = _PRESET_OF_COMMAND.get(command, "fp16")
    policy, from_files = _load(given.get("config", preset), preset, chain=())
    applicable = {name: value for name, value in from_files.items() if applies_to(name, command)}
    return replace(policy, settings=Settings(**overlay(applicable, given)))


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Options from two sources. One that is `above` also withdraws what would contradict it."""
    merged = dict(below)
    for name, value in above.items():
        rival = _RIVALS.get(name, "")
        if rival in merged and value is not None:
            if name not in ("calib", "loader"):
                merged[rival] = tuple(item for item in merged[rival] or () if item not in value)
            else:
                del merged[rival]
    return merged | dict(above)


def preset_names() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def check_version(content: Mapping[str, Any], file: Path, newest: int) -> None:
    """The check that every stored format shares. A file without a version is version 1."""
    version = content.get("version", 1)
    version = int(version) if isinstance(version, str) and version.isdecimal() else version
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise ConfigError(f"{file}: 'version' must be a whole number, not {version!r}.")
    if version > newest:
        raise ConfigError(
            f"{file}: 'version' is {version}, and this lpconvert reads up to {newest}. Upgrade it."
        )


@functools.cache
def standard_ops() -> frozenset[str]:
    schemas = onnx.defs.get_all_schemas_with_history()
    return frozenset(f"{s.domain}.{s.name}" if s.domain else s.name for s in schemas)


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def _load(
    source: str | Path, default_parent: str, chain: tuple[Path, ...]
) -> tuple[Policy, dict[str, Any]]:
    file = source if isinstance(source, Path) else _preset_file(source, chain)
    if file.resolve() in [earlier.resolve() for earlier in chain]:
        raise ConfigError(f"{chain[-1]}: 'extends' leads back to {file}.")
    content = read_yaml(file)
    check_version(content, file, CONFIG_VERSION)
    if misplaced := [name for name in OpList if name in content]:
        raise ConfigError(f"{file}: '{misplaced[0]}' belongs under 'ops'.")
    options = parse_options(content, file, _CONFIG_KEYS)
    if "config" in options:
        raise ConfigError(f"{file}: 'config' does not belong in a config file. Use 'extends'.")
    is_users = isinstance(source, Path)
    extends = content.get("extends") or (default_parent if is_users else None)
    parent, inherited = Policy(), dict[str, Any]()
    if extends is not None:
        if not isinstance(extends, str):
            raise ConfigError(f"{file}: 'extends' must name a preset or a file, not {extends!r}.")
        origin = parse_options({"config": extends}, file)["config"]
        parent, inherited = _load(origin, default_parent, (*chain, file))
    unlisted = content.get("unlisted") or parent.unlisted
    skip_rules = _names(content.get("skip_rules", parent.skip_rules), file, "skip_rules")
    policy = Policy(
        lists=_moved_lists(parent.lists, content, file),
        unlisted=_one_of(unlisted, _UNLISTED, file, "unlisted"),
        skip_rules=tuple(_one_of(rule, RULES, file, "skip_rules") for rule in skip_rules),
        files=(*parent.files, file) if is_users else (),
    )
    return policy, overlay(inherited, options)


def _preset_file(name: str, chain: tuple[Path, ...]) -> Path:
    if name not in preset_names():
        where = f"{chain[-1]}: 'extends'" if chain else "--config"
        raise ConfigError(
            f"{where} '{name}' is neither a file nor a preset ({', '.join(preset_names())})."
            + suggestion(name, preset_names())
        )
    return CONFIGS / f"{name}.yaml"


def _moved_lists(
    inherited: Mapping[str, OpList], content: Mapping[str, Any], file: Path
) -> dict[str, OpList]:
    lists = dict(inherited)
    if content.get("rest") is not None:
        lists = dict.fromkeys(lists, OpList(_one_of(content["rest"], OpList, file, "rest")))
    if content.get("deny_from") is not None:
        _one_of(content["deny_from"], ["onnxconverter-common"], file, "deny_from")
        from onnxconverter_common.float16 import DEFAULT_OP_BLOCK_LIST

        lists |= {op: OpList.DENY for op in lists if op.split(".")[-1] in DEFAULT_OP_BLOCK_LIST}
    section = content.get("ops") or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"{file}: 'ops' must map {', '.join(OpList)} to lists of ops.")
    moved: dict[str, OpList] = {}
    for key, ops in section.items():
        op_list = OpList(_one_of(key, OpList, file, "ops"))
        for op in _names(ops, file, f"ops.{key}"):
            op = _checked_op(op, file, f"ops.{key}")
            if moved.setdefault(op, op_list) != op_list:
                raise ConfigError(f"{file}: {op} is in both 'ops.{moved[op]}' and 'ops.{key}'.")
    return lists | moved


def _checked_op(op: str, file: Path, key: str) -> str:
    domain, _, op_type = op.rpartition(".")
    op = op_type if domain == "ai.onnx" else op
    is_custom = domain and not domain.startswith("ai.onnx")
    if not is_custom and op not in standard_ops():
        hint = suggestion(op, standard_ops()) or " Write a custom op as domain.Op."
        raise ConfigError(f"{file}: '{key}' names an unknown op, '{op}'.{hint}")
    return op


def _names(value: Any, file: Path, key: str) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{file}: '{key}' must be a list of names, not {value!r}.")
    return [name.strip() for name in names]


def _one_of(value: Any, choices: Iterable[str], file: Path, key: str) -> str:
    names = [str(choice) for choice in choices]
    if value not in names:
        hint = suggestion(str(value), names)
        raise ConfigError(f"{file}: '{key}' takes {', '.join(names)}, not {value!r}.{hint}")
    return str(value)
