"""The parts of the benchmark that decide what its tables say."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest

from tests import judge
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed

with mock.patch.dict(os.environ):  # the package sets variables for the processes that it starts
    from benchmarks import corpus, gpu, kernels, masks, process, tables
    from benchmarks.results import Results

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
SCORED = {"cpu_s": 6.0, "sqnr_db": 31.2, "speedup": 2.5, "size_ratio": 0.25, "weights_8bit": 1.0}


def test_a_run_measures_only_what_is_missing_or_asked_for_again(tmp_path):
    for value, redo, expected in [(1, (), 1), (2, ["nncf"], 1), (3, ["lpconvert"], 3)]:
        results = Results(tmp_path, redo)
        results.ensure("minilm", "lpconvert", lambda value=value: {"value": value})
        assert results.get("minilm", "lpconvert")["value"] == expected


def test_a_peers_failure_is_a_cell_of_the_table(tmp_path):
    results = Results(tmp_path)
    stored = {
        "lpconvert": SCORED | {"outside": 0.25},
        "ort-dynamic": SCORED | {"sqnr_db": 150.0, "weights_8bit": 0.0},
        "ort-static": {"cpu_s": 1.0, "error": "exit 1: a | b"},
        "ort-every-op": SCORED | {"speedup": 1.5, "outside": 0.4},
        "nncf": {"cpu_s": 2.0, "invalid": "it does not load"},
    }
    for tool, result in stored.items():
        results.ensure("minilm", tool, result.copy)
    text = "\n".join(tables.int8(results))
    assert "| minilm | 25 dB | 31.2 dB at 2.50x, 0.25 | unchanged | not run | failed |" in text
    assert "| failed | 31.2 dB at 1.50x, 0.25 | invalid |" in text
    assert "| minilm | 25% | 40% (ORT every op) |" in text
    assert "| minilm | 6.0 s | 6.0 s | not run | failed | 6.0 s | 2.0 s | 3.00 |" in text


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
