"""What lies between a transformer's integer products, and what smoothing folds away."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpconvert.analysis.channel_regions import find_region, free_offset
from lpconvert.analysis.layers import find_layers
from lpconvert.graph.edit import Editor
from lpconvert.passes.rescale_channels import rescale_region, shift_input
from tests.helpers import parse, prepared, rewritten
from tests.precisions.int8.support import normal_feeds, quantize, weight

_MICROSOFT = ("com.microsoft",)
_FUSED = "com.microsoft.MultiHeadAttention<num_heads=2>"
_SPELLED_OUT = """
    split = Reshape(v, by_head) heads = Transpose<perm=[0,2,1,3]>(split) {weights}
    mixed = MatMul(p, heads) tokens = Transpose<perm=[{back}]>(mixed) a = Reshape(tokens, merged)"""


def _spelled_out(weights="p = Softmax(scores)", back="0,2,1,3"):
    return _SPELLED_OUT.format(weights=weights, back=back)


# How `a` is made from `v`, whether a scale passes through, and whether a shift does.
_ATTENTIONS = [
    (f"a = {_FUSED}(x, x, v)", True, True),
    (f"a = {_FUSED}(x, x, v, , , scores)", True, True),
    (f"a = {_FUSED}(x, v, v)", False, False),
    (f"a = {_FUSED}(v, x, x)", False, False),
    (f"a = {_FUSED}(x, x, v, packed_bias)", False, False),
    (f"a = {_FUSED}(x, x, v, , , , past, past)", False, False),
    (f"b, _k, _v = {_FUSED}(x, x, v) c = Reshape(_v, merged) a = Add(b, c)", False, False),
    (f"b = {_FUSED}(x, x, v) c = Tanh(v) a = Add(b, c)", False, False),
    (_spelled_out(), True, True),
    (_spelled_out("p = Softmax<axis=2>(scores)"), True, False),
    (_spelled_out("p = Sigmoid(scores)"), True, False),
    (_spelled_out(back="0,1,2,3"), False, False),
    (_spelled_out(back="0,2,3,1"), False, False),
]


def _weights(rng, width=8):
    matrices = {f"w{i}": weight(rng, width, width) for i in range(3)}
    return matrices | {f"b{i}": rng.normal(size=width) for i in range(4)}


def _shifted(rng, layer):
    def shift(model):
        shift_input([find_layers(model)[layer]], rng.normal(size=8), Editor(model))

    return shift


@pytest.mark.parametrize(("attention", "scales", "shifts"), _ATTENTIONS)
def test_a_scale_and_a_shift_pass_through_attention_only_where_that_is_exact(
    rng, attention, scales, shifts
):
    model = prepared(
        f"""g(float[2,4,8] x, float[2,2,4,4] scores) => (float[2,4,8] y) {{
            m = MatMul(x, w0) v = Add(m, b0) {attention} o = MatMul(a, w1) y = Add(o, b1) }}""",
        domains=_MICROSOFT,
        by_head=[2, 4, 2, 4],
        merged=[2, 4, 8],
        packed_bias=rng.normal(size=24),
        past=rng.normal(size=(2, 2, 3, 4)),
        **_weights(rng),
    )
    feed, layer = normal_feeds(rng, x=(2, 4, 8), scores=(2, 2, 4, 4))[0], find_layers(model)["o"]
    assert find_region(layer.data, 8, 0).is_closed == scales
    assert (free_offset([layer]) is not None) == shifts
    rewritten(model, _shifted(rng, "o"), feed)

    def rescale_from(name):
        def rescale(copy):
            value = next(x.outputs[0] for x in copy.graph if x.name == name)
            rescale_region(find_region(value, 8, 0), rng.lognormal(size=8), Editor(copy))

        return rescale

    for end in "av" if scales else "":
        rewritten(model, rescale_from(end), feed)


_AFTER_A_NORM = [
    "{out}m = MatMul({last}, w1) {out} = Add({out}m, b1)",
    "{out} = Add({last}, n)",
    "{out} = Add({earlier}, {last})",
    "{out} = Add({last}, b2)",
    "{out} = Mul({last}, n)",
    "{out} = Tanh({last})",
    "{out} = LayerNormalization({last}, b2, b3)",
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(_AFTER_A_NORM), max_size=5), st.integers(0, 99))
def test_a_shift_is_exact_whatever_else_reads_the_norm(steps, seed):
    rng, names, lines = np.random.default_rng(seed), ["n", "first"], []
    for index, step in enumerate(steps):
        lines.append(step.format(out=f"t{index}", last=names[-1], earlier=rng.choice(names)))
        names.append(f"t{index}")
    model = prepared(
        f"""g(float[2,4,8] x) => (float[2,4,8] y) {{
            n = LayerNormalization(x, b0, b1) m = MatMul(n, w0) first = Add(m, b0)
            {" ".join(lines)} y = Add({names[-1]}, {rng.choice(names)}) }}""",
        **_weights(rng),
    )
    rewritten(model, _shifted(rng, "m"), normal_feeds(rng, x=(2, 4, 8))[0])


def _post_norm_block(rng):
    weights = _weights(rng, 64) | {"offsets": 30 * rng.normal(size=64)}
    return parse(
        """g(float[1,32,64] x) => (float[1,32,64] y) {
            n = LayerNormalization(x, b0, offsets) up = MatMul(n, w0) h = Add(up, b1) t = Sin(h)
            down = MatMul(t, w1) d = Add(down, b2) r = Add(d, n) y = Sub(r, offsets) }""",
        **weights,
    )


def test_centring_a_residual_stream_adds_no_node_and_an_older_plan_still_replays(tmp_path, rng):
    proto, feeds = _post_norm_block(rng), normal_feeds(rng, 24, x=(1, 32, 64))
    plan, options = tmp_path / "plan.json", {"ignore_speed": True, "search": False}
    result = quantize(tmp_path, proto, feeds[:16], save_plan=plan, **options)
    assert result.node("up").precision == "int8" and result.sqnr_db(feeds[16:]) > 30
    assert not [x for x in result.report.nodes if x.name.endswith("/centre")]
    saved = json.loads(plan.read_text())
    gone = {"up/centre": "not_fed", "up/outliers/MatMul": "unlike_ranges", "layer": "budget"}
    saved["nodes"] |= {name: {"precision": "fp32", "reason": x} for name, x in gone.items()}
    plan.write_text(json.dumps(saved))
    warnings = quantize(tmp_path, proto, feeds[:16], plan=plan, **options).report.warnings
    assert [x for x in warnings if "names 1 node that the model lacks: layer" in x]


def test_smoothing_folds_into_an_rms_norm_and_the_values_of_fused_attention(tmp_path, rng):
    uneven = rng.lognormal(0, 1.5, (2, 64))
    proto = parse(
        f"""g(float[1,32,64] x) => (float[1,32,64] y) {{
            s = Mul(x, x) mean = ReduceMean<axes=[-1]>(s) e = Add(mean, tiny) root = Sqrt(e)
            unit = Div(x, root) n = Mul(unit, gains) v = MatMul(n, w0)
            a = {_FUSED}(x, x, v) y = MatMul(a, w1) }}""",
        domains=_MICROSOFT,
        tiny=1e-6,
        gains=uneven[0],
        w0=weight(rng, 64, 64) / uneven[0, :, None] * uneven[1],
        w1=weight(rng, 64, 64) / uneven[1, :, None],
    )
    feeds = normal_feeds(rng, 24, x=(1, 32, 64))
    result = quantize(tmp_path, proto, feeds[:16], ignore_speed=True, search=False)
    assert result.ops["SimplifiedLayerNormalization"] == 1 and not result.ops["Mul"]
    assert [result.node(name).precision for name in "vy"] == ["int8"] * 2
    assert result.report.outputs[0].sqnr_db > 30


@pytest.mark.parametrize("layer", ["y = Gemm(x, w, b)", "m = MatMul(x, w) y = Add(m, b)"])
def test_without_runtime_ops_products_are_standard_and_still_integer(tmp_path, rng, layer):
    proto = parse(
        f"g(float[64,256] x) => (float[64,256] y) {{ {layer} }}",
        w=weight(rng, 256, 256),
        b=rng.normal(size=256),
    )
    feeds = normal_feeds(rng, 12, x=(64, 256))
    result = quantize(tmp_path, proto, feeds[:8], runtime_ops=False)
    assert [x.domain for x in result.proto.opset_import] == [""]
    assert not {"Gemm", "MatMul"} & set(result.kernels()) and result.sqnr_db(feeds[8:]) > 30
