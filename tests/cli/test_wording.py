"""Messages count rightly, and say what to do next."""

import re

import pytest

from tests.cli.project import cli, enter_project, feeds, report_of, save_samples


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("fp16 --eval one", "on 1 evaluation sample,"),
        ("fp16 --calib one", "on 1 calibration sample,"),
        ("calibrate --calib one", "on 1 sample."),
    ],
)
def test_a_single_sample_is_singular(tmp_path, monkeypatch, line, phrase):
    enter_project(tmp_path, monkeypatch)
    save_samples("one", feeds(1))
    said = " ".join(cli(line).output.split())
    assert phrase in said
    assert not re.findall(r"(?<![\d.,])\b1 (?:\w+ )?(?:sample|node|layer|tensor|file)s\b", said)


@pytest.mark.parametrize(
    ("flags", "code", "is_told"),
    [("--min-sqnr 90", 1, True), ("--min-sqnr 90 --calib calib", 1, False), ("", 0, False)],
)
def test_a_miss_without_a_search_names_calib(tmp_path, monkeypatch, flags, code, is_told):
    enter_project(tmp_path, monkeypatch)
    warnings = report_of(f"fp16 --eval eval {flags}", code=code)["warnings"]
    assert any("With --calib, a search" in x for x in warnings) == is_told
