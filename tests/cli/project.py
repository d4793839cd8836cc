"""A folder with a small model and its samples, and the command line run inside it."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner

from lpconvert.cli import main
from tests.helpers import parse

ROOT = Path(__file__).parents[2]
LPCONVERT = [sys.executable, "-c", "from lpconvert.cli import main; main(prog_name='lpconvert')"]
WIDTH = 128
_NETWORK = f"""
    network (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] last) {{
        first = MatMul(x, w1)
        active = Relu(first)
        last = MatMul(active, w2)
    }}
"""


def save(proto, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, str(path), **options)
    return Path(path)


def save_network(path, seed=0, gain=1.0, **options):
    w1, w2 = np.random.default_rng(seed).normal(size=(2, WIDTH, WIDTH)) / WIDTH**0.5
    return save(parse(_NETWORK, w1=w1 * gain, w2=w2 / gain), path, **options)


def feeds(count=8, seed=1):
    batches = np.random.default_rng(seed).normal(size=(count, 8, WIDTH)).astype(np.float32)
    return [{"x": x} for x in batches]


def save_samples(folder, samples):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, feed in enumerate(samples):
        np.savez(Path(folder, f"{number}.npz"), **feed)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path)


def enter_project(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
        monkeypatch.delenv(name, raising=False)
    save_network("model.onnx")
    save_samples("calib", feeds())
    save_samples("eval", feeds(3, seed=2))
    return folder


def cli(line, *more, code=0):
    result = CliRunner().invoke(main, [*line.split(), *map(str, more)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report_of(line, *more, code=0):
    return json.loads(cli(line, *more, "--json", code=code).stdout)


def refusal(line, *more):
    """The message of a command that must stop with an error, and write nothing."""
    before = snapshot()
    result = cli(line, *more, code=2)
    assert snapshot() == before
    assert result.stdout == ""
    assert "internal error" not in result.stderr
    return messages(result)


def messages(result):
    """What a command wrote to stderr, less its progress."""
    return re.sub(r"(?m)^\[[\d:]+\] .*\n", "", result.stderr)


def snapshot(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.as_posix(): path.read_bytes() for path in files}


def precisions(report):
    nodes = (node for node in report["nodes"] if node["op_type"] == "MatMul")
    return {node["name"]: node["precision"] for node in nodes}
