"""Targets, methods and the scales file."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert import LpconvertError
from lpconvert.precisions.int8 import stages
from tests import cases, judge
from tests.helpers import parse
from tests.precisions.int8.support import kernel, normal_feeds, quantize, weight

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture
def network(rng):
    proto = parse(
        """g(float[n,16,8,8] x) => (float[n,64] y) {
            c = Conv<pads=[1,1,1,1]>(x, k, b) r = Relu(c) f = Flatten(r) m = MatMul(f, w)
            y = Tanh(m) }""",
        k=kernel(rng, 32, 16, 3, 3),
        b=rng.normal(0, 0.1, 32),
        w=weight(rng, 2048, 64),
    )
    return proto, normal_feeds(rng, x=(2, 16, 8, 8))


@pytest.mark.parametrize("method", ["auto", "minmax", "percentile", "entropy", "mse"])
def test_every_method_meets_the_default_budget_without_a_search(tmp_path, network, method):
    result = quantize(tmp_path, *network, method=method, search=False)
    assert result.report.passed and result.report.measured.data == "held-out"
    assert result.report.measured.speedup > 0 and result.report.size_ratio < 0.3


def test_the_same_inputs_give_the_same_bytes(tmp_path, network):
    first, second = (quantize(tmp_path, *network, min_sqnr=40).path.read_bytes() for _ in range(2))
    assert first == second


def test_reduce_range_limits_weights_to_seven_bits(tmp_path, network):
    result = quantize(tmp_path, *network, reduce_range=True)
    assert max(np.abs(array).max() for array in result.tensors(np.int8)) == 64


def test_tensorrt_gets_standard_ops_symmetric_int8_and_an_fp16_remainder(tmp_path, network):
    result = quantize(tmp_path, *network, target="tensorrt")
    assert {node.domain for node in result.proto.graph.node} == {""}
    assert not result.tensors(np.uint8) and not result.tensors(np.int32)
    assert not any(array.any() for array in result.tensors(np.int8) if array.ndim < 2)
    assert [result.node(name).precision for name in "cmy"] == ["int8", "int8", "fp16"]
    assert result.report.passed and result.report.measured.method == "emulated"


def test_cuda_points_to_tensorrt_and_no_samples_is_an_error(tmp_path, network):
    with pytest.raises(LpconvertError, match=r"no fast int8 path.*tensorrt or --format int4"):
        quantize(tmp_path, *network, target="cuda")
    with pytest.raises(LpconvertError, match="--calib"):
        quantize(tmp_path, network[0])


def test_weights_only_needs_no_samples_and_is_widened_on_loading(tmp_path, network):
    result = quantize(tmp_path, network[0], weights_only=True)
    assert result.report.size_ratio < 0.3 and result.report.passed is None
    assert not {"QuantizeLinear", "DequantizeLinear", "Cast", "Mul"} & set(result.kernels())
    assert result.sqnr_db(network[1]) > 35


def test_an_excluded_layer_keeps_its_fp32_weights(tmp_path, network):
    node = quantize(tmp_path, *network, exclude_ops=["Conv"]).node("c")
    assert (node.precision, node.storage, node.reason) == ("fp32", None, "excluded")


def test_a_model_without_layers_is_written_unchanged(tmp_path, rng):
    proto = parse("g(float[4] x) => (float[4] y) { y = Tanh(x) }", opset=11)
    result = quantize(tmp_path, proto, normal_feeds(rng, x=(4,)))
    assert (result.report.changed, result.report.written, result.report.model.opset) == (
        False,
        True,
        11,
    )


def test_a_pattern_that_falls_back_to_float_is_repaired_or_withdrawn(
    tmp_path, network, monkeypatch
):
    monkeypatch.setattr(stages, "integer_kernels", lambda *_: {"c": "FusedConv", "m": "Gemm"})
    result = quantize(tmp_path, *network)
    assert (result.node("c").reason, result.node("c").storage) == ("slower", "int8")
    assert result.node("m").op_type == "MatMulIntegerToFloat" and result.report.passed


@pytest.mark.parametrize("target", ["cpu", "generic", "tensorrt"])
def test_saved_scales_replace_the_samples_for_any_target(tmp_path, network, target):
    proto, feeds = network
    onnx.save(proto, tmp_path / "model.onnx")
    content = lpconvert.calibrate_model(tmp_path / "model.onnx", calib=feeds, method="minmax")
    assert content == json.loads((tmp_path / "model.scales.json").read_text())
    assert content["tensors"]["x"]["max"] == max(feed["x"].max() for feed in feeds)
    result = quantize(
        tmp_path, proto, scales=tmp_path / "model.scales.json", target=target, eval=feeds
    )
    assert (
        result.report.passed and result.node("c").precision == result.node("m").precision == "int8"
    )
    if target != "tensorrt":
        assert result.node("c").scales["input_scale"] == content["tensors"]["x"]["scale"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(model_hash="xxh3:0"), "another model"),
        (lambda content: content.update(version=99), "Upgrade"),
        (lambda content: content.pop("format"), "not a scales file"),
        (lambda content: content["tensors"]["x"].update(scale=0), "tensor 'x'"),
        (lambda content: content["tensors"]["x"].update(zero_point=300), "tensor 'x'"),
    ],
)
def test_a_wrong_scales_file_is_refused(tmp_path, network, edit, message):
    onnx.save(network[0], tmp_path / "model.onnx")
    content = lpconvert.calibrate_model(tmp_path / "model.onnx", calib=network[1], dry_run=True)
    edit(content)
    (tmp_path / "scales.json").write_text(json.dumps(content))
    with pytest.raises(LpconvertError, match=message):
        quantize(tmp_path, network[0], scales=tmp_path / "scales.json")


def test_a_version_1_scales_file_still_opens(tmp_path):
    model = shutil.copy(FORMATS / "version_1.scales.onnx", tmp_path / "model.onnx")
    report = lpconvert.to_int8(model, scales=FORMATS / "version_1.scales.json", ignore_speed=True)
    stored = json.loads((FORMATS / "version_1.scales.json").read_text())["tensors"]["x"]["scale"]
    assert next(node for node in report.nodes if node.scales).scales["input_scale"] == stored


def test_old_opsets_are_upgraded_with_their_nodes(tmp_path):
    result = quantize(tmp_path, *cases.build_case("int8_old_opset"), ignore_speed=True)
    assert result.report.model.opset == 13 and "Upsample" not in judge.op_counts(result.proto)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"percentile": 99}, ["--percentile has no effect without --method percentile."]),
        ({"percentile": 99, "method": "percentile"}, []),
        ({"weights_only": True, "method": "mse"}, ["--method has no effect with --weights-only."]),
    ],
)
def test_options_that_do_nothing_are_named(tmp_path, rng, options, expected):
    proto = parse("g(float[4,32] x) => (float[4,32] y) { y = MatMul(x, w) }", w=weight(rng, 32, 32))
    result = quantize(tmp_path, proto, normal_feeds(rng, x=(4, 32)), **options)
    assert [warning for warning in result.report.warnings if "no effect" in warning] == expected


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_a_single_stream_is_not_called_held_out_and_a_misfit_names_the_state(tmp_path, rng, effort):
    proto = parse(
        """g(float[4,32] x, float[4,32] h) => (float[4,32] y, float[32,4] t) {
            s = Add(x, h) m = MatMul(s, w) y = Tanh(m) t = Transpose(y) }""",
        w=weight(rng, 32, 32),
    )
    feeds = normal_feeds(rng, x=(4, 32))
    measured = quantize(tmp_path, proto, feeds, state=["h=y"], effort=effort).report.measured
    assert (measured.data, measured.samples) == ("calib", 16)
    with pytest.raises(LpconvertError, match="with --state h=t: "):
        quantize(tmp_path, proto, feeds, state=["h=t"])
