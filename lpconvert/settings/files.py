"""Reading YAML and JSON as editors save them, within stated limits."""

import io
import json
import re
from pathlib import Path
from typing import IO, Any, ClassVar

import yaml

from lpconvert.errors import ConfigError, brief

MAX_YAML_BYTES = 1 << 20
MAX_JSON_BYTES = 1 << 30
MAX_DEPTH = 50
MAX_EXPANDED_VALUES = 1_000_000

_TAG = "tag:yaml.org,2002:"
# YAML 1.2's numbers. Under PyYAML's 1.1 rules, 1e-3 is text, 010 is eight and 1:30 is ninety.
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]*$|0x[0-9a-fA-F]+$")
_FLOAT = re.compile(
    r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$|[-+]?\.(inf|Inf|INF)$|\.(nan|NaN)$"
)
# Text copied from a web page has no-break spaces, which YAML would take for part of a name.
# Version 1 files may be indented with them, so they must keep opening.
_LINE_START = re.compile(r"^[ \xa0-]*(\w+:[ \xa0]*)?", re.MULTILINE)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping that a YAML file holds. An empty file holds an empty one."""
    text = _read_text(path, MAX_YAML_BYTES)
    text = _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), text)
    try:
        content = yaml.load(text, _CheckingLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: {_explain(error, text)}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        # PyYAML lets Python's own errors out when a value does not match its tag.
        raise ConfigError(f"{path} is not valid YAML: {brief(error)}") from error
    return _as_mapping({} if content is None else content, path)


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    text = _read_text(path, MAX_JSON_BYTES)
    try:
        content = json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {brief(error)}") from error
    return _as_mapping(content, path)


def as_text(file: IO[bytes], errors: str = "strict") -> IO[str]:
    """A file's text from its start: UTF-8, 16 or 32, with or without a byte-order mark."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object hook that refuses a repeated key, where Python would keep the last."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"duplicate key '{key}'. Keep one of them.")
        result[key] = value
    return result


def _read_text(path: Path, limit: int) -> str:
    data = io.BytesIO()  # the file may be a pipe, which has no size and cannot seek
    try:
        with path.open("rb") as file:
            while data.tell() <= limit and (block := file.read(1 << 20)):
                data.write(block)
    except FileNotFoundError as error:
        raise ConfigError(f"{path} does not exist.") from error
    except OSError as error:
        cause = "it is a folder" if path.is_dir() else error.strerror
        raise ConfigError(f"cannot read {path}: {cause}.") from error
    if data.tell() > limit:
        raise ConfigError(f"{path} is larger than the limit of {limit >> 20} MiB.")
    try:
        return as_text(data).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: not UTF-8 or UTF-16 text. Save the file as UTF-8."
        ) from error


def _as_mapping(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        found = "a list" if isinstance(content, list) else "a single value"
        raise ConfigError(f"{path} must hold keys and their values, but it holds {found}.")
    return content


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    mark, start = error.problem_mark, error.context_mark or error.problem_mark
    if isinstance(error, _RefusedNodeError) or mark is None or start is None:
        return f"{problem}."
    found, first = text[mark.index : mark.index + 1], text[start.index : start.index + 1]
    if found == "\t" and start.line == mark.line:
        return "YAML does not allow a tab here. Use spaces."
    if found == "`" and start.line == mark.line:
        return "a value cannot start with '`'. Remove any Markdown fence around the text."
    if first == '"' and "\\" in text[mark.index - 2 : mark.index]:  # after the \ of \m, or \U
        return f"{problem}. Put a path with backslashes in single quotes."
    if "*" in (found, first):
        return f"{problem}. Put quotes around a pattern that starts with '*'."
    return f"{problem}."


class _RefusedNodeError(yaml.MarkedYAMLError):
    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class _CheckingLoader(yaml.SafeLoader):
    """Checks each node as it is composed, before any alias is expanded."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._depth = 0
        self._expanded: dict[yaml.Node, tuple[int, int]] = {}  # values and levels below a node

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._check_depth(self._depth, mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not is_alias:
            self._measure(node)
        elif node not in self._expanded:
            raise _RefusedNodeError("an alias refers to the value that holds it", mark)
        self._check_depth(self._depth + self._expanded[node][1], mark)
        return node

    def _check_depth(self, depth: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _RefusedNodeError(
                f"values are nested deeper than the limit of {MAX_DEPTH} levels", mark
            )

    def _measure(self, node: yaml.Node) -> None:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            self._check_keys(node)
            children = [value for _, value in node.value]
        values = 1 + sum(self._expanded[child][0] for child in children)
        levels = 1 + max((self._expanded[child][1] for child in children), default=0)
        if values > MAX_EXPANDED_VALUES:
            problem = f"aliases expand to more than the limit of {MAX_EXPANDED_VALUES:,} values"
            raise _RefusedNodeError(problem, node.start_mark)
        self._expanded[node] = values, levels

    def _check_keys(self, node: yaml.MappingNode) -> None:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _RefusedNodeError("a key must be plain text", key.start_mark)
            if key.value in lines:
                problem = f"duplicate key '{key.value}', first set on line {lines[key.value]}"
                raise _RefusedNodeError(problem, key.start_mark)
            lines[key.value] = key.start_mark.line + 1
            if key.tag != f"{_TAG}merge":
                key.tag = f"{_TAG}str"  # `on` and `1` are names too

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        return int(node.value.replace("_", ""), 16 if node.value.startswith("0x") else 10)


_CheckingLoader.add_implicit_resolver(f"{_TAG}int", _INTEGER, list("-+0123456789"))
_CheckingLoader.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))
_CheckingLoader.add_constructor(f"{_TAG}int", _CheckingLoader.construct_yaml_int)
