import os
import sys
from pathlib import Path

import pytest

from lpconvert.errors import ConfigError
from lpconvert.settings.files import MAX_YAML_BYTES, read_json, read_yaml

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_of_saving_reads_the_same(saved, encoding, newline):
    expected = {"atol": 0.001, "nodes": ["/tête/*"]}
    as_yaml = 'atol: 1e-3\nnodes:\n  - "/tête/*"\n'.replace("\n", newline)
    as_json = '{"atol": 1e-3,\n "nodes": ["/tête/*"]}\n'.replace("\n", newline)
    assert read_yaml(saved(as_yaml.encode(encoding))) == expected
    assert read_json(saved(as_json.encode(encoding))) == expected


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("1E3", 1000.0),
        ("-.5", -0.5),
        ("010", 10),
        ("0x10", 16),
        ("1_000", 1000),
        ("'1e-3'", "1e-3"),
        ("1:30", "1:30"),
        ("2024-01-31", "2024-01-31"),
        ("yes", True),
        ("~", None),
    ],
)
def test_scalars(saved, text, value):
    found = read_yaml(saved(f"key: {text}"))["key"]
    assert found == value and type(found) is type(value)


def test_empty_files_keys_and_merges(saved):
    assert read_yaml(saved("")) == read_yaml(saved("# nothing\n")) == {}
    assert read_yaml(saved("1: a\non: b")) == {"1": "a", "on": "b"}
    assert read_yaml(saved("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}"))["b"] == {"x": 1, "y": 3}


def test_no_break_spaces_in_the_layout_are_spaces(saved):
    assert read_yaml(saved("a:\n\xa0\xa0b:\xa0'c\xa0d'")) == {"a": {"b": "c\xa0d"}}


def _doubling(template):
    lines = [template.format(this=n, last=n - 1) for n in range(1, 40)]
    return "\n".join(["k0: &k0 {a: 1}", *lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nops:\n  deny: [A]\n  deny: [B]", "line 4: duplicate key 'deny', .* line 3"),
        ("ops:\n\tdeny: []", "line 2: .*tab"),
        ("nodes: [*head]", "Put quotes around"),
        ('path: "C:\\models\\x.onnx"', "single quotes"),
        ('path: "C:\\Users\\x.onnx"', "single quotes"),
        ("nodes:\n  - */head/*", "line 2: .*Put quotes around"),
        ('path: "C:\\*.onnx"', "single quotes"),
        ("```yaml\na: 1\n```", "Markdown fence"),
        ("- a\n- b", "holds a list"),
        ("a: 1\n---\nb: 2", "line 2"),
        ("a: &a [*a]", "refers to the value that holds it"),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
        ("a: !!int x", "not valid YAML"),
        ("a: 1\n# café".encode("cp1252"), "line 2: .*Save the file as UTF-8"),
        ("a: " + "[" * 5000, "limit of 50 levels"),
        (_doubling("k{this}: &k{this} [*k{last}, *k{last}]"), "limit of 1,000,000 values"),
        (_doubling("k{this}: &k{this} {{<<: [*k{last}, *k{last}]}}"), "limit of"),
        (_doubling("k{this}: &k{this} [[*k{last}]]"), "limit of 50 levels"),
        ("#" * (MAX_YAML_BYTES + 1), "limit of 1 MiB"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_yaml_names_the_file_and_the_cause(saved, content, message):
    with pytest.raises(ConfigError, match=f"settings.yaml.*{message}"):
        read_yaml(saved(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"a": 1, "a": 2}', "duplicate key 'a'"), ('{\n"a": }', "line 2"), ("[" * 10**5, "valid")],
    ids=["duplicate", "syntax", "depth"],
)
def test_bad_json_names_the_file_and_the_cause(saved, content, message):
    with pytest.raises(ConfigError, match=f"settings.yaml.*{message}"):
        read_json(saved(content))


@pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")
def test_a_pipe_is_read_like_a_file():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write("atol: 1".encode("utf-16"))
        assert read_yaml(Path(f"/dev/fd/{reader}")) == {"atol": 1}


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(ConfigError, match="does not exist"):
        read_yaml(tmp_path / "missing.yaml")
    with pytest.raises(ConfigError, match="is a folder"):
        read_json(tmp_path)
