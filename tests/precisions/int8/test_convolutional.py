"""Chains of convolutions, through activations and the ops that only move values."""

import json
import re

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpconvert
from lpconvert.precisions.int8.activation_ranges import useful_range
from lpconvert.quant.qparams import QuantParams
from tests.helpers import parse, prepared, run
from tests.precisions.int8.support import kernel, normal_feeds, quantize, save

SILU = "g = Sigmoid(a) m = Mul(g, a)"
# For each way from `a` to `m`: the kernel of each node.
BETWEEN = {
    SILU: {"g": "QLinearSigmoid", "m": "QLinearMul"},
    "g = HardSigmoid<alpha=0.3, beta=0.4>(a) m = Mul(a, g)": {"g": "QLinearAdd", "m": "QLinearMul"},
    "m = HardSigmoid<beta=-0.25>(a)": {"m": "QLinearAdd"},
    "m = HardSwish(a)": {"m": "QLinearMul"},
    "m = LeakyRelu<alpha=0.1>(a)": {"m": "QLinearLeakyRelu"},
    "m = Resize(a, , twice)": {"m": "Resize"},
    "m = Slice(a, one, last, last, two)": {"m": "Slice"},
    "p, q = Split<axis=1>(a) m = Concat<axis=1>(q, p)": {"p": "Split", "m": "QLinearConcat"},
    "p = GlobalAveragePool(a) q = Conv(p, w) g = Sigmoid(q) m = Mul(a, g)": {"m": "QLinearMul"},
}


def numbered(template, branches):
    """The branches side by side. Each one-letter name but `x` gets its branch's number."""
    return " ".join(
        re.sub(r"\b[a-wy]\b", rf"\g<0>{index}", template.format(branch))
        for index, branch in enumerate(branches)
    )


def chains(rng, *betweens, first=(16, 8, 3, 3), gains=2.0, opset=17, **more):
    """For each of `betweens`, two convolutions with that between them; and samples."""
    body = numbered("a = Conv(x, u, b) {} y = Conv<pads=[1,1,1,1]>(m, v)", betweens)
    constants = {"twice": np.float32([1, 1, 2, 2]), "one": [1], "two": [2], "last": [-1]}
    for index in range(len(betweens)):
        constants[f"u{index}"] = kernel(rng, *first) * np.reshape(gains, (-1, 1, 1, 1))
        constants[f"b{index}"] = rng.normal(0, 0.5, 16)
        constants[f"v{index}"] = kernel(rng, 8, 16, 3, 3)
        constants[f"w{index}"] = kernel(rng, 16, 16, 1, 1)
    outputs = ", ".join(f"float[?,8,?,?] y{index}" for index in range(len(betweens)))
    used = {name: x for name, x in constants.items() if f" {name}" in body} | more
    proto = parse(f"g(float[n,{first[1]},h,w] x) => ({outputs}) {{ {body} }}", opset, **used)
    return proto, normal_feeds(rng, 6, x=(1, first[1], 12, 12))


def quantized(tmp_path, proto, feeds, **options):
    return quantize(tmp_path, proto, feeds, **{"ignore_speed": True, "search": False} | options)


def test_a_chain_is_quantized_once(tmp_path, rng):
    result = quantized(tmp_path, *chains(rng, *BETWEEN))
    kernels = result.kernels()
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, len(BETWEEN))
    for index, expected in enumerate(BETWEEN.values()):
        for name, kernel_name in expected.items():
            node = result.node(f"{name}{index}")
            assert (node.precision, node.reason, node.kernel) == ("int8", "follow", kernel_name)
            assert node.evidence.own_sqnr_db > 25
    assert result.sqnr_db(normal_feeds(rng, 2, x=(2, 8, 9, 14))) > 26


