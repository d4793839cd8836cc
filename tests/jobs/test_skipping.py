"""A job is skipped if, and only if, nothing that it reads or wrote has changed."""

import shutil
from pathlib import Path

import pytest

from tests.cli.project import cli, feeds, save_network, save_samples, write
from tests.jobs.files import job_file, statuses

OPTIONS = {
    "output_dir": "build",
    "loader": "loader.py:feeds",
    "eval": "eval",
    "metric": "metric.py:score",
    "config": "mine.yaml",
    "plan": "plan.json",
    "depends_on": ["notes"],
    "report": "build/{name}.md",
}
STAMP = Path("build/.model.fp16.stamp.json")


@pytest.fixture(autouse=True)
def converted(project):
    save_network("model.onnx", save_as_external_data=True, location="weights")
    write("loader.py", "from tests.cli.project import feeds\n")
    write("metric.py", "def score(*_): return 1.0\n")
    write("base.yaml", "seed: 1")
    write("mine.yaml", "extends: base.yaml")
    write("notes/vocabulary.txt", "a")
    cli("fp16 --no-verify --save-plan plan.json")
    job_file("model.onnx", **OPTIONS)
    assert statuses() == ["converted"]


def append(path, text="\n"):
    write(path, Path(path).read_text() + text)


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 8 * 4] ^= 1
    Path(path).write_bytes(content)


CHANGES = {
    "model": lambda: save_network("model.onnx", seed=4),
    "model's data": lambda: flip_a_bit("weights"),
    "a sample": lambda: save_samples("eval", feeds(1, seed=9)),
    "fewer samples": lambda: Path("eval/2.npz").unlink(),
    "loader": lambda: append("loader.py"),
    "metric": lambda: append("metric.py"),
    "plan": lambda: append("plan.json"),
    "an extended config's option": lambda: write("base.yaml", "seed: 2"),
    "op lists": lambda: append("base.yaml", "\nops: {deny: [Tanh]}"),
    "preprocessor config": lambda: write("preprocessor_config.json", '{"size": 8}'),
    "a recording": lambda: write("eval/0.wav", ""),
    "a dependency": lambda: append("notes/vocabulary.txt"),
    "an option": lambda: job_file("model.onnx", min_sqnr=30, **OPTIONS),
    "another report": lambda: job_file("model.onnx", **OPTIONS | {"report": "r.csv"}),
    "output removed": lambda: Path("build/model.fp16.onnx").unlink(),
    "output's data": lambda: flip_a_bit(next(Path("build").glob("*.data"))),
    "JSON report": lambda: append("build/model.fp16.report.json"),
    "report removed": lambda: Path("build/model.md").unlink(),
    "stamp damaged": lambda: write(STAMP, "[]"),
    "stamp's version": lambda: write(STAMP, STAMP.read_text().replace('n": 1', 'n": 2')),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_converts_again_once(change):
    CHANGES[change]()
    assert statuses() == ["converted"]
    assert statuses() == ["skipped"]


def test_changed_scales_convert_again():
    cli("calibrate --calib calib")
    job_file("model.onnx", precisions=["int8"], scales="model.scales.json")
    assert statuses() + statuses() == ["converted", "skipped"]
    cli("calibrate --calib eval")
    assert statuses() == ["converted"]


def test_another_version_converts_again(monkeypatch):
    monkeypatch.setattr("lpconvert.version.__version__", "99")
    assert statuses() == ["converted"]


def test_force_converts_again():
    assert statuses("--force") == ["converted"]


def test_a_copy_elsewhere_is_skipped_without_loading_a_model(tmp_path_factory, monkeypatch):
    copy = tmp_path_factory.mktemp("checkout")
    shutil.copytree(".", copy, dirs_exist_ok=True, copy_function=shutil.copyfile)
    write(copy / "eval/README.md", "A stray file changes nothing.")
    append(copy / "mine.yaml", "\n# Nor does a comment.")
    monkeypatch.delattr("lpconvert.jobs.runner.convert")
    assert statuses(f"{copy}/lpconvert.yaml --jobs 2") == ["skipped"]
