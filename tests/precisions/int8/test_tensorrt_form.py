"""The Q/DQ form that TensorRT takes, checked on the graph alone."""

import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert import LpconvertError
from lpconvert.errors import RunError
from lpconvert.runtime import Runtime
from tests import judge
from tests.engines.support import MODELS, recurrent, residual
from tests.helpers import parse
from tests.precisions.int8.support import normal_feeds, quantize, save, weight

OPTIONS = {"target": "tensorrt", "engine": False, "min_sqnr": 15}


def all_nodes(proto):
    return [node for graph in judge.graphs(proto.graph) for node in graph.node]


def sources(proto, name):
    """The op that makes each input of a node."""
    makers = {x: node.op_type for node in all_nodes(proto) for x in node.output}
    return [makers.get(x) for node in all_nodes(proto) if node.name == name for x in node.input]


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_only_a_dequantizer_in_its_own_graph_reads_a_weight(tmp_path, rng, name, weights_only):
    result = quantize(tmp_path, *MODELS[name](rng), weights_only=weights_only, **OPTIONS)
    readers = [
        (node.op_type, node in graph.node)
        for graph in judge.graphs(result.proto.graph)
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1
        for node in all_nodes(result.proto)
        if tensor.name in node.input
    ]
    assert result.report.passed and set(readers) == {("DequantizeLinear", True)}
    for node in result.report.nodes:
        if node.precision == "int8" and node.op_type in ("Conv", "Gemm", "MatMul", "LSTM"):
            tied = ["Transpose"] if name == "tied" else ["DequantizeLinear"]
            assert sources(result.proto, node.name)[:2] == ["DequantizeLinear", *tied]


def test_a_rewrite_of_onnx_runtimes_fails_no_model_that_is_not_for_it(tmp_path, rng, monkeypatch):
    def breaking_quantizers(self, skeleton, options):
        is_rewritten = options.graph_optimization_level.name != "ORT_DISABLE_ALL"
        if is_rewritten and judge.op_counts(skeleton.proto)["QuantizeLinear"]:
            raise RunError("a rewrite broke it.")
        return load(self, skeleton, options)

    load = Runtime._load
    monkeypatch.setattr(Runtime, "_load", breaking_quantizers)
    report = quantize(tmp_path, *residual(rng), **OPTIONS).report
    assert report.passed and not [x for x in report.warnings if "broke" in x]
    with pytest.raises(LpconvertError, match="a rewrite broke it"):
        quantize(tmp_path, *residual(rng), target="generic")


def test_the_skip_input_of_a_residual_sum_is_quantized(tmp_path, rng):
    proto = quantize(tmp_path, *residual(rng), **OPTIONS).proto
    assert sources(proto, "plain") == ["Conv", "DequantizeLinear"]
    assert sources(proto, "projected") == ["DequantizeLinear", "Conv"]
    assert "DequantizeLinear" not in sources(proto, "y"), "no convolution reads this sum"


@pytest.mark.parametrize("excluded", ["c2", "plain"])
def test_a_skip_input_is_left_alone_beside_an_excluded_node(tmp_path, rng, excluded):
    proto = quantize(tmp_path, *residual(rng), exclude_nodes=[excluded], **OPTIONS).proto
    assert "DequantizeLinear" not in sources(proto, "plain")


def test_a_plan_and_a_scales_file_serve_residual_sums(tmp_path, rng):
    proto, feeds = residual(rng)
    first = quantize(tmp_path, proto, feeds, save_plan=tmp_path / "plan.json", **OPTIONS)
    again = quantize(tmp_path, proto, feeds, plan=tmp_path / "plan.json", **OPTIONS)
    assert again.report.model.hash == first.report.model.hash
    lpconvert.calibrate_model(first.original, calib=feeds, output=tmp_path / "scales.json")
    scaled = quantize(tmp_path, proto, scales=tmp_path / "scales.json", eval=feeds, **OPTIONS)
    assert scaled.report.passed and sources(scaled.proto, "projected")[0] == "DequantizeLinear"


def test_a_matrix_product_sums_in_fp32_and_a_convolution_keeps_fp16_scales(tmp_path, rng):
    for name, dtype in ("dense", np.float32), ("faint", np.float16):
        proto = quantize(tmp_path, *MODELS[name](rng), **OPTIONS).proto
        stored = {x.name: onnx.numpy_helper.to_array(x) for x in proto.graph.initializer}
        scales = (x.input[1] for x in proto.graph.node if x.op_type == "DequantizeLinear")
        assert {stored[name].dtype.type for name in scales} == {dtype}


def test_the_integer_sums_of_an_lstm_fit_fp16(tmp_path, rng):
    proto, _ = recurrent(rng)
    w = proto.graph.initializer[0]
    w.CopyFrom(onnx.numpy_helper.from_array(np.float32(rng.uniform(0.01, 0.02, w.dims)), w.name))
    feeds = [{"x": np.float32(rng.uniform(-0.1, 0.1, (3, 2, 64)))} for _ in range(8)]
    for feed in feeds[::2]:  # a rare frame that lines up with every gate's weights
        feed["x"][0, 0] = 1
    result = quantize(tmp_path, proto, feeds, **OPTIONS)
    [integers] = [x for x in result.tensors(np.int8) if x.shape == (2, 128, 64)]
    assert result.node("y").precision == "int8"
    steps = np.rint(1 / result.node("y").scales["input_scale"])
    assert 20_000 < min(steps, 127) * integers.astype(int).sum(axis=-1).max() < 65504


@pytest.mark.parametrize("convert", [lpconvert.to_int8, lpconvert.to_fp16])
@pytest.mark.parametrize(
    ("zero", "cause"), [(np.int8(3), "'q' has the zero point 3"), (np.uint8(0), "'q' is unsigned")]
)
def test_a_trained_zero_point_is_an_error_that_says_why(tmp_path, rng, convert, zero, cause):
    proto = parse(
        """g(float[4, 32] x) => (float[4, 32] y) {
            q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
            y = MatMul(d, w) }""",
        step=0.05,
        zero=zero,
        w=weight(rng, 32, 32),
    )
    with pytest.raises(LpconvertError, match=f"{cause}.*TensorRT.*float model"):
        convert(save(tmp_path, proto), calib=normal_feeds(rng, x=(4, 32)), **OPTIONS)