def test_ops_that_name_their_axes_keep_them_when_the_layout_changes(tmp_path, rng):
    betweens = (
        "m = Resize<axes=[2,3]>(a, , factors)",
        "m = Pad(a, margins, , image)",
        "m = CenterCropPad<axes=[2,3]>(a, crop)",
    )
    sizes = {"factors": [2.0, 3.0], "margins": [1, 2, 0, 3], "image": [2, 3], "crop": [6, 7]}
    result = quantized(tmp_path, *chains(rng, *betweens, opset=18, **sizes))
    assert result.report.passed and result.kernels()["QLinearConv"] == 6
    assert result.sqnr_db(normal_feeds(rng, 2, x=(2, 8, 9, 14))) > 26


@pytest.mark.parametrize(
    ("options", "precision"),
    [
        ({"target": "generic"}, "int8"),
        ({"runtime_ops": False}, "int8"),
        ({"target": "tensorrt"}, "fp16"),
    ],
)
def test_other_targets_get_standard_ops(tmp_path, rng, options, precision):
    proto, feeds = chains(rng, "s = HardSwish(a) g = Sigmoid(s) m = Mul(s, g)", first=(16, 8, 1, 1))
    result = quantized(tmp_path, proto, feeds, **options)
    assert {node.domain for node in result.proto.graph.node} == {""}
    assert result.node("m0").precision == precision and result.report.passed
    assert ("HardSwish" in result.ops) == ("target" in options)


def test_what_stays_in_float_says_why(tmp_path, rng):
    model = chains(rng, SILU, SILU, 'm = Resize<mode="linear">(a, , twice)')
    result = quantized(tmp_path, *model, exclude_nodes=["g0", "m1"])
    reasons = [result.node(name).reason for name in ("g0", "m0", "g1", "m1", "m2")]
    assert reasons == ["excluded", "not_fed", "not_fed", "excluded", "no_integer_form"]
    kernels = result.kernels()
    assert kernels["QLinearConv"] == 6 and not kernels["QLinearMul"] and result.report.passed


def test_an_activation_with_one_loud_channel_is_smoothed_in_float(tmp_path, rng):
    model = chains(rng, SILU, first=(16, 8, 1, 1), gains=[40, *[1] * 15])
    result = quantized(tmp_path, *model)
    assert result.node("m0").reason == "unlike_ranges" and result.report.passed


@given(st.sampled_from([*list(BETWEEN)[:2], "m = HardSwish(a)"]), st.floats(0.05, 300))
@settings(max_examples=20)
def test_what_is_cut_from_a_range_rounds_to_zero_anyway(between, high):
    model = prepared(f"g(float[n] a) => (float[n] m) {{ {between} }}")
    covered = QuantParams.covering(
        *useful_range(model.graph.inputs[0], -1e3, high), symmetric=False
    )
    lost = run(model, a=np.float32(np.linspace(-1e3, covered.low, 500)))["m"]
    assert covered.low > -13 and np.abs(lost).max() < high / 255 / 2


@pytest.mark.parametrize("other", ["y = Neg(a)", "y = Neg(g)"])
def test_a_range_is_whole_if_anything_else_sees_it(other):
    model = prepared(f"g(float[n] a) => (float[n] m, float[n] y) {{ {SILU} {other} }}")
    assert useful_range(model.graph.inputs[0], -50, 5) == (-50, 5)


def test_the_search_takes_a_pointwise_result_in_float_and_its_plan_replays(tmp_path, rng):
    proto, feeds = chains(rng, "c = Conv(a, w) g = Sigmoid(c) m = Mul(c, g)", first=(16, 64, 3, 3))
    plan = tmp_path / "plan.json"
    before = quantized(tmp_path, proto, feeds).report.outputs[0].sqnr_db
    result = quantized(tmp_path, proto, feeds, search=True, min_sqnr=before + 0.01, save_plan=plan)
    assert result.report.passed and result.node("m0").reason == "budget"
    assert result.node("c0").kernel == "MatMulIntegerToFloat"
    searched = result.path.read_bytes()
    replayed = quantized(tmp_path, proto, feeds, plan=plan)
    assert replayed.path.read_bytes() == searched


