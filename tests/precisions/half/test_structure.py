"""Any valid graph gives a valid graph."""

import numpy as np
import onnx
import pytest

from lpconvert.graph.serde import to_proto
from tests.helpers import op_counts, run
from tests.precisions.half.support import BF16, FP16, FP32, WEIGHTS, X, convert, graph, normal

IF = """a = MatMul(x, W)
    r = If(flag) <then_branch = t () => (float[4, 8] p) { p = MatMul(a, V) },
                  else_branch = e () => (float[4, 8] q) { q = %s }>
    y = MatMul(r, U)"""
BOTH = pytest.mark.parametrize("precision", ["fp16", "bf16"])


@BOTH
@pytest.mark.parametrize("flag", [True, False])
def test_if_ports_are_lowered_when_that_saves_casts(flag, precision):
    result = convert(graph(IF % "Identity(a)", "float[4, 8] x, bool flag"), precision)
    assert result.lowered == {"a", "p", "q", "r", "y"}
    assert result.casts == 2
    assert result.sqnr(x=X, flag=np.array(flag)) > 38


def test_if_ports_stay_when_an_fp32_value_would_be_rounded_on_its_way_out():
    model = graph(IF % "Exp(x)", "float[4, 8] x, bool flag", "float[4, 8] y, float[4, 8] r")
    result = convert(model)
    assert result.lowered == {"a", "p", "y"}
    np.testing.assert_allclose(result.run(x=X, flag=np.array(False))["r"], np.exp(X), rtol=1e-6)


@BOTH
def test_a_loop_carries_16_bit_state_and_casts_its_captures_outside(precision):
    body = """a = MatMul(x, W)
        y = Loop(steps, "", a) <
            body = b (int64 i, bool go, float[4, 8] h) => (bool on, float[4, 8] n) {
            on = Identity(go) m = MatMul(h, V) n = Add(m, x) }>"""
    result = convert(graph(body, steps=3), precision)
    assert result.lowered == {"a", "m", "n", "y"}
    assert result.casts == 2 == sum(node.op_type == "Cast" for node in result.model.graph)
    assert result.sqnr(x=X) > 38


@BOTH
def test_scan_state_and_slices(precision):
    body = """a = MatMul(x, W) first = MatMul(h0, U)
        last, y = Scan(first, a) <
            num_scan_inputs = 1, body = b (float[8] h, float[8] row) => (float[8] n, float[8] o) {
            m = MatMul(h, V) n = Add(m, row) o = Tanh(n) }>"""
    model = graph(body, "float[4, 8] x, float[8] h0", "float[4, 8] y, float[8] last")
    result = convert(model, precision, target="generic")
    assert {"last", "m", "n", "o"} <= result.lowered
    assert result.sqnr(x=X, h0=X[0]) > 38


def test_a_loop_that_collects_a_sequence():
    body = """empty = SequenceEmpty() a = MatMul(x, W)
        h, all = Loop(steps, "", a, empty) <
            body = b (int64 i, bool go, float[4, 8] s, seq(float[4, 8]) so_far)
            => (bool on, float[4, 8] n, seq(float[4, 8]) more) {
            on = Identity(go) n = MatMul(s, V) more = SequenceInsert(so_far, n) }>
        y = ConcatFromSequence<axis = 0>(all)"""
    result = convert(graph(body, outputs="float[8, 8] y", steps=2), config="aggressive")
    assert result.reasons("more", "y", "n") == ["sequence", "sequence", "allow"]
    assert result.sqnr(x=X) > 55


def test_the_body_of_a_sequence_map_keeps_its_interface():
    body = """s = SequenceConstruct(x, x)
        t = SequenceMap(s) <body = b (float[4, 8] item) => (float[4, 8] m) { m = MatMul(item, W) }>
        y = ConcatFromSequence<axis = 0>(t)"""
    result = convert(graph(body, outputs="float[8, 8] y"))
    assert result.lowered == {"m"}
    assert result.sqnr(x=X) > 55


def test_optionals():
    result = convert(
        graph("a = MatMul(x, W) o = Optional(a) b = OptionalGetElement(o) y = MatMul(b, V)")
    )
    assert result.reasons("a", "o", "b", "y") == ["allow", "sequence", "sequence", "allow"]
    assert result.sqnr(x=X) > 55


