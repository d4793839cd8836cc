"""Limits, and what happens when they are missed or cannot be measured."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.project import cli, precisions, refusal, report_of, save, save_samples, write
from tests.helpers import parse

METRIC = """
import numpy as np

def closeness(reference, converted, feeds):
    assert len(feeds) > 0
    return -max(np.abs(a["last"] - b["last"]).max() for a, b in zip(reference, converted))
"""


def limits(report):
    return {check["limit_name"]: check["limit"] for check in report["checks"]}


@pytest.mark.parametrize(("command", "decibels"), [("fp16", 40), ("bf16", 25), ("quantize", 25)])
def test_the_default_budget_depends_on_the_precision(command, decibels):
    assert limits(report_of(f"{command} --calib calib")) == {"min_sqnr": decibels}


@pytest.mark.parametrize(
    ("flag", "met", "missed", "name"),
    [
        ("--min-sqnr", 30, 80, "min_sqnr"),
        ("--min-cosine", 0.999, 0.99999999, "min_cosine"),
        ("--atol", 0.5, 1e-6, "tolerance"),
        ("--atol 1e-9 --rtol", 1e6, 1e-4, "tolerance"),
        ("--metric metric.py:closeness --min-metric", -0.5, -1e-6, "min_metric"),
        ("--max-size", 0.55, 0.4, "max_size"),
    ],
)
def test_each_limit_passes_and_fails(flag, met, missed, name):
    write("metric.py", METRIC)
    report = report_of(f"bf16 --eval eval {flag} {missed}", code=1)
    assert [check["limit_name"] for check in report["checks"] if not check["passed"]] == [name]
    assert not Path("model.bf16.onnx").exists()
    assert name in limits(report_of(f"bf16 --eval eval {flag} {met}"))


def test_min_top1_fails_when_rounding_changes_the_class():
    scores = "g (float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }"
    save(parse(scores, w=np.eye(2)), "scores.onnx")
    save_samples("close", [{"x": np.float32([[1, 1.0001], [1, 2]])}])
    line = "fp16 scores.onnx --eval close --include-ops MatMul --min-top1"
    assert report_of(f"{line} 0.9", code=1)["outputs"][0]["top1_agreement"] == 0.5
    cli(f"{line} 0.5")


def test_a_mask_leaves_padding_out():
    graph = """g (float[n, t, 2] x, int64[n, t] keep) => (float[n, t, 2] y) { y = MatMul(x, w) }"""
    save(parse(graph, w=np.eye(2)), "padded.onnx")
    save_samples("padded", [{"x": np.float32([[[1, 2], [1 / 3, 1 / 7]]]), "keep": [[1, 0]]}])
    line = "fp16 padded.onnx --eval padded --include-ops MatMul"
    assert report_of(line)["outputs"][0]["sqnr_db"] < 100
    assert report_of(f"{line} --mask keep")["outputs"][0]["sqnr_db"] == 150
    assert "keep" in refusal(f"{line} --mask kep")


def test_a_budget_that_only_the_untouched_model_meets_is_missed():
    assert report_of("fp16 --calib calib --min-sqnr 140", code=1)["passed"] is False
    assert not Path("model.fp16.onnx").exists()


def test_the_search_keeps_nodes_in_float_unless_it_is_switched_off():
    line = "bf16 --calib calib"
    unaided = report_of(line)["outputs"][0]["sqnr_db"]
    line += f" --min-sqnr {unaided + 0.5}"
    assert report_of(f"{line} --no-search", code=1)["search"] is None
    assert sorted(precisions(report_of(line)).values()) == ["bf16", "fp32"]


def test_evaluation_samples_never_drive_a_decision():
    line = "quantize --calib calib --ignore-speed"
    assert report_of(line)["model"] == report_of(f"{line} --eval eval")["model"]


def test_probes_are_labelled_and_gate_nothing():
    report = report_of("fp16")
    assert (report["measured"]["data"], report["passed"]) == ("synthetic", None)
    assert report_of("fp16 --seed 0")["outputs"] == report["outputs"]
    assert report_of("fp16 --seed 1")["outputs"] != report["outputs"]


def test_no_verify_never_runs_the_model(monkeypatch):
    monkeypatch.delattr("lpconvert.runtime.Session.run")
    report = report_of("fp16 --no-verify --eval eval")
    assert (report["measured"]["data"], report["passed"], report["outputs"]) == ("none", None, [])
    assert report["written"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fp16 --min-sqnr 30", "needs samples"),
        ("fp16 --atol 1 --eval eval --no-verify", "--no-verify"),
        ("fp16 --eval eval --min-metric 1", "needs --metric"),
        ("fp16 --eval eval --metric nowhere.py:f", "nowhere.py"),
        ("fp16 --eval eval --min-sqnr nan", "must be a number"),
        ("fp16 --eval eval --min-cosine 2", "from -1 to 1"),
        ("quantize", "--calib"),
        ("calibrate", "--calib"),
        ("compare model.onnx model.onnx", "--eval"),
        ("compare model.onnx gone.onnx --eval eval", "gone.onnx"),
        ("compare gone.onnx model.onnx --eval eval", "gone.onnx"),
    ],
)
def test_what_cannot_be_measured_is_an_error(line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize(
    ("command", "output", "decibels"),
    [("fp16", "fp16", 40), ("bf16", "bf16", 25), ("quantize", "int8", 25)],
)
def test_compare_repeats_a_conversions_figures(command, output, decibels):
    converted = report_of(f"{command} --calib calib --eval eval")
    line = f"compare model.onnx model.{output}.onnx --eval eval"
    compared = report_of(line)
    assert compared["outputs"] == converted["outputs"]
    assert limits(compared) == {"min_sqnr": decibels}
    cli(f"{line} --min-sqnr 120", code=1)
    cli(f"{line} --max-size 0.1", code=1)


def test_compare_finds_the_overflow_that_the_cpu_provider_hides():
    exact = "g (float[2] x) => (float[2] y) { square = Mul(x, x) y = Sqrt(square) }"
    naive = """g (float[2] x) => (float[2] y) {
        low = Cast<to = 10>(x) square = Mul(low, low) root = Sqrt(square) y = Cast<to = 1>(root)
    }"""
    save(parse(exact), "exact.onnx")
    save(parse(naive), "naive.onnx")
    save_samples("large", [{"x": np.float32([300, 1])}])
    report = report_of("compare exact.onnx naive.onnx --eval large", code=1)
    assert report["first_overflow"] == "square"
    assert report["outputs"][0]["new_non_finite"] == 1


@pytest.mark.parametrize("fault", ["types", "bytes", "outputs"])
def test_compare_fails_an_invalid_converted_model(fault):
    model = onnx.load("model.onnx")
    if fault == "types":
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    elif fault == "outputs":
        model.graph.output[0].name = "active"
    Path("bad.onnx").write_bytes(model.SerializeToString()[: 999 if fault == "bytes" else None])
    report = report_of("compare model.onnx bad.onnx --eval eval", code=1)
    assert [check["limit_name"] for check in report["checks"]] == ["valid"]
