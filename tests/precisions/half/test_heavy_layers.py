"""Layers with packed weights are lowered, and any heavy layer that is not is named."""

from itertools import pairwise

import numpy as np
import onnx
import pytest

from tests.cli.project import WIDTH, enter_project, report_of, save, save_network, save_samples
from tests.helpers import parse
from tests.precisions.half.support import convert, graph, normal

BLOCKS = WIDTH // 32
_SIZES = f"K = {WIDTH}, N = {WIDTH}, block_size = 32"
_NBITS = f"com.microsoft.MatMulNBits<{_SIZES}, bits = 4>"
PACKED = {
    "plain": f"y = {_NBITS}(x, packed, scales)",
    "zero points and bias": f'y = {_NBITS}(x, packed, scales, points, "", bias)',
    "float zero points": f"y = {_NBITS}(x, packed, scales, offsets)",
    "8 bits": f"y = com.microsoft.MatMulNBits<{_SIZES}, bits = 8>(x, wide, scales)",
    "nf4": f"y = com.microsoft.MatMulBnb4<{_SIZES}, quant_type = 1>(x, flat, peaks)",
    "tied table": f"""e = com.microsoft.GatherBlockQuantized<block_size = 32>(table, ids, scales)
        h = Add(e, x) y = {_NBITS}(h, packed, scales)""",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


@pytest.mark.parametrize(("command", "dtype"), [("fp16", "FLOAT16"), ("bf16", "BFLOAT16")])
@pytest.mark.parametrize("form", PACKED)
def test_a_layer_with_packed_weights_computes_in_16_bits(rng, form, command, dtype):
    packed = rng.integers(0, 256, (WIDTH, BLOCKS, 16), np.uint8)
    integers = {
        "packed": packed,
        "table": packed.reshape(WIDTH, -1),
        "flat": packed.reshape(-1),
        "wide": rng.integers(0, 256, (WIDTH, BLOCKS, 32), np.uint8),
        "points": rng.integers(0, 256, (WIDTH, BLOCKS // 2), np.uint8),
    }
    scales = rng.uniform(0.015, 0.025, (WIDTH, BLOCKS))
    floats = {"scales": scales, "peaks": scales.ravel(), "offsets": scales * 400}
    interface = f"(float[8, {WIDTH}] x, int64[8] ids) => (float[8, {WIDTH}] y)"
    text, bias = f"m {interface} {{ {PACKED[form]} }}", normal(WIDTH)
    save(parse(text, 21, ["com.microsoft"], bias=bias, **integers, **floats), "model.onnx")
    save_samples("ids", [{"x": normal(8, WIDTH), "ids": rng.integers(0, WIDTH, 8)}])
    report = report_of(f"{command} --calib ids -o out.onnx")
    assert report["passed"] and not report["search"]["kept"]
    stored = onnx.load("out.onnx").graph.initializer
    assert {onnx.TensorProto.DataType.Name(x.data_type) for x in stored} == {"UINT8", dtype}
    for tensor in stored:
        if tensor.name in integers:
            assert np.array_equal(onnx.numpy_helper.to_array(tensor), integers[tensor.name])


def left_out(notes):
    return [note for note in notes if note.startswith("Heavy layers are left out")]


def test_layers_that_overflow_are_named_together():
    names = ["x", *(f"h{index}" for index in range(12))]
    body = " ".join(f"{y} = MatMul({x}, B)" for x, y in pairwise(names))
    model = graph(body, "float[4, 64] x", "float[4, 64] h11", B=normal(64, 64, std=1 / 8))
    (note,) = left_out(convert(model, samples=[{"x": normal(4, 64, std=1e6)}]).recipe.notes)
    assert (
        "of fp16. h0 (MatMul), h1 (MatMul), h2 (MatMul) and 9 more, with 100% of the work" in note
    )
    assert "fp16 ends at 65504" in note


def test_a_layer_without_a_kernel_is_named_though_its_weights_are_stored():
    model = graph(
        "y = LSTM<hidden_size = 64>(x, A, B)",
        "float[t, 1, 64] x",
        "float[t, 1, 1, 64] y",
        A=normal(1, 256, 64, std=0.1),
        B=normal(1, 256, 64, std=0.1, seed=1),
    )
    (note,) = left_out(convert(model, "bf16").recipe.notes)
    assert "of bf16. y (LSTM), with 100% of the work: LSTM has no bf16 form at opset 17." in note
    assert not left_out(convert(model, "fp16").recipe.notes)


def test_an_unknown_op_with_a_large_weight_is_named():
    model = graph("a = MatMul(x, W) y = my.Op(a, B)", domains=["my"], B=normal(64, 64))
    (note,) = left_out(convert(model).recipe.notes)
    assert "y (my.Op), with 98% of the weights: No op list holds my.Op." in note


@pytest.mark.parametrize("options", ["", "--target cpu", "--exclude-nodes first"])
def test_what_was_asked_for_draws_no_warning(options):
    assert not left_out(report_of(f"fp16 {options}")["warnings"])


def test_the_warning_reaches_the_report():
    save_network("model.onnx", gain=1e6)
    (note,) = left_out(report_of("fp16 --calib calib")["warnings"])
    assert "first (MatMul)" in note
