import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.evaluate.per_node import gather_evidence
from lpconvert.evaluate.per_node.partial_run import GraphIndex, PartialRun
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.settings.options import SampleOptions
from tests.helpers import prepared, run, sqnr_db

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(8, 16)).astype(np.float32)
W = RANDOM.normal(size=(16, 16)).astype(np.float32)


def trace(reference, converted, *feeds, **options):
    samples = open_samples(list(feeds), reference, SampleOptions(**options))
    findings = gather_evidence(reference, converted, samples, Runtime())
    assert findings.notes == []
    return findings


def both(text, half="float16", **weights):
    """A graph in fp32 and in 16 bits, with `T` for its float type."""
    narrow = {name: np.asarray(x, np.float16) for name, x in weights.items()}
    wide = prepared(text.replace("T[", "float["), **weights)
    return wide, prepared(text.replace("T[", f"{half}["), **narrow)


def to_half(array):
    return np.asarray(array, np.float16).astype(np.float32)


def test_own_error_blames_the_guilty_node_and_accumulated_error_its_readers_too():
    models = both(
        """g(T[8, 16] x) => (T[16, 8] y) {
            lifted = Add(x, big)
            dropped = Sub(lifted, big)
            innocent = Tanh(dropped)
            y = Transpose(innocent)
        }""",
        big=np.float32(512),
    )
    findings = trace(*models, {"x": X})
    seen = findings.by_node
    assert findings.worst_nodes == ["dropped"]
    assert findings.first_overflow is None
    exact = X + np.float32(512) - np.float32(512)
    own = sqnr_db(exact, to_half(X + np.float32(512)) - 512)
    assert seen["dropped"].own_sqnr_db == pytest.approx(own, abs=0.01)
    result = to_half(np.tanh(to_half(to_half(X) + 512) - 512))
    accumulated = sqnr_db(np.tanh(exact), result)
    assert seen["innocent"].accumulated_sqnr_db == pytest.approx(accumulated, abs=0.01)
    assert accumulated < 25 and seen["innocent"].own_sqnr_db > 65
    assert seen["y"].own_sqnr_db == 150
    assert (seen["lifted"].low, seen["lifted"].high) == pytest.approx(
        (X.min() + 512, X.max() + 512), rel=1e-4
    )
    assert seen["lifted"].headroom == pytest.approx(65504 / (X.max() + 512), rel=1e-4)


NORM = """g(T[1, 4] x) => (T[1, 4] y) {
    square = Mul(x, x)
    mean = ReduceMean<axes = [1]>(square)
    root = Sqrt(mean)
    y = Div(x, root)
}"""


def test_a_silent_overflow_on_a_later_sample_is_traced_to_its_node():
    small, large = np.float32([[1, 2, 3, 1e-5]]), np.float32([[300, -300, 1, 0]])
    findings = trace(*both(NORM), {"x": small}, {"x": large})
    assert findings.first_overflow == "square"
    assert findings.worst_nodes == ["square"]
    square = findings.by_node["square"]
    assert (square.overflows, square.underflows, square.high) == (2, 1, 90000)
    assert square.headroom < 1 and square.own_sqnr_db is None
    assert findings.by_node["root"].overflows == 0
    assert findings.by_node["root"].own_sqnr_db > 60


def test_bf16_has_the_range_that_fp16_lacks():
    findings = trace(*both(NORM, half="bfloat16"), {"x": np.float32([[300, -301, 1, 0]])})
    assert findings.first_overflow is None
    assert findings.by_node["square"].headroom > 1e30
    assert 35 < findings.by_node["square"].own_sqnr_db < 65


def test_an_overflow_in_an_added_cast_is_found_though_its_reader_hides_it():
    text = "g(float[2] x) => (float[2] y) {{ e = Exp(x)  {} }}"
    converted = "down = Cast<to = 10>(e)  [y] r = Reciprocal(down)  [up] y = Cast<to = 1>(r)"
    models = prepared(text.format("y = Reciprocal(e)")), prepared(text.format(converted))
    findings = trace(*models, {"x": np.float32([1, 12])})
    assert findings.first_overflow == "down"
    assert set(findings.by_node) == {"e", "down", "y"}
    assert findings.by_node["y"].headroom == pytest.approx(65504 * np.e, rel=1e-3)


