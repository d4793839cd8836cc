"""Every attention that four exporters wrote is fused, and is exact for any mask and size."""

import functools

import numpy as np
import pytest

from lpconvert.model_io import load_model
from lpconvert.passes.prepare import prepare
from tests.helpers import op_counts
from tests.passes.fusion.attention.support import assert_same, fuse
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed

_CUDA_FORMS = {
    "dynamo_llama": {"rotary", "grouped_attention"},
    "optimum_llama": {"rotary", "grouped_attention"},
    "optimum_gpt2": {"attention"},
    "optimum_t5_decoder": {"attention"},
    "optimum_t5_merged": {"attention"},
    "tf2onnx_decoder": {"packed_attention", "attention"},
    "torchscript_decoder": {"packed_attention", "attention"},
}


@functools.cache
def _export(name):
    prepare(model := load_model(EXPORTS[name]).model)
    return model


def _feeds(name):
    feeds = [make_feed(name, 3, 7, 0, "left"), make_feed(name, 3, 4, 2, "holes")]
    feeds.append(make_feed(name, 1, 1, 4, "full"))
    if "attention_mask" in feeds[0] and "sdpa" in name:
        feeds[0]["attention_mask"][1] = 0
    return feeds


@pytest.mark.parametrize("target", ["cuda", "cpu"])
@pytest.mark.parametrize("name", EXPORTS)
def test_all_attention_is_fused_exactly(name, target):
    model = _export(name)
    fused, outcomes = fuse(model, target, opset=23 if "llama" in name else 0)
    assert {reason for _, reason in outcomes} == {"fused"}
    assert not {"Softmax", "IsNaN"} & set(op_counts(fused))
    if target == "cuda":
        assert {kind for kind, _ in outcomes} == _CUDA_FORMS.get(name, {"packed_attention"})
    assert_same(model, fused, _feeds(name))


@pytest.mark.parametrize("name", ["dynamo_bert", "dynamo_t5_encoder", "optimum_llama"])
def test_standard_ops_lose_the_nan_guard_and_share_one_mask(name):
    fused, outcomes = fuse(_export(name), "generic")
    assert outcomes == [("attention_mask", "fused")] * 2
    assert "IsNaN" not in op_counts(fused) and not any(node.domain for node in fused.graph)
    adders = [node.inputs[0].producer() for node in fused.graph if node.op_type == "Softmax"]
    assert len({adder.inputs[1] for adder in adders}) == 1
    assert_same(_export(name), fused, _feeds(name))


def test_the_standard_op_is_its_own_nan_guard():
    fused, _ = fuse(_export("optimum_llama"), opset=23)
    assert "ReduceMax" not in op_counts(fused)


@pytest.mark.parametrize("name", ["optimum_gpt2", "optimum_llama"])
def test_the_cache_and_the_mask_are_taken_in(name):
    fused, _ = fuse(_export(name), opset=23 if "llama" in name else 0)
    layers = [node for node in fused.graph if node.op_type.endswith("Attention")]
    assert {x.producer() for x in fused.graph.outputs if "present" in x.name} == set(layers)
    slot = 3 if "llama" in name else 5
    assert len({node.inputs[slot] for node in layers}) == 1
    feed = make_feed(name, 2, 3, 2)
    feed["attention_mask"] = np.int64([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0]])
    assert_same(_export(name), fused, [feed])
