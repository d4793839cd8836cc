import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lpconvert
from lpconvert.graph.serde import to_proto
from lpconvert.graph.walk import all_nodes
from tests.helpers import prepared
from tests.passes.fusion.recurrent.graphs import (
    BATCH,
    CUTS,
    FEATURES,
    HIDDEN,
    PRODUCTS,
    Net,
    SpelledCell,
    fuse,
    fuse_recurrent,
    random,
)
from tests.precisions.int8.support import save

STATES = "float[N, 5] h, float[N, 5] c"
ONE_STEP = f"float[N, 3] x, {STATES}"
SEQUENCE = f"float[3, N, 3] x, {STATES}"

spellings = st.fixed_dictionaries(
    {
        "product": st.sampled_from(PRODUCTS),
        "cut": st.sampled_from(CUTS),
        "order": st.permutations("ifgo"),
        "swap": st.booleans(),
        "forget_bias": st.booleans(),
    }
)


def frames(net, x="x", steps=3, axis=0, how="gather"):
    if how == "gather":
        return [net.op("Gather", x, net.constant(step), axis=axis) for step in range(steps)]
    if how == "split":
        pieces = net.split(x, steps, axis)
    else:
        pieces = [net.slice(x, step, step + 1, axis) for step in range(steps)]
    return [net.with_axes("Squeeze", piece, axis) for piece in pieces]


def unroll(cell, inputs, h="h", c="c"):
    hs, cs = [], []
    for x in inputs:
        h, c = cell(x, h, c)
        hs.append(h)
        cs.append(c)
    return hs, cs


def first_state(net, kind):
    if kind == "zeros":
        return (net.constant(np.zeros((1, HIDDEN))),) * 2
    if kind == "learned":
        return net.weight(1, HIDDEN), net.weight(HIDDEN)
    if kind == "folded_zeros":
        return np.zeros((1, HIDDEN), np.float32), None
    if kind == "folded":
        return random(1, HIDDEN), net.weight(1, HIDDEN)
    return "h", "c"


def lstms(outcome):
    return [node for node in all_nodes(outcome.model.graph) if node.op_type == "LSTM"]


@settings(max_examples=100)
@given(
    spelling=spellings,
    opset=st.sampled_from([7, 9, 11, 13, 18, 22]),
    steps=st.integers(2, 4),
    layers=st.integers(1, 2),
    axis=st.integers(0, 1),
    how=st.sampled_from(["gather", "slice", "split"]),
    state=st.sampled_from(["inputs", "zeros", "learned", "folded_zeros", "folded"]),
    batch=st.sampled_from(["N", BATCH, 1]),
    backwards=st.booleans(),
    result=st.sampled_from(["last", "stack", "each"]),
)
def test_any_unrolled_cell_becomes_one_lstm_a_layer(
    spelling, opset, steps, layers, axis, how, state, batch, backwards, result
):
    assume(batch == 1 or state not in ("zeros", "learned") or "concat" not in spelling["product"])
    net = Net(opset)
    hs = frames(net, steps=steps, axis=axis, how=how)[:: -1 if backwards else 1]
    for layer in range(layers):
        cell = SpelledCell(net, HIDDEN if layer else FEATURES, **spelling)
        hs, cs = unroll(cell, hs, *first_state(net, state))
    outputs = {"last": hs[-1:], "stack": [net.stack(hs, axis)], "each": hs}[result]
    leading = f"{batch}, {steps}" if axis else f"{steps}, {batch}"
    inputs = f"float[{leading}, 3] x, float[{batch}, 5] h, float[{batch}, 5] c"
    outcome = fuse(net.model(inputs, *outputs, cs[-1]))
    assert outcome.reasons == [("cell", "fused")] * layers
    assert (outcome.ops["LSTM"], outcome.products, outcome.ops["Sigmoid"]) == (layers, 0, 0)


@given(spelling=spellings, width=st.sampled_from([1, FEATURES, HIDDEN]))
def test_any_single_step_becomes_an_lstm_whose_state_is_h(spelling, width):
    net = Net()
    outputs = SpelledCell(net, width, **spelling)("x", "h", "c")
    outcome = fuse(net.model(f"float[N, {width}] x, {STATES}", *outputs))
    assert outcome.ops == {"Unsqueeze": 3, "LSTM": 1, "Squeeze": 2}
    assert lstms(outcome)[0].inputs[5].producer().inputs[0].name == "h"


