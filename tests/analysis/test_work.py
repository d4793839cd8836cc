"""Every spelling of one product is the same amount of work."""

import numpy as np
import pytest

from lpconvert.analysis.cost import multiply_adds
from lpconvert.graph.serde import from_proto
from tests.helpers import parse


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("MatMul(x, w)", "3, 5"),
        ("Gemm<transA=1>(x, w)", "5, 3"),
        ("com.microsoft.FusedGemm(x, w)", "3, 5"),
        ("com.microsoft.FusedMatMul<transA=1>(x, w)", "5, 3"),
        ("com.microsoft.MatMulNBits(x, w)", "3, 5"),
        ('Einsum<equation="ik, kj -> ij">(x, w)', "3, 5"),
        ('Einsum<equation="...k,kj->...j">(x, w)', "3, 5"),
        ('Einsum<equation="ki,kj">(x, w)', "5, 3"),
    ],
)
def test_a_product_counts_its_multiply_adds(call, shape):
    text = f"g (float[{shape}] x) => (float[3, 7] y) {{ y = {call} }}"
    model = from_proto(parse(text, domains=["com.microsoft"], w=np.ones((5, 7))))
    assert multiply_adds(model.graph[0], {}) == 3 * 5 * 7
