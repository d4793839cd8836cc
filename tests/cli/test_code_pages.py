"""Redirected output may be in an encoding that cannot spell a name."""

import pytest
from click.testing import CliRunner

from lpconvert.cli import main
from tests.cli.project import save_network, write


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("fp16 模型.onnx", 0),
        ("inspect 模型.onnx", 0),
        ("calibrate 模型.onnx --calib calib", 0),
        ("compare model.onnx 模型.onnx --eval eval", 0),
        ("run jobs.yaml", 0),
        ("inspect 模型.missing.onnx", 2),
    ],
)
def test_a_name_outside_the_code_page_is_spelt_out(line, code):
    save_network("模型.onnx")
    write("jobs.yaml", "models:\n  - path: 模型.onnx\n    precisions: [fp16]\n")
    result = CliRunner(charset="cp1252").invoke(main, line.split())
    assert result.exit_code == code, result.output
    assert r"\u6a21\u578b" in result.output
