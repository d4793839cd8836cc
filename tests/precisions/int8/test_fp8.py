"""`quantize --format fp8`."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lpconvert
from lpconvert import LpconvertError
from lpconvert.quant.fp8 import Fp8Params
from lpconvert.quant.gptq import FP8_WEIGHTS, round_weights
from tests import judge
from tests.engines.support import MODELS, dense, upsampling
from tests.helpers import parse, sqnr_db
from tests.precisions.int8.support import kernel, normal_feeds, quantize, save, weight

E4M3 = ml_dtypes.float8_e4m3fn


def to_fp8(folder, proto, feeds=None, **options):
    return quantize(folder, proto, feeds, format="fp8", engine=False, **options)


def judged(result, feeds):
    onnx.checker.check_model(result.path, full_check=True)
    emulated = judge.emulate(judge.with_types(result.proto)).SerializeToString()
    sessions = judge.session(str(result.original), True), judge.session(emulated, False)
    return judge.accuracy(*sessions, feeds)["sqnr_db"]


@pytest.mark.parametrize("target", [None, "generic"])
@pytest.mark.parametrize("name", ["dense", "tied", "stacked", "branching", "attention"])
def test_products_are_in_fp8_and_measured_with_its_rounding(tmp_path, rng, name, target):
    proto, feeds = MODELS[name](rng)
    result = to_fp8(tmp_path, proto, feeds, eval=feeds, target=target, min_sqnr=15)
    report = result.report
    assert report.passed and report.target == (target or "tensorrt")
    assert result.path.name == "model.fp8.onnx" and not result.tensors(np.int8)
    assert report.ops["MatMul"]["fp8"] and not report.ops["MatMul"]["fp32"]
    assert report.outputs[0].sqnr_db == pytest.approx(judged(result, feeds), abs=0.2)
    assert 18 < report.outputs[0].sqnr_db < 32, "four bits in each operand allow no more"
    if target == "generic":
        assert report.min_onnxruntime == "1.32"
        assert result.sqnr_db(feeds) == pytest.approx(report.outputs[0].sqnr_db, abs=1)


def test_each_activation_has_one_fp32_scale_and_each_weight_channel_its_own(tmp_path, rng):
    proto = to_fp8(tmp_path, *dense(rng), min_sqnr=15).proto
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer}
    scales = [stored[x.input[1]] for x in proto.graph.node if x.op_type == "DequantizeLinear"]
    assert sorted(x.shape for x in scales) == [(), (), (32,), (96,)]
    assert {x.dtype.type for x in scales} == {np.float32}


def test_a_convolution_is_part_of_the_fp16_remainder(tmp_path, rng):
    proto = parse(
        """g(float[1, 32, 8, 8] x) => (float[1, 32, 8, 16] y) {
            c = Conv(x, k) y = MatMul(c, w) }""",
        k=kernel(rng, 32, 32, 1, 1),
        w=weight(rng, 8, 16),
    )
    result = to_fp8(tmp_path, proto, normal_feeds(rng, x=(1, 32, 8, 8)))
    assert [result.node(x).precision for x in "cy"] == ["fp16", "fp8"]
    report = to_fp8(tmp_path, *upsampling(rng)).report
    assert "No node was eligible for fp8." in report.warnings


def test_a_large_offset_in_an_input_is_taken_away_before_it_is_rounded(tmp_path, rng):
    proto, feeds = dense(rng)
    offset = np.float32(rng.normal(0, 30, 64))
    bias = onnx.numpy_helper.to_array(proto.graph.initializer[1])
    bias = bias - offset @ onnx.numpy_helper.to_array(proto.graph.initializer[0])
    proto.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(bias, "c"))
    feeds = [{"x": feed["x"] + offset} for feed in feeds]
    result = to_fp8(tmp_path, proto, feeds, search=False, min_sqnr=0)
    assert result.node("a").precision == "fp8" and judged(result, feeds) > 22


def test_the_search_raises_layers_and_its_plan_replays(tmp_path, rng):
    proto, feeds = MODELS["attention"](rng)
    first = to_fp8(tmp_path, proto, feeds, min_sqnr=26, save_plan=tmp_path / "plan.json").report
    assert first.passed and first.search.kept and 0 < first.ops["MatMul"]["fp8"] < 4
    again = to_fp8(tmp_path, proto, feeds, min_sqnr=26, plan=tmp_path / "plan.json").report
    assert again.model.hash == first.model.hash


def test_int8s_scales_file_and_weights_alone_serve_fp8(tmp_path, rng):
    proto, feeds = dense(rng)
    scales = tmp_path / "scales.json"
    lpconvert.calibrate_model(save(tmp_path, proto), calib=feeds, output=scales)
    result = to_fp8(tmp_path, proto, scales=scales)
    assert result.node("y").precision == "fp8" and judged(result, feeds) > 23
    result = to_fp8(tmp_path, proto, weights_only=True)
    assert (result.node("y").precision, result.node("y").storage) == ("fp16", "fp8")


def test_a_job_file_takes_fp8(tmp_path, rng):
    save(tmp_path, dense(rng)[0])
    text = "models: [{path: model.onnx, precisions: [fp8], weights_only: true, engine: false}]"
    (tmp_path / "jobs.yaml").write_text(text)
    [job] = lpconvert.run_jobs(tmp_path / "jobs.yaml").jobs
    assert job.status == "converted" and job.output.endswith("model.fp8.onnx")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "cpu"}, "CPU provider has no fp8 product.*tensorrt or generic"),
        ({"target": "cuda"}, "CUDA provider does not fuse.*tensorrt or generic"),
        ({"calib": None}, "fp8 needs samples"),
    ],
)
def test_what_fp8_cannot_do_is_an_error_that_says_why(tmp_path, rng, options, cause):
    proto, feeds = dense(rng)
    with pytest.raises(LpconvertError, match=cause):
        lpconvert.to_fp8(save(tmp_path, proto), **{"calib": feeds} | options)


def test_the_options_of_integers_draw_a_warning(tmp_path):
    options = {"block_size": 64, "reduce_range": True, "method": "entropy"}
    plain, given = (to_fp8(tmp_path, *dense(np.random.default_rng(0)), **x) for x in ({}, options))
    assert given.report.model.hash == plain.report.model.hash
    assert len([x for x in given.report.warnings if "has no effect on fp8" in x]) == 3


def test_a_quantized_model_is_refused(tmp_path, rng):
    proto, feeds = dense(rng)
    in_int8 = quantize(tmp_path, proto, feeds, target="tensorrt", engine=False).path
    with pytest.raises(LpconvertError, match="quantized already"):
        lpconvert.to_fp8(in_int8, calib=feeds)


@given(st.integers(0, 2**32 - 1), st.floats(-4, 3), st.booleans())
def test_weights_keep_four_bits_at_any_size(seed, exponent, is_compensated):
    rng = np.random.default_rng(seed)
    matrices = np.float32(rng.normal(size=(1, 48, 8)) * 10**exponent)
    moments = np.eye(48, dtype=np.float32)[None] if is_compensated else None
    values, scales = round_weights(matrices, FP8_WEIGHTS, moments)
    assert values.dtype == E4M3 and sqnr_db(matrices, np.float32(values) * scales) > 29


def test_compensated_rounding_lowers_the_error_of_the_product(rng):
    x = np.float32(rng.normal(size=(512, 8)) @ rng.normal(size=(8, 64)))
    x += np.float32(0.1 * rng.normal(size=x.shape))
    matrices = np.float32(rng.normal(size=(1, 64, 16)))
    plain, fitted = (
        sqnr_db(x @ matrices, x @ (np.float32(values) * scales))
        for moments in (None, (x.T @ x / 512)[None])
        for values, scales in [round_weights(matrices, FP8_WEIGHTS, moments)]
    )
    assert fitted > plain + 5


def test_fp16_for_tensorrt_leaves_the_scales_of_an_fp8_model_in_fp32(tmp_path, rng):
    proto = parse(
        """g(float[8, 64] x) => (float[8, 64] y) {
            q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
            w = DequantizeLinear(codes, step, zero) m = MatMul(d, w) y = Tanh(m) }""",
        19,
        step=2**-7,
        zero=E4M3(0),
        codes=(50 * rng.normal(size=(64, 64))).astype(E4M3),
    )
    report = lpconvert.to_fp16(save(tmp_path, proto), target="tensorrt", engine=False)
    found = {node.name: (node.precision, node.reason) for node in report.nodes}
    assert found["m"] == ("fp8", "prequantized") and found["y"][0] == "fp16"


@given(st.floats(1e-6, 1e6))
def test_an_activations_scale_is_a_power_of_two_and_leaves_room(peak):
    qparams = Fp8Params.with_room(peak)
    assert np.frexp(qparams.scale)[0] == 0.5 and 2 * peak <= qparams.high * (1 + 1e-9)
    assert qparams.high <= 4 * peak
