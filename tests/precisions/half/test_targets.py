import pytest

from lpconvert.graph.walk import opset_of
from lpconvert.plan import Precision
from lpconvert.target import load_target
from tests.helpers import run
from tests.precisions.half.support import BF16, FP16, convert, graph, normal

IMAGE = normal(1, 8, 6, 6)


def convolution(tail, opset=17):
    image = "float[1, 8, ?, ?]"
    return graph(
        f"c = Conv(x, K) y = {tail}", f"{image} x", f"{image} y", opset, K=normal(8, 8, 3, 3)
    )


@pytest.mark.parametrize(
    ("op", "opset", "precision", "runs"),
    [
        ("MatMul", 11, "fp16", True),
        ("Clip", 11, "fp16", False),
        ("Clip", 12, "fp16", True),
        ("LSTM", 22, "bf16", False),
        ("Mish", 18, "fp16", True),
        ("Mish", 22, "bf16", False),
        ("com.microsoft.FusedConv", 1, "fp16", False),
    ],
)
def test_what_cuda_runs(op, opset, precision, runs):
    assert load_target("cuda").runs(op, opset, Precision(precision)) is runs


def test_the_highest_safe_opset():
    assert load_target("cuda").highest_safe_opset(["Conv", "MaxPool"], 11, [13, 21, 22]) == 21
    assert load_target("generic").highest_safe_opset(["Conv", "MaxPool"], 11, [13, 22]) == 22
    assert load_target("generic").highest_safe_opset(["RoiAlign"], 16, [13, 22]) == 16
    assert load_target("cpu").highest_safe_opset(["Upsample"], 9, [13]) == 13


def test_cuda_keeps_the_opset_that_a_kernel_needs_and_says_what_that_cost():
    model = convolution("MaxPool<kernel_shape = [2, 2]>(c)")
    result = convert(model, "bf16")
    assert opset_of(result.model) == 17 and not result.lowered
    assert result.value("K").dtype == BF16
    why, cost, left_out = result.recipe.notes
    assert "c (Conv)" in left_out
    assert "MaxPool" in why and "1 Conv" in cost and "--target tensorrt" in cost


@pytest.mark.parametrize("target", ["tensorrt", "generic"])
def test_other_targets_raise_the_opset_for_bf16_convolutions(target):
    result = convert(convolution("MaxPool<kernel_shape = [2, 2]>(c)"), "bf16", target=target)
    assert opset_of(result.model) == 22 and result.lowered == {"c", "y"}
    assert result.sqnr(x=IMAGE) > 40


def test_the_opset_is_raised_no_further_than_needed():
    assert opset_of(convert(graph("y = MatMul(x, W)", opset=11), "bf16").model) == 13
    assert opset_of(convert(convolution("Relu(c)", opset=11)).model) == 11


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", FP16), ("bf16", BF16)])
def test_cpu_stores_weights_in_16_bits_and_computes_in_fp32(precision, dtype):
    result = convert(convolution("Relu(c)"), precision, target="cpu")
    assert not result.lowered and result.value("K").dtype == dtype
    assert result.reasons("c", "y") == ["target", "target"]
    assert "saves space, not time" in result.recipe.notes[0]
    assert run(result.model, x=IMAGE)["y"] == pytest.approx(result.run(x=IMAGE)["y"], abs=1e-4)
