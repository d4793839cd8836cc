"""No key of a config, and no heavy layer, is passed over in silence."""

import numpy as np
import pytest

from lpconvert.errors import ConfigError
from tests.helpers import parse
from tests.precisions.int8.support import normal_feeds, quantize, weight


def run(folder, rng, middle, config="", held=(128, 128), **options):
    proto = parse(
        f"""g (float[32, 128] x) => (float[32, 128] y) {{
            a = MatMul(x, w)
            {middle}
            y = MatMul(middle, v)
        }}""",
        domains=["example"],
        w=weight(rng, 128, 128),
        v=weight(rng, 128, 128),
        u=weight(rng, *held, fan_in=128),
    )
    (folder / "config.yaml").write_text(config or "version: 1")
    feeds = None if options.get("weights_only") else normal_feeds(rng, x=(32, 128))
    return quantize(folder, proto, feeds, config=folder / "config.yaml", **options)


def warned(result, *words):
    return [x for x in result.report.warnings if all(word in x for word in words)]


@pytest.mark.parametrize(
    ("op", "config", "precision"),
    [
        ("Tanh", "", "fp16"),
        ("Tanh", "ops: {deny: [Tanh]}", "fp32"),
        ("Tanh", "extends: int8\nops: {deny: [Tanh]}", "fp32"),
        ("Tanh", "rest: deny\nops: {allow: [MatMul]}", "fp32"),
        ("Exp", "", "fp32"),
        ("Exp", "ops: {allow: [Exp]}", "fp16"),
        ("Exp", "include_ops: [Exp]", "fp16"),
    ],
)
def test_the_config_governs_the_fp16_remainder(tmp_path, rng, op, config, precision):
    result = run(tmp_path, rng, f"middle = {op}(a)", config, target="tensorrt", search=False)
    assert result.node("middle").precision == precision
    assert result.node("a").precision == result.node("y").precision == "int8"
    assert not warned(result, "left out")


def test_unlisted_ops_are_refused_or_named(tmp_path, rng):
    custom = "middle = example.Op(a)"
    with pytest.raises(ConfigError, match=r"example\.Op"):
        run(tmp_path, rng, custom, "unlisted: error", weights_only=True)
    assert warned(run(tmp_path, rng, custom, "unlisted: warn", weights_only=True), "example.Op")
    assert not warned(run(tmp_path, rng, custom, weights_only=True), "example.Op")


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ("ops: {allow: [Tanh]}", "Tanh"),
        ("include_nodes: [middle]", "Tanh"),
        ("skip_rules: [island]", "island"),
    ],
)
def test_a_key_that_int8_cannot_use_draws_a_warning(tmp_path, rng, config, word):
    result = run(tmp_path, rng, "middle = Tanh(a)", config, weights_only=True)
    assert warned(result, "no effect", word)


def test_index_arithmetic_can_be_skipped(tmp_path, rng):
    steps = "i = Cast<to=7>(a) middle = Cast<to=1>(i)"
    assert run(tmp_path, rng, steps, weights_only=True).node("a").reason == "index_arithmetic"
    result = run(tmp_path, rng, steps, "skip_rules: [index_arithmetic]", weights_only=True)
    assert result.node("a").reason == "weights_only"


def test_a_denied_op_keeps_its_weights_in_fp32(tmp_path, rng):
    steps = 'middle = Einsum<equation="ab,bc->ac">(a, u)'
    result = run(tmp_path, rng, steps, "ops: {deny: [Einsum]}", weights_only=True)
    assert result.ops["Einsum"] == 1 and not result.tensors(np.float16)
    assert not warned(result, "left out")


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(
    ("steps", "held", "cause"),
    [
        ('middle = Einsum<equation="ab,abc->ac">(a, u)', (32, 128, 128), "dense layer"),
        ("n = Tanh(u) middle = MatMul(a, n)", (128, 128), "computed"),
        ("n = Tanh(u) middle = Gemm(a, n)", (128, 128), "computed"),
    ],
)
def test_a_heavy_layer_that_is_left_out_is_named(tmp_path, rng, steps, held, cause, weights_only):
    options = {"held": held, "weights_only": weights_only}
    assert len(warned(run(tmp_path, rng, steps, **options), "left out", "middle", cause)) == 1
    assert not warned(run(tmp_path, rng, steps, exclude_nodes=["middle"], **options), "left out")


def test_an_unknown_op_with_a_large_weight_is_named(tmp_path, rng):
    result = run(tmp_path, rng, "middle = example.Op(a, u)", weights_only=True)
    assert warned(result, "left out", "middle (example.Op)", "33% of the weights")
