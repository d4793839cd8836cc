"""ONNX Runtime fuses spelled-out norms as it loads a model. Our Casts must survive that."""

import itertools
import random

import numpy as np
import pytest

from lpconvert.analysis.norm_fusion import mixed_norms
from lpconvert.errors import RunError
from lpconvert.evaluate.session import check_loads
from lpconvert.precisions.half import lower
from lpconvert.runtime import Runtime
from lpconvert.target import load_target
from tests.helpers import op_counts, prepared
from tests.precisions.half.support import X, convert, graph, normal, recipe_for

CUDA = load_target("cuda")
LEADS = {
    "plain": "h = MatMul(x, W)",
    "identity": "p = MatMul(x, W) h = Identity(p)",
    "times one": "p = MatMul(x, W) h = Mul(p, one)",
    "transposed": "p = MatMul(x, W) q = Transpose(p) r = Relu(q) h = Transpose(r)",
    "transposed twice": "p = MatMul(x, W) q = Transpose(p) h = Transpose(q)",
}
CENTRINGS = {"layer": "m = {mean}(h{axes}) c = Sub(h, m)", "rms": "c = Identity(h)"}
QUOTIENTS = {
    "div": "n = Div(c, s)",
    "one over": "i = Div(one, s) n = Mul(c, i)",
    "reciprocal": "i = Reciprocal(s) n = Mul(c, i)",
}
AFFINES = {
    "none": "z = Identity(n)",
    "scale": "z = Mul(n, G)",
    "both": "a = Mul(G, n) z = Add(a, B)",
}


def norm(kind="layer", opset=17, lead="plain", quotient="div", affine="both", rows=4):
    mean, axes = ("ReduceMean", ", last") if opset >= 18 else ("ReduceMean<axes = [-1]>", "")
    statistics = "u = Pow(c, two) v = {mean}(u{axes}) e = Add(v, epsilon) s = Sqrt(e)"
    steps = LEADS[lead], CENTRINGS[kind], statistics, QUOTIENTS[quotient], AFFINES[affine]
    body = " ".join([*steps, "y = MatMul(z, V)"]).format(mean=mean, axes=axes)
    if kind == "rms":
        body = body.replace("c = Identity(h)", "").replace("(c,", "(h,")
    constants = {"one": 1.0, "two": 2.0, "epsilon": 1e-5, "last": np.int64([-1])}
    constants |= {"G": 1 + normal(8, std=0.1), "B": normal(8, seed=1)}
    return graph(body, f"float[{rows}, 8] x", f"float[{rows}, 8] y", opset, **constants)


@pytest.fixture
def unguarded(monkeypatch):
    monkeypatch.setattr(lower, "guard_fusions", lambda model: None)


@pytest.mark.usefixtures("unguarded")
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_check_sees_the_fusion_break(precision):
    with pytest.raises(RunError, match=r"LayerNormalization.* bound to different types"):
        check_loads(convert(norm(), precision).model, Runtime(), CUDA)


@pytest.mark.usefixtures("unguarded")
@pytest.mark.parametrize("target", [CUDA, None])
@pytest.mark.parametrize(
    "form", [{"opset": 13}, {"kind": "rms"}, {"kind": "rms", "quotient": "one over"}]
)
def test_the_check_knows_the_fusions_that_only_cuda_gets(form, target):
    check_loads(convert(norm(**form), "fp16").model, Runtime(), target)
    with pytest.raises(RunError, match="norm at 'a' with its Casts"):
        check_loads(convert(norm(**form), "bf16").model, Runtime(), target)


def test_a_missing_kernel_is_excused_only_in_bf16():
    model = prepared("g (int16[2] x) => (int16[2] y) { y = CumSum(x, a) }", a=np.int64(0))
    with pytest.raises(RunError):
        check_loads(model, Runtime(), None)


@pytest.mark.parametrize(
    ("precision", "kind", "opset"),
    list(itertools.product(["fp16", "bf16"], CENTRINGS, [13, 17, 21])),
)
def test_every_spelling_survives_under_any_plan(precision, kind, opset):
    draw = random.Random(f"{precision} {kind} {opset}")
    others = draw.sample(list(itertools.product(LEADS, QUOTIENTS, AFFINES)), 8)
    for lead, quotient, affine in [*((lead, "div", "both") for lead in LEADS), *others]:
        proto = norm(kind, opset, lead, quotient, affine, draw.choice([4, "rows"]))
        names = [node.name for node in proto.graph.node]
        start, end = sorted(draw.choices(range(len(names) + 1), k=2))
        forced = draw.choice([[], [], names[:start] + names[end:], names[start:end]])
        result = convert(proto, precision, include_nodes=forced)
        check_loads(result.model, Runtime(), CUDA)
        assert not list(mixed_norms(result.model))
        assert result.sqnr(x=X) > (45 if precision == "fp16" else 28)


@pytest.mark.parametrize("lead", LEADS)
def test_a_guarded_norm_is_still_fused(lead):
    fused = Runtime().optimised_graph(convert(norm(lead=lead)).model)
    assert "LayerNormalization" in {node.op_type for node in fused.node}


def test_a_value_of_unknown_rank_is_guarded():
    proto = norm()
    for info in (*proto.graph.input, *proto.graph.output):
        info.type.tensor_type.ClearField("shape")
    recipe = recipe_for(proto)
    model = recipe.lower(recipe.plan)
    assert op_counts(model)["Shape"] == 1
    assert Runtime().open(model).run({"x": X})["y"].shape == X.shape


@pytest.mark.parametrize("form", [{"opset": 13}, {"kind": "rms"}, {"affine": "none"}])
def test_what_cuda_fuses_well_is_left_alone(form):
    assert not op_counts(convert(norm(**form)).model)["Reshape"]