def test_renamed_values_are_matched_by_their_node():
    reference = prepared("g(float[8, 16] x) => (float[8, 16] y) { a = Exp(x)  y = Sqrt(a) }")
    converted = prepared(
        "g(float16[8, 16] x) => (float16[8, 16] y) { [a] renamed = Exp(x)  y = Sqrt(renamed) }"
    )
    seen = trace(reference, converted, {"x": X}).by_node["a"]
    expected = sqnr_db(np.exp(X), to_half(np.exp(to_half(X))))
    assert seen.accumulated_sqnr_db == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("mask", "first"), [([0, 0, 0, -1e9], None), ([-1e9] * 4, "masked")])
def test_a_mask_is_no_overflow_unless_a_nan_comes_of_it(mask, first):
    models = both("g(T[4] x, T[4] m) => (T[4] y) { masked = Add(x, m)  y = Softmax(masked) }")
    findings = trace(*models, {"x": np.float32([1, 2, 3, 4]), "m": np.float32(mask)})
    assert findings.first_overflow == first
    if first is None:
        masked = findings.by_node["masked"]
        assert (masked.low, masked.overflows, masked.own_sqnr_db) == (1, 0, 150)


# Tools differ in which side of Q and DQ keeps the name, and in whether the Relu stays.
QUANTIZED = [
    "[p] r = MatMul(xd, wd)  q = QuantizeLinear(r, s, z)  d = DequantizeLinear(q, s, z) y = Neg(d)",
    "[p] a = MatMul(xd, wd)  [r] b = Relu(a)  q = QuantizeLinear(b, s, z)"
    "  [dq] r = DequantizeLinear(q, s, z)  y = Neg(r)",
]


@pytest.mark.parametrize("tail", QUANTIZED)
def test_an_int8_node_is_judged_after_its_quantizer(tail):
    signature = "g(float[8, 16] x) => (float[8, 16] y)"
    reference = prepared(f"{signature} {{ p = MatMul(x, w)  r = Relu(p)  y = Neg(r) }}", w=W)
    converted = prepared(
        f"""{signature} {{
            xq = QuantizeLinear(x, fine, mid)  xd = DequantizeLinear(xq, fine, mid)
            wd = DequantizeLinear(w8, fine)  {tail}
        }}""",
        w8=np.rint(W * 32).astype(np.int8),
        **{"fine": np.float32(1 / 32), "mid": np.uint8(128)},
        **{"s": np.float32(1 / 32), "z": np.uint8(0)},
    )
    findings = trace(reference, converted, {"x": X})
    exact, seen = np.maximum(X @ W, 0), findings.by_node["p"]
    measured = sqnr_db(-exact, run(converted, x=X)["y"])
    assert findings.worst_nodes[0] == "p" and "y" not in findings.worst_nodes
    assert seen.own_sqnr_db == seen.accumulated_sqnr_db == pytest.approx(measured, abs=0.1)
    assert seen.overflows == np.sum(exact > 255.5 / 32) > 0
    assert seen.headroom == pytest.approx(255.5 / 32 / exact.max(), rel=1e-3)
    assert findings.first_overflow is None


def test_a_node_that_its_converter_renamed_is_reported_by_its_original_name():
    signature = "g(float[8, 16] x) => (float[8, 16] y)"
    converted = prepared(
        f"""{signature} {{
            q, s, z = DynamicQuantizeLinear(x)  dense_quant = MatMulInteger(q, w8, z)
            f = Cast<to = 1>(dense_quant)  both = Mul(s, ws)  y = Mul(f, both)
        }}""",
        w8=np.rint(W * 16).astype(np.int8),
        ws=np.float32(1 / 16),
    )
    reference = prepared(f"{signature} {{ [dense] y = MatMul(x, w) }}", w=W)
    findings = trace(reference, converted, {"x": X})
    assert findings.worst_nodes == ["dense"]
    seen = findings.by_node["dense_quant"]
    assert (seen.original_node, seen.headroom) == ("dense", None)


SMOOTHED = {
    "into the weights": (8.0, 0.0),
    "by a shift that the bias undoes": (1.0, 0.125),
}


