"""Files that users have committed must open for ever. Add fixtures here, and never change one."""

import json
import shutil
from pathlib import Path

from tests.cli.project import precisions, report_of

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