def test_an_earlier_plan_keeps_its_float_activation_and_the_layer_made_for_it(tmp_path, rng):
    proto, feeds = chains(rng, SILU, first=(16, 8, 1, 1))
    file = tmp_path / "plan.json"
    quantized(tmp_path, proto, feeds, save_plan=file)
    plan = json.loads(file.read_text())
    plan["nodes"] |= {f"{x}0": {"precision": "fp32", "reason": "no_integer_form"} for x in "gm"}
    file.write_text(json.dumps(plan))
    result = quantized(tmp_path, proto, feeds, plan=file)
    assert [result.node(f"{x}0").kernel for x in "agy"] == [
        "MatMulIntegerToFloat",
        None,
        "QLinearConv",
    ]


def test_an_op_that_a_scales_file_lacks_stays_in_float_alone(tmp_path, rng):
    proto, feeds = chains(rng, SILU)
    file = tmp_path / "scales.json"
    lpconvert.calibrate_model(save(tmp_path, proto), calib=feeds, output=file)
    assert quantized(tmp_path, proto, None, scales=file).node("m0").precision == "int8"
    scales = json.loads(file.read_text())
    assert scales["tensors"].pop("g0")["scale"] == pytest.approx(1 / 255)
    file.write_text(json.dumps(scales))
    result = quantized(tmp_path, proto, None, scales=file)
    assert [result.node(f"{x}0").precision for x in "agmy"] == ["int8", "fp32", "fp32", "int8"]
    assert result.node("g0").reason == "not_measured" and result.sqnr_db(feeds) > 28


def test_slices_into_phases_fold_into_a_float_convolution(tmp_path, rng):
    branch = """e = Slice(x, zero, end, rows, two)
        p = Slice(e, zero, end, columns, two) q = Slice(e, one, end, columns, two)
        r = Slice(x, below, ends, both, twos) s = Slice(x, ones, ends, both, twos)
        c = Concat<axis=1>({}) y = Conv<pads=[1,0,2,1], strides=[1,2]>(c, w)"""
    body = numbered(branch, ["p, q, r, s", "p, r, q, s", "p, q, s, r", "p, q, r, s"])
    outputs = ", ".join(f"float[1,3,?,?] y{index}" for index in range(4))
    proto = parse(
        f"g(float[1,2,h,w] x) => ({outputs}) {{ {body} }}",
        **{f"w{index}": kernel(rng, 3, 8, 3, 2) for index in range(4)},
        **{"zero": [0], "one": [1], "two": [2], "rows": [2], "columns": [-1], "end": [2**62]},
        **{"below": [1, 0], "ones": [1, 1], "twos": [2, 2], "both": [2, 3], "ends": [2**62] * 2},
    )
    feeds = normal_feeds(rng, 3, x=(1, 2, 8, 8))
    result = quantize(tmp_path, proto, feeds, exclude_nodes=["e3"], fuse=False)
    assert [x.name for x in result.report.nodes if x.op_type == "Concat"] == ["c2", "c3"]
    assert result.node("y0").storage == "int8"
    assert result.sqnr_db(normal_feeds(rng, 2, x=(1, 2, 10, 6))) > 35


def test_a_sigmoid_that_stays_small_keeps_its_own_range(tmp_path, rng):
    proto, feeds = chains(rng, "s = Sub(a, lift) m = Sigmoid(s)", gains=0.5)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(6), "lift"))
    assert quantized(tmp_path, proto, feeds).node("y0").scales["input_scale"] < 0.5 / 255


def test_the_cut_tail_of_a_silu_is_blamed_on_no_node(tmp_path, rng):
    proto, feeds = chains(rng, SILU)
    bias = next(x for x in proto.graph.initializer if x.name == "b0")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([-25] * 4 + [0] * 12), "b0"))
    evidence = quantized(tmp_path, proto, feeds).node("a0").evidence
    assert evidence.own_sqnr_db > 25


def test_a_split_with_an_unread_part_is_not_said_to_follow(tmp_path, rng):
    proto, feeds = chains(rng, "p, q = Split<axis=3>(a) m = Concat<axis=3>(p, p)")
    assert quantized(tmp_path, proto, feeds).node("p0").reason == "not_fed"
