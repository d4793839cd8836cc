"""Forms that the CPU provider runs and CUDA's kernels get wrong are not written."""

import pytest

from lpconvert.graph.walk import input_at
from tests.decoders import loaded
from tests.gpu.blocks import Blocks
from tests.passes.fusion.attention.support import assert_same, fuse


def _fused_attentions(form):
    fused, _ = fuse(model := loaded(form.build()))
    assert_same(model, fused, [form.feed()])
    return [node for node in fused.graph if node.op_type.endswith("Attention")]


@pytest.mark.parametrize(
    ("value_head", "op"), [(4, "MultiHeadAttention"), (8, "Attention"), (16, "MultiHeadAttention")]
)
def test_only_projections_of_one_width_are_packed(value_head, op):
    layers = _fused_attentions(Blocks(head=8, value_head=value_head))
    assert [node.op_type for node in layers] == [op] * 2


@pytest.mark.parametrize(
    ("sizes", "has_bias"),
    [
        ({"head": 64}, False),
        ({"head": 66}, True),
        ({"head": 33}, True),
        ({"head": 8, "value_head": 66}, True),
    ],
)
def test_heads_that_exceed_a_cuda_block_get_a_bias(sizes, has_bias):
    layers = _fused_attentions(Blocks(heads=32, width=16, cross=True, **sizes))
    assert [input_at(node, 3) is not None for node in layers] == [has_bias] * 2
