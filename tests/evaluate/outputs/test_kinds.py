"""Masks, labels, audio, and the choice of the outputs that are gated."""

import numpy as np
import pytest

import lpconvert
from lpconvert.errors import ConfigError
from lpconvert.evaluate.metrics import ErrorAccumulator
from tests.evaluate.outputs.support import (
    WIDTH,
    changed,
    compare,
    convert,
    failed,
    feeds,
    jitter,
    model,
    normal,
    weight,
)
from tests.helpers import sqnr_db

SAMPLES = feeds(16)
FILLS = [-1e3, -1e4, -65504.0, -1e6, -1e9, float(np.finfo(np.float32).min), -np.inf, 1e4, np.inf]


def layer(outputs, tail, **constants):
    body = f"logits = MatMul(x, w) {tail}"
    return model(f"float[n, {WIDTH}] x", outputs, body, **{"w": weight(0, 10)} | constants)


def masked(fill, how):
    if how == "added":
        return layer("float[n, 10] y", "y = Add(logits, fill)", fill=[0.0] * 9 + [fill])
    allowed = np.arange(10) < 9
    return layer("float[n, 10] y", "y = Where(allowed, logits, fill)", allowed=allowed, fill=fill)


@pytest.mark.parametrize("how", ["added", "selected"])
@pytest.mark.parametrize("fill", FILLS)
def test_a_fill_is_no_signal_and_must_stay(fill, how):
    original = masked(fill, how)
    report = compare(original, changed(original, w=jitter(0.01)), SAMPLES)
    assert report.passed and report.outputs[0].sqnr_db == pytest.approx(40, abs=2)
    assert failed(compare(original, changed(original, w=np.negative), SAMPLES)) == ["min_sqnr"]
    for lost in (0, -fill):
        other = changed(original, fill=lambda x, lost=lost: np.where(x == 0, 0, lost))
        assert {"mask", "finite"} & set(failed(compare(original, other, SAMPLES)))


def test_a_huge_fill_may_saturate_but_an_infinity_may_not():
    for fill, passes in ((-1e9, True), (-np.inf, False)):
        original = masked(fill, "selected")
        assert compare(original, changed(original, fill=lambda _: -65504), SAMPLES).passed is passes


def test_a_sample_that_is_all_fill_adds_no_signal():
    errors, real = ErrorAccumulator("y"), normal(0, 8)
    errors.add(np.full(8, -1e4), np.full(8, -1e4), None, 0)
    errors.add(real, 1.1 * real, None, 0)
    assert errors.result().sqnr_db == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_large_predictions_are_signal(seed):
    errors, want = ErrorAccumulator("y"), normal(seed, 32) * 10.0 ** (3 + seed % 4)
    got = want + 0.01 * want.std() * normal(99, 32)
    for pair in zip(want, got, strict=True):
        errors.add(*pair, None, 0)
    assert errors.result().sqnr_db == pytest.approx(sqnr_db(want, got))


def test_an_output_with_nothing_finite_is_not_measured():
    tail = "low = Sub(logits, far) y = Log(low)"
    for outputs in ("float[n, 10] y", "float[n, 10] y, float[n, 10] logits"):
        original = layer(outputs, tail, far=1000.0)
        report = compare(original, original, SAMPLES, min_sqnr=None)
        assert report.passed is None and report.outputs[0].sqnr_db is None
    assert compare(original, original, SAMPLES, gate_outputs="logits").passed
    with pytest.raises(ConfigError, match="no finite value"):
        compare(original, original, SAMPLES, gate_outputs="y")


@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        ("int64", "y = Identity(best)"),
        ("uint8", "y = Cast<to = 2>(best)"),
        ("float", "y = Cast<to = 1>(best)"),
        ("string", "y = Gather(words, best)"),
        ("bool", "y = Equal(best, first)"),
    ],
)
def test_labels_are_gated_by_default(kind, tail):
    w = weight(0, 1) + 1e-4 * weight(1, 10)
    original = layer(
        f"{kind}[n] y, float[n, 10] logits",
        f"best = ArgMax<axis = 1, keepdims = 0>(logits) {tail}",
        w=w,
        words=np.array(list("abcdefghij"), object),
        first=0,
    )
    other = changed(original, w=jitter(1e-3))
    assert failed(compare(original, other, SAMPLES)) == ["min_equal"]
    assert compare(original, other, SAMPLES, min_top1=0.01).passed


def test_pixels_may_be_near_instead_of_equal():
    tail = "bright = Mul(logits, gain) lit = Add(bright, grey) y = Cast<to = 2>(lit)"
    original = layer("uint8[n, 10] y", tail, gain=25.0, grey=128.0)
    report = compare(original, changed(original, w=jitter(0.01)), SAMPLES)
    assert report.passed and report.outputs[0].equal_share < 0.9
    assert failed(compare(original, changed(original, w=np.negative), SAMPLES)) == ["min_sqnr"]


def test_only_the_chosen_outputs_are_gated_and_all_are_reported():
    original = layer("float[n, 10] logits, float[n, 4] aux", "aux = MatMul(x, v)", v=weight(1, 4))
    other = changed(original, v=np.negative)
    assert failed(compare(original, other, SAMPLES, gate_outputs="a*")) == ["min_sqnr"]
    report = compare(original, other, SAMPLES, gate_outputs="log*")
    assert report.passed and [(x.name, x.gated) for x in report.outputs] == [
        ("logits", True),
        ("aux", False),
    ]
    for option in ("gate_outputs", "audio_output"):
        with pytest.raises(ConfigError, match="'logits'"):
            compare(original, other, SAMPLES, **{option: "logit"})


