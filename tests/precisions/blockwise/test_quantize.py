"""From a model and samples to block-wise weights, scored by ONNX Runtime alone."""

import json

import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert.errors import ConfigError
from tests import judge
from tests.decoders import WORDS, text_lines, write_decoder
from tests.helpers import parse, sqnr_db

TABLE, HEAD = "/embed_tokens/Gather", "/lm_head"


def written(folder, passages=12, **options):
    return write_decoder(folder, passages, layers=1, **options), folder / "calib.txt"


def precisions(report):
    return {x.name: x.precision for x in report.nodes if x.precision in ("int4", "int8")}


def kl_on_new_text(original, converted):
    ids = np.int64([[WORDS.index(x) for x in y.split()] for y in text_lines(16, 9, 24, 24)])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    feed["position_ids"] = np.tile(np.arange(24), (16, 1))
    feed |= {f"past_key_values.0.{x}": np.zeros((16, 4, 0, 16), "f") for x in ("key", "value")}
    logits = (judge.faithful(x).run(["logits"], feed)[0] for x in (original, converted))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in logits)
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def mlp(folder, rng, *, outlier=1.0, count=12):
    """Its first layer reads correlated rows, of which the first is `outlier` times larger."""
    weights = {"a": rng.standard_normal((96, 64)), "b": rng.standard_normal((48, 64))}
    text = """mlp (float[n, 96] x) => (float[n, 48] y) {
        first = MatMul(x, a)  squashed = Tanh(first)  y = Gemm<transB = 1>(squashed, b) }"""
    onnx.save(parse(text, **{x: y / 30 for x, y in weights.items()}), folder / "mlp.onnx")
    mixing = rng.standard_normal((96, 96)) / np.arange(1, 97)[:, None]
    rows = np.float32(rng.standard_normal((count + 1, 40, 96)) @ mixing)
    rows[:, 0] *= outlier
    return folder / "mlp.onnx", [{"x": x} for x in rows[1:]], {"x": rows[0]}


def score(model, report, feed):
    return sqnr_db(*(judge.faithful(x).run(None, feed)[0] for x in (model, report.model.path)))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_search_meets_a_kl_budget_on_new_text_too(tmp_path, target):
    model, text = written(tmp_path)
    report = lpconvert.to_int4(model, calib=text, max_kl=0.02, target=target)
    assert report.passed and report.model.path.endswith("model.int4.onnx")
    assert report.search.kl_before > 0.02 > report.search.kl_after
    assert set(precisions(report).values()) == {"int4", "int8"}
    assert precisions(report)[TABLE] == precisions(report)[HEAD]
    assert kl_on_new_text(model, report.model.path) < 0.025


def test_the_search_stays_within_the_size_or_says_so(tmp_path):
    model, text = written(tmp_path)
    first = lpconvert.to_int4(model, calib=text, max_kl=1e-6, search=False, dry_run=True)
    size = first.size_ratio + 0.02
    report = lpconvert.to_int4(model, calib=text, max_kl=1e-3, max_size=size)
    assert report.passed is False and not report.written and report.size_ratio <= size
    assert any("within --max-size" in x.detail for x in report.checks)
    kl = 0.9 * first.outputs[0].kl
    report = lpconvert.to_int4(model, calib=text, max_kl=kl, max_size=size)
    assert report.passed and first.size_ratio < report.size_ratio <= size


def test_samples_that_may_not_be_run_are_refused(tmp_path):
    model, text = written(tmp_path)
    with pytest.raises(ConfigError, match="--no-verify forbids"):
        lpconvert.to_int4(model, calib=text, verify=False)


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"block_size": 32}])
def test_a_scale_that_padding_would_share_draws_a_warning(tmp_path, options):
    model, text = written(tmp_path)
    report = lpconvert.to_int8(model, calib=text, **options)
    assert any("No sample holds padding" in x for x in report.warnings) == (not options)


