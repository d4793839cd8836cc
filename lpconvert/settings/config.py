"""Resolve presets, config files and the caller's options into one configuration."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import onnx

from lpconvert.errors import ConfigError, suggestion
from lpconvert.settings.files import read_yaml
from lpconvert.settings.options import (
    CONFIGS,
    Overrides,
    Settings,
    applies_to,
    flag_of,
    parse_options,
)
from lpconvert.settings.policy import OpList, Policy

CONFIG_VERSION = 1
RULES = (
    *("normalisation", "fine_arithmetic", "index_arithmetic", "constant_range"),
    *("observed_range", "island"),
)
_UNLISTED = ("warn", "error", "ignore")
_CONFIG_KEYS = ("version", "extends", "ops", "rest", "deny_from", "unlisted", "skip_rules")
_PRESET_OF_COMMAND = {"bf16": "bf16", "quantize": "int8", "calibrate": "int8"}
_PAIRS = {"include_ops": "exclude_ops", "include_nodes": "exclude_nodes", "calib": "loader"}
_RIVALS = _PAIRS | {second: first for first, second in _PAIRS.items()}


@dataclass(frozen=True)
class Config:
    settings: Settings = field(default_factory=Settings)
    policy: Policy = field(default_factory=Policy)
    files: tuple[Path, ...] = ()
    """The user's config files that were read."""


def resolve_config(command: str, options: Mapping[str, Any]) -> Config:
    """The caller's options beat the config file, which beats the preset that it extends."""
    given = parse_options(options)
    for name in given:
        if not applies_to(name, command):
            raise ConfigError(f"{flag_of(name)} does not apply to {command}.")
    preset = _PRESET_OF_COMMAND.get(command, "fp16")
    source = given.get("config", preset)
    loaded, from_files = _load(source, preset, chain=())
    applicable = {name: value for name, value in from_files.items() if applies_to(name, command)}
    settings = Settings(**overlay(applicable, given))
    policy = replace(loaded.policy, overrides=settings.only(Overrides))
    if preset == "int8":
        in_fp16, _ = _load(source, preset, chain=(), in_place_of={"int8": "fp16"})
        policy = replace(policy, remainder=in_fp16.policy)
    return Config(settings, policy, loaded.files)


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
    names = {f"{s.domain}.{s.name}" if s.domain else s.name for s in schemas}
    return frozenset({*names, "SimplifiedLayerNormalization"})  # ONNX Runtime gives it no domain


def _load(
    source: str | Path,
    default_parent: str,
    chain: tuple[Path, ...],
    in_place_of: Mapping[str, str] = MappingProxyType({}),
) -> tuple[Config, dict[str, Any]]:
    file = (
        source if isinstance(source, Path) else _preset_file(in_place_of.get(source, source), chain)
    )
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
    parent, inherited = Config(), dict[str, Any]()
    if extends is not None:
        if not isinstance(extends, str):
            raise ConfigError(f"{file}: 'extends' must name a preset or a file, not {extends!r}.")
        origin = parse_options({"config": extends}, file)["config"]
        parent, inherited = _load(origin, default_parent, (*chain, file), in_place_of)
    unlisted = content.get("unlisted") or parent.policy.unlisted
    skip_rules = _names(content.get("skip_rules", parent.policy.skip_rules), file, "skip_rules")
    # The presets name every standard op, also those that the installed onnx is too old to know.
    named = _named_lists(
        content, file, standard_ops().union(parent.policy.lists) if is_users else None
    )
    policy = Policy(
        lists=_inherited_lists(parent.policy.lists, content, file) | named,
        unlisted=_one_of(unlisted, _UNLISTED, file, "unlisted"),
        skip_rules=tuple(_one_of(rule, RULES, file, "skip_rules") for rule in skip_rules),
        named_ops=parent.policy.named_ops.union(named if is_users else ()),
    )
    files = (*parent.files, file) if is_users else ()
    return Config(policy=policy, files=files), overlay(inherited, options)


def _preset_file(name: str, chain: tuple[Path, ...]) -> Path:
    if name not in preset_names():
        where = f"{chain[-1]}: 'extends'" if chain else "--config"
        raise ConfigError(
            f"{where} '{name}' is neither a file nor a preset ({', '.join(preset_names())})."
            + suggestion(name, preset_names())
        )
    return CONFIGS / f"{name}.yaml"


def _inherited_lists(
    inherited: Mapping[str, OpList], content: Mapping[str, Any], file: Path
) -> dict[str, OpList]:
    lists = dict(inherited)
    if content.get("rest") is not None:
        lists = dict.fromkeys(lists, OpList(_one_of(content["rest"], OpList, file, "rest")))
    if content.get("deny_from") is not None:
        _one_of(content["deny_from"], ["onnxconverter-common"], file, "deny_from")
        from onnxconverter_common.float16 import DEFAULT_OP_BLOCK_LIST

        lists |= {op: OpList.DENY for op in lists if op.split(".")[-1] in DEFAULT_OP_BLOCK_LIST}
    return lists


def _named_lists(
    content: Mapping[str, Any], file: Path, known: frozenset[str] | None
) -> dict[str, OpList]:
    section = content.get("ops") or {}
    if not isinstance(section, Mapping):
        raise ConfigError(f"{file}: 'ops' must map {', '.join(OpList)} to lists of ops.")
    moved: dict[str, OpList] = {}
    for key, ops in section.items():
        op_list = OpList(_one_of(key, OpList, file, "ops"))
        for op in _names(ops, file, f"ops.{key}"):
            op = op if known is None else _checked_op(op, known, file, f"ops.{key}")
            if moved.setdefault(op, op_list) != op_list:
                raise ConfigError(f"{file}: {op} is in both 'ops.{moved[op]}' and 'ops.{key}'.")
    return moved


def _checked_op(op: str, known: frozenset[str], file: Path, key: str) -> str:
    domain, _, op_type = op.rpartition(".")
    op = op_type if domain == "ai.onnx" else op
    is_custom = domain and not domain.startswith("ai.onnx")
    if not is_custom and op not in known:
        hint = suggestion(op, known) or " Write a custom op as domain.Op."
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
