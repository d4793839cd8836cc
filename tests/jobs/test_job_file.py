"""From a job file to jobs, without converting anything."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.errors import ConfigError
from lpconvert.jobs.expand import Flags, plan_jobs
from lpconvert.jobs.job_file import read_job_file
from lpconvert.settings.options import OPTIONS
from tests.cli.project import refusal, write
from tests.jobs.files import job_file
from tests.settings.test_config import VALUES


def planned(file):
    return plan_jobs(read_job_file(file), file, Flags())


def outputs(file):
    return [job.destination.model.as_posix() for job in planned(file)]


def test_a_bare_path_means_fp16_beside_the_model():
    assert outputs(write("lpconvert.yaml", "models: [model.onnx]")) == ["model.fp16.onnx"]


def test_paths_are_relative_to_the_file():
    entry = {"path": "a.onnx", "calib": "data/{name}", "metric": "m.py:f", "config": "c.yaml"}
    write("ci/c.yaml", "eval: more")
    (job,) = planned(job_file(entry, at="ci/jobs.yaml", output_dir="../build"))
    settings = job.config.settings
    assert [job.model, settings.calib, settings.eval, settings.metric, job.destination.model] == [
        Path("ci/a.onnx"),
        Path("ci/data/a"),
        Path("ci/more"),
        f"{Path('ci/m.py')}:f",
        Path("ci/../build/a.fp16.onnx"),
    ]


def test_a_key_goes_only_to_the_precisions_that_take_it():
    entry = {"path": "model.onnx", "precisions": ["bf16", "int8", "fused"], "method": "mse"}
    jobs = planned(job_file(entry, no_keep_io_types=True, save_plan="{name}.{precision}.json"))
    found = [(x.method, x.keep_io_types, x.save_plan) for x in (j.config.settings for j in jobs)]
    assert found == [
        ("auto", False, Path("model.bf16.json")),
        ("mse", True, Path("model.int8.json")),
        ("auto", True, None),
    ]


def test_the_nearest_value_wins_and_null_withdraws_a_default():
    file = job_file(
        "a.onnx",
        {"path": "b.onnx", "min_sqnr": 3},
        {"path": "c.onnx", "min_sqnr": None, "int8": {"min_sqnr": 4}},
        precisions=["fp16", "int8"],
        min_sqnr=1,
        int8={"min_sqnr": 2},
    )
    assert [job.config.settings.min_sqnr for job in planned(file)] == [1, 2, 3, 3, None, 4]


def test_a_glob_skips_outputs_and_keeps_subfolders_apart():
    for name in ("a/m.onnx", "a/m.int8.onnx", "a/m.fp16.failed.onnx", "a/m.data", "b/m.ONNX"):
        write(f"exports/{name}", "")
    write("exports/.hidden/m.onnx", "")
    file = job_file("exports/**/*", output_dir="build")
    assert outputs(file) == ["build/a/m.fp16.onnx", "build/b/m.fp16.onnx"]


def test_a_glob_skips_an_output_that_the_user_named():
    write("model-half.onnx", "")
    assert outputs(job_file({"path": "*.onnx", "output": "{name}-half.onnx"})) == [
        "model-half.onnx"
    ]


def test_brackets_in_an_existing_name_or_the_files_folder_are_no_glob():
    write("[v1]/net[2].onnx", "")
    for pattern in ("net[2].onnx", "*.onnx"):
        assert outputs(job_file(pattern, at="[v1]/jobs.yaml")) == ["[v1]/net[2].fp16.onnx"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'models' must list at least one"),
        ("version: 2\nmodels: [a.onnx]", "Upgrade"),
        ("model: [a.onnx]", "Did you mean 'models'?"),
        ("calib: data\nmodels: [a.onnx]", "Put it under 'defaults'"),
        ("defaults: [fp16]\nmodels: [a.onnx]", "defaults must hold keys"),
        ("models: [{calib: data}]", "model 1 needs a 'path'"),
        ("models: [a.onnx, {path: b.onnx, precision: fp16}]", "model 2: unknown key 'precision'"),
        ("models: [{path: a.onnx, precisions: [quantize]}]", "Did you mean 'int8'?"),
        ("models: [{path: a.onnx, precisions: []}]", "'precisions' takes"),
        ("models: [{path: a.onnx, output_dir: [b]}]", "'output_dir' must be a path"),
        ("models: [{path: a.onnx, min_sqnr: {fp16: 9}}]", "write `fp16: {min_sqnr: 9}`"),
        ("models: [{path: a.onnx, fp16: {method: mse}}]", "'method' does not apply to fp16"),
        ("models: [{path: a.onnx, int8: {seed: 1}}]", "Add it to 'precisions'"),
        ("models:\n- path: *.onnx", "Put quotes around"),
        ("defaults: {output_dir: b}\nmodels: [x/a.onnx, y/a.onnx]", "would both write"),
        ("models: ['*.onnx', model.onnx]", "would both write"),
        ("models: [{path: a.onnx, precisions: [fp16, bf16], report: r.md}]", "would both write"),
        ("models: [{path: a.onnx, output: model.onnx}, model.onnx]", "which is an input"),
        ("models: [{path: a.onnx, save_plan: lpconvert.yaml}]", "which is an input"),
    ],
)
def test_a_mistake_stops_the_run_before_any_work(text, cause):
    write("lpconvert.yaml", text)
    message = refusal("run")
    assert "lpconvert.yaml" in message
    assert cause in message


def test_a_missing_file_and_a_wrong_summary_are_errors():
    assert "lpconvert.yaml does not exist" in refusal("run")
    job_file("model.onnx")
    assert ".json, .md, .xml" in refusal("run --report all.html")
    assert "would both write" in refusal("run --report model.fp16.report.json")


@given(value=VALUES, place=st.sampled_from(["defaults", "entry"]))
def test_any_value_gives_jobs_or_a_message(value, place):
    for key in ("path", "precisions", "output_dir", "depends_on", "fp16", *list(OPTIONS)[::7]):
        entry = {"path": "model.onnx"} | ({key: value} if place == "entry" else {})
        content = {"defaults": {key: value} if place == "defaults" else {}, "models": [entry]}
        try:
            assert planned(write("lpconvert.yaml", yaml.safe_dump(content)))
        except ConfigError as error:
            assert "lpconvert.yaml" in str(error)
