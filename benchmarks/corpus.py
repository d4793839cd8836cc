"""The real models, and how a conversion of one is scored."""

import functools
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks import kernels, masks
from benchmarks.results import Result, invalid
from tests import judge

# Each model, with the SQNR that lpconvert is asked to keep in int8.
INT8_BUDGETS = {
    "minilm": 25,
    "distilbert-sst2": 30,
    "t5-small-encoder": 30,
    "whisper-tiny-encoder": 28,
    "dinov2-small": 25,
    "resnet50": 30,
    "yolox": 25,
    "magika": 25,
    "rapidocr-rec": 20,
    "ddddocr": 26,
    "digits-lstm": 40,
    "silero-vad": 25,
    "silero-vad-cell": 25,
}
MODELS = tuple(INT8_BUDGETS)
# Each transformer, with the model type that ONNX Runtime's optimizer is given.
TRANSFORMERS = {
    "minilm": "bert",
    "distilbert-sst2": "bert",
    "t5-small-encoder": "t5",
    "whisper-tiny-encoder": "bart",
    "dinov2-small": "vit",
}
FUSABLE = ("digits-lstm", "silero-vad-cell")
_TIMING_SECONDS = 2.0


class _Recorded:
    """A session that runs each feed once, however often it is asked."""

    def __init__(self, session: Any) -> None:
        self.session, self.get_outputs = session, session.get_outputs
        self._outputs: dict[int, list[np.ndarray]] = {}

    def run(self, _names: object, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        if id(feed) not in self._outputs:
            self._outputs[id(feed)] = self.session.run(None, feed)
        return self._outputs[id(feed)]


class CorpusModel:
    def __init__(self, corpus: Path, name: str) -> None:
        self.name, self.folder = name, corpus / name
        self.path, self.calib, self.eval = (
            self.folder / part for part in ("model.onnx", "calib", "eval")
        )
        if not self.folder.exists():
            _build(corpus, name)

    def score(self, converted: Path, *, timed: bool) -> Result:
        """The steps of `judge.judge`, with the fp32 outputs shared by every tool."""
        reference, feeds = self._reference, self.feeds
        try:
            typed = _checked_and_typed(converted)
            scores = judge.census(typed) | kernels.count_nodes(typed)
            faithful = native = judge.session(str(converted), optimise=True)
            self._check_interface(native)
            if judge.computes_in_16_bits(typed):
                faithful = judge.session(judge.emulate(typed).SerializeToString(), optimise=False)
                scores |= masks.score(reference.session, faithful, feeds)
            candidate = _Recorded(faithful)
            scores |= judge.accuracy(reference, candidate, feeds)
            if timed:
                scores["speedup"] = judge.speedup(reference.session, native, feeds, _TIMING_SECONDS)
                scores["outside"] = kernels.share_outside_integer_kernels(converted, feeds[0])
        except Exception as error:  # onnx's and ONNX Runtime's errors share no base class
            return invalid(error)
        scores["size_ratio"] = judge.stored_bytes(converted) / judge.stored_bytes(self.path)
        if (labels := self.folder / "labels.json").exists():
            truth = json.loads(labels.read_text())
            scores["label_accuracy"] = self._share_read_right(candidate, truth)
            scores["fp32_label_accuracy"] = self._share_read_right(reference, truth)
        return scores

    def score_as_written(self, converted: Path) -> Result:
        """The accuracy of a file for another runtime, which ONNX Runtime must not rewrite."""
        reference = self._reference
        try:
            typed = _checked_and_typed(converted)
            session = judge.session(str(converted), optimise=False)
            self._check_interface(session)
            if judge.computes_in_16_bits(typed):
                session = judge.session(judge.emulate(typed).SerializeToString(), optimise=False)
            return judge.accuracy(reference, session, self.feeds)
        except Exception as error:
            return invalid(error)

    @functools.cached_property
    def feeds(self) -> list[dict[str, np.ndarray]]:
        return [dict(np.load(path)) for path in sorted(self.eval.glob("*.npz"))]

    @functools.cached_property
    def _reference(self) -> _Recorded:
        return _Recorded(judge.session(str(self.path), optimise=True))

    def _check_interface(self, session: Any) -> None:
        if judge.interface(session) != judge.interface(self._reference.session):
            raise ValueError("input or output names or types changed")

    def _share_read_right(self, model: _Recorded, truth: dict[str, list[str]]) -> float:
        texts = (_decode(model.run(None, feed)[0], truth["charset"]) for feed in self.feeds)
        return float(np.mean([a == b for a, b in zip(texts, truth["eval"], strict=True)]))


def _checked_and_typed(path: Path) -> onnx.ModelProto:
    model = onnx.load(path)
    with judge.readable_by_onnx(model):
        onnx.checker.check_model(model, full_check=True)
    return judge.with_types(model)


def _decode(scores: np.ndarray, charset: list[str]) -> str:
    """Greedy CTC decoding; the blank is the empty string. A classifier is a line of one step."""
    best = scores.reshape(-1, scores.shape[-1]).argmax(-1)
    return "".join(charset[index] for index, _ in itertools.groupby(best)).strip()


def _build(corpus: Path, name: str) -> None:
    staging = corpus / ".partial"
    script = Path(__file__).with_name("build_corpus.py")
    if subprocess.run([sys.executable, script, staging, name]).returncode:
        raise SystemExit(
            f"Cannot build {name}. It needs the packages in benchmarks/requirements-corpus.txt, "
            "the espeak-ng program and the DejaVu fonts, or OPTIMUM_CLI for a language model."
        )
    (staging / name).rename(corpus / name)
