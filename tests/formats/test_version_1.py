"""Files that users have committed must open for ever. Add fixtures here, and never change one."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

import lpconvert
from tests.cli.project import precisions, report_of
from tests.passes.fusion.exports.feeds import EXPORTS, MASKS, make_feed

HERE = Path(__file__).parent


def test_a_version_1_config():
    report = report_of("fp16 --eval eval --config", HERE / "version_1.config.yaml")
    assert precisions(report) == {"first": "fp32", "last": "fp16"}
    config = report["config"]
    assert (config["min_sqnr"], config["fuse"], config["skip_rules"]) == (50, False, ["island"])
    assert "Relu" in config["ops"]["deny"]


def test_a_version_1_job_file():
    shutil.copy(HERE / "version_1.jobs.yaml", "lpconvert.yaml")
    jobs = report_of("run")["jobs"]
    budgets = {
        Path(job["output"]).name: json.loads(Path(job["report"]).read_text())["checks"][0]["limit"]
        for job in jobs
    }
    assert budgets == {
        "model.fp16.onnx": 40,
        "model.bf16.onnx": 30,
        "model.int8.onnx": 20,
        "model.fused.onnx": 30,
    }
    assert Path("build/model.int8.md").is_file()


def test_a_version_1_plan():
    report = report_of("fp16 --eval eval --plan", HERE / "version_1.plan.json")
    assert precisions(report) == {"first": "fp32", "last": "fp16"}
    assert report["warnings"] == []


@pytest.mark.parametrize(
    ("convert", "option", "file", "precision", "products"),
    [
        (lpconvert.to_fp16, "plan", "fp16.plan", "fp16", 16),
        (lpconvert.to_int8, "plan", "int8.plan", "int8", 16),
        (lpconvert.to_int8, "scales", "scales", "int8", 12),
    ],
)
def test_files_from_before_transformers_were_fused(convert, option, file, precision, products):
    options = {option: HERE / f"version_1.bert.{file}.json", "ignore_speed": True}
    if precision == "fp16":
        del options["ignore_speed"]
    feeds = [make_feed("dynamo_bert", 2, 9, mask=mask, seed=len(mask)) for mask in MASKS]
    report = convert(EXPORTS["dynamo_bert"], calib=feeds, dry_run=True, **options)
    assert report.passed and not [x for x in report.warnings if "plan" in x]
    lowered = {node.name for node in report.nodes if node.precision == precision}
    model = onnx.load(EXPORTS["dynamo_bert"])
    assert sum(x.op_type == "MatMul" and x.name in lowered for x in model.graph.node) == products
