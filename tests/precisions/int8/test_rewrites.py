"""The fp32 rewrites that come before quantization must change no result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.analysis.channel_regions import find_region
from lpconvert.analysis.layers import find_layers
from lpconvert.cluster import SerialExecutor
from lpconvert.graph.inference import check_valid
from lpconvert.passes.canonical_gemm import make_gemms_plain
from lpconvert.precisions.base import Context
from lpconvert.precisions.int8.stages import int8_recipe
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.settings.config import resolve_config
from lpconvert.settings.options import QuantizationOptions, SampleOptions
from lpconvert.target import load_target
from tests.helpers import prepared, rewritten, run, sqnr_db
from tests.precisions.int8.support import kernel, normal_feeds, weight


@given(
    st.booleans(),
    st.booleans(),
    st.sampled_from([1.0, 0.5]),
    st.sampled_from([1.0, 2.0]),
    st.sampled_from([(), (5,), (1, 5), (4, 1), (4, 5)]),
)
def test_any_gemm_becomes_a_plain_layer(trans_a, trans_b, alpha, beta, bias_shape):
    rng = np.random.default_rng(0)
    shape = (3, 4) if trans_a else (4, 3)
    model = prepared(
        f"""g(float{list(shape)} x) => (float[4,5] y) {{
            y = Gemm<transA={int(trans_a)}, transB={int(trans_b)},
                     alpha={alpha}, beta={beta}>(x, w, c) }}""",
        w=rng.normal(size=(5, 3) if trans_b else (3, 5)),
        c=rng.normal(size=bias_shape),
    )
    rewritten(model, make_gemms_plain, normal_feeds(rng, x=shape)[0])
    make_gemms_plain(model)
    assert find_layers(model)["y"].is_linear


@pytest.mark.parametrize(("activation", "is_closed"), [("Relu", True), ("Sigmoid", False)])
def test_a_region_spans_residuals_and_pools_but_no_curved_function(rng, activation, is_closed):
    model = prepared(
        f"""g(float[1,3,8,8] x) => (float[1,2] y) {{
            a = Conv(x, w1) r = {activation}(a) b = Conv(r, w2) s = Add(b, r)
            p = GlobalAveragePool(s) f = Flatten(p) y = Gemm(f, w3) }}""",
        w1=kernel(rng, 4, 3, 1, 1),
        w2=kernel(rng, 4, 4, 1, 1),
        w3=weight(rng, 4, 2),
    )
    region = find_region(find_layers(model)["b"].data, 4, 2)
    assert region.is_closed == is_closed
    assert {layer.name for layer in region.readers} == {"b", "y"}


_DENSE_STEPS = [
    "{out} = MatMul({last}, {w})",
    "{out}m = MatMul({last}, {w}) {out} = Add({v}, {out}m)",
    "{out} = Gemm<transB=1>({last}, {w}, {v})",
    "{out} = Relu({last})",
    "{out} = Tanh({last})",
    "{out} = LayerNormalization({last}, {v}, {v})",
    "{out} = Mul({last}, {v})",
    "{out} = Add({last}, {v})",
    "{out} = Add({last}, {earlier})",
]
_CONV_STEPS = [
    "{out} = Conv<pads=[1,1,1,1]>({last}, {k}, {v})",
    "{out} = Conv({last}, {point})",
    "{out} = Conv<group=16, pads=[1,1,1,1]>({last}, {depthwise})",
    "{out} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({last})",
    "{out} = Mul({last}, {column})",
    "{out} = Add({last}, {column})",
    *_DENSE_STEPS[3:5],
    _DENSE_STEPS[-1],
]


@given(
    st.booleans(),
    st.lists(st.integers(0, 8), min_size=2, max_size=8),
    st.integers(0, 99),
    st.sampled_from(["cpu", "tensorrt"]),
)
def test_smoothing_is_exact_and_any_levels_lower_to_a_valid_model(is_conv, steps, seed, target):
    rng, lines, weights, names = np.random.default_rng(seed), [], {}, ["x"]
    shapes = {"w": (16, 16), "v": (16,), "k": (16, 16, 3, 3), "point": (16, 16, 1, 1)}
    shapes |= {"depthwise": (16, 1, 3, 3), "column": (16, 1, 1)}
    for index, step in enumerate([*steps, 0]):
        own = {name: f"{name}{index}" for name in shapes}
        weights |= {own[name]: kernel(rng, *shape) for name, shape in shapes.items()}
        text = (_CONV_STEPS if is_conv else _DENSE_STEPS)[step]
        lines.append(text.format(out=f"t{index}", last=names[-1], earlier=rng.choice(names), **own))
        names.append(f"t{index}")
    shape = [2, 16, 5, 5] if is_conv else [12, 16]
    model = prepared(
        f"g(float{shape} x) => (float{shape} y) {{ {' '.join(lines)} y = Identity({names[-1]}) }}",
        **weights,
    )
    per_channel = rng.lognormal(0, 1.5, (2, 16, 1, 1) if is_conv else (2, 16))
    feeds = [
        {"x": np.float32(x["x"] * per_channel[0] + 3 * per_channel[1])}
        for x in normal_feeds(rng, 6, x=shape)
    ]
    policy, samples = (
        resolve_config("quantize", {}).policy,
        open_samples(feeds, model, SampleOptions()),
    )
    context = Context(policy, load_target(target), Runtime(), SerialExecutor(), samples)
    recipe = int8_recipe(model, context, QuantizationOptions(ignore_speed=True))
    recipe = getattr(recipe, "quantized", recipe)  # without the fp16 remainder
    expected = run(model, **feeds[0])["y"]
    assert sqnr_db(expected, run(recipe.model, **feeds[0])["y"]) > 80
    levels = [
        fallback_group.levels[rng.integers(len(fallback_group.levels))]
        for fallback_group in recipe.fallback_groups()
    ]
    lowered = recipe.lower(
        recipe.replan({name: x for level in levels for name, x in level.decisions.items()})
    )
    check_valid(lowered)
    assert (
        sqnr_db(expected, Runtime().open(lowered, optimise=target == "cpu").run(feeds[0])["y"]) > 15
    )
