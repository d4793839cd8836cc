"""A fused cell takes every batch that the spelled-out one broadcast."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.errors import RunError
from lpconvert.runtime import Runtime
from tests.passes.fusion.recurrent.graphs import HIDDEN, Net, SpelledCell, fuse, random
from tests.passes.fusion.recurrent.test_cells import frames, unroll

ROWS = 3


def fuse_for_any_batch(model):
    """Hold the fusion to the original, with each free length in turn at 1 and at `ROWS`."""
    free = {
        (value.name, axis): size.value or (value.name, axis)
        for value in model.graph.inputs
        for axis, size in enumerate(value.shape)
        if not isinstance(size, int)
    }
    names, feeds = list(dict.fromkeys(free.values())), []
    for lengths in itertools.product([1, ROWS], repeat=len(names)):
        chosen, feed = dict(zip(names, lengths, strict=True)), {}
        for seed, value in enumerate(model.graph.inputs):
            shape = [chosen.get(free.get((value.name, at)), x) for at, x in enumerate(value.shape)]
            feed[value.name] = random(*shape, seed=seed)
        feeds.append(feed)
    outcome = fuse(model, **feeds[-1])
    original, fused = (Runtime().open(x, threads=1) for x in (model, outcome.model))
    for feed in feeds:
        try:
            expected = original.run(feed)
        except RunError:
            continue
        for name, array in fused.run(feed).items():
            np.testing.assert_allclose(array, expected[name], atol=2e-5, strict=True)
    return outcome


def state_of(net, kind, name):
    if kind == "zeros":
        return net.op("ConstantOfShape", net.op("Shape", name))
    return {"input": name, "learned": net.weight(1, HIDDEN), "rows": net.weight(ROWS, HIDDEN)}[kind]


batches = st.sampled_from(["N", "M", "?", ROWS])
states = st.sampled_from(["input", "input", "zeros", "learned", "rows"])


@settings(max_examples=60)
@given(
    x=batches,
    h=batches | st.just(1),
    c=batches | st.just(1),
    kinds=st.tuples(states, states),
    steps=st.integers(1, 3),
    layers=st.integers(1, 2),
    embeds=st.booleans(),
    opset=st.sampled_from([9, 11, 12, 14, 15, 18]),
)
def test_unrolled_cells_broadcast_as_before(x, h, c, kinds, steps, layers, embeds, opset):
    net = Net(opset)
    start = [state_of(net, *pair) for pair in zip(kinds, "hc", strict=True)]
    hs = frames(net, net.op("MatMul", "x", net.weight(3, 3)) if embeds else "x", steps)
    for layer in range(layers):
        hs, cs = unroll(SpelledCell(net, HIDDEN if layer else 3, product="matmuls"), hs, *start)
    inputs = f"float[{steps}, {x}, 3] x, float[{h}, 5] h, float[{c}, 5] c"
    outcome = fuse_for_any_batch(net.model(inputs, net.stack(hs, 0), cs[-1]))
    if steps > 1 or kinds[0] in ("input", "zeros"):
        assert (outcome.ops["LSTM"], outcome.products) == (layers, 0)


@pytest.mark.parametrize(
    ("x", "state"),
    [("A, B", "C, D"), ("A, 1", "1, B"), ("A, B", "B"), ("B", "A, B"), ("1, 1", "A, B")],
)
def test_cells_of_a_higher_rank_broadcast_each_axis(x, state):
    net = Net()
    net_cell = SpelledCell(net, product="matmuls", cut="per_gate")
    inputs = f"float[{x}, 3] x, float[{state}, 5] h, float[{state}, 5] c"
    assert fuse_for_any_batch(net.model(inputs, *net_cell("x", "h", "c"))).ops["LSTM"] == 1


@pytest.mark.parametrize(("first", "second"), [("N", "M"), ("?", "?")])
def test_steps_with_batches_of_their_own_keep_them(first, second):
    net = Net()
    hs, _ = unroll(SpelledCell(net), ["a", "b"])
    inputs = f"float[{first}, 3] a, float[{second}, 3] b, float[1, 5] h, float[1, 5] c"
    assert fuse_for_any_batch(net.model(inputs, *hs)).ops["LSTM"] == 2


def test_equal_rows_of_a_constant_still_widen_the_batch():
    net = Net()
    cell = SpelledCell(net, product="matmuls")
    hs, _ = unroll(cell, frames(net), np.zeros((ROWS, HIDDEN), np.float32), None)
    assert fuse_for_any_batch(net.model("float[3, N, 3] x", hs[-1])).ops["LSTM"] == 1


@pytest.mark.parametrize("op", ["Loop", "Scan"])
@pytest.mark.parametrize("tail", ["Identity", "Neg"])
def test_a_lifted_cell_broadcasts_as_the_loop_did(op, tail):
    net, state = Net(), "float[?, 5]"

    def fill():
        row = net.op("Gather", "x", "i") if op == "Loop" else "row"
        h, c = SpelledCell(net)(row, "h_in", "c_in")
        flag = {net.op("Identity", "go"): "bool"} if op == "Loop" else {}
        return flag | {h: state, c: state, net.op(tail, h): state}

    carried = f"{state} h_in, {state} c_in"
    if op == "Loop":
        body, always = net.body(f"int64 i, bool go, {carried}", fill), net.constant(True)
        outputs = net.op(op, net.constant(4), always, "h", "c", outputs=3, body=body)
    else:
        body = net.body(f"{carried}, float[?, 3] row", fill)
        outputs = net.op(op, "h", "c", "x", outputs=3, body=body, num_scan_inputs=1)
    model = net.model("float[4, N, 3] x, float[M, 5] h, float[M, 5] c", *outputs)
    assert "LSTM" in {node.op_type for node in fuse_for_any_batch(model).model.graph}


def test_a_batch_that_is_shared_without_a_name_adds_no_nodes():
    net = Net()
    rows = net.op("Gather", net.op("Shape", "x"), net.constant([1]))
    zeros = net.op("ConstantOfShape", net.op("Concat", rows, net.constant([HIDDEN]), axis=0))
    hs, _ = unroll(SpelledCell(net), frames(net), zeros, zeros)
    outcome = fuse_for_any_batch(net.model("float[3, ?, 3] x", hs[-1]))
    assert outcome.ops == {"LSTM": 1, "Squeeze": 1}


@pytest.mark.parametrize("rows", ["N", "1", "M"])
def test_a_state_of_free_width_may_be_one_number(rows):
    net = Net()
    inputs = f"float[N, 3] x, float[N, 5] h, float[{rows}, W] c"
    model = net.model(inputs, *SpelledCell(net)("x", "h", "c"))
    feed = {"x": random(1, 3), "h": random(1, HIDDEN), "c": random(1, 1)}
    assert fuse(model, **feed).ops["LSTM"] == 1


@settings(max_examples=60)
@given(
    x=batches,
    rows=batches | st.just(1),
    depth=st.sampled_from([2, 2, 3, "D"]),
    axis=st.sampled_from([0, 0, 1]),
    picks=st.sampled_from([(0, 1), (1, 0), (-2, -1), (0, 0)]),
    opset=st.sampled_from([9, 13, 18]),
)
def test_states_cut_from_one_tensor_broadcast_as_before(x, rows, depth, axis, picks, opset):
    net, leading = Net(opset), f"{rows}, {depth}" if axis else f"{depth}, {rows}"
    start = [net.op("Gather", "state", net.constant(at), axis=axis) for at in picks]
    hs, cs = unroll(SpelledCell(net, product="matmuls"), frames(net, "x", 2), *start)
    model = net.model(f"float[2, {x}, 3] x, float[{leading}, 5] state", hs[-1], cs[-1])
    assert fuse_for_any_batch(model).ops["LSTM"] == 1


def test_a_stacked_state_is_broadcast_in_few_nodes():
    net = Net(15)
    h, c = (net.op("Gather", "state", net.constant(at)) for at in (0, 1))
    model = net.model("float[N, 3] x, float[2, M, 5] state", *SpelledCell(net)("x", h, c))
    layout = {"Unsqueeze": 1, "Slice": 2, "Squeeze": 2}
    broadcast = {"Shape": 2, "Max": 1, "Concat": 1, "Expand": 2}
    assert fuse_for_any_batch(model).ops == {"LSTM": 1, **layout, **broadcast}


@pytest.mark.parametrize(("opset", "status"), [(7, "broadcast"), (8, "fused")])
def test_only_an_opset_without_expand_refuses(opset, status):
    net = Net(opset)
    inputs = "float[N, 3] x, float[M, 5] h, float[M, 5] c"
    outcome = fuse_for_any_batch(net.model(inputs, *SpelledCell(net)("x", "h", "c")))
    assert outcome.reasons == [("cell", status)]


def test_a_scale_that_may_widen_the_features_is_not_folded():
    net, weights = Net(), (random(1, 4 * HIDDEN, 3), random(1, 4 * HIDDEN, HIDDEN))
    scaled = net.op("Mul", "x", net.weight(3))
    y = net.op("LSTM", scaled, *map(net.constant, weights), hidden_size=HIDDEN)
    outcome = fuse_for_any_batch(net.model("float[2, 2, F] x", y))
    assert outcome.reasons == [("linear", "broadcast")]
