import numpy as np
import pytest

from tests.passes.fusion.recurrent.graphs import BATCH, HIDDEN, Net, SpelledCell, fuse, random
from tests.passes.fusion.recurrent.test_cells import STATES, ProjectedCell, lstms

STATE = "float[N, 5]"
CARRIED = f"{STATE} h_in, {STATE} c_in"
X = random(4, BATCH, 3)


def is_lifted(outcome):
    return all(node.graph is outcome.model.graph for node in lstms(outcome))


def scan(net, head=lambda h, c: h, cell=None, x="x", width=3, **attributes):
    def fill():
        h, c = (cell or SpelledCell(net))("row", "h_in", "c_in")
        return {h: STATE, c: STATE, net.op("Identity", head(h, c)): STATE}

    body = net.body(f"{CARRIED}, float[N, {width}] row", fill)
    return net.op("Scan", "h", "c", x, outputs=3, body=body, num_scan_inputs=1, **attributes)


def loop(net, trips, index=lambda: "i", go_on=lambda h: "go", layers=1, embed=lambda row: row):
    def fill():
        h, states = embed(net.op("Gather", "x", index())), {}
        for layer in range(layers):
            h, c = SpelledCell(net, HIDDEN if layer else 3)(h, f"h{layer}", f"c{layer}")
            states |= {h: STATE, c: STATE}
        return {net.op("Identity", go_on(h)): "bool", **states, net.op("Identity", h): STATE}

    carried = ", ".join(f"{STATE} h{layer}, {STATE} c{layer}" for layer in range(layers))
    body = net.body(f"int64 i, bool go, {carried}", fill)
    initial = ["h", "c"] * layers
    return net.op("Loop", trips, net.constant(True), *initial, outputs=2 * layers + 1, body=body)


def length(net):
    return net.op("Gather", net.op("Shape", "x"), net.constant(0))


def fuse_over_x(net, outputs, steps="T", extra="", **feed):
    return fuse(net.model(f"float[{steps}, N, 3] x, {STATES} {extra}", *outputs), x=X, **feed)


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("reads_backwards", [0, 1])
@pytest.mark.parametrize("writes_backwards", [0, 1])
def test_scan_in_any_direction(opset, reads_backwards, writes_backwards):
    net = Net(opset)
    outputs = scan(
        net, scan_input_directions=[reads_backwards], scan_output_directions=[writes_backwards]
    )
    outcome = fuse_over_x(net, outputs)
    assert (outcome.ops["LSTM"], outcome.products, is_lifted(outcome)) == (1, 0, True)
    # Opset 9 has no Slice that reverses.
    assert outcome.ops["Scan"] == (opset == 9 and reads_backwards != writes_backwards)


def test_scan_over_a_batch_first_sequence():
    net = Net()
    outputs = scan(net, scan_input_axes=[1], scan_output_axes=[1])
    outcome = fuse(net.model(f"float[N, 4, 3] x, {STATES}", *outputs))
    assert outcome.ops == {"Transpose": 2, "Unsqueeze": 2, "LSTM": 1, "Squeeze": 3}


def test_scan_over_a_projection():
    net = Net()
    projected = net.op("MatMul", "x", net.weight(3, 20))
    outcome = fuse_over_x(net, scan(net, cell=ProjectedCell(net), x=projected, width=20))
    assert (outcome.ops["Scan"], outcome.products) == (0, 0)


def test_what_else_the_body_does_with_h_stays_in_the_scan():
    net = Net()
    outputs = scan(net, head=lambda h, c: net.op("Relu", h), scan_input_directions=[1])
    outcome = fuse_over_x(net, outputs)
    assert (outcome.ops["Scan"], outcome.products, is_lifted(outcome)) == (1, 0, True)


def test_a_scan_that_collects_c_keeps_a_one_step_lstm():
    net = Net()
    outcome = fuse_over_x(net, scan(net, head=lambda h, c: c))
    assert (outcome.ops["LSTM"], outcome.products, is_lifted(outcome)) == (1, 0, False)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(("steps", "trips"), [("T", None), (4, None), (4, 4), (4, 3), ("T", 2)])
def test_a_counted_loop_disappears(steps, trips, layers):
    net = Net()
    limit = length(net) if trips is None else net.constant(trips)
    outcome = fuse_over_x(net, loop(net, limit, layers=layers), steps)
    assert (outcome.ops["LSTM"], outcome.ops["Loop"], outcome.products) == (layers, 0, 0)


@pytest.mark.parametrize("steps", ["T", 4])
def test_a_loop_that_counts_down(steps):
    net = Net()
    last = net.op("Sub", length(net), net.constant(1))
    outputs = loop(net, length(net), index=lambda: net.op("Sub", last, "i"))
    outcome = fuse_over_x(net, outputs, steps)
    assert outcome.ops["Loop"] == 0
    assert lstms(outcome)[0].attributes.get_string("direction") == "reverse"


def test_a_loop_of_no_trips_still_returns_its_first_state():
    net = Net()
    model = net.model(f"float[T, N, 3] x, {STATES}", *loop(net, length(net))[:2])
    assert fuse(model, x=X[:0]).ops["Loop"] == 0


def test_a_loop_as_people_write_it():
    """No shapes on the states, no first condition, and a Constant for the next."""
    net = Net()

    def fill():
        row = net.with_axes("Squeeze", net.op("Gather", "x", net.with_axes("Unsqueeze", "i", 0)), 0)
        h, c = SpelledCell(net, product="concat_h_first", swap=True)(row, "h_in", "c_in")
        return {net.op("Constant", value="bool {1}"): "bool", c: "float[]", h: "float[]"}

    body = net.body("int64 i, bool go, float[] c_in, float[] h_in", fill)
    outputs = net.op("Loop", net.constant(4), '""', "c", "h", outputs=2, body=body)
    assert fuse_over_x(net, outputs, steps=4).ops == {"Unsqueeze": 2, "LSTM": 1, "Squeeze": 2}


def test_a_layer_in_the_body_is_lifted_and_folded():
    net = Net()
    outputs = loop(net, length(net), embed=lambda row: net.op("MatMul", row, net.weight(3, 3)))
    outcome = fuse_over_x(net, outputs)
    assert (outcome.ops["Loop"], outcome.products) == (0, 0)


def test_a_loop_that_may_stop_early_keeps_a_one_step_lstm():
    net = Net()

    def go_on(h):
        return net.op("Less", net.op("ReduceMax", h, keepdims=0), net.constant(0.0))

    outcome = fuse_over_x(net, loop(net, length(net), go_on=go_on))
    assert (outcome.ops["LSTM"], outcome.products, is_lifted(outcome)) == (1, 0, False)


@pytest.mark.parametrize("trips", [0, 3])
def test_a_loop_whose_trips_are_an_input_keeps_a_one_step_lstm(trips):
    net = Net()
    outcome = fuse_over_x(net, loop(net, "n")[:2], extra=", int64 n", n=np.array(trips))
    assert (outcome.ops["LSTM"], is_lifted(outcome)) == (1, False)


def test_skipping_the_lift_falls_back_to_one_step():
    net = Net()
    model = net.model(f"float[4, N, 3] x, {STATES}", *scan(net))
    [lift] = fuse(model).fusions
    outcome = fuse(model, skip=[lift.key])
    assert (outcome.reasons, is_lifted(outcome)) == ([("cell", "fused")], False)
