import numpy as np
import onnx
import onnx_ir as ir
import pytest

from lpconvert.errors import ModelError
from lpconvert.graph.serde import to_proto
from lpconvert.graph.walk import opset_of
from lpconvert.passes.raise_opset import raise_opset
from tests.helpers import op_counts, prepared, run

X = np.random.default_rng(0).normal(size=(1, 2, 4, 6)).astype(np.float32)
SCALES = np.float32([1, 1, 1.5, 2.5])
CHANGED_OPS = [
    (8, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 1.5, 2.5]>(x)'),
    (9, 'y = Upsample<mode = "linear">(x, scales)'),
    (9, "y = Upsample(x, scales)"),
    (10, 'y = Resize<mode = "linear">(x, scales)'),
    (10, "y = Resize(x, scales)"),
    (10, "y = Resize(x, smaller)"),
    (10, "y = Clip<min = 0.25>(x)"),
    (10, "y = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1], value = 2.0>(x)"),
    (9, "y = Slice<starts = [1], ends = [3], axes = [2]>(x)"),
    (9, "y, i = TopK<k = 2>(x)"),
    (11, "y = Softmax<axis = 1>(x)"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis = 2>(x)"),
    (11, "y = Hardmax<axis = 1>(x)"),
    (11, "y = Hardmax<axis = 3>(x)"),
    (11, "y = ReduceSum<axes = [1]>(x)"),
    (11, "y = Dropout<ratio = 0.5>(x)"),
    (11, "a, y = Split<axis = 3, split = [2, 4]>(x)"),
    (13, "a, y = Split<axis = 3>(x)"),
    (17, "y = ReduceMean<axes = [1]>(x)"),
    (16, "g = Tanh(x) t = Transpose<perm = [0, 2, 3, 1]>(g) y = GridSample(x, t)"),
]


@pytest.mark.parametrize(("opset", "body"), CHANGED_OPS)
def test_results_do_not_change(opset, body):
    text = f"g (float[1, 2, 4, 6] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    model = prepared(text, opset, scales=SCALES, smaller=1 / SCALES)
    raised = raise_opset(model, 21)
    assert opset_of(raised) == 21 and opset_of(model) == opset
    onnx.checker.check_model(to_proto(raised), full_check=True)
    np.testing.assert_allclose(run(raised, x=X)["y"], run(model, x=X)["y"], atol=1e-6)


def test_a_softmax_over_the_last_axis_stays_one_node():
    text = """g (float[n, 6] x, int64[3] shape) => (float[a, b, c] y) {
        cube = Reshape(x, shape)
        y = Softmax<axis = 2>(cube)
    }"""
    assert op_counts(raise_opset(prepared(text, 11), 13)) == {"Reshape": 1, "Softmax": 1}


def test_a_wrong_shape_that_only_the_new_opset_exposes_is_corrected():
    text = "g (float[n, 6] x, int64[3] shape) => (float[1, n] y) { y = Reshape(x, shape) }"
    raised = raise_opset(prepared(text, 12), 21)
    onnx.checker.check_model(to_proto(raised), full_check=True)
    assert len(raised.graph.outputs[0].shape) == 3


def test_metadata_and_map_outputs_survive():
    text = """g (float[n, 2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(p)
    }"""
    model = prepared(text, 11, ["ai.onnx.ml"])
    model.metadata_props["licence"] = "MIT"
    model.graph.node("p").metadata_props["scope"] = "head"
    raised = raise_opset(model, 13)
    assert raised.metadata_props == {"licence": "MIT"}
    assert raised.graph.node("p").metadata_props == {"scope": "head"}
    assert isinstance(raised.graph.outputs[0].type, ir.SequenceType)
    assert run(raised, x=np.zeros((1, 2), np.float32))["y"] == [{0: 0.5, 1: 0.5}]


def test_a_scan_with_a_batch_axis_is_refused():
    text = """g (float[1, 2] h, float[1, 3, 2] x) => (float[1, 2] y) {
        y = Scan("", h, x) <num_scan_inputs = 1,
            body = b (float[2] s, float[2] row) => (float[2] n) { n = Add(s, row) }>
    }"""
    with pytest.raises(ModelError, match="batch axis"):
        raise_opset(prepared(text, 8), 13)
