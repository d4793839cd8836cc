import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lpconvert.errors import ModelError
from lpconvert.graph.serde import to_proto
from lpconvert.graph.walk import opset_of
from lpconvert.passes.raise_opset import raise_opset
from tests.helpers import op_counts, prepared, run

X = np.random.default_rng(0).normal(size=(1, 2, 4, 6)).astype(np.float32)
SCALES = np.float32([1, 1, 1.5, 2.5])
TF_HALF_PIXEL = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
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
    (10, "y = Resize(x, mixed)"),
    *(
        (11, f"y = Resize<{TF_HALF_PIXEL}{rounding}>(x, none, {scales})")
        for rounding in ("", ', nearest_mode = "floor"')
        for scales in ("scales", "smaller")
    ),
    (10, "y = RoiAlign<output_height = 2, output_width = 2>(x, box, zero)"),
    (10, 'y = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1], mode = "edge", value = 2.0>(x)'),
    (10, "d = Cast<to = 11>(x) p = Pad<pads = [0, 0, 1, 1, 0, 0, 1, 1]>(d) y = Cast<to = 1>(p)"),
    (10, "s = Sign(x) h = Cast<to = 10>(s) c = Clip<min = 0.25>(h) y = Cast<to = 1>(c)"),
    (9, "y, mask = Dropout(x)"),
    (9, "a, y = Dropout(x)"),
    (10, "a, mask = Dropout(x) y = Cast<to = 1>(mask)"),
    (7, "y = BatchNormalization<spatial = 0>(x, whole, whole, whole, whole)"),
    (8, "y = ImageScaler<scale = 0.5, bias = [1.0, 2.0]>(x)"),
    (8, "y = Affine<alpha = 0.5, beta = 2.0>(x)"),
    (8, "y = Scale<scale = 0.5>(x)"),
    (9, "y = ScaledTanh<alpha = 2.0, beta = 0.5>(x)"),
    (9, "y = ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)"),
    (8, "y = MeanVarianceNormalization(x)"),
    (8, "y = MeanVarianceNormalization<across_channels = 1>(x)"),
    (8, "s = Squeeze<axes = [0]>(x) n = MeanVarianceNormalization(s) y = Unsqueeze<axes = [0]>(n)"),
    (7, "y = MeanVarianceNormalization<normalize_variance = 0>(x)"),
    (9, "y = ThresholdedRelu<alpha = 0.5>(x)"),
    (14, "y = LayerNormalization(x, row, row)"),
    (18, "y = GroupNormalization<num_groups = 1>(x, gain, gain)"),
    (
        11,
        """s = Softmax(x)
        y = If(flag) <then_branch = a() => (float[?, ?, ?, ?] p) { p = Softmax<axis = 2>(s) },
                      else_branch = b() => (float[?, ?, ?, ?] q) { q = Neg(s) }>""",
    ),
]
CONSTANTS = {
    "scales": SCALES,
    "smaller": 1 / SCALES,
    "mixed": [1, 1, 0.6, 1.7],
    "none": np.zeros(0),
    "box": [[0.0, 0, 3, 3]],
    "zero": [0],
    "whole": np.abs(X[0]),
    "row": X[0, 0, 0],
    "gain": [1.5],
    "flag": True,
}


@pytest.mark.parametrize(("opset", "body"), CHANGED_OPS)
def test_results_do_not_change(opset, body):
    text = f"g (float[1, 2, 4, 6] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    model = prepared(text, opset, **CONSTANTS)
    raised = raise_opset(model, 21)
    assert opset_of(raised) == 21 and opset_of(model) == opset
    onnx.checker.check_model(to_proto(raised), full_check=True)
    np.testing.assert_allclose(run(raised, x=X)["y"], run(model, x=X)["y"], atol=1e-6)


@pytest.fixture(scope="module")
def resizers():
    text = "g (float[1, 2, 4, 6] x, float[4] s) => (float[?, ?, ?, ?] y) { y = Resize(x, s) }"
    return prepared(text, 10), raise_opset(prepared(text, 10), 13)


@given(st.floats(0.25, 3, width=32), st.floats(0.25, 3, width=32))
@example(0.6, 1.05)
@example(1.05, 1.05)
def test_scales_given_at_run_time_round_as_they_did(resizers, height, width):
    before, after = (run(x, x=X, s=np.float32([1, 1, height, width]))["y"] for x in resizers)
    np.testing.assert_array_equal(after, before, strict=True)


def test_a_flattening_softmax_still_takes_an_empty_tensor():
    model = prepared("g (float[a, b, c] x) => (float[a, b, c] y) { y = Softmax(x) }", 11)
    assert run(raise_opset(model, 14), x=np.zeros((2, 3, 0), np.float32))["y"].shape == (2, 3, 0)


@pytest.mark.parametrize(
    "body", ["y = SimplifiedLayerNormalization(x, row)", "y = STFT(x, step, row)"]
)
def test_ops_that_only_the_runtime_accepts_pass_unchanged(body):
    text = f"g (float[8, 6] x) => (float[] y) {{ {body} }}"
    model, x = prepared(text, 17, row=X[0, 0, 0], step=2), X.reshape(8, 6)
    raised = raise_opset(model, 21)
    assert raised.opset_imports == {"": 21}
    np.testing.assert_array_equal(run(raised, x=x)["y"], run(model, x=x)["y"])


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


def test_an_op_outside_the_standard_is_named():
    text = "g (float[1, 2, 4, 6] x) => (float[1, 2, 2, 4] y) { y = Crop<border = [1, 1, 1, 1]>(x) }"
    with pytest.raises(ModelError, match=r"to 13: the ONNX standard has no Crop at opset 9\.$"):
        raise_opset(prepared(text, 9), 13)
