"""A folded constant is what ONNX Runtime computes from the user's own file."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.analysis.constants import constant_array
from tests.helpers import op_counts, parse, prepared, run

DATA = np.arange(1, 13, dtype=np.float32).reshape(3, 1, 4)
E5M2 = ir.DataType.FLOAT8E5M2
LAST, FIRST = 2**63 - 1, -(2**63)


def assert_folds_as_it_runs(body, opset=17, **constants):
    text = f"g(float[1] x) => (float[] y) {{ {body} y = Mul(c, x) }}"
    feed, constants = {"x": np.ones(1, np.float32)}, {"w": DATA} | constants
    file = parse(text, opset, **constants).SerializeToString()
    [expected] = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(
        None, feed
    )
    model = prepared(text, opset, **constants)
    assert op_counts(model) == {"Mul": 1}
    np.testing.assert_array_equal(run(model, **feed)["y"], expected, strict=True)


BOUNDS = st.integers(-6, 6) | st.sampled_from([LAST, FIRST, 2**31 - 1])


@given(BOUNDS, BOUNDS, st.sampled_from([1, 2, -1, -3]))
def test_any_slice(start, end, step):
    assert_folds_as_it_runs("c = Slice(w, a, b, axes, s)", a=[start], b=[end], axes=[2], s=[step])


@pytest.mark.parametrize(
    ("body", "opset", "constants"),
    [
        ("c = Slice(w, back, last, back, back)", 17, {"back": [-1], "last": [LAST]}),
        ("c = Slice<starts=[-9], ends=[2], axes=[2]>(w)", 9, {}),
        ("c = Squeeze(w, none)", 17, {"none": np.zeros(0, np.int64)}),
        ("c = Squeeze<axes=[1]>(w)", 11, {}),
        ("c = Unsqueeze(w, at)", 13, {"at": [-1, 0]}),
        ("a, c = Split<axis=2>(w)", 13, {}),
        ("a, c = Split<num_outputs=2>(w)", 18, {}),
        ("a, c = Split<axis=2, split=[1, 3]>(w)", 11, {}),
        ("c = Reshape(w, sizes)", 17, {"sizes": [0, -1]}),
        ("c = Concat<axis=1>(w, w)", 17, {}),
        ("q = Div(a, b) c = Cast<to=1>(q)", 17, {"a": [-7, 7], "b": [2, -2]}),
        ("q = Cast<to=2>(f) c = Cast<to=1>(q)", 17, {"f": [-1.5, 300.0, 3.7]}),
        ("q = Cast<to=10>(f) c = Cast<to=1>(q)", 17, {"f": [0.1, 1e5]}),
    ],
)
def test_each_spelling(body, opset, constants):
    assert_folds_as_it_runs(body, opset, **constants)


def test_types_that_numpy_lacks_are_moved_bit_for_bit():
    stored = DATA.astype(ml_dtypes.bfloat16)
    model = prepared("g() => (bfloat16[] y) { c = Transpose(w) y = Identity(c) }", w=stored)
    assert op_counts(model) == {"Identity": 1}
    np.testing.assert_array_equal(constant_array(model.graph.outputs[0]), stored.T, strict=True)


@pytest.mark.parametrize(
    ("node", "constant"),
    [("Div(w, w)", [0]), ("Gather(w, w)", [5]), ("Transpose(w)", np.array(["a"], object))],
)
def test_what_cannot_be_run_stays_in_the_graph(node, constant):
    kind = "string" if np.asarray(constant).dtype == object else "int64"
    model = prepared(f"g() => ({kind}[1] y) {{ c = {node} y = Identity(c) }}", w=constant)
    assert len(model.graph) == 2


def test_repeats_of_one_computation_share_their_memory():
    text = (
        "g() => (float[] a, float[] b, float[] c) { a = Transpose(w) b = Transpose(w) c = Neg(w) }"
    )
    first, second, other = map(constant_array, prepared(text, w=DATA).graph.outputs)
    assert first is second and np.array_equal(other, -DATA)


@pytest.mark.parametrize("to", [x for x in ir.DataType if x >= ir.DataType.BFLOAT16 and x != E5M2])
def test_a_cast_to_a_type_that_numpy_lacks_stays_in_the_graph(to):
    """ONNX Runtime hands fp8 back as uint8, which would be stored as other numbers."""
    text = f"g() => (float[] y) {{ q = Cast<to={int(to)}>(w) y = Cast<to=1>(q) }}"
    assert op_counts(prepared(text, 25, w=DATA)) == {"Cast": 2}


def test_a_flatten_stays_since_saved_plans_name_it():
    model = prepared("g() => (float[] y) { c = Flatten(w) y = Abs(c) }", w=DATA)
    assert op_counts(model) == {"Flatten": 1, "Abs": 1}


# Without saturation, ONNX Runtime gives NaN for the excluded numbers, and ONNX says infinity.
CASTABLE = st.floats(width=32).filter(lambda x: not 61440 <= abs(x) < 65536)


@given(st.lists(CASTABLE, min_size=1, max_size=8), st.sampled_from([0, 1]))
def test_a_cast_through_e5m2_folds_since_saved_plans_do_not_name_it(numbers, saturate):
    body = f"q = Cast<to={int(E5M2)}, saturate={saturate}>(w) c = Cast<to=1>(q)"
    assert_folds_as_it_runs(body, 21, w=np.array(numbers, np.float32))


def folded(body, opset, **constants):
    model = prepared(f"g() => (float[] y) {{ {body} y = Identity(c) }}", opset, **constants)
    return model, constant_array(model.graph.outputs[0])


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("Add(a, b)", [7, 19]),
        ("Sub(a, b)", [1, 13]),
        ("Mul(a, b)", [12, 48]),
        ("Div(a, b)", [1.3359375, 5.34375]),
        ("Neg(a)", [-4, -16]),
        ("Sqrt(a)", [2, 4]),
        ("Reciprocal(a)", [0.25, 0.0625]),
    ],
)
def test_bf16_arithmetic_folds_though_the_cpu_has_no_kernel(call, expected):
    a, b = np.array([4, 16], ml_dtypes.bfloat16), np.array(3, ml_dtypes.bfloat16)
    model, result = folded(f"c = {call}", 17, a=a, b=b)
    assert op_counts(model) == {"Identity": 1}
    assert result.dtype == a.dtype and result.tolist() == expected


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("Add<broadcast=1>(a, b)", [[-5, 11], [9, -3]]),
        ("Add<broadcast=1, axis=1>(a, b)", [[-5, 11], [9, -3]]),
        ("Add<broadcast=1, axis=0>(a, b)", [[-5, 9], [11, -3]]),
        ("Div<broadcast=1>(a, b)", [[-3, 1], [3, -1]]),
    ],
)
def test_the_broadcast_of_opset_6_folds(call, expected):
    model, result = folded(f"c = {call}", 6, a=[[-7, 7], [7, -7]], b=[2, 4])
    assert op_counts(model) == {"Identity": 1} and result.tolist() == expected
