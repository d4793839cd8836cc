import itertools

import numpy as np
import pytest

from lpconvert.evaluate.session import open_faithfully
from lpconvert.graph.serde import to_proto
from lpconvert.passes.spell_out_recurrent import spell_out_recurrent
from lpconvert.runtime import Runtime
from lpconvert.target import load_target
from tests.helpers import op_counts, prepared, run, sqnr_db
from tests.precisions.half.support import convert, normal

CELLS = [("LSTM", ""), ("GRU", ""), ("GRU", ", linear_before_reset = 1"), ("RNN", "")]
FEED = {"x": normal(12, 3, 8)}


def layer(op, attributes="", direction="forward", inputs="", opset=17, outputs="y, h"):
    sides, rows = 1 + (direction == "bidirectional"), 16 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    declared = {"y": "float[?, ?, ?, ?] y", "h": "float[?, ?, ?] h", "c": "float[?, ?, ?] c"}
    results = ", ".join(declared[name] for name in outputs.split(", ") if name in declared)
    return prepared(
        f"""g (float[t, b, 8] x) => ({results}) {{ {outputs} = {op}<hidden_size = 16,
            direction = "{direction}"{attributes}>(x, W, R{inputs}) }}""",
        opset,
        W=normal(sides, rows, 8, std=0.3),
        R=normal(sides, rows, 16, std=0.2),
        B=normal(sides, 2 * rows, std=0.3),
        L=np.int32([12, 5, 0]),
        H=normal(sides, 3, 16),
        C=normal(sides, 3, 16, seed=1),
    )


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_the_steps_compute_what_the_kernel_does(op, attributes, direction):
    states, outputs = (", H, C", "y, h, c") if op == "LSTM" else (", H", "y, h")
    forms = [("", outputs), (f", B, L{states}", outputs), (f', "", ""{states}', '"", h')]
    for (inputs, wanted), opset in itertools.product(forms, [9, 17]):
        model = layer(op, attributes, direction, inputs, opset, wanted)
        expected = run(model, **FEED)
        spell_out_recurrent(model)
        assert not op_counts(model)[op]
        for name, actual in Runtime().open(model, optimise=False).run(FEED).items():
            np.testing.assert_allclose(actual, expected[name], atol=1e-5)


@pytest.mark.parametrize("attributes", [", clip = 1.0", ', activations = ["Relu", "Tanh", "Tanh"]'])
def test_an_unusual_cell_is_left_to_its_kernel(attributes):
    model = layer("LSTM", attributes)
    assert not spell_out_recurrent(model)
    assert op_counts(model)["LSTM"] == 1


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_cuda_loses_a_few_decibels_inside_the_kernel(op):
    original = layer(op, inputs=", B")
    model, expected = convert(to_proto(original)).model, run(original, **FEED)["y"]
    between_nodes, each_step = (
        sqnr_db(expected, open_faithfully(model, Runtime(), load_target(x)).run(FEED)["y"])
        for x in ("generic", "cuda")
    )
    assert 3 < between_nodes - each_step < 12