def test_a_tied_table_is_stored_once(tmp_path):
    report = lpconvert.to_int4(written(tmp_path)[0])
    sizes = [np.prod(x.dims) for x in onnx.load(report.model.path).graph.initializer]
    assert sizes.count(len(WORDS) * 64 // 2) == 1 and max(sizes) <= len(WORDS) * 64 // 2
    assert report.passed is None and any("without samples" in x for x in report.warnings)


@pytest.mark.parametrize("options", [{}, {"merged": True}, {"gemm": True}, {"builder": True}])
def test_plain_int8_for_a_decoder_is_block_wise(tmp_path, options):
    model, text = written(tmp_path, 4, **options)
    report = lpconvert.to_int8(model, calib=text)
    assert report.passed and report.outputs[0].kl < 0.005 and report.size_ratio < 0.45
    assert "GatherBlockQuantized" in judge.op_counts(onnx.load(report.model.path))


def test_a_method_for_ranges_asks_for_calibrated_int8(tmp_path):
    model, text = written(tmp_path, 4)
    report = lpconvert.to_int8(model, calib=text, method="minmax", search=False, keep_failed=True)
    assert "GatherBlockQuantized" not in judge.op_counts(onnx.load(report.model.path))


@pytest.mark.parametrize(("outlier", "with_outliers"), [(1, 0), (300, 1)])
def test_only_a_layer_with_outliers_gives_up_its_one_scale(tmp_path, outlier, with_outliers):
    model, text = written(tmp_path, 4)
    proto = onnx.load(model)
    for tensor in proto.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor).copy()
        if "up_proj.weight" in tensor.name:
            array[:, 0] *= outlier
        elif "down_proj.weight" in tensor.name:
            array[0] /= outlier
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    onnx.save(proto, model)
    report = lpconvert.to_int8(model, calib=text, search=False, max_kl=1)
    in_blocks = [x.name for x in report.nodes if "block_size" in (x.scales or {})]
    assert {TABLE, HEAD} <= set(in_blocks)
    assert ["down_proj" in x for x in in_blocks if "proj" in x] == [True] * with_outliers


def test_a_block_size_puts_every_layer_of_any_model_in_blocks(tmp_path, rng):
    model, calib, feed = mlp(tmp_path, rng, outlier=300)
    report = lpconvert.to_int8(model, calib=calib, block_size=32)
    assert judge.op_counts(onnx.load(report.model.path))["MatMulNBits"] == 2
    assert report.passed and score(model, report, feed) > 30


def test_gptq_gains_on_new_data_and_runs_only_where_samples_are_held_out(tmp_path, rng):
    model, calib, feed = mlp(tmp_path, rng)
    few = lpconvert.to_int4(model, calib=calib[:2], search=False)
    unfitted = score(model, few, feed)
    assert few.outputs[0].sqnr_db == pytest.approx(unfitted, abs=1.5)
    assert any("four samples" in x for x in few.warnings)
    many = lpconvert.to_int4(model, calib=calib, search=False)
    assert many.measured.data == "held-out" and score(model, many, feed) > unfitted + 3


def test_passes_over_the_samples_give_the_same_file_as_one(tmp_path, monkeypatch):
    model, text = written(tmp_path, 4)
    options = {"calib": text, "search": False, "dry_run": True}
    at_once = lpconvert.to_int4(model, **options)
    monkeypatch.setattr("lpconvert.precisions.blockwise.fit._LEAST_GRAM_BYTES", 0)
    assert lpconvert.to_int4(model, **options).model.hash == at_once.model.hash


def test_excluded_layers_stay_in_float(tmp_path, rng):
    model, calib, _ = mlp(tmp_path, rng, count=4)
    report = lpconvert.to_int4(model, calib=calib, exclude_nodes=["first"], method="minmax")
    assert precisions(report) == {"y": "int4"}
    assert "--method has no effect on weights in blocks." in report.warnings


def test_block_sizes_that_cannot_be_written_are_refused(tmp_path, rng):
    model, plan = mlp(tmp_path, rng)[0], tmp_path / "plan.json"
    with pytest.raises(ConfigError, match="--block-size is 32, and tensorrt takes 64, 128"):
        lpconvert.to_int4(model, target="tensorrt", block_size=32)
    lpconvert.to_int4(model, block_size=16, save_plan=plan)
    with pytest.raises(
        ConfigError, match="--block-size and the plan give the block sizes 16 and 32"
    ):
        lpconvert.to_int4(model, block_size=32, plan=plan)
    content = json.loads(plan.read_text())
    content["nodes"]["y"]["block_size"] = 64
    plan.write_text(json.dumps(content))
    with pytest.raises(ConfigError, match="the plan gives the block sizes 16 and 64"):
        lpconvert.to_int4(model, plan=plan)
