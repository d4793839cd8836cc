"""With every rule at once, no exporter's norms, activations or residuals stay spelled out."""

import pytest

from lpconvert.model_io import load_model
from lpconvert.passes.prepare import prepare
from lpconvert.passes.raise_opset import raise_opset
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed
from tests.passes.fusion.support import fused


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dynamo_t5_encoder", {"SkipSimplifiedLayerNormalization": 4}),
        ("optimum_llama", {"SkipSimplifiedLayerNormalization": 4, "QuickGelu": 2}),
        ("tf2onnx_bert", {"SkipLayerNormalization": 4, "FastGelu": 2}),
        ("tf2onnx_keras2", {"SkipLayerNormalization": 4, "BiasGelu": 2}),
        ("torchscript_bert_eager", {"SkipLayerNormalization": 4, "BiasGelu": 2}),
    ],
)
def test_each_block_is_a_few_fused_ops(name, expected):
    prepare(model := load_model(EXPORTS[name]).model)
    ops = fused(raise_opset(model, 17), make_feed(name, 3, 4, 2, "holes")).ops
    assert {op: ops[op] for op in expected} == expected
    assert not {"BatchNormalization", "Erf", "ReduceMean", "Sigmoid", "Sqrt", "Tanh"} & set(ops)
