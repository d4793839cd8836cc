"""Models published in fp16, bf16 or float64 convert, and keep their interface."""

from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert.runtime import Runtime
from tests.commands.test_intake import CONVERSIONS, feeds, normal, run_file, saved
from tests.helpers import parse, prepared, sqnr_db

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "double": np.float64}
W = normal(3, 128, 128) / 11
SAMPLES = feeds(32, 128)


def with_weights(text, kind, folder, **weights):
    proto = parse(text, 22)
    for name, array in weights.items():
        proto.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype(TYPES[kind]), name)
        )
    return saved(proto, folder)


def published(kind, folder):
    text = f"""g({kind}[32, 128] x) => ({kind}[32, 128] y, {kind}[32, 128] b, float[32, 128] f) {{
        a = MatMul(x, w0) b = Tanh(a) c = MatMul(b, w1) f = Cast<to = 1>(c) s = Sigmoid(f)
        d = CastLike(s, x) y = MatMul(d, w2) }}"""
    return with_weights(text, kind, folder, w0=W[0], w1=W[1], w2=W[2])


def interface(path):
    graph = onnx.load(path).graph
    return [(info.name, info.type) for info in (*graph.input, *graph.output)]


def products(report):
    return Counter(node.precision for node in report.nodes if node.op_type.startswith("MatMul"))


@pytest.mark.parametrize(
    ("kind", "precision", "size"),
    [
        *[("float16", "int8", 0.6), ("float16", "bf16", 1.02)],
        *[("bfloat16", "int8", 0.6), ("bfloat16", "fp16", 1.02)],
        *[("double", "int8", 0.15), ("double", "fp16", 0.26), ("double", "bf16", 0.26)],
    ],
)
def test_it_converts_and_keeps_its_interface(kind, precision, size, tmp_path):
    path, result = published(kind, tmp_path), tmp_path / f"model.{precision}.onnx"
    report = CONVERSIONS[precision](path, calib=SAMPLES)
    assert report.passed and products(report)[precision] == 3 and report.size_ratio < size
    assert not [x for x in report.warnings if "evidence" in x]
    assert interface(result) == interface(path)
    x = SAMPLES[0]["x"]
    exact = 1 / (1 + np.exp(-np.tanh(x @ W[0]) @ W[1])) @ W[2]
    assert sqnr_db(exact, run_file(result, {"x": x})["y"]) > 25
    assert lpconvert.compare_models(path, result, eval=SAMPLES).passed


@pytest.mark.parametrize(("kind", "precision"), [("float16", "fp16"), ("bfloat16", "bf16")])
def test_a_model_in_the_wanted_type_is_unchanged(kind, precision, tmp_path):
    text = f"g({kind}[32, 128] x) => ({kind}[32, 128] y) {{ y = MatMul(x, w) }}"
    report = CONVERSIONS[precision](with_weights(text, kind, tmp_path, w=W[0]), calib=SAMPLES)
    assert not report.changed and report.size_ratio < 1.01


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
@pytest.mark.parametrize(("excluded", "size"), [(["a", "c"], 0.88), (["*"], 1.01)])
def test_weights_that_are_not_quantized_do_not_grow(kind, excluded, size, tmp_path):
    path = published(kind, tmp_path)
    report = lpconvert.to_int8(path, calib=SAMPLES, exclude_nodes=excluded)
    assert report.size_ratio < size and report.changed == (excluded != ["*"])
    assert interface(report.model.path) == interface(path)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("precision", CONVERSIONS)
def test_a_weight_behind_a_cast_converts(kind, precision, tmp_path):
    text = """g(float[32, 128] x) => (float[32, 128] y) {
        u = Cast<to = 1>(w0) v = Cast<to = 1>(w1) t = Transpose(v)
        a = MatMul(x, u) b = Relu(a) y = MatMul(b, t) }"""
    path = with_weights(text, kind, tmp_path, w0=W[0], w1=W[1])
    report = CONVERSIONS[precision](path, calib=SAMPLES)
    assert report.passed and products(report)[precision] == 2
    assert report.size_ratio < (0.6 if precision == "int8" else 1.03)


