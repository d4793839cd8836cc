"""The JSON report, written and read back."""

import dataclasses
import functools
import json
import math
import numbers
import types
import typing
from collections.abc import Mapping
from typing import Any

from lpconvert.errors import ConfigError, brief
from lpconvert.results import SCHEMA_VERSION, Report

# One line for each entry of these, so that a long report stays small and grep finds whole rows.
_ONE_ENTRY_PER_LINE = {"checks", "continuations", "fusions", "nodes", "ops", "outputs"}


def to_json(report: Report) -> str:
    members = [f'  "{key}": {_layout(key, value)}' for key, value in to_plain(report).items()]
    return "{\n" + ",\n".join(members) + "\n}\n"


def from_json(text: str) -> Report:
    try:
        content = json.loads(text)
        version = content["schema_version"]
        if version > SCHEMA_VERSION:
            raise ConfigError(
                f"the report has schema version {version}, and this lpconvert reads up to "
                f"{SCHEMA_VERSION}. Upgrade lpconvert."
            )
        return _decode(Report, content)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else brief(error)
        raise ConfigError(
            f"not an lpconvert report: {cause}. Run the command again to write a new one."
        ) from error


def _layout(key: str, value: Any) -> str:
    if key not in _ONE_ENTRY_PER_LINE or not value:
        return json.dumps(value, indent=2).replace("\n", "\n  ")
    if isinstance(value, dict):
        brackets, lines = "{}", [f"{json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()]
    else:
        brackets, lines = "[]", [json.dumps(entry) for entry in value]
    return f"{brackets[0]}\n    " + ",\n    ".join(lines) + f"\n  {brackets[1]}"


def to_plain(value: Any) -> Any:
    """Plain JSON values. A number that is not finite becomes None."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if dataclasses.is_dataclass(value):
        return {key: to_plain(item) for key, item in vars(value).items()}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        return to_plain(value.tolist())
    return to_plain(float(value)) if isinstance(value, numbers.Real) else str(value)


_field_types = functools.cache(typing.get_type_hints)


def _decode(kind: Any, value: Any) -> Any:
    """Keys that this version does not know are skipped: new ones need no new schema version."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else _decode(arguments[0], value)
    if kind is float and value is None:
        return math.nan
    is_record = dataclasses.is_dataclass(kind)
    expected: Any = dict if is_record else (int, float) if kind is float else origin or kind
    if not isinstance(value, expected):
        raise TypeError(f"{json.dumps(value)[:40]} stands where a {kind.__name__} belongs")
    if is_record:
        fields = _field_types(kind)
        return kind(**{key: _decode(fields[key], x) for key, x in value.items() if key in fields})
    if origin is list:
        return [_decode(arguments[0], item) for item in value]
    if origin is dict:
        return {key: _decode(arguments[1], item) for key, item in value.items()}
    return value
