"""What NVIDIA's builder makes of each kind of output, and what the report says of that."""

import json

import onnx
import pytest
from jsonschema import validate

import lpconvert
from lpconvert import engines
from lpconvert.engines import build_engine
from lpconvert.errors import BuildError
from lpconvert.report import summary
from tests.cli.project import ROOT
from tests.engines.support import MODELS, dense, needs_builder, recurrent, residual
from tests.helpers import parse
from tests.precisions.int8.support import normal_feeds, quantize, save, weight

pytestmark = needs_builder

GEMM, CONVOLUTION = "int8 gemm", "int8 convolution"
KERNELS = {
    "dense": {"a": GEMM, "y": GEMM},
    "tied": {"y": GEMM},
    "stacked": {"a": GEMM, "y": GEMM},
    "residual": dict.fromkeys(["stem", "c1", "c2", "short", "c4", "c5", "c6"], CONVOLUTION),
    "faint": {"a": CONVOLUTION, "y": CONVOLUTION},
    "upsampling": {"a": CONVOLUTION, "y": "fp16 transposed convolution"},
    "lstm": {"y": GEMM},
    "gru": {"y": "fp16 loop"},
    "rnn": {"y": "fp16 loop"},
    "branching": {"p": GEMM, "q": GEMM},
    "attention": dict.fromkeys("qkvy", GEMM)
    | dict.fromkeys(["scores", "mixed"], "fp16 fused attention"),
}


def kernels(report):
    return {node.name: node.kernel for node in report.nodes if node.kernel}


def refusal(report):
    return next(check.detail for check in report.checks if check.limit_name == "engine")


@pytest.mark.parametrize("name", MODELS)
def test_int8_builds_on_the_kernels_that_the_report_names(tmp_path, rng, name):
    report = quantize(tmp_path, *MODELS[name](rng), target="tensorrt", min_sqnr=15).report
    assert report.passed and report.engine.built and kernels(report) == KERNELS[name]
    assert not [warning for warning in report.warnings if "wider type" in warning]


@pytest.mark.parametrize("name", MODELS)
def test_weights_alone_build(tmp_path, rng, name):
    report = quantize(tmp_path, MODELS[name](rng)[0], target="tensorrt", weights_only=True).report
    assert report.engine.built and report.size_ratio < 0.45
    assert {kernel.split()[0] for kernel in kernels(report).values()} == {"fp16"}


@pytest.mark.parametrize("name", ["dense", "tied", "stacked", "branching", "attention"])
def test_fp8_builds_on_fp8_kernels(tmp_path, rng, name):
    report = quantize(tmp_path, *MODELS[name](rng), format="fp8", min_sqnr=15).report
    wanted = {node: kernel.replace("int8", "fp8") for node, kernel in KERNELS[name].items()}
    assert report.passed and kernels(report) == wanted


def test_a_recurrent_layer_whose_name_the_builder_loses_has_its_kernel(tmp_path, rng):
    report = lpconvert.to_fp16(save(tmp_path, recurrent(rng, "GRU", 1)[0]), target="tensorrt")
    assert kernels(report) == {"y": "fp16 loop"}


def test_an_lstm_with_lengths_is_not_quantized_for_nothing(tmp_path, rng):
    proto, feeds = recurrent(rng, directions=1)
    proto.graph.node[0].input.extend(["", "lengths"])
    proto.graph.initializer.append(onnx.helper.make_tensor("lengths", 6, [2], [3, 2]))
    result = quantize(tmp_path, proto, feeds, target="tensorrt")
    assert kernels(result.report) == {"y": "fp32 loop"} and not result.ops["QuantizeLinear"]


def test_the_report_holds_the_engine_and_its_shapes(tmp_path, rng):
    text = "g(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    path = save(tmp_path, parse(text, w=weight(rng, 64, 64)))
    report = lpconvert.to_fp16(path, calib=normal_feeds(rng, x=(5, 64)))
    assert report.engine is None
    report = lpconvert.to_fp16(path, calib=normal_feeds(rng, x=(5, 64)), target="tensorrt")
    assert report.engine.shapes == {"x": [5, 64]} and report.engine.layers > 0
    assert "Shapes: x:5x64" in dict(summary.facts(report))["Engine"]
    schema = json.loads((ROOT / "lpconvert/report/report.schema.json").read_text())
    validate(json.loads((tmp_path / "model.fp16.report.json").read_text()), schema)
    assert lpconvert.to_fp16(path, target="tensorrt", verify=False).engine.built


