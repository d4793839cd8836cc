"""What the verdict for CUDA emulates beyond the Casts, and what it says of that."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.cli.project import WIDTH, enter_project, feeds, precisions, report_of, save, save_samples
from tests.helpers import parse

_OPTION = "use_tf32=0"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


def save_offset_model(rng, offset):
    """The first layer cancels an offset, so its rounding is `offset` times that of the second."""
    first, second = rng.normal(size=(2, WIDTH, WIDTH)) / WIDTH**0.5
    text = (
        f"m (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{ a = MatMul(x, F) y = MatMul(a, S) }}"
    )
    save(parse(text, F=first - first.mean(axis=0), S=second), "model.onnx")
    save_samples("calib", [{"x": feed["x"] + np.float32(offset)} for feed in feeds()])


def sqnr(report):
    return report["outputs"][0]["sqnr_db"]


def about_tf32(report):
    return [warning for warning in report["warnings"] if _OPTION in warning]


def test_a_product_left_in_fp32_is_measured_in_tf32_for_cuda_alone(rng):
    save_offset_model(rng, 10)
    line = "fp16 --calib calib --exclude-nodes a"
    cuda, generic = report_of(line), report_of(f"{line} --target generic")
    assert "TF32 in fp32 products" in cuda["measured"]["detail"]
    assert "TF32" not in generic["measured"]["detail"]
    assert sqnr(cuda) < sqnr(generic) - 10
    assert cuda["passed"] and not about_tf32(cuda)


def test_a_model_with_every_product_lowered_says_nothing_of_tf32():
    assert "TF32" not in report_of("fp16 --calib calib")["measured"]["detail"]


def test_where_the_original_fails_in_tf32_the_result_is_judged_without_it_and_says_so(rng):
    save_offset_model(rng, 300)
    report = report_of("fp16 --calib calib")
    assert report["passed"] and precisions(report) == {"a": "fp32", "y": "fp16"}
    assert report["measured"]["detail"].endswith("TF32 was off.")
    of_search, of_verdict = report["warnings"]
    assert "without TF32" in of_search and about_tf32(report) == [of_verdict]
    own = re.search(r"the original itself scores ([\d.]+) dB", of_verdict)
    assert float(own[1]) < 25 and sqnr(report) > 55


def test_switching_tf32_off_excuses_no_other_failure(rng):
    save_offset_model(rng, 300)
    report = report_of("fp16 --calib calib --no-search -o out.onnx", code=1)
    assert not about_tf32(report) and not Path("out.onnx").exists()


def test_a_result_that_fails_in_tf32_where_the_original_has_room_fails(rng):
    save_offset_model(rng, 6)
    line = "bf16 --calib calib --exclude-nodes a --no-search"
    cuda, generic = sqnr(report_of(line)), sqnr(report_of(f"{line} --target generic"))
    report = report_of(line, "--min-sqnr", (cuda + generic) / 2, code=1)
    assert about_tf32(report) == [
        f"The result would hold the budget with the CUDA provider's option {_OPTION}."
    ]


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_margin_is_kept_for_a_recurrent_kernel_and_reported(rng, op, gates):
    interface = "(float[t, 2, 32] x) => (float[t, 1, 2, 32] y)"
    text = f"m {interface} {{ y = {op}<hidden_size = 32>(x, W, R) }}"
    inputs, recurrent = rng.normal(size=(2, 1, gates * 32, 32)) / 8
    save(parse(text, W=inputs, R=recurrent), "model.onnx")
    save_samples("steps", [{"x": x} for x in rng.normal(size=(4, 20, 2, 32)).astype(np.float32)])
    cuda, generic = (report_of(f"fp16 --calib steps --target {x}") for x in ("cuda", "generic"))
    assert "each step of a recurrent layer, doubled as a margin" in cuda["measured"]["detail"]
    assert "recurrent" not in generic["measured"]["detail"]
    assert 3 < sqnr(generic) - sqnr(cuda) < 15
    between = (sqnr(generic) + sqnr(cuda)) / 2
    report_of("fp16 --calib steps --no-search --min-sqnr", between, code=1)
