"""The emulation, and the behaviour of ONNX Runtime that makes it necessary."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from lpconvert.errors import RunError
from lpconvert.graph.serde import to_proto
from lpconvert.passes.emulate_half import emulate_half, has_half
from lpconvert.runtime import Runtime, cast_array
from tests.helpers import prepared, run, sqnr_db
from tests.precisions.half.support import BF16, FP16, FP32, X, convert, graph

ROOT_OF_SQUARE = """g (float[1] x) => (float[1] y) {
    h = Cast<to = %d>(x) s = Mul(h, h) r = Sqrt(s) y = Cast<to = 1>(r)
}"""


@pytest.mark.parametrize("optimise", [True, False])
def test_onnx_runtime_hides_an_overflow_that_the_emulation_shows(optimise):
    model, feed = prepared(ROOT_OF_SQUARE % FP16), {"x": np.float32([300])}
    assert Runtime().open(model, optimise=optimise).run(feed)["y"] == 300
    assert Runtime().open(emulate_half(model), optimise=optimise).run(feed)["y"] == np.inf


def test_onnx_runtime_cannot_load_bf16_arithmetic():
    model = prepared(ROOT_OF_SQUARE % BF16)
    with pytest.raises(RunError):
        Runtime().open(model)
    assert run(emulate_half(model), x=np.float32([257]))["y"] == 256


def test_the_emulation_agrees_with_the_reference_evaluator():
    body = "a = MatMul(x, W) b = Mul(a, a) c = Sub(b, a) d = Relu(c) y = MatMul(d, V)"
    result = convert(graph(body))
    (reference,) = ReferenceEvaluator(to_proto(result.model)).run(None, {"x": X})
    assert sqnr_db(reference, result.run(x=X)["y"]) > result.sqnr(x=X) + 20


def test_the_interface_becomes_fp32_and_the_input_is_left_alone():
    model = prepared(
        """g (float16[2] x) => (float16[2] y) {
            s = SequenceConstruct(x, x) t = SequenceAt(s, at) y = Add(t, k)
        }""",
        at=0,
        k=np.float16([2048, 0]),
    )
    before, emulated = to_proto(model), emulate_half(model)
    assert [x.dtype for x in (*emulated.graph.inputs, *emulated.graph.outputs)] == [FP32, FP32]
    assert run(emulated, x=np.float32([0.9, 2049]))["y"].tolist() == [2048, 2048]
    assert to_proto(model) == before
    assert has_half(model) and not has_half(prepared("g (float x) => (float y) { y = Abs(x) }"))


def test_bit_cast_sees_the_real_bits():
    model = prepared("g (float16[1] x) => (int16[1] y) { y = BitCast<to = 5>(x) }", opset=26)
    assert run(emulate_half(model), x=np.float32([1]))["y"] == 0x3C00


def test_the_lowest_float_is_infinite_in_bf16_too():
    assert np.isinf(cast_array(np.float32([np.finfo(np.float32).min]), BF16))


@given(st.integers(0, 2**32), st.sampled_from([np.float16, ml_dtypes.bfloat16]))
def test_the_fast_cast_rounds_as_numpy_does(seed, dtype):
    array = np.random.default_rng(seed).integers(0, 2**32, 1 << 14, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        expected = array.astype(dtype).astype(np.float32)
    narrow = cast_array(array, ir.DataType.from_numpy(np.dtype(dtype)))
    np.testing.assert_array_equal(cast_array(narrow, FP32), expected)