def test_a_map_output():
    body = "a = MatMul(x, P) p = Softmax(a) y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 5]>(p)"
    model = graph(body, outputs="seq(map(int64, float)) y", domains=["ai.onnx.ml"], P=normal(8, 2))
    result = convert(model)
    assert result.lowered == {"a", "p"}
    assert to_proto(result.model).graph.output[0].type == model.graph.output[0].type
    assert result.run(x=X)["y"][0] == pytest.approx(run(result.recipe.model, x=X)["y"][0], abs=1e-2)


def test_a_sparse_weight():
    model = graph("y = MatMul(x, S)")
    values = onnx.numpy_helper.from_array(np.float32([2, 3]), "S")
    indices = onnx.numpy_helper.from_array(np.int64([0, 9]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [8, 8]))
    result = convert(model)
    assert result.lowered == {"y"}
    np.testing.assert_allclose(result.run(x=X)["y"][:, :2], X[:, :2] * [2, 3], rtol=2e-3)


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_outputs_without_a_producer_or_listed_twice(keep_io_types):
    outputs = "float[4, 8] y, float[4, 8] x, float[8, 8] W, float[2] c, float[4, 8] y"
    model = graph("y = MatMul(x, W) c = Constant<value_floats = [0.1, 0.2]>()", outputs=outputs)
    result = convert(model, keep_io_types=keep_io_types)
    assert [x.name for x in result.model.graph.outputs] == ["y", "x", "W", "c", "y"]
    assert {x.dtype for x in result.model.graph.outputs} == {FP32 if keep_io_types else FP16}
    if keep_io_types:
        np.testing.assert_array_equal(result.run(x=X)["W"], WEIGHTS["W"])


def test_a_constant_that_is_an_output_and_a_weight():
    body = "c = Constant<value_float = 0.1>() a = MatMul(x, W) y = Mul(a, c)"
    for config in ("fp16", "aggressive"):
        result = convert(graph(body, outputs="float[4, 8] y, float c"), config=config)
        assert result.run(x=X)["c"] == np.float32(0.1)


def test_wrong_declared_shapes():
    model = graph("a = MatMul(x, W) y = MatMul(a, V)", outputs="float[7] y")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", FP32, [3, 3]))
    assert convert(model).sqnr(x=X) > 55


def test_cast_like_and_casts_of_the_models_own():
    body = (
        "a = MatMul(x, W) k = CastLike(n, a) b = Mul(a, k) c = Cast<to = 1>(b) y = Cast<to = 11>(c)"
    )
    result = convert(graph(body, outputs="double[4, 8] y", n=3))
    assert result.lowered == {"a", "b", "c", "y"}
    assert result.casts == 2
    assert result.sqnr(x=X) > 55


@BOTH
def test_a_model_that_is_partly_16_bit(precision):
    body = """h = Cast<to = 10>(x) a = MatMul(h, H) w = Cast<to = 1>(a)
        b = MatMul(w, V) c = MatMul(x, U) y = Add(b, c)"""
    result = convert(graph(body, H=WEIGHTS["W"].astype(np.float16)), precision, probes=[{"x": X}])
    assert result.reasons("a", "b", "c") == ["unchanged", "allow", "allow"]
    assert result.value("b").dtype == {"fp16": FP16, "bf16": BF16}[precision]
    assert result.casts == {"fp16": 2, "bf16": 4}[precision]
    assert result.sqnr(x=X) > 38


def test_onnx_runtimes_own_ops():
    body = """a = com.microsoft.FusedMatMul(x, W) b = com.microsoft.BiasGelu(a, g)
        n = com.microsoft.SkipLayerNormalization(b, a, g) r = Relu(n) y = MatMul(r, V)"""
    model = graph(
        body, "float[1, 4, 8] x", "float[1, 4, 8] y", domains=["com.microsoft"], g=normal(8)
    )
    result = convert(model)
    assert result.reasons("a", "b", "n", "y") == ["allow", "follow", "follow", "allow"]
    assert result.sqnr(x=X[None]) > 55
    assert run(result.model, x=X[None])["y"].shape == (1, 4, 8)


def test_metadata_survives():
    model = graph("y = MatMul(x, W)", opset=11)
    model.doc_string, model.producer_name, model.model_version = "doc", "maker", 3
    model.graph.doc_string, model.graph.node[0].doc_string = "graph doc", "node doc"
    model.graph.output[0].doc_string = "scores"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    written = to_proto(convert(model, "bf16").model)
    assert (written.doc_string, written.producer_name, written.model_version) == ("doc", "maker", 3)
    assert written.metadata_props == model.metadata_props
    assert (written.graph.doc_string, written.graph.output[0].doc_string) == ("graph doc", "scores")
    assert written.graph.node[1].doc_string == "node doc"


