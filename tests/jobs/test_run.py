"""`lpconvert run`: outcomes, summaries and GitHub's annotations."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import lpconvert
from lpconvert.jobs import github, summary
from lpconvert.results import JobResult, RunReport, Status
from tests.cli.project import cli, messages, precisions, report_of, save_network, snapshot, write
from tests.jobs.files import job_file, statuses
from tests.judge import judge


@pytest.fixture
def mixed():
    """A corrupt file, a model that misses its budget, and a good one."""
    write("corrupt.onnx", "not a model")
    save_network("strict.onnx")
    strict = {"path": "strict.onnx", "min_sqnr": 140}
    job_file("corrupt.onnx", strict, "model.onnx", eval="eval", output_dir="build")


def test_a_run_goes_on_past_failures_and_the_next_one_skips_the_success(mixed):
    result = cli("run", code=2)
    assert "1 converted, 1 missed the budget, 1 stopped with an error" in result.stdout
    error, miss = messages(result).splitlines()
    assert error.startswith("Error: corrupt.onnx (fp16): ")
    assert miss.startswith("Failed: strict.onnx (fp16): SQNR of last is")
    assert [path.name for path in Path("build").glob("*.onnx")] == ["model.fp16.onnx"]
    written = Path("build/model.fp16.onnx").stat()
    assert statuses(code=2) == ["error", "failed", "skipped"]
    assert Path("build/model.fp16.onnx").stat().st_ino == written.st_ino


def test_the_summary_comes_in_three_formats(mixed):
    printed = report_of("run --report all.json --report all.md --report all.xml", code=2)
    assert json.loads(Path("all.json").read_text()) == printed
    assert (printed["schema_version"], printed["exit_code"]) == (1, 2)
    _, missed, good = printed["jobs"]
    assert json.loads(Path(missed["report"]).read_text())["passed"] is False
    expected = judge("model.onnx", good["output"], "eval")["sqnr_db"]
    assert good["sqnr_db"] == pytest.approx(expected, abs=1)
    assert "| converted | model.onnx | fp16 | 0.50 |" in Path("all.md").read_text()
    cases = ElementTree.parse("all.xml").iter("testcase")
    assert [case[0].tag for case in cases] == ["error", "failure", "system-out"]


def test_the_summary_has_the_speed_of_what_was_timed_also_once_it_is_skipped():
    job_file("model.onnx", precisions=["fp16", "int8"], calib="calib")
    printed = cli("run --report all.md").stdout
    speedup = json.loads(Path("model.int8.report.json").read_text())["measured"]["speedup"]
    for text in (printed, Path("all.md").read_text()):
        assert "Speed" in text and f" {speedup:.2f}x " in text
    jobs = [(job["status"], job["speedup"]) for job in report_of("run")["jobs"]]
    assert jobs == [("skipped", None), ("skipped", speedup)]


def test_the_exit_code_is_the_worst():
    job_file({"path": "model.onnx", "precisions": ["fp16", "bf16", "int8", "fused"]}, calib="calib")
    assert statuses() == ["converted"] * 4
    job_file({"path": "model.onnx", "precisions": ["bf16", "fp16"]}, eval="eval", min_sqnr=58)
    assert statuses(code=1) == ["failed", "converted"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("gone.onnx", "gone.onnx"),
        ("exports/*.onnx", "no model matches"),
        ("calib", "is a folder"),
        ({"path": "model.onnx", "precisions": "bf16", "config": "gone.yaml"}, "gone.yaml"),
        ({"path": "model.onnx", "precisions": "bf16", "depends_on": "gone"}, "'depends_on'"),
        ({"path": "model.onnx", "precisions": "int8"}, "needs samples"),
    ],
)
def test_one_jobs_problem_does_not_stop_the_others(entry, cause):
    job_file(entry, "model.onnx")
    bad, good = lpconvert.run_jobs().jobs
    assert (bad.status, good.status) == ("error", "converted")
    assert cause in bad.problems[0]


def test_a_dry_run_writes_nothing(mixed):
    before = snapshot()
    assert statuses("--dry-run --report all.md", code=2) == ["error", "failed", "converted"]
    assert snapshot() == before


def test_plans_are_saved_to_a_folder_and_replayed_from_it():
    job_file({"path": "model.onnx", "exclude_nodes": "first"}, precisions=["fp16", "fused"])
    cli("run --save-plan plans")
    assert list(snapshot("plans")) == ["plans/model.fp16.plan.json"]
    job_file("model.onnx")
    save_network("model.onnx", seed=3)
    cli("run --plan plans")
    report = json.loads(Path("model.fp16.report.json").read_text())
    assert precisions(report) == {"first": "fp32", "last": "fp16"}


def test_github_gets_annotations_and_a_summary_page(mixed, monkeypatch, project):
    page = write("page.md", "Earlier output\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(page))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.parent))
    lines = [line for line in cli("run", code=2).stdout.splitlines() if line.startswith("::")]
    assert [line.partition(",")[0] for line in lines] == [
        f"::error file={project.name}/{name}.onnx" for name in ("corrupt", "strict")
    ]
    assert page.read_text().startswith("Earlier output\n\n### lpconvert: 1 converted")
    assert report_of("run", code=2)["exit_code"] == 2, "stdout stays JSON"


def test_an_unwritable_summary_page_does_not_fail_the_run(monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "calib")
    job_file("model.onnx")
    assert "cannot write the job summary" in cli("run").stderr


def test_names_stay_text_in_every_format(monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    name, message = "a|b,c:<i>%0A\n.onnx", "100% bad\n::warning::\x1b[2J"
    job = JobResult(model=name, precision="fp16", status=Status.ERROR, problems=[message])
    run, escaped = RunReport(jobs=[job]), "a|b%2Cc%3A<i>%250A%0A.onnx"
    assert github.annotations(run) == [
        f"::error file={escaped},title=lpconvert%3A {escaped} (fp16)"
        "::100%25 bad%0A::warning::\\x1b[2J"
    ]
    assert r"a\|b,c:\<i\>" in summary.to_markdown(run)
    case = ElementTree.fromstring(summary.to_junit(run)).find(".//testcase")
    assert case.get("classname") == name.replace("\n", "\\n")
