"""The Python API, and the lists that must keep up with the option table."""

import re
from pathlib import Path

import click
import pytest

import lpconvert
from lpconvert.cli import main
from lpconvert.report import to_plain
from tests.cli.project import ROOT, feeds, report_of


def test_the_manual_names_every_command_flag_and_public_name():
    page = (ROOT / "docs/commands.md").read_text()
    options = [x for c in main.commands.values() for x in c.params if isinstance(x, click.Option)]
    spellings = (flag for option in options for flag in (*option.opts, *option.secondary_opts))
    flags = {flag for flag in spellings if flag.startswith("--")}
    assert set(re.findall(r"--[a-z][a-z0-9-]*", page)) == flags | {"--help", "--version"}
    assert [name for name in main.commands if f"lpconvert {name}" not in page] == []
    assert [name for name in lpconvert.__all__ if name not in page] == []


@pytest.mark.parametrize(
    ("function", "command"),
    [("to_fp16", "fp16"), ("to_bf16", "bf16"), ("to_int8", "quantize"), ("fuse_model", "fuse")],
)
def test_a_function_writes_what_its_command_writes_and_prints_nothing(function, command, capfd):
    report = getattr(lpconvert, function)(Path("model.onnx"), calib=iter(feeds()), eval="eval")
    assert capfd.readouterr() == ("", "")
    assert isinstance(report, lpconvert.Report)
    expected = report_of(f"{command} --calib calib --eval eval")
    assert [to_plain(report)[key] for key in ("model", "outputs")] == [
        expected[key] for key in ("model", "outputs")
    ]


def test_the_other_commands_have_functions_too():
    assert lpconvert.calibrate_model(loader=feeds) == report_of("calibrate --calib calib")
    assert lpconvert.inspect_model().ops["MatMul"]["fp32"] == 2
    same = lpconvert.compare_models("model.onnx", "model.onnx", loader=feeds)
    assert (same.passed, same.changed, same.outputs[0].sqnr_db) == (True, False, 150)


def test_a_missed_budget_is_a_result():
    report = lpconvert.to_fp16(eval=feeds(), metric=lambda *_: 0.25, min_metric=0.5)
    assert (report.passed, report.written, report.measured.metric) == (False, False, 0.25)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_snr": 3}, "Did you mean 'min_sqnr'"),
        ({"method": "mse"}, "does not apply to fp16"),
        ({"fuse": "no"}, "true or false"),
        ({"model": "gone.onnx"}, "gone.onnx"),
    ],
)
def test_everything_else_raises(options, cause):
    with pytest.raises(lpconvert.LpconvertError, match=cause):
        lpconvert.to_fp16(**options)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(lpconvert, "to_fp4")
