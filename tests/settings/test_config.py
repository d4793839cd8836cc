"""Config files: how they combine, and how mistakes in them are reported."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.errors import ConfigError
from lpconvert.settings.config import preset_names, resolve_config
from lpconvert.settings.options import OPTIONS, parse_options
from lpconvert.settings.policy import OpList, Override


@pytest.fixture
def load(tmp_path):
    def load(text, command="fp16", **flags):
        (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
        return resolve_config(command, {"config": tmp_path / "mine.yaml", **flags})

    return load


def test_the_presets_load():
    assert preset_names() == ["aggressive", "bf16", "fp16", "int8", "onnxconverter-common"]
    for name in preset_names():
        assert resolve_config("fp16", {"config": name}).policy.lists["MatMul"] is OpList.ALLOW


def test_a_file_moves_ops_between_lists_and_keeps_the_rest(load):
    config = load("extends: fp16\nops: {deny: [MatMul, ai.onnx.Conv], follow: [com.example.Op]}")
    moved = {"MatMul": "deny", "Conv": "deny", "com.example.Op": "follow"}
    assert config.policy.lists == {**resolve_config("fp16", {}).policy.lists, **moved}


@pytest.mark.parametrize("command", ["fp16", "bf16", "quantize"])
def test_an_empty_file_extends_the_commands_own_preset(load, command):
    assert load("", command).policy.lists == resolve_config(command, {}).policy.lists


def test_flags_beat_the_file_which_beats_what_it_extends(load, tmp_path):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/base.yaml").write_text("seed: 1\nmin_sqnr: 1\natol: 1\ncalib: data")
    settings = load("extends: team/base.yaml\nseed: 2\nmin_sqnr: 2", seed=3).settings
    assert (settings.seed, settings.min_sqnr, settings.atol) == (3, 2, 1)
    assert settings.calib == tmp_path / "team/data"


def test_a_flag_withdraws_what_contradicts_it_in_the_file(load):
    text = "exclude_ops: [Conv, MatMul]\ncalib: data"
    config = load(text, include_ops="MatMul", loader="feeds.py:f")
    assert config.policy.override("n", "MatMul") is Override.INCLUDE
    assert config.policy.override("n", "Conv") is Override.EXCLUDE
    assert config.settings.calib is None


def test_numbers_may_be_quoted(load):
    assert load("version: '1'\nmin_sqnr: '3e1'").settings.min_sqnr == 30


def test_one_file_serves_several_commands(load):
    text = "method: mse\nno_keep_io_types: true"
    assert load(text, "fp16").settings.keep_io_types is False
    assert load(text, "quantize").settings.keep_io_types is True
    assert load(text, "quantize").settings.method == "mse"


def test_unlisted_ops_warn_stop_or_pass(load):
    assert (
        "com.example.Op"
        in load("unlisted: warn").policy.check_unlisted(["com.example.Op", "Relu"])[0]
    )
    assert load("unlisted: ignore").policy.check_unlisted(["com.example.Op"]) == []
    with pytest.raises(ConfigError, match=r"com\.example\.Op"):
        load("unlisted: error").policy.check_unlisted(["com.example.Op"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("min-sqnr: 3", "unknown key 'min-sqnr'. Did you mean 'min_sqnr'?"),
        ("deny: [MatMul]", "'deny' belongs under 'ops'"),
        ("extend: fp16", "Did you mean 'extends'?"),
        ("extends: fp61", "Did you mean 'fp16'?"),
        ("extends: mine.yaml", "'extends' leads back"),
        ("extends: [fp16]", "'extends' must name"),
        ("config: fp16", "Use 'extends'"),
        (
            "ops: {deny: [Sofmax]}",
            "'ops.deny' names an unknown op, 'Sofmax'. Did you mean 'Softmax'",
        ),
        ("ops: {deny: [matmul]}", "Did you mean 'MatMul'?"),
        ("ops: {deny: [Relu], allow: [Relu]}", "Relu is in both 'ops.deny' and 'ops.allow'"),
        ("ops: {block: [Relu]}", "'ops' takes allow, follow, clear, deny"),
        ("ops: {deny: [1]}", "'ops.deny' must be a list of names"),
        ("ops: [Relu]", "'ops' must map"),
        ("unlisted: eror", "Did you mean 'error'?"),
        ("skip_rules: [islands]", "Did you mean 'island'?"),
        ("version: 2", "Upgrade"),
        ("version: one", "'version' must be a whole number"),
        ("min_sqnr: 30 dB", "'min_sqnr' must be a number"),
        ("fuse: true\nno_fuse: true", "not both"),
        ("calib: [a, b]", "'calib' must be a path"),
        ("exclude_ops: {Relu: true}", "'exclude_ops' must be"),
        ("seed: 1\nseed: 2", "duplicate key 'seed'"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(load, text, cause):
    with pytest.raises(ConfigError, match=r"mine\.yaml") as raised:
        load(text)
    assert cause in str(raised.value)


WORDS = st.sampled_from(["fp16", "Relu", "deny", "a=b", "f.py:g", "r.json", "3x4", "~no", "\0"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@given(value=VALUES)
def test_any_value_is_refused_or_parses_to_something_that_parses_to_itself(value):
    for name in OPTIONS:
        try:
            parsed = parse_options({name: value}, Path("/team/mine.yaml"))
        except ConfigError:
            continue
        assert parse_options(parsed) == parsed


@given(key=st.sampled_from(["extends", "ops", "rest", "deny_from", "skip_rules"]), value=VALUES)
def test_any_structure_loads_or_is_refused(tmp_path_factory, key, value):
    file = tmp_path_factory.mktemp("config") / "mine.yaml"
    file.write_text(yaml.safe_dump({key: value}))
    try:
        assert "MatMul" in resolve_config("fp16", {"config": file}).policy.lists
    except ConfigError as error:
        assert str(file.parent) in str(error)
