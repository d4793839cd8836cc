"""Other tools' number formats are reported as what they are."""

import json
from pathlib import Path

import jsonschema
import ml_dtypes
import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert.plan import narrowest
from lpconvert.report import from_json, render
from tests.evaluate.test_op_precisions import described, precisions
from tests.helpers import parse
from tests.report.test_formats import SCHEMA, rows, shown

MICROSOFT = ["com.microsoft"]
FORMATS = [
    (np.int16, "int16"),
    (np.uint16, "int16"),
    (np.uint8, "int8"),
    (ml_dtypes.int4, "int4"),
    (ml_dtypes.uint4, "int4"),
    (ml_dtypes.float8_e4m3fn, "fp8"),
    (ml_dtypes.float8_e5m2, "fp8"),
]


def layer(activations, weights, domain=""):
    return described(
        f"""g(float[4, 4] x) => (float[4, 4] y) {{
            xq = {domain}QuantizeLinear(x, s, z)
            moved = Transpose(xq)
            xd = {domain}DequantizeLinear(moved, s, z)
            w = {domain}DequantizeLinear(stored, s)
            b = {domain}DequantizeLinear(bias, s)
            product = Gemm(xd, w, b)
            clamp = Relu(product)
            pq = {domain}QuantizeLinear(clamp, s, z)
            pd = {domain}DequantizeLinear(pq, s, z)
            sum = Add(pd, xd)
            sq = {domain}QuantizeLinear(sum, s, z)
            y = {domain}DequantizeLinear(sq, s, z)
        }}""",
        opset=21,
        domains=MICROSOFT,
        s=np.float32(0.1),
        z=np.zeros((), activations),
        stored=np.ones((4, 4), weights),
        bias=np.ones(4, np.int32),
    )


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize(("dtype", "name"), FORMATS)
def test_quantizers_and_what_lies_between_count_in_their_format(dtype, name, domain):
    nodes = layer(dtype, dtype, domain).values()
    assert {(node.precision, node.storage) for node in nodes} == {(name, None)}


@pytest.mark.parametrize(
    ("activations", "weights", "expected"),
    [(np.uint16, np.int8, ("int16", "int8")), (np.uint8, ml_dtypes.int4, ("int8", "int4"))],
)
def test_a_product_counts_in_its_wider_operand(activations, weights, expected):
    product = layer(activations, weights)["product"]
    assert (product.precision, product.storage) == expected


@pytest.mark.parametrize("widen", ["DequantizeLinear(stored, s)", "Cast<to = 1>(stored)"])
@pytest.mark.parametrize(("dtype", "name"), FORMATS)
def test_weights_alone_set_the_storage(dtype, name, widen):
    text = f"g(float[4, 4] x) => (float[4, 4] y) {{ w = {widen}  y = MatMul(x, w) }}"
    product = described(text, opset=21, s=np.float32(1), stored=np.ones((4, 4), dtype))["y"]
    assert (product.precision, product.storage) == ("fp32", name)


def test_a_quantizer_without_a_zero_point_counts_in_its_output_type():
    text = """g(float[4] x) => (float[4] y) {
        q = QuantizeLinear<output_dtype = 22>(x, s)  y = DequantizeLinear(q, s) }"""
    assert precisions(text, opset=21, s=np.float32(1)) == {"q": "int4", "y": "int4"}


def test_plain_int16_is_not_quantized():
    text = "g(int16[4] x) => (float[4] y) { a = Abs(x)  b = Identity(a)  y = Cast<to = 1>(b) }"
    assert precisions(text) == {"a": "other", "b": "other", "y": "fp32"}


def packed(bits, table=np.uint8):
    return parse(
        f"""g(int64[2] ids) => (float[2, 32] y) {{
            rows = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 32>(table, ids, s)
            product = com.microsoft.MatMulNBits<K = 32, N = 32, bits = {bits}, block_size = 32>(
                rows, w, s)
            y = Tanh(product)
        }}""",
        opset=21,
        domains=MICROSOFT,
        table=np.ones((32, 4 * bits if table is np.uint8 else 32), table),
        w=np.ones((32, 1, 4 * bits), np.uint8),
        s=np.ones((32, 1)),
    )


@pytest.mark.parametrize(
    ("bits", "table"), [(2, np.uint8), (4, np.uint8), (4, ml_dtypes.int4), (8, np.uint8)]
)
def test_packed_weights_count_by_their_bits_in_every_format(tmp_path: Path, bits, table):
    onnx.save(packed(bits, table), tmp_path / "model.onnx")
    report, name = lpconvert.inspect_model(tmp_path / "model.onnx"), f"int{bits}"
    assert [node.precision for node in report.nodes] == [name, name, "fp32"]
    columns = list(dict.fromkeys(["fp32", "fp16", "bf16", "int8", name, "other"]))
    assert all(list(counts) == columns for counts in report.ops.values())
    assert ["Op", *columns] in rows(shown(report))
    assert f"| {' | '.join(columns)} |" in render(report, ".md")
    assert f'data-color="{name}">2<' in render(report, ".html")
    assert f"MatMulNBits,{name}" in render(report, ".csv")
    jsonschema.validate(json.loads(render(report, ".json")), SCHEMA)
    assert from_json(render(report, ".json")).ops == report.ops


def test_the_narrowest_precision_passes_over_what_is_no_format():
    assert narrowest(["fp16", "int4", "int8", "other", None]) == "int4"
    assert narrowest(["other", None]) == "fp32"
