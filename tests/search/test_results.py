"""What the search leaves of real models, and what the report says of it."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.cli.project import (
    WIDTH,
    enter_project,
    feeds,
    precisions,
    report_of,
    save,
    save_samples,
)
from tests.helpers import parse

OFFSET = 300.0


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


def dense(rng, outputs=WIDTH):
    return rng.normal(size=(WIDTH, outputs)) / WIDTH**0.5


def centred(rng):
    """It cancels an offset in its input, but only for as long as it is not rounded."""
    weight = dense(rng)
    return weight - weight.mean(axis=0)


def save_model(body, offset=OFFSET, outputs=f"float[n, {WIDTH}] y", **weights):
    save(parse(f"m (float[n, {WIDTH}] x) => ({outputs}) {{ {body} }}", **weights), "model.onnx")
    offsets = np.float32([[1], [-1]] * 4) * offset  # of both signs, so that no bias stands in
    save_samples("calib", [{"x": feed["x"] + offsets} for feed in feeds()])


def save_front_end_and_network(rng, offset=OFFSET):
    body = """
        a = MatMul(x, F) n = Neg(x) b = MatMul(n, F) front = Sub(a, b)
        c = MatMul(front, A) d = Relu(c) y = MatMul(d, B)
    """
    save_model(body, offset, F=centred(rng), A=dense(rng), B=dense(rng))


@pytest.mark.parametrize("command", ["fp16", "bf16"])
def test_a_sensitive_weight_that_layers_share_is_found(rng, command):
    save_front_end_and_network(rng)
    report = report_of(f"{command} --calib calib")
    assert precisions(report) == {"a": "fp32", "b": "fp32", "c": command, "y": command}
    assert report["size_ratio"] < 0.7
    assert [kept["storage"] for kept in report["search"]["kept"]] == [None, None]


@pytest.mark.parametrize("command", ["fp16", "bf16", "quantize --ignore-speed"])
def test_a_result_that_converts_next_to_nothing_fails(rng, command):
    body, outputs = "a = MatMul(x, F) y = MatMul(a, A)", "float[n, 4] y"
    uneven = rng.uniform(1, 2, WIDTH).astype(np.float32)  # integers can cancel an even offset
    save_model(body, 1e4 * uneven, outputs, F=centred(rng) / uneven[:, None], A=dense(rng, 4))
    report = report_of(f"{command} --calib calib -o out.onnx", code=1)
    assert not Path("out.onnx").exists()
    (check,) = (x for x in report["checks"] if x["limit_name"] == "search")
    assert not check["passed"]
    assert "worth having: the best converts 3.0% of the work" in check["detail"]


@pytest.mark.parametrize("command", ["fp16", "bf16"])
@pytest.mark.parametrize("room_db", [0.01, 0.2, 0.5])
def test_a_budget_that_barely_holds_does_not_cost_the_conversion(rng, command, room_db):
    body, outputs = "a = MatMul(x, A) y = MatMul(a, B)", "float[n, 4] y"
    save_model(body, 0, outputs, A=dense(rng), B=dense(rng, 4))
    line = f"{command} --calib calib --target generic"
    reached = report_of(f"{line} --no-search")["outputs"][0]["sqnr_db"]
    report = report_of(line, "--min-sqnr", reached - room_db)
    assert precisions(report)["a"] == command
    assert report["size_ratio"] < 0.6


@pytest.mark.parametrize(("offset", "before"), [(OFFSET, "positive"), (3e4, "negative")])
def test_the_gains_add_up_to_the_total(rng, offset, before):
    save_front_end_and_network(rng, offset)
    report = report_of("fp16 --calib calib")
    search, details = report["search"], {x["name"]: x["detail"] for x in report["nodes"]}
    assert (search["sqnr_db_before"] < 0) == (before == "negative")
    total = search["sqnr_db_after"] - search["sqnr_db_before"]
    assert sum(kept["gain_db"] for kept in search["kept"]) == pytest.approx(total, abs=0.05)
    for kept in search["kept"]:
        for node in kept["nodes"]:
            said = [float(x) for x in re.findall(r"(-?[\d.]+) dB", details[node])]
            assert said == pytest.approx([kept["gain_db"], total], abs=0.06)


def test_gains_count_from_zero_where_the_first_plan_was_broken(rng):
    """bf16 rounds 1.001 to 1, and the logarithm of the difference is then infinite."""
    body = "a = MatMul(x, I) b = Sub(a, one) c = Log(b) y = MatMul(c, A)"
    save_model(body, I=np.eye(WIDTH), one=np.float32(1), A=dense(rng))
    save_samples("calib", [{"x": 1.001 + np.abs(feed["x"]) / 100} for feed in feeds()])
    report = report_of("bf16 --calib calib")
    search = report["search"]
    assert search["sqnr_db_before"] is None
    assert sum(x["gain_db"] for x in search["kept"]) == pytest.approx(search["sqnr_db_after"])
    assert "as 0 dB" in next(x["detail"] for x in report["nodes"] if x["name"] == "a")


@pytest.mark.parametrize("command", ["bf16", "quantize --ignore-speed"])
def test_narrow_weights_do_not_make_up_for_the_arithmetic_that_a_margin_would_take(rng, command):
    save_model("y = MatMul(x, A)", 0.0, A=dense(rng))
    first = report_of(f"{command} --calib calib --no-search")
    budget = first["outputs"][0]["sqnr_db"] - 0.1
    report = report_of(f"{command} --calib calib --min-sqnr {budget}")
    assert precisions(report) == precisions(first) != {"y": "fp32"}
