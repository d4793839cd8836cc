import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import prepared
from tests.passes.fusion.recurrent.graphs import BATCH, HIDDEN, Net, fuse, random

STEPS, WIDTH = 4, 8
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def dense(net, x, width):
    return net.op("Add", net.weight(WIDTH), net.op("MatMul", x, net.weight(width, WIDTH)))


def batch_first(net, x, width):
    rows = net.op("MatMul", net.op("Transpose", x, perm=[1, 0, 2]), net.weight(width, WIDTH))
    return net.op("Transpose", rows, perm=[1, 0, 2])


def gemm(weight_first, flip_data, flip_weight):
    def layer(net, x, width):
        rows = net.op("Reshape", x, net.constant([-1, width]))
        data = net.op("Transpose", rows) if weight_first != flip_data else rows
        weight = net.weight(*(width, WIDTH)[:: -1 if weight_first != flip_weight else 1])
        operands = [(data, flip_data), (weight, flip_weight)][:: -1 if weight_first else 1]
        (a, flip_a), (b, flip_b) = operands
        bias = net.weight(WIDTH, 1) if weight_first else net.weight(WIDTH)
        y = net.op("Gemm", a, b, bias, alpha=0.7, beta=-2.0, transA=flip_a, transB=flip_b)
        y = net.op("Transpose", y) if weight_first else y
        return net.op("Reshape", y, net.constant([STEPS, -1, WIDTH]))

    return layer


def batch_norm(net, x, width):
    variance = net.constant(np.abs(random(width)) + 0.5)
    return net.op("BatchNormalization", x, *(net.weight(width) for _ in range(3)), variance)


def conv_1d(net, x, width):
    y = net.op("Conv", net.op("Transpose", x, perm=[1, 2, 0]), net.weight(WIDTH, width, 1))
    return net.op("Transpose", batch_norm(net, y, WIDTH), perm=[2, 0, 1])


