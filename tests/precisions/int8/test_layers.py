"""Each kind of layer, from the public API to the kernel that runs it."""

import numpy as np
import pytest

import lpconvert
from tests import cases, judge
from tests.helpers import parse
from tests.precisions.int8.support import kernel, normal_feeds, quantize, weight

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "LSTM"}
CASES = [name for name in cases.CASES if name.startswith(("int8_", "lstm_"))]


@pytest.mark.parametrize("target", ["cpu", "generic", "tensorrt"])
@pytest.mark.parametrize("name", CASES)
def test_awkward_graphs(tmp_path, name, target):
    folder = cases.write_case(name, tmp_path)
    report = lpconvert.to_int8(
        folder / "model.onnx", calib=folder / "data", ignore_speed=True, target=target
    )
    scores = judge.judge(folder / "model.onnx", report.model.path, folder / "data")
    assert scores.get("sqnr_db", 0) >= 25, scores
    assert scores["weights_8bit"] >= 0.5 and scores["quantizers"] >= 1


@pytest.mark.parametrize("shape", ["8,128", "n,128", "2,4,128", "n,t,128"])
def test_a_product_with_a_bias_runs_on_integers_whatever_is_known_of_its_shape(
    tmp_path, rng, shape
):
    proto = parse(
        f"g(float[{shape}] x) => (float[{shape}] y) {{ m = MatMul(x, w) y = Add(m, b) }}",
        w=weight(rng, 128, 128),
        b=rng.normal(size=128),
    )
    feeds = normal_feeds(rng, x=(8, 128) if shape.count(",") == 1 else (2, 4, 128))
    result = quantize(tmp_path, proto, feeds)
    kernels = result.kernels()
    assert not FLOAT_KERNELS & set(kernels) and result.node("m").kernel in kernels
    assert result.node("m").precision == "int8" and result.sqnr_db(feeds) > 33


def test_a_residual_network_stays_in_eight_bits_from_end_to_end(tmp_path, rng):
    proto = parse(
        """g(float[1,16,16,16] x) => (float[1,256] y) {
            a = Conv<pads=[1,1,1,1]>(x, w1, b) r = Relu(a)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            c = Conv<pads=[1,1,1,1]>(p, w2, b) s = Add(c, p) t = Clip(s, zero, six)
            d = Conv<pads=[1,1,1,1]>(t, w3) g = GlobalAveragePool(d) f = Flatten(g)
            y = Gemm(f, w4) }""",
        w1=kernel(rng, 64, 16, 3, 3),
        w2=kernel(rng, 64, 64, 3, 3),
        w3=kernel(rng, 64, 64, 3, 3),
        w4=weight(rng, 64, 256),
        b=rng.normal(0, 0.1, 64),
        zero=0.0,
        six=6.0,
    )
    feeds = normal_feeds(rng, x=(1, 16, 16, 16))
    result = quantize(tmp_path, proto, feeds)
    kernels = result.kernels()
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QuantizeLinear"]) == (3, 1, 1)
    assert not {"Relu", "Clip", *FLOAT_KERNELS} & set(kernels)
    assert [result.node(name).kernel for name in "asy"] == ["QLinearConv", "QLinearAdd", "QGemm"]
    assert result.sqnr_db(feeds) > 30


@pytest.mark.parametrize(
    ("size", "attributes"),
    [
        ((1, 1), "group=1"),
        ((1, 1), "strides=[2,2]"),
        ((3, 2), "pads=[2,0,1,1], strides=[2,1], dilations=[2,1]"),
    ],
)
def test_a_small_convolution_with_float_readers_keeps_a_float_result(
    tmp_path, rng, size, attributes
):
    proto = parse(
        f"""g(float[n,31,h,w] x) => (float[n,64,a,b] y) {{
            c = Conv<{attributes}>(x, k, b) y = Tanh(c) }}""",
        k=kernel(rng, 64, 31, *size),
        b=rng.normal(size=64),
    )
    feeds = normal_feeds(rng, 8, x=(2, 31, 9, 8)) + normal_feeds(rng, 8, x=(1, 31, 10, 7))
    result = quantize(tmp_path, proto, feeds, ignore_speed=True)
    assert (
        result.node("c").kernel == "MatMulIntegerToFloat" and "DequantizeLinear" not in result.ops
    )
    assert result.sqnr_db(feeds) > 33