def test_an_original_that_does_not_build_is_a_warning_that_names_the_op(tmp_path, rng):
    text = "g(float[4, 8, 8] x) => (float[4] y) { a = MatMul(x, w) y = Det(a) }"
    report = lpconvert.to_fp16(save(tmp_path, parse(text, w=weight(rng, 8, 8))), target="tensorrt")
    assert report.written and report.engine.built is False and not kernels(report)
    assert any("does not build either" in x and "Det 'y'" in x for x in report.warnings)


def test_a_result_that_does_not_build_fails_and_is_not_written(tmp_path, rng, monkeypatch):
    def crash_on_fp16(path, feed):
        graph = onnx.load(path).graph
        has_fp16 = any(x.data_type == onnx.TensorProto.FLOAT16 for x in graph.initializer)
        if has_fp16 and any(node.op_type == "Relu" for node in graph.node):
            raise BuildError("the builder crashed with status -11.")
        return build_engine(path, feed)

    monkeypatch.setattr(engines, "build_engine", crash_on_fp16)
    report = lpconvert.to_fp16(save(tmp_path, dense(rng)[0]), target="tensorrt")
    assert report.passed is False
    assert "The original builds, but TensorRT first fails at Relu 'h'" in refusal(report)
    assert not (tmp_path / "model.fp16.onnx").exists()


def test_attention_as_one_op_has_its_kernel(tmp_path):
    text = """g(float[1, 2, 32, 64] x) => (float[1, 2, 32, 64] y) {
        q = Tanh(x) a = Attention(q, x, x) y = Relu(a) }"""
    report = lpconvert.to_fp16(save(tmp_path, parse(text, 23)), target="tensorrt")
    assert kernels(report) == {"a": "fp16 fused attention"}


def test_a_file_that_the_parser_cannot_read_is_a_build_error(tmp_path):
    with pytest.raises(BuildError, match="missing"):
        build_engine(tmp_path / "missing.onnx", {})


def other_tools(tmp_path, rng, edit, model=residual):
    """A valid file of ours, changed as another tool might have written it, and compared."""
    proto, feeds = model(rng)
    result = quantize(tmp_path, proto, feeds, target="tensorrt", engine=False, min_sqnr=15)
    edit(edited := result.proto)
    onnx.save(edited, result.path)
    options = {"eval": feeds, "min_sqnr": 15}
    assert lpconvert.compare_models(result.original, result.path, **options).engine is None
    return lpconvert.compare_models(result.original, result.path, target="tensorrt", **options)


def test_compare_names_the_kernels_of_nodes_without_names(tmp_path, rng):
    def forget_names(proto):
        for node in proto.graph.node:
            node.name = ""

    report = other_tools(tmp_path, rng, forget_names)
    assert report.passed and kernels(report) == KERNELS["residual"]


def test_compare_reports_a_product_that_fell_back_to_float(tmp_path, rng):
    def transpose_a_convolution(proto):
        conv = next(node for node in proto.graph.node if node.name == "c4")
        restore = next(node for node in proto.graph.node if node.output[0] == conv.input[1])
        stored = next(x for x in proto.graph.initializer if x.name == restore.input[0])
        swapped = onnx.numpy_helper.to_array(stored).swapaxes(0, 1)
        stored.CopyFrom(onnx.numpy_helper.from_array(swapped, stored.name))
        conv.op_type, restore.attribute[0].i = "ConvTranspose", 1

    report = other_tools(tmp_path, rng, transpose_a_convolution)
    node = next(node for node in report.nodes if node.name == "c4")
    assert (node.precision, node.storage) == ("fp16", "int8") and report.passed
    assert any("c4 (fp16 transposed convolution)" in warning for warning in report.warnings)


def test_compare_fails_a_file_that_only_onnx_runtime_takes(tmp_path, rng):
    proto, feeds = dense(rng)
    result = quantize(tmp_path, proto, weights_only=True)
    report = lpconvert.compare_models(result.original, result.path, eval=feeds, target="tensorrt")
    assert report.passed is False and "Quantized constant" in refusal(report)
    result = quantize(tmp_path, proto, feeds, target="generic")
    report = lpconvert.compare_models(result.original, result.path, eval=feeds, target="tensorrt")
    assert report.passed is False and "zero point" in refusal(report)