def test_the_search_spends_nothing_on_an_output_that_is_not_gated(tmp_path):
    tail = "a = MatMul(x, v) b = MatMul(x, nearly_v) aux = Sub(a, b)"
    weights = {"v": weight(1, 4), "nearly_v": jitter(1e-4)(weight(1, 4))}
    original = layer("float[n, 10] logits, float[n, 4] aux", tail, **weights)
    options = {"calib": SAMPLES, "gate_outputs": "logits", "fuse": False}
    report = convert(lpconvert.to_fp16, original, tmp_path, **options)
    assert report.passed and report.ops["MatMul"]["fp16"] == 3 and report.outputs[1].sqnr_db < 20


def test_a_poor_figure_on_probes_gates_nothing_but_draws_a_warning(tmp_path):
    tail = "a = MatMul(x, v) b = MatMul(x, nearly_v) aux = Sub(a, b)"
    weights = {"v": weight(1, 4), "nearly_v": jitter(1e-4)(weight(1, 4))}
    original = layer("float[n, 10] logits, float[n, 4] aux", tail, **weights)
    report = convert(lpconvert.to_fp16, original, tmp_path)
    [warning] = [x for x in report.warnings if "synthetic" in x]
    assert report.passed is None and warning.startswith("aux has only")


def test_any_miss_of_a_coarse_budget_on_probes_draws_a_warning(tmp_path):
    tail = "a = MatMul(x, v) b = MatMul(x, nearly_v) aux = Sub(a, b)"
    weights = {"v": weight(1, 4), "nearly_v": jitter(0.04)(weight(1, 4))}
    original = layer("float[n, 10] logits, float[n, 4] aux", tail, **weights)
    report = convert(lpconvert.to_bf16, original, tmp_path)
    assert 15 < report.outputs[1].sqnr_db < 25
    assert any(x.startswith("aux has only") for x in report.warnings)


def test_audio_may_shift_its_phase_but_not_its_pitch_or_length():
    body = "angle = Mul(time, pitch) turned = Add(angle, phase) tone = Sin(turned) y = Mul(tone, x)"
    constants = {"time": np.arange(16000.0)[None], "pitch": 0.2, "phase": 0.0}
    original, samples = model("float[1] x", "float[1, ?] y", body, **constants), [{"x": [1.0]}]
    shifted = changed(original, phase=lambda _: 0.3)
    as_numbers = compare(original, shifted, samples)
    assert as_numbers.passed is False and "--audio-output y" in " ".join(as_numbers.warnings)
    report = compare(original, shifted, samples, audio_output="y")
    assert report.passed and report.outputs[0].is_spectrogram
    for damage in ({"pitch": lambda x: x * 1.02}, {"phase": lambda _: np.nan}):
        assert (
            compare(original, changed(original, **damage), samples, audio_output="y").passed
            is False
        )
    shorter = model(
        "float[1] x", "float[1, ?] y", body, **constants | {"time": np.ones((1, 15999))}
    )
    assert failed(compare(original, shorter, samples, audio_output="y")) == ["shape"]


def test_the_worst_sample_is_reported_beside_the_pooled_figure():
    original = layer("float[n, 10] y", "y = Add(logits, bias)", bias=0.0)
    samples = [*SAMPLES[:3], {"x": SAMPLES[3]["x"] / 10}, *SAMPLES[4:]]
    [output] = compare(original, changed(original, bias=lambda _: 0.01), samples).outputs
    assert output.sqnr_db == pytest.approx(40, abs=1.5)
    assert output.worst_sample_sqnr_db == pytest.approx(20, abs=1.5) and "3" in output.worst_sample


def test_fills_need_not_be_equal():
    fills = [0.0] * 7 + [-1e4, -1.5e4, -3e4]
    original = layer("float[n, 10] y", "y = Add(logits, fill)", fill=fills)
    assert compare(original, changed(original, w=jitter(0.001)), SAMPLES).passed
    assert "min_sqnr" in failed(compare(original, changed(original, w=np.negative), SAMPLES))


def test_a_rare_label_may_not_vanish():
    original = layer("bool[n, 10] y", "y = Greater(logits, limit)", limit=2.7)
    report = compare(original, changed(original, limit=lambda _: 99), feeds(200))
    assert report.outputs[0].equal_share > 0.99 and failed(report) == ["class"]


def test_each_listed_item_of_a_sequence_holds_the_budget():
    tail = "boxes = Mul(logits, pixels) scores = MatMul(x, v) y = SequenceConstruct(boxes, scores)"
    original = layer("seq(float[n, ?]) y", tail, pixels=640.0, v=weight(1, 3))
    assert compare(original, changed(original, v=jitter(0.001)), SAMPLES).passed
    report = compare(original, changed(original, v=np.negative), SAMPLES)
    assert [check.part for check in report.checks if not check.passed] == ["y[1]"]


def test_a_map_keeps_its_keys():
    errors = ErrorAccumulator("y")
    errors.add([{"cat": 0.4, "dog": 0.6}], [{"cow": 0.4, "dog": 0.6}], None, 0.0)
    assert errors.is_broken


def test_numbers_may_not_become_text():
    original = layer("int64[n] y", "y = ArgMax<axis = 1, keepdims = 0>(logits)")
    other = layer("string[n] y", "at = ArgMax<axis = 1, keepdims = 0>(logits) y = Cast<to = 8>(at)")
    assert failed(compare(original, other, SAMPLES)) == ["valid"]


def test_an_unused_weight_does_not_make_a_model_invalid():
    original = layer("float[n, 10] y", "y = Identity(logits)", spare=weight(1, 64))
    assert compare(original, original, SAMPLES).passed
