"""Fallback groups, replanning, and lowering under any legal plan."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.errors import ConfigError
from lpconvert.graph.serde import to_proto
from lpconvert.plan import Decision, Precision, Reason
from tests.helpers import run
from tests.precisions.half.support import graph, lowered, normal, recipe_for

SQUARE = "float[16, 16]"
INPUTS = {"x": normal(16, 16), "flag": np.array(True)}
CONSTANTS = {"A": normal(16, 16, std=0.2), "k": 0.3, "steps": 2, "order": np.arange(16)[::-1]}
# Each step makes {n} from {a} and {b}, which are earlier values or the weight.
STEPS = [
    "{n} = MatMul({a}, A)",
    "{n} = Gemm<alpha = 0.1>({a}, {b}, k)",
    "{n} = Add({a}, {b})",
    "{n} = Mul({a}, k)",
    "{n} = Tanh({a})",
    "{n} = Softplus({a})",
    "{n} = Transpose({a})",
    "{n} = Gather({a}, order)",
    "{n} = Cast<to = 1>({a})",
    "{n} = Where(flag, {a}, {b})",
    "{n}h = Cast<to = 10>({a}) {n} = Cast<to = 1>({n}h)",
    "{n}s = Shape({a}) {n}c = ConstantOfShape({n}s) {n} = Max({n}c, {b})",
    "{n}s = SequenceConstruct({a}, {b}, {a}) {n} = SequenceAt({n}s, steps)",
    "{n} = If(flag) <then_branch = t () => (SQUARE {n}t) {{ {n}t = MatMul({a}, A) }},"
    " else_branch = e () => (SQUARE {n}e) {{ {n}e = Identity({b}) }}>",
    '{n} = Loop(steps, "", {a}) <body = b (int64 {n}i, bool {n}g, SQUARE {n}h)'
    " => (bool {n}g, SQUARE {n}o) {{ {n}m = MatMul({n}h, A) {n}o = Add({n}m, {b}) }}>",
]


@st.composite
def graphs(draw):
    values, lines = ["x", "A"], []
    for index in range(draw(st.integers(1, 7))):
        a, b = (draw(st.sampled_from(values[::-1])) for _ in "ab")
        values.append(f"v{index}")
        lines.append(draw(st.sampled_from(STEPS)).format(n=values[-1], a=a, b=b))
    outputs = dict.fromkeys([values[-1], draw(st.sampled_from(values[2:]))])
    return graph(
        " ".join(lines).replace("SQUARE", SQUARE),
        f"{SQUARE} x, bool flag",
        ", ".join(f"{SQUARE} {name}" for name in outputs),
        **CONSTANTS,
    )


def is_legal(recipe, name, decision):
    try:
        recipe.replan({name: decision})
    except ConfigError:
        return False
    return True


@settings(max_examples=60)
@given(graphs(), st.sampled_from(["fp16", "bf16"]), st.booleans(), st.data())
def test_any_legal_plan_gives_a_valid_and_close_model(proto, precision, keep_io_types, data):
    recipe = recipe_for(proto, precision, target="generic", keep_io_types=keep_io_types)
    before, half = to_proto(recipe.model), Precision(precision)
    options = [
        Decision(half, Reason.INCLUDED, ""),
        Decision(Precision.FP32, Reason.BUDGET, "", storage=half),
        Decision(Precision.FP32, Reason.BUDGET, ""),
        None,
    ]
    drawn = {name: data.draw(st.sampled_from(options)) for name in recipe.plan.decisions}
    choices = {name: x for name, x in drawn.items() if x and is_legal(recipe, name, x)}
    plan = recipe.replan(choices)
    result = lowered(recipe, plan)
    assert all(plan[name] == choice for name, choice in choices.items())
    assert result.sqnr(**INPUTS) > 25
    assert to_proto(recipe.model) == before
    assert to_proto(recipe.lower(plan)) == to_proto(result.model)


@given(graphs())
def test_the_fallback_groups_lead_from_the_plan_to_the_untouched_model(proto):
    recipe = recipe_for(proto)
    fallback_groups = recipe.fallback_groups()
    lowest, top = (
        {
            name: x
            for fallback_group in fallback_groups
            for name, x in fallback_group.levels[level].decisions.items()
        }
        for level in (0, -1)
    )
    assert len(top) == sum(
        len(fallback_group.levels[0].decisions) for fallback_group in fallback_groups
    )
    assert all(recipe.plan[name] == decision for name, decision in lowest.items())
    assert not any(x.is_lowered for x in recipe.replan(top).decisions.values())
    assert to_proto(recipe.lower(recipe.replan(top))) == to_proto(recipe.model)
    for fallback_group in fallback_groups:
        costs = [level.cost for level in fallback_group.levels]
        assert costs[0] == 0 < costs[-1] and costs == sorted(costs)


def layers():
    body = "a = MatMul(x, A) t = Transpose(a) b = Tanh(t) y = MatMul(b, B)"
    return recipe_for(graph(body, f"{SQUARE} x", f"{SQUARE} y", A=CONSTANTS["A"], B=INPUTS["x"]))


def test_a_fallback_group_gives_up_followers_then_arithmetic_then_storage():
    first, second = layers().fallback_groups()
    steps = [
        [(str(x.precision), x.storage) for x in level.decisions.values()] for level in first.levels
    ]
    half, plain, stored = ("fp16", None), ("fp32", None), ("fp32", Precision.FP16)
    assert (first.name, second.name) == ("a", "y")
    assert steps == [[half, half], [half, plain], [stored, plain], [plain, plain]]


def test_a_saved_plan_is_replayed_exactly_and_a_foreign_one_is_refused():
    recipe = layers()
    assert recipe.replan(recipe.plan.decisions) == recipe.plan
    with pytest.raises(ConfigError, match="not in the model"):
        recipe.replan({"z": recipe.plan["a"]})
    with pytest.raises(ConfigError, match="bf16, not fp16"):
        recipe.replan({"a": Decision(Precision.BF16, Reason.ALLOW, "")})


def test_a_recipe_travels_to_a_worker():
    recipe = layers()
    copy = pickle.loads(pickle.dumps(recipe))
    expected, actual = (run(x.lower(x.replan({})), x=INPUTS["x"])["y"] for x in (recipe, copy))
    np.testing.assert_array_equal(actual, expected)
    assert copy.fallback_groups() == recipe.fallback_groups()


def test_levels_are_costed_by_the_sizes_in_the_samples():
    sides = "float[n, 8] x, float[m, 8] z", "float[n, 8] y, float[m, 8] v"
    model = graph("y = MatMul(x, W) v = MatMul(z, V)", *sides)
    recipe = recipe_for(model, samples=[{"x": normal(100, 8), "z": normal(1, 8)}])
    long, short = (fallback_group.levels[-1].cost for fallback_group in recipe.fallback_groups())
    assert (long, short) == pytest.approx([(0.5 + 100 / 101) / 2, (0.5 + 1 / 101) / 2])
