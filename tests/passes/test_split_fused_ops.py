import numpy as np
import pytest

from lpconvert.passes.split_fused_ops import split_fused_ops
from tests.helpers import prepared, rewritten


def split(model):
    split_fused_ops(model, lambda _: False)


@pytest.mark.parametrize(
    ("node", "data", "held", "rank"),
    [
        ('FusedConv<activation="Relu">(x, w, b)', (1, 4, 5, 5), (4, 4, 3, 3), 4),
        ('FusedConv<activation="Tanh">(x, w, b, x)', (1, 4, 5, 5), (4, 4, 1, 1), 4),
        *(
            (f'FusedConv<activation="{op}", activation_params={x}>(x, w)', (1, 4, 5), (4, 4, 3), 3)
            for op, x in [("Clip", [0.0, 0.5]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])]
        ),
        ('FusedGemm<activation="Relu", transB=1, alpha=0.5>(x, w, b)', (3, 5), (4, 5), 2),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(x, w)', (3, 5), (5, 4), 2),
        ("FusedMatMul<alpha=0.5, transB=1>(x, w)", (2, 3, 5), (4, 5), 3),
        ("TransposeMatMul<alpha=2.0, transB=1>(x, w)", (2, 3, 5), (4, 5), 3),
        ("FusedMatMul<transA=1>(x, w)", (2, 5, 3), (5, 4), 3),
        ("FusedMatMul<transBatchA=1, transA=1, transBatchB=1>(x, w)", (5, 2, 3), (5, 2, 4), 3),
    ],
)
def test_a_fused_layer_computes_the_same_written_out(rng, node, data, held, rank):
    lengths = ", ".join("?" * rank)
    text = f"g (float{list(data)} x) => (float[{lengths}] y) {{ y = com.microsoft.{node} }}"
    model = prepared(text, domains=["com.microsoft"], w=rng.normal(size=held), b=rng.normal(size=4))
    ops = rewritten(model, split, {"x": np.float32(rng.normal(size=data))})
    assert not any(op.startswith(("Fused", "TransposeMatMul")) for op in ops)