def test_a_lone_depthwise_convolution_is_only_stored_in_int8(tmp_path, rng):
    proto = parse(
        "g(float[1,32,16,16] x) => (float[1,32,14,14] y) { y = Conv<group=32>(x, w) }",
        w=kernel(rng, 32, 1, 3, 3),
    )
    feeds = normal_feeds(rng, x=(1, 32, 16, 16))
    node = quantize(tmp_path, proto, feeds).node("y")
    assert (node.precision, node.storage, node.reason) == ("fp32", "int8", "slower")
    assert quantize(tmp_path, proto, feeds, ignore_speed=True).node("y").kernel == "QLinearConv"


@pytest.mark.parametrize(("groups", "precision"), [(32, "fp32"), (2, "int8")])
def test_narrow_groups_keep_float_arithmetic(tmp_path, rng, groups, precision):
    proto = parse(
        f"""g(float[1,128,16,16] x) => (float[1,128,16,16] y) {{
            a = Conv(x, v) b = Conv<group={groups}, pads=[1,1,1,1]>(a, w) y = Conv(b, v) }}""",
        v=kernel(rng, 128, 128, 1, 1),
        w=kernel(rng, 128, 128 // groups, 3, 3),
    )
    result = quantize(tmp_path, proto, normal_feeds(rng, x=(1, 128, 16, 16)))
    assert result.node("b").precision == precision


def test_equalisation_rescues_a_depthwise_network(tmp_path, rng):
    spread = np.geomspace(0.01, 10, 32)
    proto = parse(
        """g(float[1,8,12,12] x) => (float[1,8,10,10] y) {
            a = Conv(x, w1) r = Relu(a) d = Conv<group=32>(r, w2) s = Relu(d) y = Conv(s, w3) }""",
        w1=kernel(rng, 32, 8, 1, 1) * spread[:, None, None, None],
        w2=kernel(rng, 32, 1, 3, 3),
        w3=kernel(rng, 8, 32, 1, 1) / spread[:, None, None],
    )
    feeds = normal_feeds(rng, x=(1, 8, 12, 12))
    result = quantize(tmp_path, proto, feeds, ignore_speed=True, search=False)
    assert result.sqnr_db(feeds) > 28 and "Mul" not in result.ops


def test_outlier_channels_are_smoothed_into_the_norm_before_them(tmp_path, rng):
    gain, offset = np.ones(64), np.zeros(64)
    gain[5], offset[9] = 80, 200
    proto = parse(
        """g(float[n,32,64] x) => (float[n,32,64] y) {
            h = LayerNormalization(x, g, o) m = MatMul(h, w) y = Add(m, b) }""",
        g=gain,
        o=offset,
        w=weight(rng, 64, 64) / (gain + offset)[:, None],
        b=np.zeros(64),
    )
    feeds = normal_feeds(rng, x=(1, 32, 64))
    result = quantize(tmp_path, proto, feeds, search=False)
    assert result.sqnr_db(normal_feeds(rng, x=(1, 32, 64))) > 28
    assert result.node("m").precision == "int8" and "Mul" not in result.ops


@pytest.mark.parametrize("target", ["cpu", "generic"])
@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("MatMul(x, w)", (3, 8, 33), (3, 33, 16)),
        ("MatMul(w, x)", (2, 32, 8), (16, 32)),
        ("Gemm<transA=1>(w, x)", (32, 8), (32, 16)),
        ("Conv<group=2>(x, w)", (1, 8, 9, 9), (6, 4, 3, 3)),
        ("Conv(x, w)", (1, 3, 5, 5, 5), (8, 3, 3, 3, 3)),
        ("ConvTranspose<strides=[2,2]>(x, w)", (1, 8, 5, 5), (8, 6, 2, 2)),
    ],
)
def test_each_weight_gets_a_scale_along_its_own_output_axis(tmp_path, rng, body, x, w, target):
    axis = {"MatMul(x": -1, "Gemm<tra": 1, "ConvTran": 1}.get(body[:8], 0)
    sizes = np.moveaxis(np.moveaxis(np.ones(w), axis, -1) * np.geomspace(1, 1e3, w[axis]), -1, axis)
    dims = ",".join("?" * len(x))
    proto = parse(
        f"g(float{list(x)} x) => (float[{dims}] y) {{ y = {body} }}", w=rng.normal(size=w) * sizes
    )
    feeds = normal_feeds(rng, x=x)
    result = quantize(tmp_path, proto, feeds, ignore_speed=True, target=target)
    (codes,) = [array for array in result.tensors(np.int8) if array.size == np.prod(w)]
    assert np.mean(codes == 0) < 0.05, "a shared scale would flush the small channels"
    assert result.sqnr_db(feeds) > 30


