"""What must be equal in every run is computed once, and nothing else is."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import prepared
from tests.passes.fusion.support import fused

_CONSTANTS = {"zero": [0], "nought": [0], "one": [1], "half": 0.5, "third": 1 / 3}
_FEED = {"x": (2, 3), "z": (5, 3)}


def _model(body, result="float"):
    text = f"g(float[n,3] x, float[n,3] z) => ({result}[p] y) {{ {body} }}"
    return prepared(text, **_CONSTANTS, flat=[-1], point=np.uint8(0))


def test_each_layers_shape_arithmetic_is_computed_once_in_one_row():
    layers = " ".join(
        f"h{i + 1} = Tanh(h{i}) s{i} = Shape(h{i + 1}) n{i} = Gather(s{i}, {index})"
        for i, index in enumerate(["zero", "nought", "zero"])
    )
    model = _model(f"h0 = Cast<to=1>(x) {layers} y = Concat<axis=0>(n0, n1, n2)", "int64")
    result = fused(model, _FEED)
    assert result.ops == {"Tanh": 1, "Shape": 1, "Gather": 1, "Concat": 1}
    assert result.reasons == [("repeats", "fused")]
    assert fused(model, _FEED, excluded=["n1"]).ops["Gather"] == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a = Mul(x, half)", "b = Mul(x, third)"),
        ("a = Sub(x, half)", "b = Sub(half, x)"),
        ("a = Softmax<axis=0>(x)", "b = Softmax<axis=1>(x)"),
        ("a = RandomUniformLike(x)", "b = RandomUniformLike(x)"),
        (
            "q = QuantizeLinear(x, half) a = DequantizeLinear(q, half)",
            "b = DequantizeLinear(q, half)",
        ),
        ("s = Shape(x) a = Expand(half, s)", "t = Shape(z) b = Expand(half, t)"),
        (
            "s = Shape(x) a = ConstantOfShape<value=float[1] {1}>(s)",
            "b = ConstantOfShape<value=float[1] {2}>(s)",
        ),
    ],
)
def test_what_may_differ_stays(first, second):
    model = _model(f"{first} {second} c = Concat<axis=0>(a, b) y = Reshape(c, flat)")
    assert fused(model).reasons == []


def test_an_output_keeps_its_node_and_branches_share_nothing_with_each_other():
    model = prepared(
        """g(float[3] x, bool c) => (float[3] y, float[3] z, float[3] u) { y = Neg(x) z = Neg(x)
            u = If(c) < then_branch = f() => (float[3] a) { p = Abs(x) q = Abs(x) a = Add(p, q) },
                        else_branch = h() => (float[3] b) { r = Abs(x) b = Exp(r) } > }"""
    )
    ops = fused(model, *({"x": (3,), "c": np.array(c)} for c in (True, False))).ops
    assert (ops["Neg"], ops["Abs"]) == (2, 2)


_STEPS = [
    "{out} = Tanh({a})",
    "{out} = Transpose({a})",
    "{out} = Cast<to=1>({a})",
    "{out} = Concat<axis=0>({a}, {a})",
    "{out} = Slice({a}, zero, one)",
    "{out}s = Shape({a}) {out} = Expand(half, {out}s)",
    "{out}s = Shape<start=1>({a}) {out} = Slice({b}, nought, {out}s)",
]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(_STEPS), min_size=4, max_size=12), st.integers(0, 99))
def test_any_graph_gives_what_it_gave_even_if_its_axes_are_misnamed(steps, seed):
    rng, names, lines = np.random.default_rng(seed), ["x", "z"], []
    for index, step in enumerate(steps):
        lines.append(step.format(out=f"t{index}", a=rng.choice(names), b=rng.choice(names)))
        lines.append(f"f{index} = Reshape(t{index}, flat)")
        names.append(f"t{index}")
    joined = ", ".join(f"f{index}" for index in range(len(steps)))
    result = fused(_model(f"{' '.join(lines)} y = Concat<axis=0>({joined})"), _FEED)
    assert "Cast" not in result.ops
