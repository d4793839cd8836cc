"""The planner obeys a target's table of built ops. None of this needs TensorRT."""

import numpy as np
import pytest

from lpconvert.graph.walk import opset_of
from tests.precisions.half.support import FP16, FP32, X, convert, graph, normal

IMAGE = "float[1, 8, ?, ?]"
KERNEL = normal(8, 8, 3, 3)


def between_products(op):
    return graph(f"a = MatMul(x, W) b = {op}(a) y = MatMul(b, V)", opset=22)


@pytest.mark.parametrize("op", ["HardSwish", "Mish"])
def test_an_op_stays_in_fp32_only_for_the_type_that_it_lacks(op):
    result = convert(between_products(op), "bf16", target="tensorrt")
    assert result.lowered == {"a", "y"} and result.reasons("b") == ["target"]
    assert f"no bf16 kernel for {op}." in result.recipe.plan["b"].detail
    assert result.sqnr(x=X) > 35
    assert "b" in convert(between_products(op), "fp16", target="tensorrt").lowered
    assert "b" in convert(between_products(op), "bf16", target="generic").lowered


def test_including_a_node_does_not_give_the_target_a_kernel():
    result = convert(between_products("Mish"), "bf16", target="tensorrt", include_nodes=["b"])
    assert result.reasons("b") == ["target"]


def test_an_op_that_was_never_built_keeps_its_type():
    model = graph(
        "y = DeformConv(x, K, offsets)",
        f"{IMAGE} x, float[1, 18, ?, ?] offsets",
        f"{IMAGE} y",
        19,
        K=KERNEL,
    )
    decision = convert(model, target="tensorrt").recipe.plan["y"]
    assert not decision.is_lowered and "known to build for TensorRT" in decision.detail


def test_a_grid_is_not_rounded_to_suit_its_data():
    body = "c = Conv(x, K) s = GridSample(c, grid) y = Conv(s, K)"
    model = graph(body, f"{IMAGE} x, float[1, 6, 6, 2] grid", f"{IMAGE} y", K=KERNEL)
    result = convert(model, target="tensorrt")
    assert result.lowered == {"c", "y"} and result.reasons("s") == ["target"]
    assert [x.dtype for x in result.value("s").producer().inputs] == [FP32, FP32]
    mixed = convert(model, target="generic").value("s").producer()
    assert [x.dtype for x in mixed.inputs] == [FP16, FP32]


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_optional_input_can_cost_an_op_its_type(op, gates):
    def decision(operands):
        model = graph(
            f"y = {op}<hidden_size = 8>(x, K, K, {operands})",
            "float[5, 2, 8] x, float[1, 2, 8] h",
            "float[5, 1, 2, 8] y",
            K=normal(1, 8 * gates, 8),
            lengths=np.array([5, 3], np.int32),
        )
        return convert(model, target="tensorrt").recipe.plan["y"]

    assert decision('"", "", h').is_lowered
    refused = decision('"", lengths')
    assert not refused.is_lowered and f"{op} with sequence_lens" in refused.detail


def test_the_opset_is_not_raised_for_a_product_that_would_stay_in_fp32():
    model = graph("y = ConvTranspose(x, K)", f"{IMAGE} x", f"{IMAGE} y", K=KERNEL)
    assert opset_of(convert(model, "bf16", target="tensorrt").model) == 17
    assert opset_of(convert(model, "bf16", target="generic").model) == 22


def test_a_hint_names_only_the_targets_that_would_lower_all_that_it_counts():
    body = "c = Conv(x, K) p = MaxPool<kernel_shape = [2, 2]>(c) y = ConvTranspose(p, K)"
    notes = convert(graph(body, f"{IMAGE} x", f"{IMAGE} y", K=KERNEL), "bf16").recipe.notes
    [hint] = [note for note in notes if "would lower" in note]
    assert "1 Conv, 1 ConvTranspose" in hint and "generic" in hint and "tensorrt" not in hint


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_a_cache_that_is_updated_in_place_is_never_cast(keep_io_types):
    model = graph(
        "new = MatMul(x, W) y = TensorScatter(cache, new)",
        "float[2, 1, 1, 8] x, float[2, 1, 4, 8] cache",
        "float[2, 1, 4, 8] y",
        24,
    )
    result = convert(model, target="tensorrt", config="aggressive", keep_io_types=keep_io_types)
    assert result.lowered == {"new"} and result.reasons("y") == ["target"]
    assert result.value("y").producer().inputs[0].is_graph_input()
    assert result.value("x").dtype == (FP32 if keep_io_types else FP16)


def test_a_scan_casts_no_slice_directly():
    body = """step (float[4, 8] total, float[4, 8] row) => (float[4, 8] next)
        { product = MatMul(row, W) next = Add(total, product) }"""
    model = graph(
        f"y = Scan<num_scan_inputs = 1, body = {body}>(x, rows)",
        "float[4, 8] x, float[3, 4, 8] rows",
    )

    def readers(result):
        return [node.op_type for node in result.value("row").consumers()]

    guarded = convert(model, target="tensorrt")
    assert guarded.lowered == {"product"} and readers(guarded) == ["Identity"]
    assert guarded.sqnr(x=X, rows=normal(3, 4, 8)) > 55
    assert readers(convert(model, target="generic")) == ["Cast"]
    assert readers(convert(model, target="tensorrt", config="aggressive")) == ["Identity"]
    assert readers(convert(model, target="tensorrt", exclude_ops=["MatMul"])) == ["MatMul"]


def test_an_fp32_recurrent_layer_reads_no_cast_directly():
    body = "p = MatMul(x, W) y = GRU<hidden_size = 8>(p, K, K)"
    model = graph(body, "float[5, 2, 8] x", "float[5, 1, 2, 8] y", K=normal(1, 24, 8, std=0.3))

    def feeder(result):
        return result.value("y").producer().inputs[0].producer().op_type

    guarded = convert(model, "bf16", target="tensorrt")
    assert guarded.lowered == {"p"} and feeder(guarded) == "Max"
    assert guarded.sqnr(x=normal(5, 2, 8)) > 35
    assert feeder(convert(model, "bf16")) == "Cast"
    assert feeder(convert(model, "bf16", target="tensorrt", exclude_ops=["MatMul"])) == "MatMul"
