"""Segments that run in turn compute what the whole model does."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.analysis.constants import is_constant
from lpconvert.graph.segments import Segments
from lpconvert.graph.walk import all_nodes, is_fp32
from tests.helpers import prepared, run

STEPS = [
    "{y} = MatMul({a}, W)",
    "{y} = MatMul({a}, tied)",
    "{y} = Add({a}, {b})",
    "{y}s = SequenceConstruct({a}, {b}) {y}t = Tanh({a}) {y} = SequenceAt({y}s, one)",
    "{y}l, {y}r = Split<axis = 0>({a}) {y} = Concat<axis = 0>({y}r, {y}l)",
    """{y} = If(flag) <
        then_branch = t{y} () => (float[4, 4] {y}t) {{ {y}t = Mul({a}, W) }},
        else_branch = e{y} () => (float[4, 4] {y}e) {{ {y}e = Neg({b}) }}>""",
]
picks = st.integers(0, 50)


def chain_of(steps, early):
    names, lines = ["x"], ["tied = Transpose(W)"]
    for kind, a, b in steps:
        sources = {"a": names[-1 - a % min(len(names), 3)], "b": names[b % len(names)]}
        names.append(f"v{len(names)}")
        lines.append(STEPS[kind].format(y=names[-1], **sources))
    outputs = ", ".join(
        f"float[4, 4] {x}" for x in {names[-1]: 0, names[1:][early % len(steps)]: 0}
    )
    body = " ".join(lines)
    weight = np.random.default_rng(0).normal(size=(4, 4)) / 2
    text = f"m (float[4, 4] x, bool flag) => ({outputs}) {{ {body} }}"
    return prepared(text, W=weight, one=np.int64(1))


def segments_of(model, most):
    starts = {node.name for node in model.graph}
    return Segments(model, starts, most, lambda x: is_fp32(x) and not is_constant(x))


@given(
    st.lists(st.tuples(st.integers(0, len(STEPS) - 1), picks, picks), min_size=2, max_size=12),
    picks,
    st.integers(2, 8),
    st.booleans(),
)
def test_any_grouping_of_segments_gives_the_models_outputs(steps, early, most, flag):
    model = chain_of(steps, early)
    segments = segments_of(model, most)
    feed = {"x": np.random.default_rng(1).normal(size=(4, 4)), "flag": np.array(flag)}
    expected, last = run(model, **feed), len(segments) - 1
    singly = [(at, at) for at in range(last + 1)]
    for spans in (singly, [(0, last // 2), *singly[last // 2 + 1 :]], [(0, last)]):
        values = dict(feed)
        for part in (segments.model(*span) for span in spans):
            values |= run(part, **values) if part.graph.outputs else {}
        for name, array in expected.items():
            np.testing.assert_allclose(values[name], array, rtol=1e-5, atol=1e-6)


def test_a_cut_lies_where_few_values_pass_and_names_say_what_each_segment_runs():
    blocks = (f"a{i} = Tanh(v{i}) b{i} = Neg(a{i}) v{i + 1} = Add(b{i}, v{i})" for i in range(8))
    model = prepared(f"m (float[4] v0) => (float[4] v8) {{ {' '.join(blocks)} }}")
    segments = segments_of(model, 4)
    parts = [segments.model(at, at) for at in range(len(segments))]
    assert [(len(x.graph.inputs), len(x.graph.outputs)) for x in parts] == [(1, 1)] * 4
    for at, part in enumerate(parts):
        assert segments.node_names(at) == {node.name for node in all_nodes(part.graph)}
