from unittest import mock

import numpy as np
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as st
from onnx.shape_inference import infer_shapes

from lpconvert import calibrate
from lpconvert.calibrate import observe_ranges, observe_shapes
from lpconvert.cluster import SerialExecutor
from lpconvert.passes.expose_values import expose_values
from lpconvert.precisions.int8.split import split_samples
from lpconvert.quant.moments import Gram
from lpconvert.quant.observers import Histogram
from lpconvert.runtime import Runtime
from lpconvert.samples import open_feeds, open_samples
from lpconvert.settings.options import SampleOptions
from tests.helpers import parse, prepared, run

NESTED = """g(float[n] x, int64 count)
    => (float[m] y, float[k] sums) <bool go = {1}, int64 one = {1}> {
    y, sums = Loop(count, go, x) <body = step(int64 i, bool c, float[?] s)
    => (bool d, float[?] t, float sum) {
        d = Identity(c) sum = ReduceSum<keepdims=0>(s) second = Equal(i, one)
        t = If(second) <
            then_branch = a() => (float[?] doubled) { doubled = Concat<axis=0>(s, s) },
            else_branch = b() => (float[?] negated) { negated = Neg(s) }>
    }>
}"""


def nested_samples(model, counts):
    feeds = [{"x": np.float32([1, 2]), "count": np.array(count)} for count in counts]
    return open_samples(feeds, model, SampleOptions())


@given(st.lists(st.lists(st.floats(width=32), max_size=8), min_size=1, max_size=6), st.randoms())
def test_statistics_merge_in_any_order(arrays, random):
    whole, parts = Histogram(), []
    for index, array in enumerate(map(np.float32, arrays)):
        parts.append(Histogram())
        for histogram in (whole, parts[-1]):
            histogram.observe(array, index)
    random.shuffle(parts)
    for part in parts[1:]:
        parts[0].merge(part)
    assert parts[0].range == whole.range and np.array_equal(parts[0].counts, whole.counts)
    assert whole.range.count + whole.range.non_finite == sum(map(len, arrays))


def test_taps_give_every_step_of_nested_bodies_and_change_no_output():
    model, feed = prepared(NESTED), {"x": np.float32([1, 2]), "count": np.array(3)}
    before = run(model, **feed)
    exposed = expose_values(model, ["negated", "doubled", "sums"])
    after = run(model, **feed)
    assert all(np.array_equal(before[name], after[name]) for name in before)
    assert [x.tolist() for x in exposed["negated"].read(after)] == [[-1, -2], [1, 2, 1, 2]]
    assert [x.tolist() for x in exposed["doubled"].read(after)] == [[-1, -2, -1, -2]]
    assert exposed["sums"].read(after)[0].tolist() == [3, -3, -6]


def test_a_value_that_no_sample_reaches_is_counted_as_unseen():
    model = prepared(NESTED)
    ranges = observe_ranges(model, nested_samples(model, [1]), Runtime(), SerialExecutor())
    assert (ranges["doubled"].count, ranges["negated"].count, ranges["negated"].low) == (0, 2, -2)


def test_later_samples_give_the_shapes_that_the_first_does_not():
    model = prepared(NESTED)
    shapes = observe_shapes(model, nested_samples(model, [1, 3]), Runtime())
    assert (shapes["negated"], shapes["doubled"]) == ((2,), (4,))


def test_a_constants_shape_is_known_without_watching_it(monkeypatch):
    text = "g(float[n, 4] x) => (float[n, 9] y) { turned = Transpose(table) y = MatMul(x, turned) }"
    model = ir.from_proto(infer_shapes(parse(text, table=np.ones((9, 4), np.float32))))
    samples = open_samples([{"x": np.ones((2, 4), np.float32)}], model, SampleOptions())
    watched = []
    monkeypatch.setattr(
        "lpconvert.calibrate.expose_values",
        lambda model, names: watched.extend(names) or expose_values(model, names),
    )
    shapes = observe_shapes(model, samples, Runtime())
    assert (shapes["turned"], shapes["y"]) == ((4, 9), (2, 9)) and "turned" not in watched


@given(st.integers(4, 20), st.integers(0, 9))
def test_held_out_samples_are_not_among_those_fitted_on(count, seed):
    model = prepared(NESTED)
    samples = nested_samples(model, range(count))
    fitting, held, _ = split_samples(model, samples, seed, Runtime(), SerialExecutor())
    assert len(held) == count // 4
    assert sorted(int(feed["count"]) for feed in (*fitting, *held)) == list(range(count))


@given(st.integers(2, 6), st.sampled_from([4, 512]))
def test_second_moments_are_the_same_to_the_last_bit_with_any_workers(workers, streams_per_sum):
    model = prepared("m (float[n, 24] x) => (float[n, 24] z) { y = Tanh(x) z = Exp(y) }")
    batches = np.random.default_rng(0).standard_normal((13, 5, 24), np.float32)
    samples, many = open_feeds([{"x": x} for x in batches], model), SerialExecutor()
    many.workers = workers

    def moments(executor):
        seen = calibrate.observe(
            model, samples, {x: (x, Gram()) for x in "xyz"}, Runtime(), executor
        )
        assert [gram.rows for gram in seen.values()] == [13 * 5] * 3
        return [gram.moments(centred=True).tobytes() for gram in seen.values()]

    with mock.patch.object(calibrate, "_STREAMS_PER_SUM", streams_per_sum):
        assert moments(many) == moments(SerialExecutor())