@pytest.mark.parametrize(
    "head", ["t = Transpose(table) y = MatMul(h, t)", "y = Gemm<transB=1>(h, table)"]
)
def test_an_output_layer_tied_to_the_embedding_is_stored_once(tmp_path, rng, head):
    proto = parse(
        f"""g(int64[n] ids) => (float[n,500] y) {{
            e = Gather(table, ids) h = Gemm(e, w, b) {head} }}""",
        table=rng.normal(size=(500, 64)),
        w=weight(rng, 64, 64),
        b=rng.normal(size=64),
    )
    feeds = [{"ids": rng.integers(500, size=24)} for _ in range(16)]
    result = quantize(tmp_path, proto, feeds)
    assert [array.size for array in result.tensors(np.int8)].count(500 * 64) == 1
    assert not FLOAT_KERNELS & set(result.kernels())
    assert result.node("e").precision == "int8" and result.sqnr_db(feeds) > 30


def test_a_table_that_int8_would_ruin_is_stored_in_fp16(tmp_path, rng):
    table = rng.normal(size=(200, 64))
    table[:, 0] = 1000
    proto = parse(
        """g(int64[n] ids) => (float[n,64] y) {
            e = Gather(table, ids) m = Mul(e, keep) y = MatMul(m, w) }""",
        table=table,
        keep=np.float32(np.arange(64) > 0),
        w=weight(rng, 64, 64),
    )
    result = quantize(tmp_path, proto, [{"ids": rng.integers(200, size=32)} for _ in range(16)])
    assert result.report.passed and [kept.nodes for kept in result.report.search.kept] == [["e"]]
    assert [array.shape for array in result.tensors(np.float16)] == [(200, 64)]
    assert result.node("e").reason == "budget" and result.node("y").precision == "int8"


def test_a_mask_and_index_arithmetic_are_never_quantized(tmp_path, rng):
    proto = parse(
        """g(float[4,32] x) => (float[4,32] y, int64[4,32] index) {
            masked = Add(x, mask) m = MatMul(masked, w) t = Tanh(m) n = MatMul(t, w2)
            y = MatMul(n, w3)
            position = MatMul(x, w4) index = Cast<to=7>(position) }""",
        mask=np.float32([-1e35] + [0] * 31),
        w=weight(rng, 32, 32) * (np.arange(32) > 0)[:, None],
        **{name: 3 * weight(rng, 32, 32) for name in ("w2", "w3", "w4")},
    )
    result = quantize(
        tmp_path, proto, normal_feeds(rng, x=(4, 32)), ignore_speed=True, search=False
    )
    assert [result.node(name).reason for name in ("m", "position", "y")] == [
        "mask",
        "index_arithmetic",
        "allow",
    ]
    assert result.report.outputs[1].equal_share == 1


@pytest.mark.parametrize(("factor", "reason"), [(1, "follow"), (100, "unlike_ranges")])
def test_a_concat_is_quantized_only_if_its_ranges_are_alike(tmp_path, rng, factor, reason):
    proto = parse(
        """g(float[1,8,9,9] x) => (float[1,8,7,7] y) {
            a = Conv(x, w1) b = Conv(x, w2) j = Concat<axis=1>(a, b) y = Conv(j, w3) }""",
        w1=kernel(rng, 8, 8, 3, 3),
        w2=kernel(rng, 8, 8, 3, 3) * factor,
        w3=kernel(rng, 8, 16, 1, 1) / np.repeat([1, factor], 8)[:, None, None],
    )
    feeds = normal_feeds(rng, x=(1, 8, 9, 9))
    result = quantize(tmp_path, proto, feeds, ignore_speed=True, search=False)
    assert result.node("j").reason == reason and result.sqnr_db(feeds) > 28


