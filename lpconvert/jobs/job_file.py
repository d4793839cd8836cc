"""Reading a job file: which models, in which precisions, with which options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lpconvert.errors import ConfigError, suggestion
from lpconvert.settings.config import check_version, overlay
from lpconvert.settings.files import read_yaml
from lpconvert.settings.option_types import FILE
from lpconvert.settings.options import OPTIONS, applies_to, option_name, parse_options

JOB_FILE_VERSION = 1
COMMAND_OF = {
    "fp16": "fp16",
    "bf16": "bf16",
    "int8": "quantize",
    "fp8": "quantize",
    "int4": "quantize",
    "fused": "fuse",
}

_TOP_KEYS = ("version", "defaults", "models")
_JOB_KEYS = ("output_dir", "depends_on")
_PRECISION_OF = {command: precision for precision, command in reversed(COMMAND_OF.items())}


@dataclass(frozen=True)
class Entry:
    """One item of `models`, merged with the defaults."""

    pattern: str
    options: Mapping[str, Mapping[str, Any]]
    """By precision: parsed options, and the keys that only a job file has."""


@dataclass(frozen=True)
class _Block:
    """The defaults, or one item of `models`, as it was written."""

    precisions: list[str] | None = None
    common: Mapping[str, Any] = field(default_factory=dict)
    by_precision: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def over(self, below: Mapping[str, Any], precision: str) -> dict[str, Any]:
        return overlay(overlay(below, self.common), self.by_precision.get(precision, {}))


def read_job_file(file: Path) -> list[Entry]:
    content = read_yaml(file)
    check_version(content, file, JOB_FILE_VERSION)
    for key in content:
        if key not in _TOP_KEYS:
            belongs_below = option_name(key) in (*OPTIONS, *_JOB_KEYS, *COMMAND_OF, "precisions")
            hint = " Put it under 'defaults'." if belongs_below else suggestion(key, _TOP_KEYS)
            raise ConfigError(f"{file}: unknown key '{key}'.{hint}")
    models = content.get("models")
    if isinstance(models, str):
        models = [models]
    if not isinstance(models, list) or not models:
        raise ConfigError(f"{file}: 'models' must list at least one, as in `- path: model.onnx`.")
    defaults = _block(content.get("defaults"), file, "defaults")
    return [_entry(item, defaults, file, f"model {n}") for n, item in enumerate(models, start=1)]


def _entry(item: Any, defaults: _Block, file: Path, where: str) -> Entry:
    item = {"path": item} if isinstance(item, str) else item
    own = _block(item, file, where, "path")
    pattern = (item or {}).get("path")
    if not isinstance(pattern, str) or not pattern or "\0" in pattern:
        raise ConfigError(f"{file}: {where} needs a 'path': one file, or a glob.")
    precisions = own.precisions or defaults.precisions or ["fp16"]
    for precision in own.by_precision:
        if precision not in precisions:
            raise ConfigError(
                f"{file}: {where} has options for {precision}. Add it to 'precisions'."
            )
    merged = {x: own.over(defaults.over({}, x), x) for x in precisions}
    return Entry(pattern, {x: _applicable(merged[x], COMMAND_OF[x]) for x in precisions})


def _applicable(options: Mapping[str, Any], command: str) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if value is not None and (name in _JOB_KEYS or applies_to(name, command))
    }


def _block(written: Any, file: Path, where: str, *own_keys: str) -> _Block:
    keys = _mapping(written, file, where)
    by_precision = {}
    for precision, command in COMMAND_OF.items():
        if precision in keys:
            section = f"{where}, {precision}"
            options = _options(_mapping(keys[precision], file, section), file, section)
            for name in options:
                if name in OPTIONS and not applies_to(name, command):
                    raise ConfigError(f"{file}: {section}: '{name}' does not apply to {precision}.")
            by_precision[precision] = options
    common = _options(keys, file, where, "precisions", *COMMAND_OF, *own_keys)
    return _Block(_precisions(keys.get("precisions"), file, where), common, by_precision)


def _mapping(written: Any, file: Path, where: str) -> Mapping[str, Any]:
    if not isinstance(written, Mapping | None):
        raise ConfigError(f"{file}: {where} must hold keys and their values, not {written!r}.")
    return written or {}


def _options(keys: Mapping[str, Any], file: Path, where: str, *others: str) -> dict[str, Any]:
    """A key set to null is kept, as None, so that it can withdraw a default."""
    if "format" in keys:
        raise ConfigError(f"{file}: {where}: in place of 'format', write `precisions: [int4]`.")
    for key, value in keys.items():
        if key in OPTIONS and isinstance(value, Mapping) and value.keys() & COMMAND_OF.keys():
            precision = next(name for name in value if name in COMMAND_OF)
            raise ConfigError(
                f"{file}: {where}: to set '{key}' for one precision, write "
                f"`{precision}: {{{key}: {value[precision]}}}`."
            )
    parsed = parse_options(keys, file, (*_JOB_KEYS, *others), where)
    if keys.get("output_dir") is not None:
        parsed["output_dir"] = _path(keys["output_dir"], file, where, "output_dir")
    if (needs := keys.get("depends_on")) is not None:
        listed = needs if isinstance(needs, list) else [needs]
        parsed["depends_on"] = tuple(_path(x, file, where, "depends_on") for x in listed)
    nulls = {option_name(k): None for k, value in keys.items() if value is None and k not in others}
    return nulls | parsed


def _path(value: Any, file: Path, where: str, key: str) -> Path:
    try:
        return FILE.parse(value, file.parent)
    except ValueError as expected:
        raise ConfigError(f"{file}: {where}: '{key}' must be {expected}, not {value!r}.") from None


def _precisions(written: Any, file: Path, where: str) -> list[str] | None:
    if written is None:
        return None
    listed = written.split(",") if isinstance(written, str) else written
    names = [str(x).strip().lower() for x in listed] if isinstance(listed, list) else []
    wrong = next((name for name in names if name not in COMMAND_OF), None if names else "")
    if wrong is not None:
        raise ConfigError(
            f"{file}: {where}: 'precisions' takes {', '.join(COMMAND_OF)}, not {written!r}."
            + suggestion(_PRECISION_OF.get(wrong, wrong), COMMAND_OF)
        )
    return list(dict.fromkeys(names))