def test_widths_that_inference_loses_at_computed_slices_are_recovered():
    net, options = Net(), {"product": "concat", "cut": "chunk"}
    hs, _ = unroll(SpelledCell(net, **options), frames(net))
    hs, _ = unroll(SpelledCell(net, HIDDEN, **options), hs)
    assert fuse(net.model(SEQUENCE, hs[-1])).reasons == [("cell", "fused")] * 2


def test_a_stacked_sequence_needs_no_node_for_each_step():
    net = Net()
    hs, _ = unroll(SpelledCell(net), frames(net, axis=1), *first_state(net, "zeros"))
    outcome = fuse(net.model("float[N, 3, 3] x", net.stack(hs, 1)))
    assert outcome.ops == {"Transpose": 2, "LSTM": 1, "Squeeze": 1}


def step_inside_if():
    net = Net()

    def branch():
        h, c = SpelledCell(net)("x", *frames(net, "state", steps=2))
        return {net.stack([h, c], 0): "float[2, N, 5]"}

    y = net.op("If", "which", then_branch=net.body("", branch), else_branch=net.body("", branch))
    return net.model("float[N, 3] x, float[2, N, 5] state, bool which", y)


def test_for_tensorrt_a_cell_inside_if_stays_spelled_out(tmp_path):
    path = save(tmp_path, to_proto(step_inside_if()))
    report = lpconvert.to_fp16(path, target="tensorrt")
    assert [x.reason for x in report.fusions if x.kind == "cell"] == ["in_body"] * 2
    assert report.written and "LSTM" not in report.ops
    assert "LSTM" in lpconvert.to_fp16(path, target="generic").ops


def test_a_streaming_step_inside_if_keeps_its_state_three_dimensional():
    model = step_inside_if()
    for which in (True, False):
        outcome = fuse(model, which=np.array(which))
        assert outcome.ops == {"If": 1, "Unsqueeze": 2, "Slice": 4, "LSTM": 2, "Concat": 2}


@pytest.mark.parametrize("state", ["inputs", "folded_zeros"])
def test_a_run_ends_where_c_is_used_and_the_parts_share_weights(state):
    net = Net()
    hs, cs = unroll(SpelledCell(net), frames(net), *first_state(net, state))
    outcome = fuse(net.model(SEQUENCE, hs[-1], cs[0]))
    first, second = lstms(outcome)
    assert outcome.products == 0
    assert first.inputs[1:4] == second.inputs[1:4]


def test_a_decoder_that_feeds_itself_is_fused_step_by_step():
    net = Net()
    cell, head, (x, h, c) = SpelledCell(net), net.weight(HIDDEN, FEATURES), "xhc"
    for _ in range(3):
        h, c = cell(x, h, c)
        x = net.op("Relu", net.op("MatMul", h, head))
    outcome = fuse(net.model(ONE_STEP, x))
    assert (outcome.ops["LSTM"], outcome.products) == (3, 3)


def test_cells_that_feed_each_other_make_no_cycle():
    net = Net()
    left, right = SpelledCell(net, HIDDEN), SpelledCell(net, HIDDEN)
    a, b = ("h", "c"), ("x", "c")
    for _ in range(3):
        a, b = left(net.op("Relu", b[0]), *a), right(net.op("Relu", a[0]), *b)
    assert fuse(net.model(f"float[N, 5] x, {STATES}", a[0], b[0])).products == 0


def test_steps_with_different_weights_stay_apart():
    net = Net()
    state = SpelledCell(net, order="oifg")("x", *SpelledCell(net)("x", "h", "c"))
    assert fuse(net.model(ONE_STEP, *state)).ops["LSTM"] == 2


def test_a_layer_that_every_step_applies_is_folded_in():
    net = Net()
    weight, bias = net.weight(FEATURES, 8), net.weight(8)
    inputs = [net.op("Gemm", x, weight, bias) for x in frames(net)]
    outcome = fuse(net.model(SEQUENCE, unroll(SpelledCell(net, 8), inputs)[0][-1]))
    assert outcome.reasons == [("cell", "fused"), ("linear", "fused")]
    assert outcome.products == 0


def test_both_directions_feed_a_second_layer():
    net = Net()
    forwards, _ = unroll(SpelledCell(net), frames(net))
    backwards, _ = unroll(SpelledCell(net), frames(net)[::-1])
    both = [net.op("Concat", *pair, axis=1) for pair in zip(forwards, backwards[::-1], strict=True)]
    outcome = fuse(net.model(SEQUENCE, unroll(SpelledCell(net, 2 * HIDDEN), both)[0][-1]))
    directions = sorted(node.attributes.get_string("direction") for node in lstms(outcome))
    assert directions == ["forward", "forward", "reverse"]
    assert outcome.ops["Gather"] == 0


