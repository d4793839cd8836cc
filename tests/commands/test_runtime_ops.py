"""--runtime-ops, from the flag to the report, and fusions checked on more than the samples."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert.passes.fusion.attention import masks
from tests.cli.project import report_of, write
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed

BERT = EXPORTS["torchscript_bert_eager"]
SOFTMAX = "/model/encoder/layer.0/attention/self/Softmax"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runtime_ops():
    return {node.op_type for node in onnx.load("out.onnx").graph.node if node.domain}


@pytest.mark.parametrize(
    ("command", "ops", "is_hinted", "release"),
    [
        ("fp16", set(), True, "1.15"),
        ("fp16 --no-runtime-ops", set(), False, "1.15"),
        ("fp16 --target tensorrt", set(), False, "1.15"),
        ("fp16 --runtime-ops", {"Attention", "BiasGelu", "SkipLayerNormalization"}, False, "1.27"),
        ("fuse --runtime-ops", {"Gelu", "MultiHeadAttention"}, False, "1.21"),
    ],
)
def test_what_is_written_and_what_the_report_says(command, ops, is_hinted, release):
    report = report_of(f"{command} -o out.onnx", BERT)
    assert (runtime_ops(), report["min_onnxruntime"]) == (ops, release)
    assert ["fuses 2 attention layers" in hint for hint in report["hints"]] == [True] * is_hinted
    assert {x["status"] for x in report["fusions"]} <= {"verified", "refused"}


def test_int8_keeps_to_standard_ops_if_asked():
    feeds = [make_feed(BERT.stem, 2, 9, seed=seed) for seed in range(3)]
    options = {"calib": feeds, "ignore_speed": True, "search": False, "min_sqnr": 15}
    report = lpconvert.to_int8(BERT, output="out.onnx", runtime_ops=False, **options)
    assert report.passed and report.ops["MatMul"]["int8"] == 16
    assert not runtime_ops()


def test_a_target_without_ops_of_its_own_says_so():
    report = report_of("fp16 --runtime-ops --target generic --no-verify -o out.onnx", BERT)
    assert "--runtime-ops has no effect with --target generic." in report["warnings"]


def test_a_denied_op_is_not_absorbed():
    write("deny.yaml", "extends: fp16\nruntime_ops: true\nops: {deny: [Softmax]}")
    report = report_of("fp16 --config deny.yaml --no-verify -o out.onnx", BERT)
    assert report["ops"]["Softmax"]["fp32"] == 2
    assert runtime_ops() == {"BiasGelu", "SkipLayerNormalization"}


def test_a_plan_keeps_its_fusions_and_its_exclusions():
    command = "fp16 --no-verify -o out.onnx"
    first = report_of(f"{command} --runtime-ops --save-plan p.json --exclude-nodes {SOFTMAX}", BERT)
    assert "packed_attention" in json.loads(Path("p.json").read_text())["fusions"]
    again = report_of(f"{command} --runtime-ops --plan p.json", BERT)
    assert (again["model"]["hash"], again["warnings"]) == (
        first["model"]["hash"],
        first["warnings"],
    )
    portable = report_of(f"{command} --plan p.json", BERT)
    assert not runtime_ops()
    assert any("made with --runtime-ops" in warning for warning in portable["warnings"])


def test_a_fusion_that_is_right_only_for_the_samples_mask_is_undone(monkeypatch):
    monkeypatch.setattr(masks, "is_idle", lambda *_: True)
    feeds = [make_feed(BERT.stem, 1, 9, mask="full")]
    report = lpconvert.fuse_model(BERT, calib=feeds, runtime_ops=True, dry_run=True)
    assert np.all(feeds[0]["attention_mask"])
    assert {x.status for x in report.fusions if x.kind == "attention"} == {"undone"}
    assert report.ops["Softmax"]["fp32"] == 2