@pytest.mark.parametrize(
    "loop",
    [
        """y, rest = Loop(three, go, x) <body = b(int64 i, bool c, float[4,32] s)
            => (bool d, float[4,32] t, float[4,32] e) {
            d = Identity(c) m = MatMul(s, w) t = Tanh(m) e = Neg(t) }>""",
        """y, rest = Scan(x, steps) <num_scan_inputs=1, body = b(float[4,32] s, float i)
            => (float[4,32] t, float[4,32] e) {
            m = MatMul(s, w) t = Tanh(m) e = Mul(t, i) }>""",
    ],
)
def test_loop_bodies_are_calibrated_and_quantized(tmp_path, rng, loop):
    constants = {"three": np.int64(3), "go": np.True_} if "Loop" in loop else {"steps": np.ones(3)}
    proto = parse(
        f"g(float[4,32] x) => (float[4,32] y, float[3,4,32] rest) {{ {loop} }}",
        w=weight(rng, 32, 32),
        **constants,
    )
    feeds = normal_feeds(rng, x=(4, 32))
    result = quantize(tmp_path, proto, feeds, ignore_speed=True)
    assert result.node("m").kernel == "MatMulIntegerToFloat" and result.sqnr_db(feeds) > 28


def test_a_branch_that_no_sample_reached_keeps_float_arithmetic(tmp_path):
    proto, feeds = cases.build_case("int8_if_subgraph")
    result = quantize(tmp_path, proto, [feed for feed in feeds if feed["flag"]], ignore_speed=True)
    node = result.node("else/MatMul_0")
    assert (node.precision, node.storage, node.reason) == ("fp32", "int8", "not_measured")
    assert result.node("then/MatMul_0").precision == "int8"
    assert any("not measured" in warning for warning in result.report.warnings)
    assert result.sqnr_db(feeds) > 25


def test_empty_and_all_zero_samples_are_harmless(tmp_path, rng):
    proto = parse("g(float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", w=weight(rng, 32, 32))
    feeds = normal_feeds(rng, x=(16, 32))
    odd = [{"x": np.zeros((rows, 32), np.float32)} for rows in (0, 5)]
    assert quantize(tmp_path, proto, odd + feeds, ignore_speed=True).sqnr_db(feeds) > 33


def test_trained_scales_are_kept_and_fake_quantized_weights_become_real(tmp_path, rng):
    w, scales = weight(rng, 32, 16), np.float32(rng.uniform(0.01, 0.02, 16))
    proto = parse(
        """g(float[4,32] x) => (float[4,16] y) {
            q = QuantizeLinear(x, step, middle) real = DequantizeLinear(q, step, middle)
            wq = QuantizeLinear<axis=1>(w, scales, zeros)
            wr = DequantizeLinear<axis=1>(wq, scales, zeros)
            y = Gemm(real, wr, b) }""",
        w=w,
        b=rng.normal(size=16),
        step=0.03125,
        middle=np.uint8(128),
        scales=scales,
        zeros=np.zeros(16, np.int8),
    )
    feeds = normal_feeds(rng, x=(4, 32))
    result = quantize(tmp_path, proto, feeds)
    (codes,) = [array for array in result.tensors(np.int8) if array.ndim == 2]
    assert np.array_equal(codes, np.rint(np.float32(w) / scales))
    assert any(np.array_equal(array, scales) for array in result.tensors(np.float32))
    node = result.node("y")
    assert (node.reason, node.kernel, node.scales["input_scale"]) == (
        "prequantized",
        "QGemm",
        0.03125,
    )
    assert result.ops["QuantizeLinear"] == 1 and result.sqnr_db(feeds) > 60


