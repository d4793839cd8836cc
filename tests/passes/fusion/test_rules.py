"""Each rule is exact, says what it absorbed, and refuses for a stated reason."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.passes.fusion import RULES, apply_rules, rules_for
from lpconvert.plan import Precision
from lpconvert.target import all_targets, choose_target
from tests.cli.project import ROOT
from tests.helpers import prepared, rewritten
from tests.precisions.int8.support import kernel, normal_feeds


def fusing(target="cpu", precision=Precision.INT8, excluded=()):
    rules = rules_for(precision, choose_target(target, precision))
    return lambda model: apply_rules(model, rules, lambda node: node.name in excluded)


for_cpu = fusing()


def outcomes(model, fuse=for_cpu):
    return [(x.kind, x.reason, set(x.absorbed)) for x in fuse(model.clone())]


def test_every_kind_is_distinct_and_documented_and_targets_list_only_runtime_ops():
    kinds, page = [rule.kind for rule in RULES], (ROOT / "docs/fusion.md").read_text()
    assert len(set(kinds)) == len(kinds)
    assert [kind for kind in kinds if f"`{kind}`" not in page] == []
    listed = {kind for target in all_targets() for kind in target.fusions}
    assert listed == {rule.kind for rule in RULES if rule.writes_runtime_ops or rule.needs_listing}


def test_batch_norm_folds_unless_it_or_its_layer_is_excluded(rng):
    model = prepared(
        """g(float[1,3,6,6] x) => (float[1,4,4,4] y) {
            c = Conv(x, w) y = BatchNormalization(c, a, b, m, v) }""",
        w=kernel(rng, 4, 3, 3, 3),
        **{name: rng.uniform(0.5, 2, 4) for name in "abmv"},
    )
    feed = normal_feeds(rng, x=(1, 3, 6, 6))[0]
    assert rewritten(model, fusing("cuda", Precision.FP16), feed) == {"Conv": 1}
    for name in "cy":
        fuse = fusing("cuda", Precision.FP16, excluded=name)
        assert "BatchNormalization" in rewritten(model, fuse, feed)
        assert outcomes(model, fuse) == [("batch_norm", "excluded", {"y"})]


@pytest.mark.parametrize(("pads", "left"), [(0, {"Conv": 1}), (1, {"Mul": 1, "Add": 1, "Conv": 1})])
def test_a_shift_folds_forward_only_without_padding(rng, pads, left):
    model = prepared(
        f"""g(float[1,4,6,6] x) => (float[1,4,h,w] y) {{
            s = Mul(x, a) t = Add(s, b) c = Conv<group=2, pads={[pads] * 4}>(t, k)
            d = Sub(b, c) y = Div(d, a) }}""",
        k=kernel(rng, 4, 2, 3, 3),
        a=rng.uniform(1, 2, (4, 1, 1)),
        b=rng.normal(size=(1, 4, 1, 1)),
    )
    assert rewritten(model, for_cpu, normal_feeds(rng, x=(1, 4, 6, 6))[0]) == left


def test_a_constant_along_the_width_is_not_taken_for_channels(rng):
    model = prepared(
        "g(float[1,4,4,4] x) => (float[1,4,4,4] y) { c = Conv(x, k) y = Mul(c, a) }",
        k=kernel(rng, 4, 4, 1, 1),
        a=rng.uniform(1, 2, 4),
    )
    assert rewritten(model, for_cpu, normal_feeds(rng, x=(1, 4, 4, 4))[0]) == {"Conv": 1, "Mul": 1}


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (
            "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(half, c) y = Mul(x, d)",
            {"Gelu": 1},
        ),
        ("h = Mul(x, half) a = Div(x, root2) b = Erf(a) c = Mul(b, h) y = Add(h, c)", {"Gelu": 1}),
        (
            "a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, slope) e = Tanh(d) "
            "f = Add(e, one) g = Mul(x, f) y = Mul(g, half)",
            {"FastGelu": 1},
        ),
        (
            "a = Add(x, three) b = Clip(a, zero, six) c = Div(b, six) y = Mul(c, x)",
            {"HardSigmoid": 1, "Mul": 1},
        ),
        ("a = Add(x, one) b = Clip(a, zero, six) y = Mul(b, x)", {"Add": 1, "Clip": 1, "Mul": 1}),
    ],
)
def test_activations_are_known_by_their_values(rng, body, left):
    constants = {"root2": 2**0.5, "one": 1.0, "half": 0.5, "three": 3.0, "zero": 0.0, "six": 6.0}
    constants |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
    model = prepared(f"g(float[64] x) => (float[64] y) {{ {body} }}", **constants)
    feed = {"x": np.float32(np.linspace(-7, 7, 64))}
    assert rewritten(model, for_cpu, feed) == left
    assert not {"Gelu", "FastGelu"} & set(rewritten(model, fusing("generic"), feed))


def test_a_clamp_far_out_is_not_taken_for_part_of_an_activation():
    model = prepared(
        """g(float[4] x) => (float[4] y) { safe = Clip(x, least, most)  a = Add(x, three)
            gate = Clip(a, zero, six)  b = Mul(safe, gate)  y = Div(b, six) }""",
        **{"least": -65504.0, "most": 65504.0, "three": 3.0, "zero": 0.0, "six": 6.0},
    )
    assert "HardSigmoid" not in rewritten(model, for_cpu, {"x": np.float32([-1, 0, 1, 1e6])})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv(x, k) y = Mul(c, a)", ("output_scale", "fused", {"y"})),
        ("c = Conv(x, k) n = Mul(c, a) y = Add(n, c)", ("output_scale", "used_elsewhere", {"n"})),
        ("d = Conv(x, k) c = Conv(d, k) y = Mul(c, a)", ("output_scale", "shared_weight", {"y"})),
        ("n = Mul(x, a) y = Conv(n, k)", ("input_scale", "fused", {"n"})),
        ("n = Add(x, a) y = Conv<pads=[1,1,1,1]>(n, k)", ("input_scale", "padded", {"n"})),
        (
            "m = ReduceMax<axes=[1]>(x) n = Mul(m, a) y = Conv(n, k)",
            ("input_scale", "broadcast", {"n"}),
        ),
        (
            "c = Conv(x, k) n = BatchNormalization(c, v, v, v, v) y = Add(n, c)",
            ("batch_norm", "used_elsewhere", {"n"}),
        ),
    ],
)
def test_why_a_scale_is_folded_or_not(rng, body, expected):
    constants = {"a": rng.uniform(1, 2, (4, 1, 1)), "v": rng.uniform(1, 2, 4)}
    text = f"g(float[1,4,6,6] x) => (float[1,4,h,w] y) {{ {body} }}"
    model = prepared(text, k=kernel(rng, 4, 4, 1, 1), **constants)
    rewritten(model, for_cpu, normal_feeds(rng, x=(1, 4, 6, 6))[0])
    assert outcomes(model) == [expected]


def test_an_activation_absorbs_only_its_own_nodes_and_no_excluded_one():
    model = prepared(
        """g(float[8] x) => (float[8] y, float[8] z) { z = Mul(x, x)
            a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(half, c) y = Mul(x, d) }""",
        **{"root2": 2**0.5, "one": 1.0, "half": 0.5},
    )
    assert outcomes(model) == [("gelu", "fused", set("abcdy"))]
    assert outcomes(model, fusing(excluded="z")) == [("gelu", "fused", set("abcdy"))]
    assert outcomes(model, fusing(excluded="c")) == [("gelu", "excluded", set("abcdy"))]


_STEPS = [
    "{out} = Conv<pads=[1,1,1,1]>({last}, {k})",
    "{out} = Conv({last}, {point}, {v})",
    "{out} = Conv({last}, shared)",
    "{out} = BatchNormalization({last}, {v}, {v}, {v}, {v})",
    "{out} = Mul({column}, {last})",
    "{out} = Div({last}, {column})",
    "{out} = Div({column}, {last}s)",
    "{out} = Sub({column}, {last})",
    "{out} = Add({last}, {row})",
    "{out} = Add({last}, {earlier})",
    "{out}a = Add({last}, three) {out}b = Clip({out}a, zero, six) {out}c = Mul({out}b, {last}) "
    "{out} = Div({out}c, six)",
]


@given(st.lists(st.sampled_from(_STEPS), min_size=2, max_size=9), st.integers(0, 99))
def test_any_chain_stays_exact_and_keeps_its_excluded_nodes(steps, seed):
    rng, lines, names = np.random.default_rng(seed), [], ["x"]
    weights = {"shared": kernel(rng, 4, 4, 1, 1), "three": 3.0, "zero": 0.0, "six": 6.0}
    shapes = {"k": (4, 4, 3, 3), "point": (4, 4, 1, 1), "v": (4,), "column": (4, 1, 1), "row": (4,)}
    for index, step in enumerate(steps):
        own = {name: f"{name}{index}" for name in shapes}
        weights |= {own[name]: rng.uniform(0.5, 1, shape) for name, shape in shapes.items()}
        lines.append(f"{names[-1]}s = Sigmoid({names[-1]}e) {names[-1]}e = Tanh({names[-1]})")
        lines.append(step.format(out=f"t{index}", last=names[-1], earlier=rng.choice(names), **own))
        names.append(f"t{index}")
    lines.append(f"y = Identity({names[-1]})")
    text = f"g(float[1,4,4,4] x) => (float[1,4,4,4] y) {{ {' '.join(lines)} }}"
    model, excluded = prepared(text, **weights), [rng.choice(names[1:])]
    fuse = fusing(excluded=excluded)
    rewritten(model, fuse, normal_feeds(rng, 1, x=(1, 4, 4, 4))[0])
    touched = {name for x in fuse(model) if x.applied for name in (x.node, *x.absorbed)}
    assert excluded[0] not in touched
