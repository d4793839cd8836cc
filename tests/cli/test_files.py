"""Which files each command reads and writes."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

from tests.cli.project import cli, refusal, report_of, save, save_network, snapshot, write
from tests.helpers import parse
from tests.judge import judge, op_counts


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("fp16", {"model.fp16.onnx", "model.fp16.report.json"}),
        ("bf16", {"model.bf16.onnx", "model.bf16.report.json"}),
        ("quantize --calib calib", {"model.int8.onnx", "model.int8.report.json"}),
        ("fuse", {"model.fused.onnx", "model.fused.report.json"}),
        ("calibrate --calib calib", {"model.scales.json"}),
        ("inspect", set()),
        ("compare model.onnx model.onnx --eval eval", set()),
        ("fp16 -o out/half.onnx", {"out/half.onnx", "out/half.report.json"}),
        ("fp16 -o out/", {"out/model.fp16.onnx", "out/model.fp16.report.json"}),
        ("fp16 -o eval", {"eval/model.fp16.onnx", "eval/model.fp16.report.json"}),
        ("calibrate --calib calib -o out/", {"out/model.scales.json"}),
        ("fp16 --dry-run -o out/ --report r.md --save-plan plan.json", set()),
        ("calibrate --calib calib --dry-run", set()),
    ],
)
def test_a_command_writes_its_files_and_changes_no_other(command, written):
    before = snapshot()
    cli(command)
    after = snapshot()
    assert after.keys() - before.keys() == written
    assert {name: after[name] for name in before} == before


@pytest.mark.parametrize(("command", "kind"), [("fp16",) * 2, ("bf16",) * 2, ("quantize", "int8")])
def test_the_report_agrees_with_the_judge_and_the_written_graph(command, kind):
    report = report_of(f"{command} --calib calib --eval eval")
    output = Path(f"model.{kind}.onnx")
    scores = judge("model.onnx", output, "eval")
    assert report == json.loads(Path(f"model.{kind}.report.json").read_text())
    assert (report["schema_version"], report["passed"], report["changed"]) == (1, True, True)
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(scores["sqnr_db"], abs=1)
    assert {op: sum(x.values()) for op, x in report["ops"].items()} == op_counts(onnx.load(output))
    assert report["model"]["size_bytes"] == output.stat().st_size
    assert all(node["reason"] and node["detail"] for node in report["nodes"])


def test_a_dry_run_reports_the_bytes_that_a_real_run_writes():
    dry, real = report_of("fp16 --dry-run"), report_of("fp16")
    assert (dry["written"], real["written"]) == (False, True)
    assert dry["model"] == real["model"]


def test_the_only_model_that_is_not_an_output_is_the_default():
    Path("model.onnx").rename("net.onnx")
    cli("fp16")
    assert report_of("bf16")["original"]["path"] == "net.onnx"
    save_network("other.onnx")
    assert "net.onnx, other.onnx" in refusal("fp16")
    save_network("model.onnx")
    assert report_of("bf16")["original"]["path"] == "model.onnx"


def test_a_missed_budget_leaves_the_previous_output_and_its_report():
    cli("fp16 --eval eval")
    before = snapshot()
    result = cli("fp16 --eval eval --min-sqnr 140 --save-plan plan.json", code=1)
    after = snapshot()
    assert json.loads(after.pop("model.fp16.failed.report.json"))["passed"] is False
    assert after == before
    assert "the budget is 140 dB" in result.stderr
    cli("fp16 --eval eval")
    assert snapshot() == before


def test_keep_failed_writes_the_model_under_another_name():
    report = report_of("fp16 --eval eval --min-sqnr 140 --keep-failed --external-data", code=1)
    assert not Path("model.fp16.onnx").exists()
    assert report["model"] == report_of("inspect model.fp16.failed.onnx")["model"]


def test_external_data_is_named_by_its_hash_and_replaces_the_previous_file():
    def data_files():
        return [path.name for path in Path().glob("model.fp16.onnx.*")]

    cli("fp16 --external-data")
    (first,) = data_files()
    assert re.fullmatch(r"model\.fp16\.onnx\.[0-9a-f]{16}\.data", first)
    save_network("model.onnx", seed=5, save_as_external_data=True, location="weights")
    cli("fp16")
    (second,) = data_files()
    assert second != first
    assert judge("model.onnx", "model.fp16.onnx", "eval")["sqnr_db"] > 55


def test_reports_are_written_by_extension():
    cli("fp16 --eval eval", *(f"--report=r.{x}" for x in ("json", "MD", "html", "csv", "xml")))
    assert json.loads(Path("r.json").read_text())["passed"] is True
    assert Path("r.MD").read_text().startswith("### Passed")
    assert "<html" in Path("r.html").read_text()
    assert "first,MatMul,fp16" in Path("r.csv").read_text()
    assert ElementTree.parse("r.xml").getroot().get("failures") == "0"
    assert ".json, .md, .html" in refusal("fp16 --report r.txt")


@pytest.mark.parametrize(
    "flags",
    [
        "-o model.onnx",
        "-o calib/../model.onnx",
        "--save-plan model.onnx",
        "--config mine.yaml --save-plan mine.yaml",
        "--calib calib/0.npz -o calib/0.npz",
        "--eval eval -o eval/0.npz",
        "--plan plan.json --report plan.json",
        "--eval eval --metric metric.py:score --save-plan metric.py",
    ],
)
def test_no_input_is_ever_overwritten(flags):
    write("mine.yaml", "seed: 1")
    write("metric.py", "def score(*_): return 1.0")
    cli("fp16 --save-plan plan.json")
    assert "it is an input" in refusal(f"fp16 {flags}")


def test_two_results_cannot_share_a_file():
    assert "both be written" in refusal("fp16 --save-plan x.json --report x.json")


def test_a_model_with_nothing_to_lower_is_still_written():
    save(parse("g (int64[3] x) => (int64[3] y) { y = Neg(x) }"), "model.onnx")
    report = report_of("fp16")
    assert (report["changed"], report["passed"]) == (False, None)
    assert "No node was eligible" in report["warnings"][0]
    assert op_counts(onnx.load("model.fp16.onnx")) == {"Neg": 1}


@pytest.mark.parametrize("command", ["fp16", "quantize --calib calib", "fuse", "inspect"])
@pytest.mark.parametrize("content", [None, b"", b"not a model", "half"])
def test_a_bad_model_gets_one_line_that_names_it(command, content):
    if content is not None:
        whole = Path("model.onnx").read_bytes()
        Path("bad.onnx").write_bytes(whole[: len(whole) // 2] if content == "half" else content)
    (line,) = refusal(f"{command} bad.onnx").splitlines()
    assert line.startswith("Error: ")
    assert "bad.onnx" in line
