"""Channels that no scale can even out go round the integer kernel."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.analysis.layers import find_layers
from lpconvert.graph.edit import Editor
from lpconvert.graph.inference import check_valid
from lpconvert.passes.rescale_channels import rescale_input
from lpconvert.passes.split_outlier_channels import split_outlier_channels
from tests.helpers import parse, prepared, run, sqnr_db
from tests.precisions.int8.support import normal_feeds, quantize, weight

_LAYERS = [
    "{out} = MatMul(x, {w})",
    "{out}_ = MatMul(x, {w}) {out} = Add(b, {out}_)",
    "{out} = Gemm(x, {w}, b)",
    "{out} = Gemm<transB=1>(x, {w})",
]


@given(
    *[st.sampled_from(_LAYERS)] * 2, st.sampled_from("vw"), st.sets(st.integers(0, 11), min_size=1)
)
def test_a_bypass_is_exact_with_own_and_shared_weights(first, second, other, channels):
    rng = np.random.default_rng(0)
    body = f"{first.format(out='y', w='v')} {second.format(out='z', w=other)}"
    model = prepared(
        f"g(float[3,12] x) => (float[3,12] y, float[3,12] z) {{ {body} }}",
        v=weight(rng, 12, 12),
        w=weight(rng, 12, 12),
        b=rng.normal(size=12),
    )
    feed, channels = normal_feeds(rng, x=(3, 12))[0], np.array(sorted(channels))
    before, layers = run(model, **feed), list(find_layers(model).values())
    editor = Editor(model)
    split_outlier_channels(layers, channels, editor)
    rescale_input(layers, np.ones(12), editor, channels)
    check_valid(model)
    assert all(sqnr_db(before[name], x) > 100 for name, x in run(model, **feed).items())
    assert all(x.weights[0].matrices()[0, channels].any() != x.owns_weight for x in layers)


def _with_spikes(rng, size):
    """A few channels fire on one row alone, and their weights are large too."""
    matrix, feeds = weight(rng, 1024, 256), normal_feeds(rng, 48, x=(64, 1024))
    matrix[[5, 700]] *= size**0.5
    for feed in feeds:
        feed["x"][0, [5, 700]] = size * rng.uniform(0.5, 1, 2)
    proto = parse(
        "g(float[64,1024] x) => (float[64,256] y) { m = MatMul(x, w) y = Add(m, b) }",
        w=matrix,
        b=rng.normal(size=256),
    )
    return proto, feeds[:32], feeds[32:]


def test_spikes_cost_the_other_rows_no_accuracy(tmp_path, rng):
    proto, calib, unseen = _with_spikes(rng, 400)
    plain = quantize(tmp_path, proto, calib, target="generic", search=False).sqnr_db(unseen)
    result = quantize(tmp_path, proto, calib, search=False)
    assert result.sqnr_db(unseen) > plain + 10
    assert result.node("m").precision == "int8"
    bypass = result.node("m/outliers/MatMul")
    assert (bypass.precision, bypass.reason) == ("fp32", "unlike_ranges")


def test_a_tied_output_layer_gets_a_bypass_and_is_still_stored_once(tmp_path, rng):
    proto = parse(
        """g(int64[32] ids, float[32,512] x) => (float[32,2048] y) {
            e = Gather(table, ids) h = Add(e, x) y = Gemm<transB=1>(h, table) }""",
        table=weight(rng, 2048, 512),
    )
    sizes = np.where(np.arange(512) % 200, 1, 300).astype(np.float32)
    feeds = [
        {"ids": rng.integers(2048, size=32), "x": feed["x"] * sizes}
        for feed in normal_feeds(rng, 32, x=(32, 512))
    ]
    result = quantize(tmp_path, proto, feeds[:24], search=False)
    assert result.sqnr_db(feeds[24:]) > 50 and result.report.size_ratio < 0.3


@pytest.mark.parametrize(("size", "target"), [(1, "cpu"), (400, "tensorrt")])
def test_no_bypass_is_added_where_it_may_not_pay(tmp_path, rng, size, target):
    proto, calib, _ = _with_spikes(rng, size)
    assert not quantize(tmp_path, proto, calib, target=target).ops["Gather"]


def test_a_plan_with_a_bypass_replays_to_the_same_bytes(tmp_path, rng):
    proto, calib, _ = _with_spikes(rng, 400)
    first = quantize(tmp_path, proto, calib, save_plan=tmp_path / "plan.json").path.read_bytes()
    assert quantize(tmp_path, proto, calib, plan=tmp_path / "plan.json").path.read_bytes() == first