def conv_2d(net, x, width):
    image = net.with_axes("Unsqueeze", net.op("Transpose", x, perm=[1, 2, 0]), 2)
    groups = 2 if width % 2 == 0 else 1
    weight = net.weight(WIDTH, width // groups, 1, 1)
    y = net.op("Conv", image, weight, net.weight(WIDTH), group=groups)
    y = (
        net.op("Reshape", y, net.constant([0, 0, -1]))
        if groups > 1
        else net.with_axes("Squeeze", y, 2)
    )
    return net.op("Transpose", y, perm=[2, 0, 1])


def computed_reshape(net, x, width):
    y = dense(net, x, width)
    return net.op("Reshape", net.op("Reshape", y, net.constant([-1, WIDTH])), net.op("Shape", y))


def normalised(net, x, width):
    scaled = net.op("Div", net.op("Sub", x, net.weight(width)), net.constant(np.full(width, 2.0)))
    return dense(net, scaled, width)


def two_layers(net, x, width):
    return dense(net, dense(net, x, width), WIDTH)


LAYERS = [dense, batch_first, conv_1d, conv_2d, computed_reshape, normalised, two_layers]
GEMMS = [gemm(first, data, weight) for first in (0, 1) for data in (0, 1) for weight in (0, 1)]


@settings(max_examples=100)
@given(
    layer=st.sampled_from(LAYERS) | st.sampled_from(GEMMS),
    op=st.sampled_from(list(GATES)),
    direction=st.sampled_from(["forward", "reverse", "bidirectional"]),
    opset=st.sampled_from([7, 11, 14, 22]),
    width=st.integers(1, 6),
    batch=st.sampled_from(["N", BATCH]),
    optional=st.sets(st.sampled_from(["bias", "lengths", "state", "peepholes"])),
)
def test_any_layer_folds_into_any_recurrent_op(layer, op, direction, opset, width, batch, optional):
    net = Net(opset)
    directions, units = 1 + (direction == "bidirectional"), GATES[op] * HIDDEN
    extras = {
        "bias": net.weight(directions, 2 * units),
        "lengths": net.constant(np.array([STEPS, 2], np.int32)),
        "state": net.weight(directions, BATCH, HIDDEN),
    }
    inputs = [name if role in optional else '""' for role, name in extras.items()]
    if op == "LSTM" and "peepholes" in optional:
        inputs += [inputs[-1], net.weight(directions, 3 * HIDDEN)]
    weights = net.weight(directions, units, WIDTH), net.weight(directions, units, HIDDEN)
    x = layer(net, "x", width)
    y = net.op(op, x, *weights, *inputs, hidden_size=HIDDEN, direction=f'"{direction}"')
    outcome = fuse(net.model(f"float[{STEPS}, {batch}, {width}] x", y))
    assert outcome.reasons == [("linear", "fused")]
    assert not outcome.ops.keys() & {"MatMul", "Gemm", "Conv", "BatchNormalization", "Add", "Sub"}


def into_lstm(lines, outputs="", width=3, **weights):
    return prepared(
        f"""g(float[4, 2, {width}] x) => (float[4, 1, 2, 5] y {outputs}) {{
            {lines}
            y = LSTM<hidden_size = 5>(steps, w, r)
        }}""",
        **{"a": random(width, 8), "w": random(1, 20, 8), "r": random(1, 20, 5), **weights},
    )


LAYER = "layer = MatMul(x, a) "


@pytest.mark.parametrize(
    ("reason", "model"),
    [
        ("nonlinear_between", lambda: into_lstm(LAYER + "steps = Relu(layer)")),
        (
            "quantizer_between",
            lambda: into_lstm(
                LAYER + "q = QuantizeLinear(layer, s)  steps = DequantizeLinear(q, s)", s=0.1
            ),
        ),
        (
            "quantizer_between",
            lambda: into_lstm(
                "d = DequantizeLinear(q, s)  steps = MatMul(x, d)",
                q=np.ones((3, 8), np.int8),
                s=0.1,
            ),
        ),
        ("used_elsewhere", lambda: into_lstm("steps = MatMul(x, a)", ", float[4, 2, 8] steps")),
        (
            "used_elsewhere",
            lambda: into_lstm(
                LAYER + "steps = Add(layer, b)  z = Neg(layer)", ", float[4, 2, 8] z", b=random(8)
            ),
        ),
        ("adds_work", lambda: into_lstm(LAYER + "steps = Add(layer, b)", width=64, b=random(8))),
        (
            "features_mixed",
            lambda: into_lstm(
                LAYER + "t = Transpose<perm = [0, 2, 1]>(layer)  steps = Reshape(t, to)",
                to=[4, 2, 8],
            ),
        ),
        ("features_mixed", lambda: into_lstm(LAYER + "steps = Add(layer, p)", p=random(4, 1, 8))),
        (
            "not_pointwise",
            lambda: into_lstm("steps = Conv<pads = [1, 1]>(x, k)", width=8, k=random(2, 2, 3)),
        ),
    ],
)
def test_refusals_leave_the_graph_alone(reason, model):
    model = model()
    outcome = fuse(model)
    assert outcome.reasons == [("linear", reason)]
    assert [node.name for node in outcome.model.graph] == [node.name for node in model.graph]


def test_a_layer_that_narrows_is_folded_if_the_one_before_it_widens():
    model = into_lstm(
        "wide = MatMul(x, a)  steps = MatMul(wide, b)", a=random(3, 64), b=random(64, 8)
    )
    [fusion] = fuse(model).fusions
    assert (fusion.node, fusion.absorbed, fusion.applied) == ("y", ("wide", "steps"), True)


def test_only_the_layers_that_save_work_are_folded():
    model = into_lstm(
        "thin = MatMul(x, a)  steps = MatMul(thin, b)", width=64, a=random(64, 2), b=random(2, 8)
    )
    assert fuse(model).fusions[0].absorbed == ("steps",)


def test_a_weight_that_another_node_shares_is_not_edited():
    model = into_lstm(
        "steps = MatMul(x, a)  other = LSTM<hidden_size = 5>(x, w, r)",
        ", float[4, 1, 2, 5] other",
        width=8,
    )
    assert fuse(model).products == 0


def test_a_shape_read_from_the_layer_keeps_its_value():
    model = into_lstm("steps = MatMul(x, a)  size = Shape<start = 1>(steps)", ", int64[2] size")
    assert fuse(model).products == 0


def test_a_skipped_fold_is_left_out():
    model = into_lstm("steps = MatMul(x, a)")
    outcome = fuse(model, skip=[fuse(model).fusions[0].key])
    assert (outcome.fusions, outcome.products) == ([], 1)


def test_a_weight_with_a_batch_axis_of_one_and_a_bias_added_by_sum():
    net = Net()
    layer = net.op("Sum", net.op("MatMul", "x", net.weight(1, 3, 8)), net.weight(8))
    y = net.op("LSTM", layer, net.weight(1, 20, 8), net.weight(1, 20, 5), hidden_size=5)
    assert fuse(net.model("float[4, 2, 3] x", y)).products == 0
