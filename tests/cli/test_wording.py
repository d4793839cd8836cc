"""One of a thing is never named in the plural."""

import re

import pytest

from tests.cli.project import cli, enter_project, feeds, save_samples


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