def test_part_of_a_sequence_of_unknown_length():
    net = Net()
    hs, _ = unroll(SpelledCell(net), frames(net))
    outcome = fuse(net.model(f"float[T, N, 3] x, {STATES}", hs[-1]), x=random(7, BATCH, 3))
    assert (outcome.ops["LSTM"], outcome.products) == (1, 0)


@pytest.mark.parametrize("leading", ["", "1, N,", "N, 1,", "N, M,"])
def test_cells_of_other_ranks(leading):
    net = Net()
    cell = SpelledCell(net, product="matmuls", swap=True)
    hs, cs = unroll(cell, ["x", net.op("Neg", "x")])
    inputs = f"float[{leading} 3] x, float[{leading} 5] h, float[{leading} 5] c"
    outcome = fuse(net.model(inputs, *hs, cs[-1]))
    assert (outcome.ops["LSTM"], outcome.products) == (1, 0)


class ProjectedCell(SpelledCell):
    """Its x has already been multiplied by the input weights."""

    def _linear(self, x, h, units):
        return self.net.op("Gemm", h, self.net.constant(self.r), x)


def test_a_projection_ahead_of_the_steps_becomes_the_input_weights():
    net = Net()
    projected = net.op("Add", net.op("MatMul", "x", net.weight(3, 20)), net.weight(20))
    outcome = fuse(net.model(SEQUENCE, unroll(ProjectedCell(net), frames(net, projected))[0][-1]))
    assert outcome.products == 0
    assert lstms(outcome)[0].inputs[1].shape == [1, 20, 3]


def test_an_input_without_weights_is_refused():
    net = Net()
    model = net.model(f"float[N, 20] x, {STATES}", *ProjectedCell(net)("x", "h", "c"))
    assert fuse(model).reasons == [("cell", "adds_work")]


def one_step(outputs="", gates="z = Add(zx, zh)", c="c0 = Identity(c)", batch="N"):
    """One Sigmoid serves three gates here."""
    return prepared(
        f"""g(float[{batch}, 3] x, float[2, 5] h, float[2, 5] c) => (float[2, 5] y {outputs}) {{
            zx = MatMul(x, w)  zh = MatMul(h, r)  {gates}  {c}
            three, candidate = Split<axis = 1>(z, sizes)
            opened = Sigmoid(three)
            o, f, i = Split<axis = 1>(opened)
            g = Tanh(candidate)
            kept = Mul(f, c0)  written = Mul(i, g)  c1 = Add(kept, written)
            squashed = Tanh(c1)  y = Mul(o, squashed)
        }}""",
        w=random(3, 20),
        r=random(5, 20),
        sizes=[15, 5],
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, "fused"),
        ({"c": "c0 = Tanh(c)"}, "fused"),
        ({"gates": "z = Sub(zx, zh)"}, "fused"),
        ({"outputs": ", float[2, 5] f"}, "used_elsewhere"),
        ({"outputs": ", float[2, 20] z"}, "used_elsewhere"),
        ({"gates": "z = Mul(zx, zh)"}, "gates_not_linear"),
        ({"gates": "s = Add(zx, zh)  z = Softmax(s)"}, "not_recurrent"),
        ({"gates": "z = Identity(zh)"}, "not_recurrent"),
        ({"batch": 1}, "broadcast"),
    ],
)
def test_reasons(change, reason):
    outcome = fuse(one_step(**change))
    assert outcome.reasons == [("cell", reason)]
    assert outcome.ops["LSTM"] == (reason == "fused")


def test_skipping_one_fusion_leaves_the_keys_of_the_others():
    net = Net()
    hs, _ = unroll(SpelledCell(net, HIDDEN), unroll(SpelledCell(net), frames(net))[0])
    model = net.model(SEQUENCE, hs[-1])
    lower, upper = fuse(model).fusions
    assert set(lower.absorbed) < {node.name for node in model.graph}
    outcome = fuse(model, skip=[lower.key])
    assert [fusion.key for fusion in outcome.fusions if fusion.applied] == [upper.key]
    assert (outcome.products, lstms(outcome)[0].name) == (6, upper.node)


def test_a_gated_activation_is_not_a_cell():
    model = prepared("g(float[2] x) => (float[2] y) { a = Sigmoid(x)  b = Tanh(x)  y = Mul(a, b) }")
    assert fuse_recurrent(model) == []
