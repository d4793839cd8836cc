"""Whatever ONNX Runtime runs is taken, and is measured against the file itself."""

import numpy as np
import onnx
import onnxruntime
import pytest

import lpconvert
from lpconvert.commands.as_written import open_as_written
from lpconvert.errors import ModelError
from lpconvert.passes import fold_constants
from lpconvert.runtime import Runtime
from tests.helpers import parse, sqnr_db

CONVERSIONS = {"fp16": lpconvert.to_fp16, "bf16": lpconvert.to_bf16, "int8": lpconvert.to_int8}
MICROSOFT = ["com.microsoft"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def feeds(*shape):
    return [{"x": normal(*shape, seed=seed)} for seed in range(8)]


def saved(proto, folder):
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def network(middle, opset=17, domains=(), more="", **constants):
    """`middle` turns `a` into `b`, between two dense layers."""
    text = f"""g(float[16, 128] x) => (float[16, 128] y{more}) {{
        a = MatMul(x, w1) {middle} y = MatMul(b, w2) }}"""
    w1, w2 = normal(2, 128, 128) / 11
    return parse(text, opset, domains, w1=w1, w2=w2, **constants)


def run_file(path, feed):
    return open_as_written(path, Runtime()).session.run(feed)


def objections(report):
    return [warning for warning in report.warnings if "checker objects" in warning]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_mistake_in_prepare_fails_the_verdict_and_no_fusion(dtype, tmp_path, monkeypatch):
    evaluate = fold_constants.evaluate
    monkeypatch.setattr(fold_constants, "evaluate", lambda x: [-y for y in evaluate(x)])
    kind = "float" if dtype is np.float32 else "float16"
    text = f"""g({kind}[1, 4, 3, 3] x) => ({kind}[1, 4, 3, 3] y) {{
        k = Transpose<perm = [1, 0, 2, 3]>(w) c = Conv(x, k) y = BatchNormalization(c, v, v, v, v)
    }}"""
    proto = parse(text, w=normal(4, 4, 1, 1).astype(dtype), v=(abs(normal(4)) + 1).astype(dtype))
    report = lpconvert.to_bf16(saved(proto, tmp_path), calib=feeds(1, 4, 3, 3))
    assert report.passed is False and not report.written
    assert [fusion.status for fusion in report.fusions] == ["verified"]


def test_an_emulated_file_is_not_folded(tmp_path, monkeypatch):
    monkeypatch.setattr(fold_constants, "evaluate", lambda _: pytest.fail("it was folded"))
    text = "g(bfloat16[2] x) => (bfloat16[2] y) { c = Cast<to = 16>(w) n = Neg(c) y = Add(x, n) }"
    opened = open_as_written(saved(parse(text, w=[1.0, 2.0]), tmp_path), Runtime())
    assert opened.is_emulated and opened.session.run({"x": [3, 3]})["y"].tolist() == [2, 1]


def test_data_behind_a_link_is_the_users_file_too(tmp_path):
    blobs, snapshot = tmp_path / "models--a/blobs", tmp_path / "models--a/snapshots/1"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    onnx.save(
        network("b = Relu(a)"), blobs / "m", "protobuf", save_as_external_data=True, location="d"
    )
    (blobs / "d").rename(blobs / "hash")
    (snapshot / "model.onnx").symlink_to(blobs / "m")
    (snapshot / "d").symlink_to(blobs / "hash")
    assert open_as_written(snapshot / "model.onnx", Runtime()).refusal == ""


@pytest.mark.parametrize("precision", CONVERSIONS)
@pytest.mark.parametrize(
    ("op", "opset"),
    [("SimplifiedLayerNormalization", 11), ("LayerNormalization", 12), ("LayerNormalization", 14)],
)
def test_the_runtimes_norms_convert_with_a_warning(op, opset, precision, tmp_path):
    path = saved(network(f"b = {op}<axis = -1>(a, g)", opset, g=np.ones(128)), tmp_path)
    report = CONVERSIONS[precision](path, calib=feeds(16, 128))
    assert report.passed and report.ops["MatMul"][precision] == 2
    assert op in objections(report)[0]
    assert lpconvert.compare_models(path, report.model.path, eval=feeds(16, 128)).passed


@pytest.mark.parametrize("precision", CONVERSIONS)
def test_what_follows_a_signal_of_rank_two_converts(precision, tmp_path):
    middle = "f = Reshape(a, flat) s = STFT(f, step, window) p = Pad(s, pads) b = Reshape(p, rows)"
    constants = {"flat": [1, 2048], "step": 128, "rows": [16, 128], "pads": [0] * 8}
    proto = network(middle, window=np.hanning(126) / 8, **constants)
    report = CONVERSIONS[precision](saved(proto, tmp_path), calib=feeds(16, 128))
    assert report.passed and report.ops["MatMul"][precision] == 2
    assert "STFT" in objections(report)[0]


def test_types_are_inferred_through_a_sequence_after_an_unknown_op(tmp_path):
    middle = """n = SimplifiedLayerNormalization(a, g) s = SplitToSequence(n)
        c = ConcatFromSequence<axis = 0>(s) m = MatMul(c, w1) b = Relu(m)"""
    report = lpconvert.to_fp16(saved(network(middle, g=np.ones(128)), tmp_path))
    assert report.ops["MatMul"]["fp16"] == 3


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    "middle",
    ["b = Unheard(a)", "h = Cast<to = 10>(a) b = Add(a, h)", "h = Cast<to = 16>(a) b = Add(a, h)"],
)
def test_what_the_runtime_refuses_too_is_an_error(middle, verify, tmp_path):
    with pytest.raises(ModelError, match=r"not a valid model.*'b'.*ONNX Runtime cannot load"):
        lpconvert.to_fp16(saved(network(middle), tmp_path), verify=verify)


