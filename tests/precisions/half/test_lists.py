"""The op lists, overrides, Cast placement and weight storage."""

import numpy as np
import pytest

from lpconvert.errors import ConfigError
from lpconvert.graph.serde import to_proto
from lpconvert.plan import Precision
from lpconvert.settings.config import resolve_config, standard_ops
from tests.precisions.half.support import FP16, FP32, X, convert, graph, normal

MLP = "a = MatMul(x, W) b = Tanh(a) y = MatMul(b, V)"


@pytest.mark.parametrize("preset", ["fp16", "bf16", "aggressive", "onnxconverter-common"])
def test_presets_list_every_standard_op(preset):
    assert standard_ops() <= set(resolve_config("fp16", {"config": preset}).policy.lists)


def test_a_chain_is_cast_once_at_each_end_and_keeps_its_names():
    result = convert(graph(MLP))
    assert result.reasons("a", "b", "y") == ["allow", "follow", "allow"]
    assert result.casts == 2
    assert [result.value(name).dtype for name in "xabWy"] == [FP32, FP16, FP16, FP16, FP32]
    assert 55 < result.sqnr(x=X) < 80


def test_followers_need_a_lowered_feeder_and_no_denied_one():
    result = convert(graph("s = Tanh(x) a = MatMul(s, W) e = Exp(a) r = Neg(e) y = Add(r, a)"))
    assert result.reasons("s", "e", "r", "y") == ["not_fed", "deny", "saves_casts", "after_fp32"]


def test_a_value_never_passes_through_16_bits_between_two_fp32_ops():
    body = "e = Exp(x) t = Relu(e) a = MatMul(t, W) y = Log(t)"
    result = convert(graph(body, outputs="float[4, 8] y, float[4, 8] a"))
    assert result.lowered == {"a"}
    np.testing.assert_allclose(result.run(x=X)["y"], X, atol=1e-6)


def test_a_clear_op_takes_the_side_with_fewer_casts():
    split = """a = MatMul(x, W) p, q = Split<axis = 1>(a) e = Exp(p) f = Exp(q)
        y = Concat<axis = 1>(e, f)"""
    assert convert(graph(split)).lowered == {"a"}
    join = "a = MatMul(x, W) b = MatMul(x, V) c = Concat<axis = 0>(a, b) y = Exp(c)"
    assert convert(graph(join, outputs="float[8, 8] y")).lowered == {"a", "b", "c"}


def test_a_comparison_never_rounds_its_input():
    body = "r = Relu(x) y = MatMul(r, W) i = ArgMax(r) j = ArgMax(y)"
    result = convert(graph(body, outputs="float[4, 8] y, int64[1, 8] i, int64[1, 8] j"))
    assert result.lowered == {"y", "j"}


def test_an_island_is_lowered_only_by_the_aggressive_preset():
    body = "a = MatMul(x, W) c = Concat<axis = 0>(a, x) e = Exp(c) y = Tanh(c)"
    model = graph(body, outputs="float[8, 8] y, float[8, 8] e")
    assert convert(model).reasons("y") == ["island"]
    assert convert(model, config="aggressive").lowered == {"a", "c", "e", "y"}


def test_a_config_can_deny_matmul(tmp_path):
    (tmp_path / "c.yaml").write_text("extends: fp16\nops: {deny: [MatMul]}")
    assert not convert(graph(MLP), config=tmp_path / "c.yaml").lowered


def test_overrides_beat_lists_and_rules_but_not_the_schema():
    body = "a = MatMul(x, W) e = Exp(a) b = Mul(e, tiny) y = MatMul(b, V)"
    result = convert(graph(body, tiny=1e-9), include_nodes=["e", "b"], exclude_nodes=["y"])
    assert result.reasons("e", "b", "y") == ["included", "included", "excluded"]
    scaler = graph(
        "y = ai.onnx.ml.Scaler<offset = [0.0], scale = [2.0]>(x)", domains=["ai.onnx.ml"]
    )
    assert convert(scaler, include_nodes=["y"]).reasons("y") == ["schema"]


def test_an_unlisted_op_stays_and_is_reported(tmp_path):
    model = graph("a = MatMul(x, W) b = my.Op(a) c = Tanh(b) y = MatMul(c, V)", domains=["my"])
    result = convert(model)
    assert result.reasons("a", "b", "y") == ["allow", "unlisted", "allow"]
    assert result.recipe.notes == ["No op list holds my.Op; such ops stay in fp32."]
    (tmp_path / "c.yaml").write_text("unlisted: error")
    with pytest.raises(ConfigError, match=r"my\.Op"):
        convert(model, config=tmp_path / "c.yaml")


def test_a_small_constant_is_kept_in_both_types_and_a_large_one_is_stored_once():
    body = "a = MatMul(x, B) b = Mul(a, k) e = Pow(k, B) y = MatMul(b, e)"
    model = graph(body, "float[4, 32] x", "float[4, 32] y", B=normal(32, 32, std=0.2), k=1.1)
    result = convert(model, exclude_nodes=["e"])
    stored = sorted((x.const_value.size, x.dtype) for x in result.model.graph.initializers.values())
    assert stored == [(1, FP32), (1, FP16), (1024, FP32)]
    assert result.sqnr(x=normal(4, 32)) > 50


def test_a_table_is_stored_in_16_bits_and_only_its_rows_are_widened():
    model = graph("r = Gather(T, ids) y = Exp(r)", "int64[4] ids", T=normal(100, 8))
    result = convert(model)
    assert result.recipe.plan["r"].storage is Precision.FP16
    assert [node.op_type for node in result.model.graph] == ["Gather", "Cast", "Exp"]
    assert result.value("T").dtype == FP16


def test_a_weight_that_does_not_fit_is_not_stored_in_16_bits():
    model = graph("y = Gather(T, ids)", "int64[4] ids", T=normal(100, 8, std=1e6))
    assert not convert(model).recipe.plan.changes_model


def test_inputs_and_outputs_can_become_16_bit():
    result = convert(
        graph(f"{MLP} z = Exp(y)", outputs="float[4, 8] y, float[4, 8] z"), keep_io_types=False
    )
    proto = to_proto(result.model).graph
    interface = [(x.name, x.type.tensor_type.elem_type) for x in (*proto.input, *proto.output)]
    assert interface == [("x", FP16), ("y", FP16), ("z", FP16)]
    assert result.casts == 2


def test_an_input_that_holds_scales_stays_fp32_and_is_reported():
    model = graph('y = Resize(x, "", s)', "float[4, 8] x, float[2] s", "float[?, ?] y")
    result = convert(model, keep_io_types=False)
    assert [x.dtype for x in result.model.graph.inputs] == [FP16, FP32]
    assert result.recipe.notes == ["These inputs and outputs need fp32 and keep it: s."]
