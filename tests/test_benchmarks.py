"""The parts of the benchmark that decide what its tables say."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

with mock.patch.dict(os.environ):  # the package sets variables for the processes that it starts
    from benchmarks import corpus, process, tables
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
        "lpconvert": SCORED,
        "ort-dynamic": SCORED | {"sqnr_db": 150.0, "weights_8bit": 0.0},
        "ort-static": {"cpu_s": 1.0, "error": "exit 1: a | b"},
        "nncf": {"cpu_s": 2.0, "invalid": "it does not load"},
    }
    for tool, result in stored.items():
        results.ensure("minilm", tool, result.copy)
    text = "\n".join(tables.int8(results))
    assert "| minilm | 25 dB | 31.2 dB at 2.50x, 0.25 | unchanged | failed | invalid |" in text
    assert "| minilm | 6.0 s | 6.0 s | failed | 2.0 s | 3.00 |" in text


def test_a_peer_that_crashes_gives_its_message(tmp_path):
    result = process.peer("common_fp16", tmp_path / "absent.onnx", tmp_path / "out.onnx")
    assert result["error"].startswith("exit 1: FileNotFoundError")


@pytest.mark.parametrize(("steps", "text"), [([1, 1, 0, 1, 2, 2], "aab"), ([0, 0], ""), ([2], "b")])
def test_ctc_decoding_merges_repeats_but_not_across_a_blank(steps, text):
    assert corpus._decode(np.eye(3)[steps][:, None], ["", "a", "b"]) == text


def test_scoring_tells_a_sound_file_from_a_broken_one(tmp_path):
    labels = shutil.copytree(EXAMPLES / "digits", tmp_path / "digits") / "labels.json"
    texts = [str(digit) for digit in json.loads(labels.read_text())["eval"]]
    labels.write_text(json.dumps({"charset": list("0123456789"), "eval": texts}))
    digits = corpus.CorpusModel(tmp_path, "digits")
    scores = digits.score(digits.path, timed=False)
    assert (scores["sqnr_db"], scores["label_accuracy"]) == (150.0, 198 / 200)
    (tmp_path / "broken.onnx").write_bytes(b"not a model")
    assert "invalid" in digits.score(tmp_path / "broken.onnx", timed=False)