def test_a_small_part_in_fp16_stays_as_it_is(tmp_path):
    text = """g(float[32, 128] x) => (float[32, 8] y) {
        a = MatMul(x, w) h = Cast<to = 10>(a) m = MatMul(h, small) y = Cast<to = 1>(m) }"""
    path = saved(parse(text, w=W[0], small=W[1, :, :8].astype(np.float16)), tmp_path)
    counts = products(lpconvert.to_int8(path, calib=SAMPLES))
    assert (counts["int8"], counts["fp16"]) == (1, 1)


def test_float64_without_a_kernel_is_measured_on_a_copy_and_says_so(tmp_path):
    text = "g(double[1, 8, 4, 4] x) => (double[1, 8, 4, 4] y) { c = Conv(x, k) y = Softsign(c) }"
    path = with_weights(text, "double", tmp_path, k=normal(8, 8, 1, 1))
    report = lpconvert.to_fp16(path, calib=feeds(1, 8, 4, 4))
    assert report.passed and any("The reference is a copy" in x for x in report.warnings)


def test_a_session_takes_and_gives_bf16():
    model = prepared(
        "g(bfloat16[2] x, float[1] z) => (bfloat16[2] y, float[1] n) { y = Identity(x) n = Neg(z) }"
    )
    results = Runtime().open(model).run({"x": np.float32([1.5, 257]), "z": [1.0]})
    assert results["y"].tolist() == [1.5, 256] and results["n"] == -1


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("fill", [-65504, -np.inf])
@pytest.mark.parametrize("masking", ["Add(a, fed)", "Where(is_masked, m, a)"])
def test_a_mask_at_fp16s_limit_survives_bf16(masking, fill, tmp_path):
    text = f"""g(float16[32, 128] x, float16[128] fed) => (float16[32, 128] y) {{
        a = MatMul(x, w) is_masked = Cast<to = 9>(fed) y = {masking} }}"""
    mask = np.where(np.arange(128) < 9, fill, 0).astype(np.float16)
    samples = [sample | {"fed": mask} for sample in SAMPLES]
    path = with_weights(text, "float16", tmp_path, w=W[0], m=mask)
    report = lpconvert.to_bf16(path, calib=samples)
    assert report.passed and report.ops["MatMul"]["bf16"] == 1
    assert (run_file(tmp_path / "model.bf16.onnx", samples[0])["y"][:, :9] == fill).all()


def test_an_output_that_no_mask_reaches_is_only_cast(tmp_path):
    report = lpconvert.to_bf16(published("float16", tmp_path), calib=SAMPLES)
    assert "Where" not in {node.op_type for node in onnx.load(report.model.path).graph.node}


def stamped(kind, head, folder):
    text = f"g({kind}[32, 128] x) => (double[32, 128] y) {{ {head} y = MatMul(d, w) }}"
    constants = {"w": W[0], "start": np.array(1.7e9), "unit": np.array(60)}
    dtype = np.int64 if kind == "int64" else np.float64
    samples = [{"x": (np.float64(20) * x["x"] + 1.7e9).astype(dtype)} for x in SAMPLES]
    return with_weights(text, "double", folder, **constants), samples


@pytest.mark.parametrize("precision", CONVERSIONS)
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("double", "s = Sub(x, start) d = Div(s, unit)"),
        ("double", "u = Div(x, unit) m = ReduceMean(u) s = Sub(u, m) t = Tanh(u) d = Mul(s, t)"),
        ("double", "s = Sub(x, start) d = Softsign(s)"),  # the original has no kernel
        ("int64", "c = Cast<to = 11>(x) d = Sub(c, start)"),
    ],
)
def test_an_offset_is_taken_off_in_float64(kind, head, precision, tmp_path):
    path, samples = stamped(kind, head, tmp_path)
    report = CONVERSIONS[precision](path, calib=samples)
    assert report.passed and products(report)[precision] == 1
    assert interface(report.model.path) == interface(path)
    assert not [x for x in report.warnings if "needs float64" in x or "evidence" in x]


def test_a_model_that_needs_float64_elsewhere_is_told_so(tmp_path):
    path, samples = stamped("double", "a = Abs(x) d = Sub(a, start)", tmp_path)
    report = lpconvert.to_fp16(path, calib=samples)
    assert report.passed is False and any("needs float64" in x for x in report.warnings)
