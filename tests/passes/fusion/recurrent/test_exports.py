"""Files as real exporters write them. `exports/export.py` made them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from lpconvert.graph.serde import from_proto
from lpconvert.passes.prepare import prepare
from tests.helpers import run
from tests.passes.fusion.recurrent.graphs import fuse

EXPORTS = Path(__file__).parent / "exports"
DIGITS = Path(__file__).parents[4] / "examples" / "digits"


def load(path):
    model = from_proto(onnx.load(path))
    prepare(model)
    return model


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("dynamo_lstm", ["linear"]),
        ("dynamo_lstm_cell", ["cell", "linear"]),
        ("torchscript_lstm", ["linear"]),
        ("torchscript_lstm_cell", ["cell", "linear"]),
        ("torchscript_loop", ["cell"]),
        ("keras2_lstm", ["linear"]),
        ("keras2_custom_cell", ["cell", "linear"]),
        ("keras3_lstm", ["linear"]),
        ("keras3_unrolled", ["cell", "linear"]),
    ],
)
def test_an_export_becomes_one_lstm(name, kinds):
    outcome = fuse(load(EXPORTS / f"{name}.onnx"))
    assert outcome.reasons == [(kind, "fused") for kind in kinds]
    assert (outcome.ops["LSTM"], outcome.products, outcome.ops["Loop"]) == (1, 0, 0)


def test_the_fused_example_still_reads_digits():
    rows = np.concatenate([np.load(path)["rows"] for path in sorted(DIGITS.glob("eval/*.npz"))])
    labels = json.loads((DIGITS / "labels.json").read_text())["eval"]
    outcome = fuse(load(DIGITS / "model.onnx"), rows=rows[:2])
    assert (outcome.reasons, outcome.products) == ([("linear", "fused")], 1)
    assert np.mean(run(outcome.model, rows=rows)["logits"].argmax(1) == labels) >= 0.98