def test_a_deep_graph_needs_no_recursion():
    steps = " ".join(f"v{i + 1} = {'Relu' if i % 2 else 'Tanh'}(v{i})" for i in range(1200))
    result = convert(graph(f"v0 = MatMul(x, W) {steps} y = MatMul(v1200, V)"))
    assert op_counts(result.model)["Cast"] == 2


QDQ = """a = MatMul(x, U) q = QuantizeLinear(a, scale, zero) d = DequantizeLinear(q, scale, zero)
    w = DequantizeLinear(codes, step, zero) m = MatMul(d, w) y = Tanh(m)"""
CODES = np.random.default_rng(0).integers(-60, 60, (8, 8)).astype(np.int8)


def quantized(opset, step=2**-7):
    return graph(QDQ, opset=opset, scale=2**-5, step=step, zero=np.int8(0), codes=CODES)


@pytest.mark.parametrize(
    ("opset", "pairs"), [(13, set()), (19, {*"qdw"}), (21, {*"qdw"}), (23, {*"qdw"})]
)
def test_quantizers_go_16_bit_only_where_the_opset_allows(opset, pairs):
    result = convert(quantized(opset))
    assert result.lowered == {"a", "m", "y"} | pairs
    assert result.value("q").consumers()[0].op_type == "DequantizeLinear"
    np.testing.assert_array_equal(result.value("codes").const_value.numpy(), CODES)
    assert run(result.model, x=X)["y"].shape == X.shape
    assert result.sqnr(x=X) > 35


def test_a_scale_that_does_not_fit_keeps_only_its_own_node():
    result = convert(quantized(19, step=1e-6))
    assert result.reasons("w") == ["constant_range"]
    assert result.lowered == {"a", "q", "d", "m", "y"}


def test_for_tensorrt_no_cast_parts_a_product_from_its_quantizers():
    assert convert(quantized(13), target="tensorrt").reasons("a", "m") == ["allow", "prequantized"]
    result = convert(quantized(19), target="tensorrt")
    assert result.lowered == {"a", "q", "y"} and result.casts == 3
    assert [x.producer().op_type for x in result.value("m").producer().inputs] == [
        "DequantizeLinear"
    ] * 2


def test_a_weight_that_both_branches_cut_in_the_same_way_is_stored_once():
    body = """y = If(flag) <
        then_branch = t () => (float[4, 64] p) { c = Slice(B, start, end) p = MatMul(x, c) },
        else_branch = e () => (float[4, 64] q) { d = Slice(B, start, end) q = MatMul(x, d) }>"""
    constants = {"B": normal(9, 64), "start": [1], "end": [9]}
    result = convert(graph(body, "float[4, 8] x, bool flag", "float[4, 64] y", **constants))
    assert to_proto(result.model).ByteSize() < 9 * 64 * 4
    assert result.sqnr(x=X, flag=np.array(False)) > 55


def test_a_loop_still_runs_after_a_wrong_declared_shape_is_dropped():
    body = """y = Loop(steps, "", x) <
        body = b (int64 i, bool go, float[4, 8] state) => (bool on, float[4, 8] new)
        <float[4, 9] mixed> { on = Identity(go) mixed = MatMul(state, W) new = Tanh(mixed) }>"""
    assert convert(graph(body, steps=3)).sqnr(x=X) > 55


@pytest.mark.parametrize("excluded", [[], ["y"], ["t"]])
@pytest.mark.parametrize("order", ["1, 0, 2", "1, 2, 0"])
def test_a_transposed_batch_ahead_of_a_product_loads(order, excluded):
    """Without the guard, ONNX Runtime crashes the process."""
    body = f"a = MatMul(x, W) n = Softplus(a) t = Transpose<perm = [{order}]>(n) y = MatMul(t, V)"
    model = graph(body, "float[m, n, 8] x", "float[?, ?, 8] y")
    included = [] if "t" in excluded else ["t"]
    result = convert(model, exclude_nodes=excluded, include_nodes=included)
    assert result.value("t").consumers()[0].op_type == "Reshape"
    assert run(result.model, x=normal(8, 3, 8))["y"].shape == (3, 8, 8)