@pytest.mark.parametrize(("inside", "outside"), [(14, 17), (13, 18), (11, 13), (17, 14)])
def test_a_function_may_import_another_opset(inside, outside, tmp_path):
    proto = network("b = local.Act(a)", outside, ["local"])
    text = f'<domain: "local", opset_import: ["" : {inside}]> Act (u) => (v) {{ v = Relu(u) }}'
    proto.functions.append(onnx.parser.parse_function(text))
    report = lpconvert.to_fp16(saved(proto, tmp_path), calib=feeds(16, 128))
    assert report.passed and report.ops["Relu"]["fp16"] == 1


@pytest.mark.parametrize("precision", CONVERSIONS)
def test_text_constants_keep_their_text(precision, tmp_path):
    middle = """b = Relu(a) one = Constant<value_string = "größe">() two = Unsqueeze(one, axes)
        more = Constant<value_strings = ["猫", ""]>() text = Concat<axis = 0>(two, more)
        alone = Constant<value_string = "é">()"""
    proto = network(middle, more=", string[3] text, string alone", axes=[0])
    report = CONVERSIONS[precision](saved(proto, tmp_path), calib=feeds(16, 128))
    results = run_file(tmp_path / f"model.{precision}.onnx", feeds(16, 128)[0])
    assert report.passed and results["text"].tolist() == ["größe", "猫", ""]
    assert results["alone"] == "é"


@pytest.mark.parametrize("precision", CONVERSIONS)
def test_a_model_that_the_runtime_has_optimised_converts(precision, tmp_path):
    text = """g(float[1, 32, 16, 16] x) => (float[32, 128] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, k) r = Clip(c, low, high) f = Reshape(r, rows)
        g = Gemm(f, w, bias) t = LeakyRelu<alpha = 0.3>(g) m = MatMul(t, v) y = Mul(m, high)
    }"""
    weights = {"k": normal(32, 32, 3, 3) / 17, "w": normal(256, 128) / 16, "v": normal(128, 128)}
    proto = parse(text, low=0.0, high=2.0, rows=[32, 256], bias=normal(128), **weights)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "model.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in onnx.load(path).graph.node}
    target = {"target": "generic"} if precision == "bf16" else {}
    report = CONVERSIONS[precision](path, calib=feeds(1, 32, 16, 16), **target)
    assert report.passed and not [op for op in report.ops if op.startswith("Fused")]
    assert report.size_ratio < (0.35 if precision == "int8" else 0.55)


@pytest.mark.parametrize(
    "node",
    [
        'FusedConv<activation = "HardSigmoid", activation_params = [0.3, 0.4]>(x, k, v, x)',
        'FusedConv<activation = "Relu">(x, k)',
        "FusedMatMul<transA = 1, alpha = 0.5>(x, k2)",
        "FusedMatMul<transB = 1>(x, k2)",
        "FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    ],
)
def test_a_fused_product_is_spelled_out_unless_it_is_excluded(node, tmp_path):
    text = f"g(float[4, 4, 4, 4] x) => (float[4, 4, 4, 4] y) {{ y = com.microsoft.{node} }}"
    proto = parse(text, 17, MICROSOFT, k=normal(4, 4, 1, 1), k2=normal(4, 4), v=normal(4))
    path, feed, op = saved(proto, tmp_path), feeds(4, 4, 4, 4)[0], node.partition("<")[0]
    assert op not in lpconvert.to_fp16(path).ops
    results = (run_file(x, feed)["y"] for x in (path, tmp_path / "model.fp16.onnx"))
    assert sqnr_db(*results) > 50
    assert op in lpconvert.to_fp16(path, exclude_nodes=["y"]).ops


@pytest.mark.parametrize("denied", [False, True])
def test_scales_serve_fused_products_whatever_calibrate_was_told(denied, tmp_path):
    text = """g(float[1, 32, 16, 16] x) => (float[1, 32, 16, 16] y) {
        a = com.microsoft.FusedConv<activation = "Tanh", pads = [1, 1, 1, 1]>(x, k)
        y = com.microsoft.FusedConv<activation = "Relu", pads = [1, 1, 1, 1]>(a, k2) }"""
    k, k2 = normal(2, 32, 32, 3, 3) / 17
    path, samples = saved(parse(text, 11, MICROSOFT, k=k, k2=k2), tmp_path), feeds(1, 32, 16, 16)
    config, scales = tmp_path / "deny.yaml", tmp_path / "scales.json"
    config.write_text("ops: {deny: [com.microsoft.FusedConv]}")
    lpconvert.calibrate_model(path, calib=samples, output=scales, config=config if denied else None)
    report = lpconvert.to_int8(path, scales=scales, eval=samples)
    assert report.passed and report.ops["Conv"]["int8"] == 2
    assert "Conv" not in lpconvert.to_int8(path, scales=scales, config=config).ops
