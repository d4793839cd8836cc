"""Attention in spellings that no export has: fused exactly, or refused for a reason."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.helpers import op_counts, prepared
from tests.passes.fusion.attention.support import LOWEST, assert_same, fuse

_NUMBERS = {"zero": 0.0, "half": 0.5, "two": 2.0, "lowest": LOWEST, "never": -np.inf, "mild": -1e4}
_MASKS = {
    "none": "m = Identity(s)",
    "added": "t = Where(keep, zero, lowest) m = Add(t, s)",
    "taken": "l = Neg(lowest) t = Where(keep, zero, l) m = Sub(s, t)",
    "filled": "m = Where(keep, s, mild)",
    "hidden": "n = Not(keep) m = Where(n, never, s)",
    "floored": "t = Where(keep, zero, never) u = Add(s, t) m = Max(u, lowest)",
    "biased": "t = Where(keep, zero, never) u = Add(s, bias) m = Add(u, t)",
}
_GUARDS = {
    "none": "g = Identity(p)",
    "nan": "nan = IsNaN(p) g = Where(nan, zero, p)",
}


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@settings(max_examples=30)
@given(
    order=st.permutations("bhqk"),
    mask=st.sampled_from(list(_MASKS)),
    scaled=st.sampled_from(["q", "k", "v", "s", "m"]),
    guard=st.sampled_from(list(_GUARDS)),
    mask_batch=st.sampled_from([1, 3]),
    target=st.sampled_from(["cuda", "cpu"]),
)
def test_any_order_of_axes_scale_and_mask(order, mask, scaled, guard, mask_batch, target):
    assume((mask, scaled) != ("filled", "m"))
    rng, order = np.random.default_rng(0), "".join(order)
    lines = [
        f"{x}0 = MatMul(x, w{x}) {x}1 = Reshape({x}0, heads) {x}2 = Add({x}1, b{x})"
        + (f" {x} = Mul({x}2, half)" if x == scaled else f" {x} = Identity({x}2)")
        for x in "qkv"
    ]
    lines.append(f's0 = Einsum<equation="bqhd,bkhd->{order}">(q, k)')
    lines.append("s = Div(s0, half)" if scaled == "s" else "s = Identity(s0)")
    lines.append(f"{_MASKS[mask]} z = {'Div(m, two)' if scaled == 'm' else 'Identity(m)'}")
    lines.append(f"p = Softmax<axis={order.index('k')}>(z)")
    lines.append(_GUARDS[guard])
    lines.append(f'c = Einsum<equation="{order},bkhd->bqhd">(g, v) y = Reshape(c, flat)')
    dims = ",".join({"b": "m", "k": "n"}.get(axis, "1") for axis in order)
    model = prepared(
        f"g(float[b,n,6] x, bool[{dims}] keep) => (float[b,n,8] y) {{ {' '.join(lines)} }}",
        heads=np.int64([0, 0, 2, 4]),
        flat=np.int64([0, 0, 8]),
        bias=_normal(rng, *(2 if axis == "h" else 1 for axis in order)),
        **{f"w{x}": _normal(rng, 6, 8) for x in "qkv"},
        **{f"b{x}": _normal(rng, 2, 4) for x in "qkv"},
        **_NUMBERS,
    )
    keep = np.array([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 0, 0]], bool)[:mask_batch]
    keep = keep[:, None, None].transpose(["bhqk".index(axis) for axis in order])
    fused, outcomes = fuse(model, target)
    is_packed = target == "cuda" and scaled != "v"
    assert outcomes == [("packed_attention" if is_packed else "attention", "fused")]
    assert_same(model, fused, [{"x": _normal(rng, 3, 5, 6), "keep": keep}])


# Some rows hide every key.
_HIDDEN = "f = ReduceMax<axes=[1,3]>(q) c = Less(f, two)"
_FLAGS = "row = ReduceMean<axes=[0]>(wide) c = Less(row, zero)"


def _bare(queries="n,2,6,8", keys="n,2,8,7", values="n,2,7,4", body="p = Softmax(s)", outputs=""):
    model = prepared(
        f"""g(float[{queries}] q, float[{keys}] k, float[{values}] v, float[5,1,1,7] wide)
            => (float[b,2,6,4] y{outputs}) {{ s = MatMul(q, k) {body} y = MatMul(p, v) }}""",
        **_NUMBERS,
    )
    rng, shapes = (
        np.random.default_rng(0),
        {"q": queries, "k": keys, "v": values, "wide": "5,1,1,7"},
    )
    sizes = {name: map(int, x.replace("n", "3").split(",")) for name, x in shapes.items()}
    return model, {name: _normal(rng, *shape) for name, shape in sizes.items()}


@pytest.mark.parametrize("leading", [(3, 2), (1, 2), (3, 1), (1, 1)])
def test_keys_whose_shape_is_hidden_are_broadcast(rng, leading):
    model, feed = _bare()
    model.graph.inputs[1].shape = ir.Shape([None, None, 8, 7])
    fused, outcomes = fuse(model)
    assert outcomes == [("attention", "fused")]
    assert_same(model, fused, [feed | {"k": _normal(rng, *leading, 8, 7)}])


def test_an_empty_batch_still_runs():
    model, feed = _bare()
    assert_same(model, fuse(model)[0], [{x: y if x == "wide" else y[:0] for x, y in feed.items()}])


@pytest.mark.parametrize(
    ("difference", "reasons"),
    [
        ({"keys": "n,1,8,7", "values": "n,1,7,4"}, ["fused"]),
        ({"keys": "1,2,8,7"}, ["fused"]),
        ({"queries": "1,2,6,8"}, ["broadcast"]),
        ({"keys": "8,7"}, ["unknown_shape"]),
        ({"body": "p = Softmax<axis=2>(s)"}, ["unknown_shape"]),
        ({"body": "t = Relu(s) p = Softmax(t)"}, []),
        (
            {"body": f"{_HIDDEN} t = Where(c, mild, s) u = Softmax(t) p = Where(c, zero, u)"},
            ["fused"],
        ),
        ({"body": f"{_HIDDEN} t = Where(c, mild, s) u = Softmax(t) p = Where(c, u, zero)"}, []),
        (
            {
                "body": f"""{_HIDDEN} {_FLAGS.replace(" c =", " d =")} a = Where(d, lowest, s)
                t = Where(c, lowest, a) u = Softmax(t) p = Where(c, zero, u)"""
            },
            [],
        ),
        ({"outputs": ", float[n,2,6,7] p"}, ["used_elsewhere"]),
        ({"outputs": ", float[n,2,6,7] s"}, ["used_elsewhere"]),
        (
            {"body": "c = Less(s, zero) t = Where(c, mild, s) u = Mul(t, half) p = Softmax(u)"},
            ["used_elsewhere"],
        ),
        (
            {"body": f"{_FLAGS} t = Where(c, mild, s) u = Mul(t, half) p = Softmax(u)"},
            ["mild_fill"],
        ),
        (
            {"body": f"{_FLAGS} t = Where(c, mild, s) u = Add(t, row) p = Softmax(u)"},
            ["mild_fill"],
        ),
        ({"body": f"{_FLAGS} t = Add(s, half) u = Where(c, mild, t) p = Softmax(u)"}, ["fused"]),
        (
            {"queries": "1,2,6,8", "keys": "1,2,8,7", "values": "1,2,7,4"}
            | {"body": "t = Add(s, wide) p = Softmax(t)"},
            ["broadcast"],
        ),
    ],
)
def test_why_attention_is_fused_or_not(difference, reasons):
    model, feed = _bare(**difference)
    fused, outcomes = fuse(model)
    assert [reason for _, reason in outcomes] == reasons
    assert_same(model, fused, [feed])


def test_an_excluded_projection_is_left_out_and_an_excluded_softmax_stops_all(rng):
    model = prepared(
        """g(float[b,n,8] x) => (float[b,n,8] y) {
            q = MatMul(x, a) k = MatMul(x, b) v = MatMul(x, c) t = Transpose<perm=[0,2,1]>(k)
            s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v) }""",
        **{name: _normal(rng, 8, 8) / 3 for name in "abc"},
    )
    fused, outcomes = fuse(model, excluded="k")
    assert outcomes == [("packed_attention", "excluded"), ("attention", "fused")]
    assert op_counts(fused) == {"MatMul": 3, "MultiHeadAttention": 1}
    assert_same(model, fused, [{"x": _normal(rng, 2, 5, 8)}])
    assert op_counts(fuse(model, excluded="p")[0]) == op_counts(model)


_HALVES = "x1, x2 = Split<axis=-1>(x)"
_WHOLE = "n = Neg(x2) r = Concat<axis=-1>(n, x1) a = Mul(x, c) b = Mul(s, r) y = Add(b, a)"
_BY_HALVES = """a = Mul(x1, c) b = Mul(x2, s) d = Mul(c, x2) e = Mul(x1, s)
    lower = Sub(a, b) upper = Add(e, d) y = Concat<axis=3>(lower, upper)"""


@pytest.mark.parametrize(
    ("data", "angles", "body", "reason"),
    [
        ((3, 2, 5, 8), (5, 4), f"f = Concat<axis=-1>(t, t) {_WHOLE}", "fused"),
        ((3, 5, 2, 8), (3, 5, 1, 4), f"f = Concat<axis=-1>(t, t) {_WHOLE}", "fused"),
        ((3, 2, 5, 8), (1, 1, 5, 4), f"f = Identity(t) {_BY_HALVES}", "fused"),
        ((3, 2, 5, 8), (5, 8), f"f = Identity(t) {_WHOLE}", "unlike_angles"),
        ((3, 2, 5, 8), (2, 5, 4), f"f = Concat<axis=-1>(t, t) {_WHOLE}", "unlike_angles"),
    ],
)
def test_a_rotary_embedding_needs_one_angle_for_each_pair(rng, data, angles, body, reason):
    first, rest = body.split(") ", 1)
    model = prepared(
        f"""g(float{list(data)} x, float{list(angles)} t) => (float{list(data)} y) {{
            {first}) c = Cos(f) s = Sin(f) {_HALVES} {rest} }}"""
    )
    fused, outcomes = fuse(model)
    assert outcomes == [("rotary", reason)]
    assert_same(model, fused, [{"x": _normal(rng, *data), "t": _normal(rng, *angles)}])


def _with_cache(keys, outputs="", heads=2):
    return prepared(
        f"""g(float[1,{heads},3,4] q, float[1,2,3,4] k, float[1,2,3,4] v, float[1,2,2,4] old_k,
              float[1,2,2,4] old_v, float[1,1,3,5] a, float[1,1,3,5] b)
            => (float[1,{heads},3,4] y, float[1,2,5,4] all_k, float[1,2,5,4] all_v{outputs}) {{
            all_k = Concat<axis=2>(old_k, k) all_v = Concat<axis=2>(old_v, v) {keys}
            t = Transpose<perm=[0,1,3,2]>(rk) s = MatMul(q, t) m = Add(s, a) n = Add(m, b)
            p = Softmax(n) y = MatMul(p, rv) }}""",
        opset=23,
        axis=np.int64([2]),
        twice=np.int64([1, 1, 2, 1, 1]),
        merged=np.int64([1, 4, 5, 4]),
    )


def _feed_for(model, rng):
    return {x.name: _normal(rng, *x.shape) for x in model.graph.inputs}


def test_a_cache_that_is_given_out_in_another_order_stays_outside(rng):
    model = _with_cache("rk = Identity(all_k) rv = Identity(all_v)", ", float[1,2,4,5] t")
    fused, outcomes = fuse(model)
    assert outcomes == [("attention", "fused")] and op_counts(fused)["Concat"] == 2
    assert_same(model, fused, [_feed_for(model, rng)])


def test_grouped_heads_tell_one_finite_mask_from_two(rng):
    repeat = "u{0} = Unsqueeze(all_{0}, axis) e{0} = Tile(u{0}, twice) r{0} = Reshape(e{0}, merged)"
    model = _with_cache(f"{repeat.format('k')} {repeat.format('v')}", heads=4)
    fused, outcomes = fuse(model)
    assert outcomes == [("grouped_attention", "fused")] and "Concat" not in op_counts(fused)
    causal, padding = ~np.tri(3, 5, 2, bool), np.arange(5) < np.full((3, 1), 4)
    masks = {x: np.float32(y * LOWEST)[None, None] for x, y in (("a", causal), ("b", padding))}
    assert_same(model, fused, [_feed_for(model, rng) | masks])


def test_grouped_heads_whose_widths_onnx_cannot_infer(rng):
    heads = "r{0} = Reshape({0}, by_head) t{0} = Transpose<perm=[0,2,1,3]>(r{0})"
    repeat = "u{0} = Unsqueeze(t{0}, axis) e{0} = Tile(u{0}, twice) g{0} = Reshape(e{0}, merged)"
    model = prepared(
        f"""g(float[b,n,32] x) => (float[b,n,3] y) {{
            rows = Reshape(x, flat) q, k, v = Split<axis=1>(rows, widths)
            tokens = Shape<end=2>(x) by_head = Concat<axis=0>(tokens, head)
            {" ".join(heads.format(x) for x in "qkv")} {repeat.format("k")} {repeat.format("v")}
            t = Transpose<perm=[0,1,3,2]>(gk) s = MatMul(tq, t) p = Softmax(s) c = MatMul(p, gv)
            d = Transpose<perm=[0,2,1,3]>(c) e = Reshape(d, joined) y = MatMul(e, w) }}""",
        opset=23,
        w=_normal(rng, 16, 3),
        **{"flat": [-1, 32], "widths": [16, 8, 8], "head": [-1, 4], "joined": [0, 0, 16]},
        **{"axis": [2], "twice": [1, 1, 2, 1, 1], "merged": [0, 4, -1, 4]},
    )
    fused, outcomes = fuse(model)
    assert outcomes == [("grouped_attention", "fused")]
    assert_same(model, fused, [{"x": _normal(rng, 2, 5, 32)}])
