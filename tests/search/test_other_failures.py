"""The search finds the one layer that breaks labels, shapes, rows or masks."""

import numpy as np
import pytest

from tests.cli.project import enter_project, precisions, report_of, save, save_samples
from tests.helpers import parse

WIDTH, DEPTH, ROWS = 64, 6, 32
_NMS = """b = Reshape(boxes, one_image) t = Transpose(h) s = Gather(t, first)
    u = Reshape(s, one_class) y = NonMaxSuppression(b, u, most, overlap, zero)"""
HEADS = {
    "labels": ("y = ArgMax<axis = 1>(h)", "int64[n, 1] y", "min_equal"),
    "shape": (
        "t = Gather<axis = 1>(h, first) k = ArgMax(t) y = Slice(x, start, k)",
        f"float[?, {WIDTH}] y",
        "shape",
    ),
    "rows": (_NMS, "int64[?, 3] y", "min_rows"),
    "mask": (
        """t = Slice(h, start, end, end) k = Greater(t, zero)
        a = Where(k, x, low) b = Where(k, low, x) y = Concat<axis = 0>(a, b)""",
        f"float[?, {WIDTH}] y",
        "mask",
    ),
}
CONSTANTS = {
    "zero": np.float32(0),
    "low": np.float32(-1e9),
    "first": 0,
    "start": [0],
    "end": [1],
    "boxes": np.c_[:ROWS] * 2.0 + [0, 0, 1, 1],
    "one_image": [1, ROWS, 4],
    "one_class": [1, 1, ROWS],
    "most": [8],
    "overlap": np.float32(0.5),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


def save_chain(head, seed):
    """Rotations. One of them cancels a large offset, but only for as long as it is not rounded."""
    rng = np.random.default_rng(seed)
    weights = {f"w{i}": np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0] for i in range(DEPTH)}
    weak = int(rng.integers(DEPTH))
    weights[f"w{weak}"] -= weights[f"w{weak}"].mean(axis=0)
    steps = [
        f"o{i} = Add(h{i}, offset) h{i + 1} = MatMul(o{i}, w{i})"
        if i == weak
        else f"h{i + 1} = MatMul(h{i}, w{i})"
        for i in range(DEPTH)
    ]
    tail, output, _ = HEADS[head]
    body = f"h0 = Identity(x) {' '.join(steps)} h = Identity(h{DEPTH}) {tail}"
    text = f"m (float[n, {WIDTH}] x) => ({output}) {{ {body} }}"
    save(parse(text, offset=np.float32(2000), **weights, **CONSTANTS), "model.onnx")
    save_samples("data", [{"x": x} for x in rng.normal(size=(6, ROWS, WIDTH)).astype(np.float32)])
    return f"h{weak + 1}"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("head", HEADS)
def test_only_the_layer_at_fault_is_raised(head, seed):
    weak, line = save_chain(head, seed), "fp16 --calib data --target generic"
    unaided = report_of(f"{line} --no-search", code=1)
    assert HEADS[head][2] in {x["limit_name"] for x in unaided["checks"] if not x["passed"]}
    report = report_of(line)
    assert [name for name, x in precisions(report).items() if x == "fp32"] == [weak]
    kept = report["search"]["kept"]
    assert weak in {node for x in kept for node in x["nodes"]}
    assert all(x["gain_db"] >= 0 for x in kept)
    assert "exact result" in next(x["detail"] for x in report["nodes"] if x["name"] == weak)
