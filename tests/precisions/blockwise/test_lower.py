"""Every written form computes what numpy does with the dequantized weights."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.graph.inference import infer_types
from lpconvert.graph.serde import to_proto
from lpconvert.graph.tensor_slots import tensor_slots
from lpconvert.graph.walk import all_nodes, op_names
from lpconvert.plan import Precision
from lpconvert.precisions.blockwise.lower import blockwise_form, lower_blockwise
from lpconvert.quant.block_rounding import round_blocks
from lpconvert.quant.blocks import BlockFormat
from lpconvert.quant.quantized_weight import QuantizedWeight
from lpconvert.runtime import Runtime
from lpconvert.target import choose_target

TARGETS = ["cpu", "cuda", "generic", "tensorrt"]
SEEDED = settings(max_examples=12, derandomize=True, deadline=None, database=None)


def build(text, **arrays):
    model = ir.from_onnx_text(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    stored = {x: ir.val(x, const_value=ir.tensor(y, name=x)) for x, y in arrays.items()}
    for value in stored.values():
        value.type, value.shape = ir.TensorType(value.const_value.dtype), value.const_value.shape
        model.graph.register_initializer(value)
    for node in all_nodes(model.graph):
        node.name = node.outputs[0].name + "_node"
        for slot, value in enumerate(node.inputs):
            node.replace_input_with(slot, stored.get(value.name, value))
    infer_types(model)
    return model


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def rounded(matrix, target, bits=4, block=32, zero_points=True):
    if target.blocks.int8_by_channel and bits == 8:
        block = matrix.shape[1]
    return round_blocks(
        matrix, BlockFormat(bits, block, zero_points and not target.blocks.symmetric)
    )


def lowered(model, weights, target):
    result = lower_blockwise(blockwise_form(model, target), weights, target.blocks)
    onnx.checker.check_model(to_proto(result), full_check=True)
    assert set(weights) <= {node.name for node in all_nodes(result.graph)}
    return result


def assert_products_match(got, data, matrix, bias=0):
    """To within the rounding of the input to int8."""
    bound = np.abs(data).max(initial=0) / 254 * np.abs(matrix).sum(1) + 1e-4
    assert got.shape == (want := data @ matrix.T + bias).shape
    assert (np.abs(got - want) <= bound).all()


def int4(name, runtime_ops=None):
    return choose_target(name, Precision.INT4, runtime_ops)


FORMATS = {
    "k": st.integers(1, 170),
    "channels": st.integers(1, 21),
    "bits": st.sampled_from([4, 8]),
    "block": st.sampled_from([16, 32, 64, 128, 256]),
    "zero_points": st.booleans(),
}


@pytest.mark.parametrize("name", TARGETS)
@SEEDED
@given(rows=st.sampled_from([(), (0,), (1,), (5,), (2, 3)]), **FORMATS)
def test_matmul(name, rows, k, channels, **form):
    target, matrix, data = int4(name), normal(channels, k), normal(*rows, k)
    dims = "".join(f"d{axis}," for axis in range(len(rows)))
    text = f"g(float[{dims}{k}] x) => (float[{dims}{channels}] y) {{ y = MatMul(x, w) }}"
    weight = rounded(matrix, target, **form)
    model = lowered(build(text, w=matrix.T), {"y_node": weight}, target)
    assert_products_match(Runtime().open(model).run({"x": data})["y"], data, weight.dequantized())


@pytest.mark.parametrize("name", TARGETS)
@SEEDED
@given(transposed=st.booleans(), has_bias=st.booleans(), **FORMATS)
def test_gemm(name, transposed, has_bias, k, channels, **form):
    target, matrix, data, bias = int4(name), normal(channels, k), normal(3, k), normal(channels)
    gemm = f"Gemm<transB = {int(transposed)}>(x, w{', b' * has_bias})"
    text = f"g(float[n,{k}] x) => (float[n,{channels}] y) {{ y = {gemm} }}"
    weight = rounded(matrix, target, **form)
    model = build(text, w=matrix if transposed else matrix.T, b=bias)
    got = Runtime().open(lowered(model, {"y_node": weight}, target)).run({"x": data})["y"]
    assert_products_match(got, data, weight.dequantized(), bias * has_bias)


@pytest.mark.parametrize("name", TARGETS)
@SEEDED
@given(
    index_type=st.sampled_from(["int32", "int64"]),
    shape=st.sampled_from([(), (0,), (7,), (2, 9)]),
    is_tied=st.booleans(),
    **FORMATS,
)
def test_table(name, index_type, shape, is_tied, k, channels, **form):
    target, table = int4(name), normal(channels, k)
    ids = np.random.default_rng(k).integers(-channels, channels, shape).astype(index_type)
    dims = [f"d{axis}" for axis in range(len(shape))]
    ids_type = f"{index_type}[{','.join(dims)}]" if dims else index_type
    rows, scores = (",".join([*dims, str(last)]) for last in (k, channels))
    text = f"""g({ids_type} ids) => (float[{rows}] rows, float[{scores}] y)
        {{ rows = Gather(table, ids) y = MatMul(rows, w) }}"""
    weight = rounded(table, target, **form)
    weights = {"rows_node": weight} | ({"y_node": weight} if is_tied else {})
    model = lowered(build(text, table=table, w=table.T), weights, target)
    got = Runtime().open(model).run({"ids": ids})
    np.testing.assert_allclose(got["rows"], weight.dequantized()[ids], rtol=1e-6)
    assert_products_match(got["y"], got["rows"], weight.dequantized() if is_tied else table)


BRANCHES = """g(int64[n] ids, bool c) => (float[n,64] y) {
    y = If(c) <
        then_branch = a() => (float[n,64] p) { r = Gather(table, ids) p = MatMul(r, w) },
        else_branch = b() => (float[n,64] q) { s = Gather(table, ids) t = Neg(s) q = MatMul(t, w) }
    >
}"""


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("bits", [4, 8])
def test_branches_and_a_tied_table_share_one_copy(name, bits):
    target, table, ids = int4(name), normal(64, 256), np.arange(5)
    weight = rounded(table, target, bits, block=64)
    weights = {f"{x}_node": weight for x in "rpsq"}
    model = lowered(build(BRANCHES, table=table, w=table.T), weights, target)
    stored = [slot.tensor.nbytes for slot in tensor_slots(model)]
    copies = 2 if name == "tensorrt" else 1  # whose branches cannot read it from outside
    assert [size for size in stored if size > table.size / 4] == [weight.packed.nbytes] * copies
    session, matrix = Runtime().open(model), weight.dequantized()
    for sign in (1, -1):
        got = session.run({"ids": ids, "c": np.array(sign > 0)})["y"]
        assert_products_match(got, sign * matrix[ids], matrix)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zero_points", [False, True])
def test_onnx_runtime_finds_its_kernel_in_the_standard_form(bits, zero_points):
    text = """g(int64[n] ids) => (float[n,64] y) {
        rows = Gather(table, ids) x = Tanh(rows)
        hidden = Gemm<transB = 1>(x, v, b) y = MatMul(hidden, w) }"""
    target, table, square = int4("generic"), normal(64, 96), normal(96, 96)
    tied, other = (rounded(x, target, bits, zero_points=zero_points) for x in (table, square))
    weights = {"rows_node": tied, "hidden_node": other, "y_node": tied}
    model = lowered(build(text, table=table, w=table.T, v=square, b=normal(96)), weights, target)
    assert not any("." in op for op in op_names(model))
    graph = Runtime().optimised_graph(model)
    assert [x.op_type for x in graph.node].count("MatMulNBits") == 2
    stored = {tensor.name for tensor in graph.initializer}
    assert not any(x.op_type == "DequantizeLinear" and x.input[0] in stored for x in graph.node)


@pytest.mark.parametrize("runtime_ops", [True, False])
def test_layers_with_one_dynamic_scale(runtime_ops):
    text = """g(float[n,40] x) => (float[n,40] p, float[n,40] q, float[n,40] y) {
        p = MatMul(x, w) q = Gemm(x, w, b) y = Gemm<transB = 1>(q, w, b) }"""
    target, data, bias = int4("cpu", runtime_ops), normal(3, 40), normal(40)
    values = np.random.default_rng(0).integers(-64, 64, (40, 40)).astype(np.int8)
    weight = QuantizedWeight(values, np.abs(normal(1, 40)) / 64)
    matrix = (values * weight.scales).T
    weights = {"p_node": QuantizedWeight(values, weight.scales), "q_node": weight, "y_node": weight}
    model = lowered(build(text, w=matrix, b=bias), weights, target)
    assert any("." in op for op in op_names(model)) == runtime_ops
    got = Runtime().open(model).run({"x": data})
    assert_products_match(got["p"], data, matrix)
    assert_products_match(got["q"], data, matrix, bias)
    assert_products_match(got["y"], got["q"], matrix, bias)
    assert sorted(x.op_type for x in Runtime().optimised_graph(model).node) == [
        "DynamicQuantizeLinear",
        "DynamicQuantizeMatMul",
        *["MatMulIntegerToFloat"] * 2,
    ]
