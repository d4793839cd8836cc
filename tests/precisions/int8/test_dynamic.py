"""`--dynamic`: activation scales found at run time, with samples and without."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lpconvert
from lpconvert.errors import ConfigError
from lpconvert.precisions.int8 import prepare
from tests import decoders, judge
from tests.helpers import parse, sqnr_db
from tests.precisions.int8.support import kernel, normal_feeds, quantize, save, weight
from tests.precisions.int8.test_exported import LAYERS, against_training, trained

WIDTH = 320
FORMS = [{}, {"runtime_ops": False}, {"target": "generic"}]


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    monkeypatch.setattr("lpconvert.commands.convert.add_speed", lambda *_: None)


def dynamic(folder, proto, feeds=None, **options):
    return quantize(folder, proto, feeds, dynamic=True, **options)


def network(rng, rows="n"):
    """Two wide layers that share an input, and a tiny one."""
    return parse(
        f"""g(float[{rows},{WIDTH}] x) => (float[{rows},4] y) {{
            a = MatMul(x, u) biased = Add(a, c) b = Gemm<transB=1>(x, v, c) both = Add(biased, b)
            y = MatMul(both, w) }}""",
        u=weight(rng, WIDTH, WIDTH),
        v=weight(rng, WIDTH, WIDTH),
        w=weight(rng, WIDTH, 4),
        c=rng.normal(size=WIDTH) / 10,
    )


def largest_pair(matrix):
    return np.abs(np.int16(matrix[:-1:2]) + matrix[1::2]).max()


def warned(result, text):
    return any(text in warning for warning in result.report.warnings)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_wide_layers_serve_any_range_without_samples(tmp_path, rng, form, verify):
    result = dynamic(tmp_path, network(rng), verify=verify, **form)
    assert result.report.passed is None and result.report.written
    assert [result.node(x).reason for x in "aby"] == ["dynamic", "dynamic", "slower"]
    assert (result.node("y").precision, result.node("y").storage) == ("fp32", "int8")
    assert result.node("a").scales["weight_channels"] == WIDTH
    assert result.ops["DynamicQuantizeLinear"] == 1
    assert any(node.domain for node in result.proto.graph.node) == (not form)
    assert result.kernels()["MatMulIntegerToFloat"] == 2
    for size in (1e-2, 1, 1e4):
        assert result.sqnr_db([{"x": np.float32(rng.normal(0, size, (8, WIDTH)))}]) > 30
    session = judge.session(str(result.path), optimise=True)
    assert np.isfinite(session.run(None, {"x": np.zeros((1, WIDTH), np.float32)})[0]).all()
    assert session.run(None, {"x": np.zeros((0, WIDTH), np.float32)})[0].shape == (0, 4)


@settings(max_examples=6)
@given(
    st.sampled_from(["MatMul(x, w)", "Gemm(x, w, b)", "Gemm<transB=1>(x, t)"]),
    st.integers(5, 70),
    st.sampled_from(FORMS),
    st.integers(0, 99),
)
def test_no_pair_of_weights_can_saturate(tmp_path_factory, layer, k, form, seed):
    rng = np.random.default_rng(seed)
    w = rng.uniform(0.8, 1, (k, 3)) * [1, -1, 0.01]
    text = f"g(float[n,{k}] x) => (float[n,3] y) {{ y = {layer} }}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prepare, "int8_products_saturate", lambda: False)
        proto, folder = parse(text, w=w, t=w.T, b=np.ones(3)), tmp_path_factory.mktemp("pairs")
        result = dynamic(folder, proto, ignore_speed=True, **form)
    (codes,) = result.tensors(np.int8)
    assert largest_pair(codes.T if "transB" in layer else codes) == 128
    assert result.sqnr_db([{"x": np.ones((2, k), np.float32)}]) > 40


@pytest.mark.parametrize(
    ("rows", "verify", "reason"),
    [
        (1, True, "slower"),
        (64, False, "dynamic"),
        ("seq", True, "dynamic"),
        ("seq", False, "slower"),
    ],
)
def test_a_small_layer_pays_only_on_many_rows(tmp_path, rng, rows, verify, reason):
    text = f"g(float[1,{rows},160] x) => (float[1,{rows},160] y) {{ y = MatMul(x, w) }}"
    result = dynamic(tmp_path, parse(text, w=weight(rng, 160, 160)), verify=verify)
    assert result.node("y").reason == reason
    assert result.sqnr_db(normal_feeds(rng, 1, x=(1, 1 if rows == 1 else 64, 160))) > 33


@pytest.mark.parametrize("form", FORMS[:2], ids=str)
@pytest.mark.parametrize(
    ("layer", "x", "w", "reason", "if_asked"),
    [
        ("Conv<pads=[1,1,1,1]>(x, w)", [1, 32, 16, 16], (32, 32, 3, 3), "slower", "dynamic"),
        ("Conv<pads=[1,1]>(x, w)", [1, 256, 64], (256, 256, 3), "dynamic", "dynamic"),
        ("Conv<group=32>(x, w)", [1, 32, 16, 16], (32, 1, 3, 3), "slower", "no_integer_form"),
        ("MatMul(x, w)", [2, 4, 16], (2, 16, 16), "slower", "dynamic"),
        ("MatMul(x, w)", [16], (16, 16), "slower", "dynamic"),
        ("MatMul(w, x)", [16, 16], (16, 16), "no_integer_form", "no_integer_form"),
    ],
)
def test_other_layers_keep_float_unless_it_pays(tmp_path, rng, layer, x, w, reason, if_asked, form):
    text = f"g(float{x} x) => (float[{','.join('?' * len(x))}] y) {{ y = {layer} }}"
    proto, feeds = parse(text, w=kernel(rng, *w)), normal_feeds(rng, 1, x=x)
    for options, wanted in ({}, reason), ({"include_nodes": ["y"]}, if_asked):
        result = dynamic(tmp_path, proto, **form, **options)
        assert result.node("y").reason == wanted
        assert bool(result.ops["DynamicQuantizeLinear"]) == (wanted == "dynamic")
        assert warned(result, "give --calib without") == ("Conv" in layer and wanted == "slower")
        assert result.sqnr_db(feeds) > 33


@pytest.mark.parametrize(
    ("steps", "form", "reason"),
    [(1, {}, "slower"), (16, {}, "dynamic"), (16, {"target": "generic"}, "no_integer_form")],
)
def test_an_lstm_needs_its_kernel_and_enough_work(tmp_path, rng, steps, form, reason):
    proto = parse(
        f"""g(float[{steps},1,128] x) => (float[{steps},1,1,128] y) {{
            y = LSTM<hidden_size=128>(x, w, r) }}""",
        **{name: weight(rng, 1, 512, 128, fan_in=128) for name in "wr"},
    )
    result = dynamic(tmp_path, proto, **form)
    assert result.node("y").reason == reason
    assert result.ops["DynamicQuantizeLSTM"] == (reason == "dynamic")
    assert result.sqnr_db(normal_feeds(rng, 1, x=(steps, 1, 128))) > 30


def test_a_table_that_is_also_the_last_layer_is_stored_once(tmp_path, rng):
    proto = parse(
        """g(int64[1,n] ids) => (float[1,n,600] y) {
            rows = Gather(table, ids) tied = Transpose(table) t = Neg(rows)
            y = MatMul(t, tied) }""",
        table=weight(rng, 600, 128),
    )
    result = dynamic(tmp_path, proto, verify=False)
    (codes,) = result.tensors(np.int8)
    assert result.node("y").reason == "dynamic" and largest_pair(codes.T) <= 128
    assert result.sqnr_db([{"ids": rng.integers(600, size=(1, 9))}]) > 33


def branching(rng):
    row = f"float[n,{WIDTH}]"
    return parse(
        f"""g({row} x, int64 mode) => ({row} y) {{
            size = Size(x) is_long = Greater(size, mode)
            y = If(is_long) <then_branch = t() => ({row} often) {{ often = MatMul(x, u) }},
                             else_branch = e() => ({row} seldom) {{ seldom = MatMul(x, v) }}> }}""",
        u=weight(rng, WIDTH, WIDTH),
        v=weight(rng, WIDTH, WIDTH),
    )


def test_a_branch_that_no_sample_takes_is_named(tmp_path, rng):
    rows = normal_feeds(rng, 4, x=(4, WIDTH))
    usual, rare = ([x | {"mode": np.array(mode)} for x in rows] for mode in (0, 10**6))
    blind = dynamic(tmp_path, branching(rng), eval=usual)
    assert [blind.node(x).reason for x in ("often", "seldom")] == ["dynamic", "dynamic"]
    assert blind.sqnr_db(usual) > 33 and blind.sqnr_db(rare) > 33
    assert warned(blind, "the verdict does not cover them: seldom.")
    fitted = dynamic(tmp_path, branching(rng), usual)
    assert [fitted.node(x).reason for x in ("often", "seldom")] == ["dynamic", "not_measured"]


def test_a_loop_finds_a_new_scale_at_each_turn(tmp_path, rng):
    row = f"float[2,{WIDTH}]"
    proto = parse(
        f"""g({row} x) => ({row} y) {{ y = Loop(turns, on, x) <body =
            b(int64 i, bool go, {row} s) => (bool again, {row} next) {{
                again = Identity(go) next = MatMul(s, w) }}> }}""",
        w=weight(rng, WIDTH, WIDTH) * 30,
        turns=np.int64(3),
        on=True,
    )
    result = dynamic(tmp_path, proto)
    assert result.node("next").reason == "dynamic"
    assert result.sqnr_db(normal_feeds(rng, 1, x=(2, WIDTH))) > 30


@pytest.mark.parametrize(("rows", "by_row"), [(128, True), (16, False)])
def test_after_a_gelu_each_row_of_a_long_sequence_has_its_own_scale(tmp_path, rng, rows, by_row):
    shape = f"float[{rows},{WIDTH}]"
    text = f"g({shape} x) => ({shape} y) {{ h = Gelu(x) y = MatMul(h, w) }}"
    result = dynamic(tmp_path, parse(text, 20, w=weight(rng, WIDTH, WIDTH)))
    x = np.float32(rng.normal(size=(rows, WIDTH)))
    x[0] *= 300
    exact, got = (
        judge.session(str(path), optimise=True).run(None, {"x": x})[0]
        for path in (result.original, result.path)
    )
    assert result.node("y").precision == "int8" and not result.kernels()["MatMul"]
    assert (sqnr_db(exact[1:], got[1:]) > 33) == by_row
    assert warned(result, "depends on the rows beside it") != by_row


def test_a_single_row_has_no_neighbours_to_warn_of(tmp_path, rng):
    assert not warned(dynamic(tmp_path, network(rng, rows=1)), "rows beside it")


def unlike_channels(rng):
    """One channel is loud and has weights to match, which only smoothing evens out."""
    loudness = np.r_[300, np.ones(WIDTH - 1)]
    text = f"g(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{ y = MatMul(x, w) }}"
    feeds = [{"x": np.float32(rng.normal(size=(16, WIDTH)) * loudness)} for _ in range(12)]
    return parse(text, w=weight(rng, WIDTH, WIDTH) / loudness[:, None]), feeds


def test_real_samples_fail_what_probes_cannot_see_and_smoothing_repairs_it(tmp_path, rng):
    proto, feeds = unlike_channels(rng)
    assert dynamic(tmp_path, proto, eval=feeds[8:]).report.passed is False
    result = dynamic(tmp_path, proto, feeds[:8], eval=feeds[8:])
    assert result.report.passed and result.node("y").reason == "dynamic"
    assert "input_scale" not in result.node("y").scales
    assert result.sqnr_db([{"x": feed["x"] * 100} for feed in feeds[8:]]) > 30


def test_the_search_raises_a_layer_and_its_plan_replays(tmp_path, rng):
    proto = parse(
        f"""g(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{
            a = MatMul(x, u) t = Tanh(x) b = MatMul(t, v) y = Add(a, b) }}""",
        u=weight(rng, WIDTH, WIDTH),
        v=weight(rng, WIDTH, WIDTH) / 100,
    )
    feeds, plan = normal_feeds(rng, 8, x=(16, WIDTH)), tmp_path / "plan.json"
    searched = dynamic(tmp_path, proto, feeds, min_sqnr=55, save_plan=plan)
    assert [searched.node(x).reason for x in "ab"] == ["budget", "dynamic"]
    assert searched.report.passed and searched.sqnr_db(feeds) > 55
    written = searched.path.read_bytes()
    assert dynamic(tmp_path, proto, feeds, plan=plan).path.read_bytes() == written
    assert dynamic(tmp_path, proto, plan=plan).sqnr_db(feeds) > 55
    with pytest.raises(ConfigError, match="made with --dynamic"):
        quantize(tmp_path, proto, feeds, plan=plan)
    quantize(tmp_path, proto, weights_only=True, save_plan=plan)
    with pytest.raises(ConfigError, match="made without --dynamic"):
        dynamic(tmp_path, proto, plan=plan)


def test_a_release_without_it_refuses_its_plans_and_no_others(tmp_path, rng, monkeypatch):
    proto, plan = network(rng), tmp_path / "plan.json"
    quantize(tmp_path, proto, weights_only=True, save_plan=plan)
    assert json.loads(plan.read_text())["version"] == 2
    dynamic(tmp_path, proto, save_plan=plan)
    monkeypatch.setattr("lpconvert.precisions.plan_file.PLAN_VERSION", 2)
    with pytest.raises(ConfigError, match="reads up to 2"):
        dynamic(tmp_path, proto, plan=plan)


def test_a_layer_that_a_plan_lowers_cannot_saturate_either(tmp_path, rng):
    proto, plan = network(rng), tmp_path / "plan.json"
    dynamic(tmp_path, proto, save_plan=plan)
    content = json.loads(plan.read_text())
    content["nodes"]["y"] = {"precision": "int8"}
    plan.write_text(json.dumps(content))
    result = dynamic(tmp_path, proto, plan=plan)
    (codes,) = [x for x in result.tensors(np.int8) if x.shape == (WIDTH, 4)]
    assert result.node("y").reason == "dynamic" and largest_pair(codes) <= 128
    assert result.sqnr_db(normal_feeds(rng, 1, x=(8, WIDTH))) > 30


def test_a_layer_that_reads_a_mask_keeps_float_arithmetic(tmp_path, rng):
    feeds = normal_feeds(rng, 4, x=(8, WIDTH))
    for feed in feeds:
        feed["x"][-1] = -1e9
    result = dynamic(tmp_path, network(rng), feeds, search=False)
    assert result.node("a").reason == "mask" and not result.ops["DynamicQuantizeLinear"]


def test_an_excluded_bias_stays_a_node(tmp_path, rng):
    result = dynamic(tmp_path, network(rng), exclude_nodes=["biased", "b"])
    assert [result.node(x).reason for x in ("a", "biased", "b")] == ["dynamic", *["excluded"] * 2]
    assert result.sqnr_db(normal_feeds(rng, 1, x=(8, WIDTH))) > 30


@pytest.mark.parametrize("form", [LAYERS[0], LAYERS[3]], ids=lambda x: x[0])
def test_trained_scales_are_kept(tmp_path, rng, form):
    result = dynamic(tmp_path, trained(rng, *form))
    assert result.node("layer").reason == "prequantized"
    assert not result.ops["DynamicQuantizeLinear"] and not result.tensors(np.int8)
    assert against_training(result, normal_feeds(rng, 2, x=form[1])) > 45


@pytest.mark.parametrize("verify", [True, False])
def test_a_decoder_without_samples_gets_blocks(tmp_path, verify):
    model = decoders.write_decoder(tmp_path, passages=2, layers=1)
    report = lpconvert.to_int8(model, dynamic=True, verify=verify)
    assert report.passed is None and report.ops["MatMulNBits"]["int8"] == 7
    assert any("8-bit blocks" in warning for warning in report.warnings)
    text = tmp_path / "calib.txt"
    assert lpconvert.compare_models(model, report.model.path, eval=text, max_kl=0.01).passed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tensorrt"}, "tensorrt has no .* needs --target cpu or generic"),
        ({"target": "cuda"}, "cuda has no .* needs --target cpu or generic"),
        ({"format": "fp8"}, "cannot go with --format fp8"),
        ({"format": "int4"}, "cannot go with --format int4"),
        ({"weights_only": True}, "either --dynamic or --weights-only"),
        ({"scales": "model.onnx"}, "either --dynamic or --scales"),
        ({"block_size": 32}, "either --dynamic or --block-size"),
        ({"min_sqnr": 30}, "needs samples to be measured on"),
        ({"calib": [{}], "verify": False}, "Leave out the samples or --no-verify"),
        ({"dynamic": False}, "needs samples: add --calib DATA.* Without any, --dynamic"),
        ({"dynamic": False, "target": "tensorrt"}, r"needs samples.*--weights-only\.$"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, rng, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        lpconvert.to_int8(save(tmp_path, network(rng)), **{"dynamic": True} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_job_file_takes_it_and_idle_options_draw_a_warning(tmp_path, rng):
    save(tmp_path, network(rng))
    job = "models: [{path: model.onnx, precisions: [fp16, int8], dynamic: true, method: mse}]"
    (tmp_path / "jobs.yaml").write_text(job)
    assert lpconvert.run_jobs(tmp_path / "jobs.yaml").exit_code == 0
    (written,) = tmp_path.rglob("*int8*.report.json")
    report = json.loads(written.read_text())
    assert report["ops"]["MatMulIntegerToFloat"]["int8"] == 2
    assert "--method has no effect with --dynamic." in report["warnings"]
