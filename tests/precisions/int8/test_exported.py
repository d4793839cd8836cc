"""What exporters write: weights under several names, and scales carried from training."""

import numpy as np
import pytest

import lpconvert
from lpconvert.precisions.int8 import prepare
from tests import judge
from tests.helpers import parse
from tests.precisions.int8.support import normal_feeds, quantize, weight

_MIDDLE = np.uint8(128)


def trained(rng, layer, shape, codes, axis, tail="y = Identity(z)", middle=_MIDDLE):
    """Its codes are at their limits and its inputs large, so that pairs of products saturate."""
    channels = codes[axis]
    return parse(
        f"""g(float{list(shape)} x) => (float{list(shape)} y) {{
            q = QuantizeLinear(x, step, middle) real = DequantizeLinear(q, step, middle)
            w = DequantizeLinear<axis={axis}>(codes, scales, zeros) layer = {layer}
            r = QuantizeLinear(layer, wide, middle) z = DequantizeLinear(r, wide, middle)
            {tail} }}""",
        codes=np.int8(rng.choice([-128, 127], codes)),
        b=rng.normal(size=channels),
        step=1 / 32,
        wide=1 / 16,
        middle=middle,
        scales=rng.uniform(0.001, 0.002, channels),
        zeros=np.zeros(channels, np.int8),
    )


def against_training(result, feeds):
    exact = judge.session(str(result.original), optimise=False)
    return judge.accuracy(exact, judge.session(str(result.path), optimise=True), feeds)["sqnr_db"]


LAYERS = [
    ("Gemm(real, w, b)", (4, 32), (32, 32), 1),
    ("Gemm<transB=1>(real, w)", (4, 32), (32, 32), 0),
    ("MatMul(real, w)", (2, 4, 32), (32, 32), 1),
    ("Conv<pads=[1,1,1,1]>(real, w, b)", (1, 8, 6, 6), (8, 8, 3, 3), 0),
    ("Conv(real, w, b)", (1, 32, 6, 6), (32, 32, 1, 1), 0),
]


@pytest.mark.parametrize("target", ["cpu", "generic"])
@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("form", LAYERS, ids=[x[0] for x in LAYERS])
def test_trained_codes_never_saturate(tmp_path, rng, monkeypatch, form, reduce_range, target):
    monkeypatch.setattr(prepare, "int8_products_saturate", lambda: not reduce_range)
    feeds = normal_feeds(rng, x=form[1])
    options = {"reduce_range": reduce_range, "target": target, "search": False}
    result = quantize(tmp_path, trained(rng, *form), feeds, **options)
    assert result.node("layer").reason == "prequantized"
    assert not {"Conv", "Gemm", "MatMul"} & set(result.kernels())
    (codes,) = [array for array in result.tensors(np.uint8) if array.ndim > 1]
    assert set(codes.flat) == {0, 255} and not result.tensors(np.int8)
    assert against_training(result, feeds) > 45


def test_a_trained_model_is_measured_against_what_training_computed(tmp_path, rng):
    feeds = normal_feeds(rng, x=(4, 32))
    result = quantize(tmp_path, trained(rng, *LAYERS[0]), eval=feeds, weights_only=True)
    assert against_training(result, feeds) > 100
    assert result.report.passed and result.report.outputs[0].sqnr_db > 100
    for other in (result.path, result.original):
        assert lpconvert.compare_models(result.original, other, eval=feeds).outputs[0].sqnr_db > 100


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_saturation_in_the_original_does_not_undo_folding(tmp_path, rng, target):
    tail = "c = Conv(z, k) y = Mul(c, step)"
    middle = np.int8(0) if target == "tensorrt" else _MIDDLE
    proto = trained(rng, *LAYERS[4], tail=tail, middle=middle)
    extra = parse("g() => (float k) { }", k=rng.normal(size=(32, 32, 1, 1)))
    proto.graph.initializer.extend(extra.graph.initializer)
    result = quantize(tmp_path, proto, normal_feeds(rng, x=LAYERS[4][1]), target=target)
    assert not [warning for warning in result.report.warnings if "undone" in warning]


def test_an_activation_between_trained_layers_has_no_kernel(tmp_path, rng):
    proto = trained(rng, *LAYERS[3], tail="y = Relu(z)")
    result = quantize(tmp_path, proto, normal_feeds(rng, x=LAYERS[3][1]))
    assert {x.name: x.kernel for x in result.report.nodes if x.kernel} == {"layer": "QLinearConv"}


@pytest.mark.parametrize("target", ["cpu", "generic", "tensorrt"])
def test_a_weight_with_several_names_is_stored_once(tmp_path, rng, target):
    proto = parse(
        """g(float[16,128] x) => (float[16,128] y) {
            w2 = Identity(w) w3 = Identity(w2)
            a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w2) d = Tanh(c) y = MatMul(d, w3) }""",
        w=weight(rng, 128, 128),
    )
    feeds = normal_feeds(rng, x=(16, 128))
    result = quantize(tmp_path, proto, feeds, target=target)
    assert [array.shape for array in result.tensors(np.int8) if array.ndim == 2] == [(128, 128)]
    assert result.report.outputs[0].sqnr_db > 28
