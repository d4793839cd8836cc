"""The parts of the benchmark that decide what its tables say."""

import importlib.util
import itertools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest

from lpconvert.samples.tokenizer import TextTokenizer
from tests import judge
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed

with mock.patch.dict(os.environ):  # the package sets variables for the processes that it starts
    from benchmarks import (
        corpus,
        engine,
        gpu,
        kernels,
        masks,
        next_token,
        process,
        synthetic_decoder,
        tables,
        tensorrt,
    )
    from benchmarks.results import Results

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
SCORED = {"cpu_s": 6.0, "sqnr_db": 31.2, "speedup": 2.5, "size_ratio": 0.25, "weights_8bit": 1.0}


def test_a_run_measures_only_what_is_missing_or_asked_for_again(tmp_path):
    for value, redo, expected in [(1, (), 1), (2, ["nncf"], 1), (3, ["lpconvert"], 3)]:
        results = Results(tmp_path, redo)
        results.ensure("minilm", "lpconvert", lambda value=value: {"value": value})
        assert results.get("minilm", "lpconvert")["value"] == expected


def test_redoing_lpconvert_covers_each_of_its_settings_and_no_peer(tmp_path):
    for value, redo in [(1, ()), (2, ["lpconvert", "ort"])]:
        results = Results(tmp_path, redo)
        for tool in ("lpconvert-int4", "ort-int4"):
            results.ensure("gpt2", tool, {"value": value}.copy)
    assert [results.get("gpt2", x)["value"] for x in ("lpconvert-int4", "ort-int4")] == [2, 1]


def test_a_peers_failure_is_a_cell_of_the_table(tmp_path):
    results = Results(tmp_path)
    stored = {
        "lpconvert": SCORED | {"outside": 0.25},
        "lpconvert-dynamic": SCORED | {"sqnr_db": 14.0, "speedup": 2.4, "outside": 0.3},
        "ort-dynamic": SCORED | {"sqnr_db": 150.0, "weights_8bit": 0.0},
        "ort-static": {"cpu_s": 1.0, "error": "exit 1: a | b"},
        "ort-every-op": SCORED | {"speedup": 1.5, "outside": 0.4},
        "nncf": {"cpu_s": 2.0, "invalid": "it does not load"},
    }
    for tool, result in stored.items():
        results.ensure("minilm", tool, result.copy)
    text = "\n".join(tables.int8(results))
    assert "| minilm | 25 dB | 31.2 dB at 2.50x, 0.25 | 14.0 dB at 2.40x, 0.25 |" in text
    assert "| unchanged | not run | failed |" in text
    assert "| failed | 31.2 dB at 1.50x, 0.25 | invalid |" in text
    assert "| minilm | 25% | 40% (ORT every op) |" in text
    assert "| minilm | 6.0 s | 6.0 s | 6.0 s | not run | failed | 6.0 s | 2.0 s | 3.00 |" in text


def test_a_peer_that_crashes_gives_its_message(tmp_path):
    result = process.peer("common_fp16", tmp_path / "absent.onnx", tmp_path / "out.onnx")
    assert result["error"].startswith("exit 1: FileNotFoundError")


@pytest.mark.parametrize(("steps", "text"), [([1, 1, 0, 1, 2, 2], "aab"), ([0, 0], ""), ([2], "b")])
def test_ctc_decoding_merges_repeats_but_not_across_a_blank(steps, text):
    assert corpus._decode(np.eye(3)[steps][:, None], ["", "a", "b"]) == text


@pytest.mark.parametrize(
    ("body", "is_emulated"),
    [
        ("wide = Cast<to=1>(w) y = Mul(x, wide)", False),
        ("narrow = Cast<to=10>(x) z = Mul(narrow, w) y = Cast<to=1>(z)", True),
    ],
)
def test_the_judge_emulates_16_bit_arithmetic_but_not_16_bit_storage(body, is_emulated):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        f"Scale(float[1] x) => (float[1] y) <float16[1] w = {{15360}}> {{ {body} }}"
    )
    assert judge.computes_in_16_bits(judge.with_types(model)) == is_emulated


def test_scoring_tells_a_sound_file_from_a_broken_one(tmp_path):
    labels = shutil.copytree(EXAMPLES / "digits", tmp_path / "digits") / "labels.json"
    texts = [str(digit) for digit in json.loads(labels.read_text())["eval"]]
    labels.write_text(json.dumps({"charset": list("0123456789"), "eval": texts}))
    digits = corpus.CorpusModel(tmp_path, "digits")
    scores = digits.score(digits.path, timed=False)
    assert (scores["sqnr_db"], scores["label_accuracy"]) == (150.0, 198 / 200)
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    assert "invalid" in digits.score(tmp_path / "broken.onnx", timed=False)