@pytest.mark.parametrize("target", ["cpu", "generic"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Identity(a)", "Identity(m)"),
        ("Relu(a)", "Relu(m)"),
        ("MaxPool<kernel_shape=[1,1]>(a)", "BatchNormalization(m, one, one, one, one)"),
    ],
)
def test_the_runtime_does_not_quantize_a_float_layer_between_integer_ones(
    tmp_path, rng, before, after, target
):
    proto = parse(
        f"""g(float[1,16,12,12] x) => (float[1,16,6,6] y) {{
            a = Conv(x, w1) r = {before} m = Conv(r, w2) s = {after} y = Conv(s, w3) }}""",
        **{name: kernel(rng, 16, 16, 3, 3) for name in ("w1", "w2", "w3")},
        one=np.ones(16),
    )
    feeds = normal_feeds(rng, x=(1, 16, 12, 12))
    options = {"target": target, "ignore_speed": True, "search": False}
    result = quantize(tmp_path, proto, feeds, exclude_nodes=["m"], **options)
    kernels = result.kernels()
    assert kernels["QLinearConv"] == 2 and FLOAT_KERNELS & set(kernels)
    assert result.sqnr_db(feeds) > 25


@pytest.mark.parametrize("target", ["cpu", "generic", "tensorrt"])
@pytest.mark.parametrize(
    ("body", "w"),
    [
        ("y = MatMul(x, w)", (4, 32, 16)),
        ("t = Transpose<perm=[2,1,0]>(w) y = MatMul(x, t)", (16, 32, 4)),
    ],
)
def test_a_stack_of_weights_runs_on_every_target(tmp_path, rng, body, w, target):
    proto = parse(
        f"g(float[4,8,32] x) => (float[4,8,16] y, float{list(w)} z) {{ {body} z = Abs(w) }}",
        w=weight(rng, *w),
    )
    feeds = normal_feeds(rng, x=(4, 8, 32))
    result = quantize(tmp_path, proto, feeds, target=target, ignore_speed=True, search=False)
    assert result.node("y").precision == "int8" and result.report.passed
    assert target == "tensorrt" or result.sqnr_db(feeds) > 33


@pytest.mark.parametrize("target", ["cpu", "generic"])
@pytest.mark.parametrize("forbidden", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w) a = Add(p, mask)",
        "p = Gemm(x, w, mask) a = Identity(p)",
        "p = Gemm(x, w) a = Add(p, mask)",
    ],
)
def test_a_mask_in_the_place_of_a_bias_stays_exact(tmp_path, rng, body, forbidden, target):
    proto = parse(
        f"g(float[n,64] x) => (float[n,64] y) {{ {body} y = Softmax(a) }}",
        w=weight(rng, 64, 64),
        mask=np.where(np.arange(64) < 4, forbidden, rng.normal(size=64)),
    )
    feeds = normal_feeds(rng, x=(16, 64))
    result = quantize(tmp_path, proto, feeds, target=target, ignore_speed=True, search=False)
    assert result.node("p").precision == "int8" and result.sqnr_db(feeds) > 33
    assert any((array == forbidden).sum() == 4 for array in result.tensors(np.float32))


@pytest.mark.parametrize("outputs", [64, 4096])
def test_a_bias_of_any_width_takes_up_the_mean_error(tmp_path, rng, outputs):
    w = weight(rng, 32, outputs)
    proto = parse(
        f"g(float[n,32] x) => (float[n,{outputs}] y) {{ m = MatMul(x, w) y = Add(m, b) }}",
        w=w,
        b=np.zeros(outputs),
    )
    feeds = [{"x": feed["x"] + 50} for feed in normal_feeds(rng, x=(16, 32))]
    result = quantize(tmp_path, proto, feeds, weights_only=True, search=False)
    assert result.sqnr_db(feeds) > 70 and not result.tensors(np.float16)


@pytest.mark.parametrize(("length", "op"), [(1, "QLinearConv"), (256, "MatMulIntegerToFloat")])
def test_patches_are_cut_only_where_the_layer_pays_for_the_nodes(tmp_path, rng, length, op):
    proto = parse(
        f"g(float[1,64,{length}] x) => (float[1,64,{length}] y) {{ y = Conv<pads=[1,1]>(x, w) }}",
        w=kernel(rng, 64, 64, 3),
    )
    result = quantize(tmp_path, proto, normal_feeds(rng, x=(1, 64, length)), ignore_speed=True)
    assert result.node("y").kernel == op
