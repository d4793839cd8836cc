"""The transformers that `export.py` wrote, and valid inputs for any of them."""

import functools
from pathlib import Path

import numpy as np
import onnx

EXPORTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.onnx"))}
VOCABULARY = 32
MASKS = {
    "full": lambda places, hidden: places >= 0,
    "right": lambda places, hidden: places < len(places) - hidden,
    "left": lambda places, hidden: places >= hidden,
    "holes": lambda places, hidden: (places + hidden) % 3 != 0,
}


def make_feed(name, batch=2, length=5, past=3, mask="right", *, memory=7, seed=0):
    """One inference. A model ignores what it lacks: a cache, a mask or an encoder's `memory`.

    Each row has a mask of its own, which keeps at least one position. `past + length` is at most
    64. The merged decoder takes its branch without a cache when `past` is 0.
    """
    rng, feed = np.random.default_rng(seed), {}
    inputs = _inputs(name)
    past = past if any(x.startswith("past") for x in inputs) else 0
    for x, dims in inputs.items():
        if x == "input_ids":
            feed[x] = rng.integers(VOCABULARY, size=(batch, length))
        elif x == "position_ids":
            feed[x] = np.tile(np.arange(past, past + length), (batch, 1))
        elif x == "use_cache_branch":
            feed[x] = np.array([past > 0])
        elif x.endswith("mask"):
            feed[x] = _mask(mask, batch, memory if "encoder" in x else past + length)
        else:
            steps = memory if "encoder" in x else past if x.startswith("past") else length
            feed[x] = rng.standard_normal((batch, *dims[1:-2], steps, dims[-1]), np.float32)
    return feed


def _mask(kind, batch, keys):
    rows = np.int64([MASKS[kind](np.arange(keys), (row + 1) % keys) for row in range(batch)])
    return rows | ~rows.any(1, keepdims=True)


@functools.cache
def _inputs(name):
    inputs = onnx.load(EXPORTS[name]).graph.input
    return {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in inputs}