def test_float_nodes_leave_out_views_constants_and_shape_arithmetic():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        block (float[1, 2, 8] x) => (float[1, 2, 8] y) <float[1] w = {2.0}> {
            scale = Sqrt(w)
            attended = com.microsoft.MultiHeadAttention <num_heads = 1> (x, x, x)
            normed, , , sum = com.microsoft.SkipLayerNormalization(attended, x, w)
            scaled = Mul(sum, scale)
            shape = Shape(x)
            positive = Abs(shape)
            view = Reshape(scaled, positive)
            y = Softmax(view)
        }""")
    counts = kernels.count_nodes(judge.with_types(model))
    assert counts == {"float_nodes": 4, "attentions": 1, "softmaxes": 1}


def test_time_outside_integer_kernels_counts_each_node_once_and_no_branch_twice():
    spent = [("QGemm", 900), ("QGemm", 30), ("QuantizeLinear", 10), ("If", 40)]
    events = [{"name": f"{op}_kernel_time", "args": {"op_name": op}, "dur": t} for op, t in spent]
    assert kernels._share_outside([*events, {"name": "model_run", "dur": 999}]) == 0.25


def test_a_float_model_spends_all_its_time_outside_integer_kernels():
    feed = make_feed("dynamo_bert", length=32)
    assert kernels.share_outside_integer_kernels(EXPORTS["dynamo_bert"], feed) == 1


def test_other_masks_expose_a_model_that_reads_only_lengths():
    session = judge.session(str(EXPORTS["dynamo_bert"]), optimise=False)

    def by_length(names, feed):
        return session.run(names, feed | {"attention_mask": -np.sort(-feed["attention_mask"])})

    feeds, wrong = [make_feed("dynamo_bert", batch=1, length=9)], mock.Mock(run=by_length)
    assert judge.accuracy(session, wrong, feeds)["sqnr_db"] == judge.EXACT_DB
    assert max(masks.score(session, wrong, feeds).values()) < 30
    assert masks.score(session, session, feeds) == dict.fromkeys(masks.MASKS, judge.EXACT_DB)


def test_the_gpu_sections_steps_run_on_the_cpu_provider(tmp_path, monkeypatch):
    (tmp_path / "minilm" / "eval").mkdir(parents=True)
    shutil.copy(EXPORTS["dynamo_bert"], tmp_path / "minilm" / "model.onnx")
    np.savez(tmp_path / "minilm" / "eval" / "0.npz", **make_feed("dynamo_bert", batch=1))
    tools = {
        "lpconvert": lambda model, out: shutil.copy(model.path, out) and {},
        "onnxscript": lambda model, out: {"error": "exit 1: it crashed"},
        "ort": lambda model, out: out.write_bytes(b"not a model") and {},
    }
    monkeypatch.setattr(gpu, "TOOLS", tools)
    monkeypatch.setattr(gpu, "time", mock.Mock(perf_counter=itertools.count(step=0.002).__next__))
    results, model = Results(tmp_path / "results"), corpus.CorpusModel(tmp_path, "minilm")
    results.ensure("minilm", "cuda", lambda: gpu.measure(model, "cpu"))
    assert next(tables.gpu(results)).splitlines()[2:] == [
        "| minilm | fp32 | 2.00 ms | 2.00 ms for 64 | 150.0 dB | 150.0 dB | 150.0 dB |",
        "| minilm | lpconvert | 2.00 ms | 2.00 ms for 64 | 150.0 dB | 150.0 dB | 150.0 dB |",
        "| minilm | onnxscript | - | - | failed | - | - |",
        "| minilm | ORT's converter | - | - | invalid | - | - |",
    ]


def test_a_silent_fallback_to_the_cpu_is_not_taken_for_a_gpu(monkeypatch):
    runtime = mock.Mock(get_available_providers=lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(gpu, "onnxruntime", runtime)
    for provider, is_present in [("CPUExecutionProvider", False), ("CUDAExecutionProvider", True)]:
        runtime.InferenceSession().get_providers.return_value = [provider]
        assert gpu.is_present() is is_present


def _layer(name, kind, *types):
    inputs = ", ".join(f"{{ Name: x, Dimensions: [1,8], Datatype: {x} }}" for x in types)
    outputs = "{ Name: y, Datatype: Half }"
    return f"Name: {name}, LayerType: {kind}, Inputs: [{inputs}], Outputs: [{outputs}]"


def test_an_engines_products_include_fused_ones_but_not_attention():
    log = [
        "Engine Layer Information:",
        _layer("/mha/query/MatMul_myl0_1", "gemm", "Int8"),
        _layer("conv_myl0_2", "correlation", "FP8"),
        _layer("up_myl0_3", "deconv", "Half"),
        _layer("__myl_FcAddSilu_myl0_4", "runtime_fusion", "Int8", "Half"),
        _layer("__myl_CorrMulAdd_myl0_5", "runtime_fusion", "Float"),
        _layer("_gemm_mha_v2_myl0_6", "kgen", "Bool", "Int8", "Int8", "Half", "Int8"),
        _layer("__myl_MulAddCast_myl0_7", "kgen", "Float"),
        _layer("Fc_pool_myl0_8", "maxpool", "Int8"),
        _layer("__mye1_myl0_9", "signal"),
        _layer("__mye2_myl0_10", "wait"),
    ]
    assert engine.count("\n".join(log)) == {
        "layers": 8,
        "products": {"int8": 2, "fp8": 1, "fp16": 1, "fp32": 1},
        "attentions": {"int8": 1},
    }


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_libs"), reason="needs TensorRT")
def test_the_tensorrt_section_builds_what_each_tool_wrote_and_says_how_one_failed(
    tmp_path, monkeypatch
):
    def write(path, body):
        header = '<ir_version: 9, opset_import: ["": 19]> g (float[n, 64] x) => (float[n, 64] y)'
        model = onnx.parser.parse_model(f"{header} {{ {body} }}")
        weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, path)
        return {"cpu_s": 3.0}

    (tmp_path / "yolox" / "eval").mkdir(parents=True)
    write(tmp_path / "yolox" / "model.onnx", "y = MatMul(x, w)")
    np.savez(tmp_path / "yolox" / "eval" / "0.npz", x=np.eye(64, dtype=np.float32))
    half = "a = Cast<to=10>(x) b = Cast<to=10>(w) c = MatMul(a, b) y = Cast<to=1>(c)"
    tools = {
        "lpconvert-fp16": lambda model, out: write(out, half),
        "modelopt-fp16": lambda model, out: write(out, "y = Unheard(x, w)"),
        "lpconvert-int8": mock.Mock(side_effect=AssertionError("it was not asked for")),
        "modelopt-int8": lambda model, out: {"cpu_s": 1.0, "error": "exit 1: KeyError"},
    }
    monkeypatch.setattr(tensorrt, "TOOLS", tools)
    results, model = Results(tmp_path / "results"), corpus.CorpusModel(tmp_path, "yolox")
    tensorrt.measure(model, results, ["lpconvert-fp16", "modelopt"], tmp_path / "kept")
    _, table, reasons, footer = tables.tensorrt(results)
    sqnr = results.get("yolox", "lpconvert-fp16")["sqnr_db"]
    assert 70 < sqnr < 80  # fp16's rounding
    assert table.splitlines()[2:] == [
        "| fp32 | Original | - | - | 0.0 | 1 | 1 fp32 | - | - |",
        f"| fp16 | lpconvert | {sqnr} dB | 100.0% | 0.0 | 2 | 1 fp16 | - | 3 s |",
        "| fp16 | Model-Optimizer | invalid | - | 0.0 | not built | - | - | 3 s |",
        "| int8 | lpconvert | not run | - | - | - | - | - | - |",
        "| int8 | Model-Optimizer | failed | - | - | - | - | - | - |",
    ]
    assert reasons.splitlines()[-1] == "- int8, Model-Optimizer: `exit 1: KeyError`"
    assert footer.startswith("No engine was run.")
    assert sorted(x.name for x in (tmp_path / "kept").iterdir()) == [
        "yolox.lpconvert-fp16.onnx",
        "yolox.modelopt-fp16.onnx",
    ]


def test_a_peer_that_is_not_installed_stops_the_run_and_is_not_said_to_fail(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELOPT_PYTHON", str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match="MODELOPT_PYTHON"):
        tensorrt.TOOLS["modelopt-fp16"](mock.Mock(), tmp_path / "out.onnx")


TINY = synthetic_decoder.Size(hidden=64, mlp=96, layers=2, heads=4, cache_heads=2, vocabulary=500)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus") / "gpt2"
    synthetic_decoder.write_decoder(folder, TINY)
    (folder / "eval").mkdir()
    ids = np.random.default_rng(0).integers(TINY.vocabulary, size=(1, 128))
    empty = np.zeros((1, TINY.cache_heads, 0, TINY.head), np.float32)
    cache = {f"past_key_values.{n}.{part}": empty for n in (0, 1) for part in ("key", "value")}
    tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": [np.arange(128)]}
    np.savez(folder / "eval" / "0.npz", **tokens, **cache)
    return corpus.CorpusModel(folder.parent, "gpt2")


def test_the_synthetic_decoder_stores_its_table_once_and_the_same_every_time(decoder):
    data = decoder.folder / "model.data"
    before = data.read_bytes()
    synthetic_decoder.write_decoder(decoder.folder, TINY)
    onnx.checker.check_model(decoder.path, full_check=True)
    assert data.read_bytes() == before
    assert len(before) == 4 * 64 * (500 + 2 * (2 * 64 + 2 * 32 + 3 * 96))


def test_the_synthetic_text_fits_its_tokenizer(decoder):
    tokenizer = TextTokenizer(decoder.folder / "tokenizer.json")
    lines = (decoder.folder / "calib.txt").read_text().splitlines()
    ids = np.array([tokenizer.encode(line, 512).ids for line in lines])
    assert ids.shape == (8, 48)
    assert ids.max() < TINY.vocabulary and len(np.unique(ids)) > 200


def test_the_synthetic_decoder_steps_on_its_cache_as_it_reads_a_whole_text(decoder):
    session, feed = judge.session(str(decoder.path), optimise=False), decoder.feeds[0]
    stepped = np.concatenate([logits for logits, _ in next_token._calls(session, feed)])
    whole = session.run(["logits"], feed)[0][0]
    np.testing.assert_allclose(stepped, whole[: len(stepped)], atol=1e-4)
    assert 2 < whole.std() < 4
    assert np.mean(whole.argmax(-1) == feed["input_ids"][0]) < 0.5


def test_next_token_scores_ignore_an_offset_and_see_a_broken_cache(decoder):
    session = judge.session(str(decoder.path), optimise=False)

    def scores(change):
        def run(names, feed):
            logits, *cache = session.run(names, feed)
            return change(logits, cache)

        changed = mock.Mock(run=run, get_outputs=session.get_outputs)
        return next_token.compare(session, changed, decoder.feeds)

    shifted = scores(lambda logits, cache: [logits + 50, *cache])
    assert (shifted["kl"], shifted["top1"]) == (pytest.approx(0, abs=1e-8), 1)
    assert scores(lambda logits, cache: [logits, *(-x for x in cache)])["kl"] > 1e-3
    with pytest.raises(ValueError, match="not finite"):
        scores(lambda logits, cache: [logits * np.nan, *cache])


def test_kl_is_the_references_expectation(decoder):
    def constant(*probabilities):
        outputs = [SimpleNamespace(name="logits")]
        return mock.Mock(run=lambda *_: [np.log([[probabilities]])], get_outputs=lambda: outputs)

    feed = {"attention_mask": decoder.feeds[0]["attention_mask"]}
    with mock.patch.object(next_token, "time", mock.Mock(thread_time=itertools.count().__next__)):
        scores = next_token.compare(constant(0.9, 0.1), constant(0.4, 0.6), [feed])
    assert scores["kl"] == pytest.approx(0.9 * np.log(0.9 / 0.4) + 0.1 * np.log(0.1 / 0.6))
    assert scores["top1"] == 0


def test_a_language_model_that_misses_its_budget_keeps_its_scores_and_says_so(decoder, tmp_path):
    results, spent = Results(tmp_path), {"cpu_s": 1200.0, "peak_mib": 2000}
    scores = next_token.score(decoder, decoder.path) | {"prompt_speedup": 1, "token_speedup": 2}
    results.ensure("gpt2", "lpconvert-int4", (spent | scores | {"error": "exit 1: "}).copy)
    assert list(tables.decoders(results))[1].splitlines()[2:] == [
        "| ORT default | not run | - | - | - | - | - | - |",
        "| lpconvert int4 | 0.000 (failed) | 100.0% | 0 | 1.00x | 2.00x | 1,200 s | 2,000 MiB |",
    ]
    results.ensure("llama", "lpconvert", (spent | {"fp32_megabytes": 1000, "megabytes": 160}).copy)
    row = "| 1,000 MB | 160 MB | passed | 1,200 s | 2,000 MiB | 2.10 |"
    assert next(tables.billion(results)).endswith(row)
