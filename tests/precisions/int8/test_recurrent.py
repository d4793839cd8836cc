"""LSTM, GRU and RNN in int8, and models that carry state."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import lpconvert
from tests import judge
from tests.helpers import parse
from tests.precisions.int8.support import normal_feeds, quantize, weight

DIGITS = Path(__file__).parents[3] / "examples" / "digits"
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def recurrent(rng, op, directions=1):
    direction, rows = ["forward", "bidirectional"][directions - 1], 32 * GATES[op]
    proto = parse(
        f"""g(float[t,2,24] x) => (float[t,{directions},2,32] y) {{
            y = {op}<hidden_size=32, direction="{direction}">(x, w, r, b) }}""",
        w=weight(rng, directions, rows, 24, fan_in=24),
        r=weight(rng, directions, rows, 32, fan_in=64),
        b=rng.normal(0, 0.1, (directions, 2 * rows)),
    )
    return proto, normal_feeds(rng, x=(6, 2, 24))


@pytest.mark.parametrize("directions", [1, 2])
def test_the_cpu_runs_an_integer_lstm(tmp_path, rng, directions):
    proto, feeds = recurrent(rng, "LSTM", directions)
    result = quantize(tmp_path, proto, feeds)
    node = result.node("y")
    assert node.kernel == "DynamicQuantizeLSTM" and "at run time" in node.detail
    assert node.scales["weight_channels"] == directions * 128 and result.sqnr_db(feeds) > 33


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("target", ["generic", "tensorrt"])
def test_other_targets_get_a_standard_lstm_with_a_calibrated_input(
    tmp_path, rng, target, directions
):
    result = quantize(tmp_path, *recurrent(rng, "LSTM", directions), target=target)
    assert {node.domain for node in result.proto.graph.node} == {""}
    assert (result.ops["LSTM"], result.ops["QuantizeLinear"], result.ops["DequantizeLinear"]) == (
        1,
        1,
        3,
    )
    assert result.node("y").precision == "int8" and result.report.outputs[0].sqnr_db > 30


@pytest.mark.parametrize("op", ["GRU", "RNN"])
def test_other_recurrences_are_only_stored_in_int8(tmp_path, rng, op):
    proto, feeds = recurrent(rng, op, 2)
    result = quantize(tmp_path, proto, feeds)
    node = result.node("y")
    assert (node.precision, node.storage) == ("fp32", "int8") and "stays float" in node.detail
    assert result.sqnr_db(feeds) > 35


def test_calibrate_lists_the_scales_of_each_gate_unit(tmp_path, rng):
    proto, feeds = recurrent(rng, "LSTM", 2)
    onnx.save(proto, tmp_path / "model.onnx")
    content = lpconvert.calibrate_model(tmp_path / "model.onnx", calib=feeds)
    w, r = (
        np.abs(onnx.numpy_helper.to_array(x)).max(-1) / 127 for x in proto.graph.initializer[:2]
    )
    listed = content["recurrent"]["y"]
    assert listed["input_scale"] == content["tensors"]["x"]["scale"]
    for key, expected in (("W_scale", w), ("R_scale", r), ("joint_scale", np.maximum(w, r))):
        np.testing.assert_allclose(listed[key], expected, rtol=1e-6)


def test_the_digits_example_loses_at_most_one_point_of_accuracy(tmp_path):
    report = lpconvert.to_int8(
        DIGITS / "model.onnx", calib=DIGITS / "calib", output=tmp_path / "int8.onnx"
    )
    feeds = [dict(np.load(path)) for path in sorted((DIGITS / "eval").glob("*.npz"))]
    labels = json.loads((DIGITS / "labels.json").read_text())["eval"]

    def accuracy(path):
        session = judge.session(str(path), optimise=True)
        return np.mean([session.run(None, feed)[0].argmax() for feed in feeds] == np.array(labels))

    assert report.ops["DynamicQuantizeLSTM"]["int8"] == 1
    assert accuracy(report.model.path) >= accuracy(DIGITS / "model.onnx") - 0.01 > 0.9


@pytest.fixture
def accumulator(tmp_path, rng):
    """A state that grows at each step, over two streams of 40 steps."""
    proto = parse(
        """g(float[1,32] x, float[1,32] h) => (float[1,32] next) {
            m = MatMul(h, w) next = Add(m, x) }""",
        w=np.linalg.qr(rng.normal(size=(32, 32)))[0],
    )
    for stream in "ab":
        (tmp_path / "data" / stream).mkdir(parents=True)
        for step, feed in enumerate(normal_feeds(rng, 40, x=(1, 32))):
            np.savez(tmp_path / "data" / stream / f"{step}.npz", **feed)
    onnx.save(proto, tmp_path / "model.onnx")
    return proto


def test_calibration_sees_the_states_that_a_stream_really_has(tmp_path, accumulator):
    content = lpconvert.calibrate_model(
        tmp_path / "model.onnx", calib=tmp_path / "data", state={"h": "next"}
    )
    assert content["tensors"]["h"]["max"] > 10


def test_each_model_carries_its_own_state_so_drift_shows(tmp_path, accumulator):
    data = tmp_path / "data"
    result = quantize(
        tmp_path,
        accumulator,
        data,
        eval=data,
        state=["h=next"],
        ignore_speed=True,
        search=False,
        min_sqnr=1,
    )
    by_step = result.report.outputs[0].sqnr_db_by_step
    one_step_db = result.node("m").evidence.own_sqnr_db
    assert len(by_step) == 8 and by_step[-1] < one_step_db - 5
