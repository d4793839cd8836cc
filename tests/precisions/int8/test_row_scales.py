"""A scale for each row, found at run time, where one source's range does not suit the next."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.analysis.layers import find_layers
from lpconvert.graph.edit import Editor
from lpconvert.graph.serde import from_proto
from lpconvert.passes.normalise_rows import normalise_rows
from lpconvert.quant.moments import ChannelStats
from tests.helpers import parse, prepared, rewritten, run
from tests.precisions.int8.support import quantize, weight

_LAYERS = [
    "{out} = MatMul(x, w)",
    "{out}_ = MatMul(x, w) {out} = Add(b, {out}_)",
    "{out} = Gemm<transB=1>(x, w, b)",
]
_ROWS, _WIDTH = 32, 256


@settings(max_examples=10)
@given(*[st.sampled_from(_LAYERS)] * 2, st.sampled_from([13, 18]), st.integers(0, 99))
def test_normalising_rows_is_exact_for_loud_silent_and_negative_rows(first, second, opset, seed):
    rng = np.random.default_rng(seed)
    body = f"{first.format(out='p')} {second.format(out='q')} y = Sub(p, x) z = Neg(q)"
    model = prepared(
        f"g(float[n,6] x) => (float[n,6] y, float[n,6] z) {{ {body} }}",
        opset,
        w=weight(rng, 6, 6),
        b=rng.normal(size=6),
    )
    x = np.float32(np.abs(rng.normal(size=(4, 6))) * [[100], [0], [-1], [1e-3]])

    def normalise(copy):
        normalise_rows(list(find_layers(copy).values()), 0.5, Editor(copy))

    assert rewritten(model, normalise, {"x": x})["ReduceMax"] == 1


def test_excerpts_are_few_and_the_same_however_the_samples_are_shared_out(rng):
    samples, halves = rng.normal(size=(50, 40, 4)), bytes([0] * 45 + [1] * 5)
    whole, first, second = (ChannelStats(-1, 4, halves, keeps_excerpts=True) for _ in range(3))
    for index, sample in enumerate(samples):
        whole.observe(sample, index)
        (first if index < 7 else second).observe(sample, index)
    first.merge(second)
    assert [len(whole.excerpts(half)) for half in (0, 1)] == [16, 5]
    np.testing.assert_equal([first.excerpts(x) for x in (0, 1)], [*map(whole.excerpts, (0, 1))])


def _near_duplicates(rng, make, sources):
    """Three of each source, which `make` draws."""
    originals = [make(source) for source in range(sources)]
    return [{"x": np.float32(x * rng.normal(1, 0.01, x.shape))} for x in originals for _ in "abc"]


def _dense(rng):
    return parse(
        f"g(float[n,{_WIDTH}] x) => (float[n,{_WIDTH}] y) {{ m = MatMul(x, w) y = Add(m, b) }}",
        w=weight(rng, _WIDTH, _WIDTH),
        b=rng.normal(size=_WIDTH) / 10,
    )


def test_rows_of_unlike_loudness_get_a_scale_each_unless_a_method_is_named(tmp_path, rng):
    def make(_):
        rows = np.maximum(rng.normal(size=(_ROWS, _WIDTH)) + rng.normal(size=_WIDTH), -0.05)
        rows[rng.integers(_ROWS, size=2), rng.integers(_WIDTH, size=2)] = 60
        return rows

    calib, unseen = _near_duplicates(rng, make, 8), _near_duplicates(rng, make, 4)
    proto = _dense(rng)
    fixed = quantize(tmp_path, proto, calib, search=False, method="minmax")
    assert not fixed.ops["ReduceMax"]
    with_fixed_range = fixed.sqnr_db(unseen)
    result = quantize(tmp_path, proto, calib, search=False)
    assert "each row" in result.node("m").detail and result.node("m").precision == "int8"
    assert result.sqnr_db(unseen) > with_fixed_range + 5
    batch = np.concatenate([unseen[0]["x"], np.full((1, _WIDTH), np.nan, np.float32)])
    together, alone = (run(from_proto(result.proto), x=x)["y"] for x in (batch, batch[:-1]))
    np.testing.assert_allclose(together[:-1], alone, rtol=1e-6)
