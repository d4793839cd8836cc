"""A pretrained text encoder at opset 11, scored by the independent judge."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import lpconvert
from tests.cli.project import save_samples
from tests.judge import judge

pytestmark = pytest.mark.download

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
START, END, COMMON_WORDS = 101, 102, (1996, 6000)


def token_samples(count, seed):
    """Common words in random order, with a few padded positions."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        words = random.integers(*COMMON_WORDS, size=random.integers(8, 40))
        ids = np.array([[START, *words, END, *[0] * random.integers(4)]], np.int64)
        yield {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


@pytest.mark.parametrize(
    ("convert", "least_decibels", "largest_size", "least_share"),
    [
        (lpconvert.to_fp16, 45, 0.52, ("fp16", 0.8)),
        (lpconvert.to_bf16, 25, 0.52, ("bf16", 0.8)),
        (lpconvert.to_int8, 20, 0.3, ("int8", 0.6)),
    ],
)
def test_minilm(tmp_path, convert, least_decibels, largest_size, least_share):
    model, output = hf_hub_download(REPOSITORY, "onnx/model.onnx"), tmp_path / "converted.onnx"
    save_samples(tmp_path / "eval", token_samples(32, seed=1))
    samples = {"calib": token_samples(48, seed=0), "eval": tmp_path / "eval"}
    report = convert(model, output=output, min_sqnr=least_decibels, **samples)
    assert report.passed, report.checks
    scores = judge(model, output, tmp_path / "eval")
    assert scores.get("error") is None
    assert scores["sqnr_db"] >= least_decibels
    assert scores["size_ratio"] <= largest_size
    assert report.outputs[0].sqnr_db == pytest.approx(scores["sqnr_db"], abs=1)
    precision, share = least_share
    products = [x.precision for x in report.nodes if "MatMul" in x.op_type]
    assert products.count(precision) > share * len(products)
