import sys

import pytest

from lpconvert.errors import ConfigError
from lpconvert.settings.user_code import load_function, split_spec


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_can_import_its_siblings_and_shadows_nothing(tmp_path):
    (tmp_path / "scoring_constants.py").write_text("FACTOR = 3")
    (tmp_path / "json.py").write_text(
        "import json\nfrom scoring_constants import FACTOR\n"
        "def score(x): return json.loads(x) * FACTOR"
    )
    assert load_function(f"{tmp_path / 'json.py'}:score")("2") == 6


def test_a_drive_letter_belongs_to_the_file():
    path, name = split_spec(r"C:\data\load.py:feeds")
    assert (str(path), name) == (r"C:\data\load.py", "feeds")


@pytest.mark.parametrize(
    ("source", "ending", "message"),
    [
        ("", "", "FILE.py:FUNC"),
        ("", "x:score", "cannot read"),
        ("def score(): pass", ":scor", "Did you mean 'score'"),
        ("score = 3", ":score", "not a function"),
        ("def score(:", ":score", "SyntaxError.*line 1"),
        ("import sys; sys.exit(1)", ":score", "SystemExit"),
    ],
)
def test_errors_name_the_cause(tmp_path, source, ending, message):
    (tmp_path / "metric.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        load_function(f"{tmp_path / 'metric.py'}{ending}")


def test_files_in_two_folders_each_get_their_own_siblings(tmp_path):
    for number in (1, 2):
        folder = tmp_path / str(number)
        (folder / "kit").mkdir(parents=True)
        (folder / "utils.py").write_text(f"NUMBER = {number}")
        (folder / "kit" / "late.py").write_text(f"NUMBER = {number}")
        (folder / "load.py").write_text(
            "import utils\ndef numbers():\n from kit import late\n return utils.NUMBER, late.NUMBER"
        )
    for number in (1, 2, 1):
        assert load_function(f"{tmp_path / str(number) / 'load.py'}:numbers")() == (number, number)
