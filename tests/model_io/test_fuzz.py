"""Damaged files either read, or raise one of our errors. LPCONVERT_FUZZ_RUNS sets how many."""

import io
import os
import random

import numpy as np
import pytest
from PIL import Image

from lpconvert.errors import LpconvertError
from lpconvert.model_io import load_model, read_chunks, stage_model
from lpconvert.settings.files import read_json, read_yaml
from tests.helpers import parse
from tests.model_io.models import save
from tests.samples.sample_files import feeds, npy, npz, opened, pb, polygraphy, safetensors

RUNS = int(os.environ.get("LPCONVERT_FUZZ_RUNS", 120))
TOKENS = [b"\0", b"\xff" * 9, b"\x7f", b"-1", b"9" * 12, b"[", b"{", b'"', b"*a", b"!!set ", b"\n"]
STACK = np.concatenate([feed["x"] for feed in feeds()[:3]])
YAML = b"version: 1\nops: &a\n  deny: [Softmax, 'Exp']\nb: {<<: *a, atol: 1e-3}\nc: !!int 4\n"


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        changes = [rng.randbytes(1), bytes([rng.randrange(20)]), rng.choice(TOKENS)]
        change = rng.choice(changes)
        replaced = rng.choice([len(change)] * 6 + [0, 5, len(data)])
        data[at : at + replaced] = change
    return data


def picture(kind):
    buffer = io.BytesIO()
    Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3)).save(buffer, kind)
    return buffer.getvalue()


def refusals(path, content, read):
    path.write_bytes(content)
    read(path)
    rng, count = random.Random(path.name), 0
    for _ in range(RUNS):
        path.write_bytes(damaged(content, rng))
        try:
            read(path)
        except LpconvertError as error:
            assert path.parent.name in str(error) or "not valid ONNX" in str(error)
            count += 1
    return count


SAMPLE_FILES = {
    "stack.npy": npy(STACK),
    "stack.npz": npz({"x": STACK}),
    "compressed.npz": npz({"x": STACK}, np.savez_compressed),
    "stack.safetensors": safetensors({"x": STACK}),
    "input_0.pb": pb(STACK, "x"),
    "polygraphy.json": polygraphy([{"x": STACK}]),
    "plain.json": b'[{"x": [[1, 2, 3], [4, 5, 6.5]]}, {"x": [[1, 2, 3], [4, 5, 6]]}]',
    "image.png": picture("PNG"),
    "image.jpg": picture("JPEG"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLE_FILES)
def test_samples(tmp_path, name):
    inputs = "float[1, 2, 4, 3] x" if name.startswith("image") else "float[1, 2, 3] x"
    assert refusals(tmp_path / name, SAMPLE_FILES[name], lambda _: list(opened(tmp_path, inputs)))


def test_yaml_and_json(tmp_path):
    assert refusals(tmp_path / "a.yaml", YAML, read_yaml)
    assert refusals(tmp_path / "b.yaml", YAML.decode().encode("utf-16"), read_yaml)
    assert refusals(tmp_path / "c.json", b'{"version": 1, "nodes": [{"a": 1e-3}]}', read_json)


@pytest.mark.parametrize("data", [None, "w.bin"])
def test_models(tmp_path, monkeypatch, data):
    # Tiny tensors stay on disk here, so that the damage falls on structure rather than weights.
    monkeypatch.setattr("lpconvert.model_io.parse._LEAVE_ON_DISK_BYTES", 16)
    monkeypatch.setattr("lpconvert.model_io.load._READ_AT_ONCE_BYTES", 0)
    text = """g(float[n, 3] x, bool c) => (float[n, 3] y) {
        y = If(c) <then_branch = t() => (float[n, 3] u) { u = Add(x, w) },
                   else_branch = e() => (float[1] v) { v = Constant <value = float[1] {2}> () }>
    }"""
    path = save(parse(text, w=STACK[0]), tmp_path / "m.onnx", data, size_threshold=0)

    def read(path):
        model = load_model(path).model
        for value in model.graph.initializers.values():
            assert sum(x.size for x in read_chunks(value.const_value)) == value.const_value.size
        with stage_model(model, tmp_path / "out.onnx", external_data=False, protect=()) as staged:
            assert staged.size

    assert refusals(path, path.read_bytes(), read)
