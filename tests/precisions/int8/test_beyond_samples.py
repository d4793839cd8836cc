"""Inputs and channels that stood still in calibration, and then move."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import lpconvert
from lpconvert.cli import main
from tests.helpers import parse
from tests.precisions.int8.support import kernel, normal_feeds, quantize, save, weight

TARGETS = ["cpu", "generic", "tensorrt"]


def warned_inputs(report):
    return [text.split("'")[1] for text in report.warnings if "never varied in calib" in text]


def dense_pair(rng):
    text = """g(float[32,128] x, float[32,128] state) => (float[32,256] y) {
        of_x = MatMul(x, w) squashed = Tanh(state) of_state = MatMul(squashed, r)
        y = Add(of_x, of_state) }"""
    proto = parse(text, w=weight(rng, 128, 256), r=weight(rng, 128, 256))
    return proto, normal_feeds(rng, x=(32, 128), state=(32, 128))


def conv_pair(rng):
    text = """g(float[1,32,12,12] x, float[1,32,12,12] state) => (float[1,32,12,12] y) {
        of_x = Conv<pads=[1,1,1,1]>(x, w) of_state = Conv<pads=[1,1,1,1]>(state, r)
        y = Add(of_x, of_state) }"""
    proto = parse(text, w=kernel(rng, 32, 32, 3, 3), r=kernel(rng, 32, 32, 3, 3))
    return proto, normal_feeds(rng, x=(1, 32, 12, 12), state=(1, 32, 12, 12))


def with_state(feeds, state):
    return [feed | {"state": np.float32(np.zeros_like(feed["state"]) + state)} for feed in feeds]


@pytest.mark.parametrize("build", [dense_pair, conv_pair])
@pytest.mark.parametrize("held_at", ["zero", "one number", "one tensor"])
def test_an_input_that_never_varied_is_named_and_not_quantized(tmp_path, rng, build, held_at):
    proto, feeds = build(rng)
    state = {"zero": 0, "one number": 0.5, "one tensor": feeds[0]["state"] / 50}[held_at]
    result = quantize(tmp_path, proto, with_state(feeds, state), ignore_speed=True)
    assert warned_inputs(result.report) == ["state"]
    assert result.node("of_state").reason == "never_varied"
    assert result.node("of_x").precision == "int8" and result.sqnr_db(feeds) > 30


@pytest.mark.parametrize("target", TARGETS)
def test_an_lstm_calibrated_from_a_zero_state_takes_a_real_one(tmp_path, rng, target):
    proto = parse(
        """g(float[2,8,128] x, float[1,8,128] state) => (float[2,1,8,128] y) {
            y = LSTM<hidden_size=128>(x, w, r, "", "", state, state) }""",
        w=weight(rng, 1, 512, 128, fan_in=128),
        r=weight(rng, 1, 512, 128, fan_in=128),
    )
    feeds = normal_feeds(rng, x=(2, 8, 128), state=(1, 8, 128))
    result = quantize(tmp_path, proto, with_state(feeds, 0), target=target, ignore_speed=True)
    assert warned_inputs(result.report) == ["state"]
    assert result.node("y").precision == "int8" and result.sqnr_db(feeds) > 30


@pytest.mark.parametrize("held_at", [0, 0.5])
def test_an_unvaried_input_joined_to_another_keeps_its_weights(tmp_path, rng, held_at):
    proto = parse(
        """g(float[32,128] x, float[32,128] state) => (float[32,256] y) {
            both = Concat<axis=1>(x, state) y = Gemm(both, w, b) }""",
        w=weight(rng, 256, 256),
        b=np.zeros(256),
    )
    feeds = normal_feeds(rng, x=(32, 128), state=(32, 128))
    result = quantize(tmp_path, proto, with_state(feeds, held_at))
    assert warned_inputs(result.report) == ["state"]
    assert result.node("y").storage == "int8" and result.sqnr_db(feeds) > 35


def test_a_mask_of_ones_takes_no_layer_out_of_int8(tmp_path, rng):
    proto = parse(
        """g(float[32,128] x, int64[1,32] mask) => (float[32,128] y) {
            q = MatMul(x, wq) k = Transpose(x) scores = MatMul(q, k)
            kept = Cast<to=9>(mask) masked = Where(kept, scores, fill) p = Softmax(masked)
            mixed = MatMul(p, x) both = Add(mixed, x) y = MatMul(both, wo) }""",
        wq=weight(rng, 128, 128) / 32,
        wo=weight(rng, 128, 128),
        fill=-1e9,
    )
    feeds = [x | {"mask": np.ones((1, 32), np.int64)} for x in normal_feeds(rng, x=(32, 128))]
    result = quantize(tmp_path, proto, feeds, ignore_speed=True)
    assert result.node("q").precision == result.node("y").precision == "int8"
    assert not any(node.reason == "never_varied" for node in result.report.nodes)
    assert warned_inputs(result.report) == ["mask"]
    padded = [feed | {"mask": np.int64(np.arange(32) < 20)[None]} for feed in feeds]
    assert result.sqnr_db(padded) > 30


@pytest.mark.parametrize("count", [1, 16])
def test_ordinary_samples_draw_no_warning_however_few(tmp_path, rng, count):
    proto, feeds = dense_pair(rng)
    result = quantize(tmp_path, proto, feeds[:count])
    assert not warned_inputs(result.report) and result.node("of_state").precision == "int8"


def test_a_state_that_is_fed_back_has_varied(tmp_path, rng):
    proto = parse(
        """g(float[32,128] x, float[32,128] state) => (float[32,128] y) {
            of_x = MatMul(x, w) of_state = MatMul(state, r) s = Add(of_x, of_state)
            y = Tanh(s) }""",
        w=weight(rng, 128, 128),
        r=weight(rng, 128, 128),
    )
    result = quantize(tmp_path, proto, normal_feeds(rng, x=(32, 128)), state={"state": "y"})
    assert not warned_inputs(result.report) and result.node("of_state").precision == "int8"


def test_an_inner_value_that_held_one_number_gets_no_scale(tmp_path, rng):
    proto = parse(
        """g(float[32,128] x) => (float[32,128] y) {
            of_x = MatMul(x, w) low = Sub(x, eight) rare = Relu(low) of_rare = MatMul(rare, r)
            y = Add(of_x, of_rare) }""",
        w=weight(rng, 128, 128),
        r=weight(rng, 128, 128),
        eight=8.0,
    )
    result = quantize(tmp_path, proto, normal_feeds(rng, x=(32, 128)))
    assert result.node("of_rare").reason == "never_varied" and not warned_inputs(result.report)


def test_a_scales_file_remembers_what_never_varied(tmp_path, rng):
    proto, feeds = dense_pair(rng)
    data, file = tmp_path / "data", tmp_path / "model.scales.json"
    data.mkdir()
    for index, feed in enumerate(with_state(feeds, 0.5)):
        np.savez(data / f"{index}.npz", **feed)
    ran = CliRunner().invoke(main, ["calibrate", str(save(tmp_path, proto)), "--calib", str(data)])
    assert ran.exit_code == 0 and "Input 'state' never varied" in ran.output
    content = json.loads(file.read_text())
    assert content["skipped"]["squashed"] == "never_varied" and "x" in content["tensors"]

    result = quantize(tmp_path, proto, scales=file)
    assert warned_inputs(result.report) == ["state"]
    assert result.node("of_state").reason == "never_varied" and result.sqnr_db(feeds) > 30

    better_samples = quantize(tmp_path, proto, feeds, scales=file)
    assert better_samples.node("of_state").precision == "int8"

    content["tensors"]["squashed"] = {"scale": 1 / 127, "zero_point": 128, "dtype": "uint8"}
    file.write_text(json.dumps(content))
    edited = quantize(tmp_path, proto, scales=file, ignore_speed=True)
    assert edited.node("of_state").precision == "int8" and edited.sqnr_db(feeds) > 30

    file.write_text(json.dumps(content | {"skipped": 3}))
    with pytest.raises(lpconvert.LpconvertError, match="'skipped' must be"):
        quantize(tmp_path, proto, scales=file)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seen", [10, 100, 250])
def test_categories_that_calibration_never_had_keep_their_weights(tmp_path, rng, target, seen):
    table = rng.normal(size=(256, 256)) * np.where(np.arange(256) < seen, 1, 4)[:, None]
    proto = parse("g(float[n,256] x) => (float[n,256] y) { y = MatMul(x, w) }", w=table)
    one_hot = np.eye(256, dtype=np.float32)
    feeds = [{"x": one_hot[rng.integers(0, seen, 64)]} for _ in range(16)]
    result = quantize(tmp_path, proto, feeds, target=target)
    assert result.node("y").precision == "int8"
    assert result.sqnr_db([{"x": one_hot[seen:]}]) > 32


@pytest.mark.parametrize("held_at", [0, 1])
def test_channels_that_stood_still_keep_their_kernels(tmp_path, rng, held_at):
    is_idle = (np.arange(32) >= 24)[:, None, None]
    proto = parse(
        """g(float[1,32,12,12] x) => (float[1,64,10,10] y) { y = Conv(x, w) }""",
        w=kernel(rng, 64, 32, 3, 3) * np.where(is_idle, 1.5, 1),
    )
    feeds = normal_feeds(rng, x=(1, 32, 12, 12))
    still = [{"x": np.where(is_idle, np.float32(held_at), feed["x"])} for feed in feeds]
    result = quantize(tmp_path, proto, still, target="tensorrt", ignore_speed=True)
    assert result.node("y").precision == "int8" and result.sqnr_db(feeds) > 28


def test_an_input_that_never_varied_is_not_clipped_to_the_one_it_is_joined_with(tmp_path, rng):
    proto = parse(
        """g(float[32,127] x, float[32,1] state) => (float[32,128] y) {
            both = Concat<axis=1>(x, state) y = MatMul(both, w) }""",
        w=weight(rng, 128, 128),
    )
    feeds = normal_feeds(rng, x=(32, 127), state=(32, 1))
    result = quantize(tmp_path, proto, with_state(feeds, 0), ignore_speed=True)
    assert result.node("y").reason == "never_varied"
    assert result.sqnr_db(with_state(feeds, 50)) > 30