@pytest.mark.parametrize(("factor", "shift"), SMOOTHED.values(), ids=SMOOTHED)
def test_values_that_a_quantizer_changed_on_purpose_are_not_taken_for_error(factor, shift):
    text = """g(float[8, 16] x) => (float[8, 16] y) {{
        {}  a = MatMul({}, w1)  r = Relu(a)  h = Add(r, b1)  {}  p = MatMul({}, w2)  y = Add(p, b2)
    }}"""
    zeros, weight = np.zeros(16), np.rint(W * 8) / 32
    reference = prepared(text.format("", "x", "", "h"), w1=weight, w2=weight, b1=zeros, b2=zeros)
    quantized = """{0}q = QuantizeLinear({0}, {0}s, z)  {0}d = DequantizeLinear({0}q, {0}s, z)
        w{1} = DequantizeLinear(codes, s{1})"""
    converted = prepared(
        text.format(quantized.format("x", 1), "xd", quantized.format("h", 2), "hd"),
        codes=np.int8(weight * 32),
        **{"s1": factor / 32, "s2": 1 / 32 / factor, "xs": 1 / 32, "hs": factor / 32},
        **{"z": np.uint8(128), "b1": zeros - shift, "b2": shift * weight.sum(axis=0)},
    )
    measured = sqnr_db(run(reference, x=X)["y"], run(converted, x=X)["y"])
    seen = trace(reference, converted, {"x": X}).by_node
    assert measured > 35
    assert min(x.own_sqnr_db for x in seen.values()) > measured - 1
    assert seen["p"].own_sqnr_db < 50


def test_branches_get_own_error_and_one_that_never_runs_gets_nothing():
    models = both(
        """g(T[8, 16] x, bool c) => (T[8, 16] y) {
            y = If(c) <
                then_branch = a() => (T[8, 16] t) {
                    up = Add(x, k)  down = Sub(up, k)  t = Sin(down)
                },
                else_branch = b() => (T[8, 16] idle) { idle = Neg(x) }>
        }""",
        k=np.float32(512),
    )
    findings = trace(*models, {"x": X, "c": np.array(True)})
    assert findings.worst_nodes == ["down"]
    assert findings.by_node["t"].accumulated_sqnr_db < 25 < 60 < findings.by_node["t"].own_sqnr_db
    assert "idle" not in findings.by_node


def test_an_overflow_on_a_late_turn_of_a_loop_is_found():
    models = both(
        """g(T[2] x, int64 n) => (T[2] y) {
            y = Loop(n, , x) <body = b(int64 i, bool go, T[2] v) => (bool more, T[2] square) {
                more = Identity(go)  square = Mul(v, v)
            }>
        }"""
    )
    findings = trace(*models, {"x": np.float32([1, 5]), "n": np.array(3)})
    assert findings.first_overflow == findings.worst_nodes[0] == "square"
    assert (findings.by_node["square"].high, findings.by_node["square"].overflows) == (390620, 1)


def test_state_is_carried_from_step_to_step():
    models = both("g(T[1, 2] x, T[1, 2] h) => (T[1, 2] total) { total = Add(x, h) }")
    feeds = [{"x": np.float32([[1, 30000]])}] * 3
    findings = trace(*models, *feeds, state=(("h", "total"),))
    assert (findings.first_overflow, findings.by_node["total"].high) == ("total", 90000)


def test_a_model_that_stops_running_gives_a_note_and_no_error():
    reference = prepared("g(float[4] x) => (float[4] y) { y = Neg(x) }")
    converted = prepared("g(float[4] x) => (float[4] y) { y = my.Neg(x) }", domains=["my"])
    samples = open_samples([{"x": np.ones(4, np.float32)}], reference, SampleOptions())
    (note,) = gather_evidence(reference, converted, samples, Runtime()).notes
    assert note.startswith("Per-node evidence is incomplete")


@given(st.data())
def test_stepping_in_any_order_gives_what_one_run_gives(data):
    count = data.draw(st.integers(2, 8))
    lines = []
    for i in range(1, count + 1):
        left, right = (data.draw(st.integers(0, i - 1)) for _ in range(2))
        if data.draw(st.booleans()):
            lines.append(f"v{i} = Sub(v{left}, v{right})")
        else:
            lines.append(f"s{i} = SequenceConstruct(v{left}, v{right})  v{i} = SequenceAt(s{i}, k)")
    names = [f"v{i}" for i in range(1, count + 1)]
    outputs = ", ".join(f"float[3] {name}" for name in names)
    model = prepared(f"g(float[3] v0) => ({outputs}) {{ {'  '.join(lines)} }}", k=np.int64(1))
    feeds = [{"v0": np.float32([1, 2, 3]) * factor} for factor in (1, -5)]
    expected = [run(model, **feed) for feed in feeds]
    stepper = PartialRun(GraphIndex(model), feeds, Runtime(), names)
    for name in data.draw(st.permutations(names)):
        for want, got in zip(expected, stepper.compute([name]), strict=True):
            np.testing.assert_array_equal(got[name], want[name])
    assert stepper._held == [{}, {}]
