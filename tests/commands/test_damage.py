"""Damage that a model's user would notice always makes `compare` exit 1."""

import tempfile
from contextlib import chdir

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.project import cli, save, save_samples
from tests.evaluate.outputs.support import WIDTH, changed, feeds, jitter, model, weight

MOVES = ["y = Identity(all)", "y = Transpose<perm = [2, 0, 1]>(all)", "y = Reshape(all, flat)"]
HEADS = ["Identity", "Sigmoid", "Tanh", "Softmax"]


@st.composite
def networks(draw):
    """Heads of very different sizes on one trunk, side by side. The first is partly masked."""
    seed, count = draw(st.integers(0, 999)), draw(st.integers(2, 4))
    body, constants = "trunk = MatMul(x, w) hidden = Tanh(trunk)", {"w": weight(seed, WIDTH)}
    for head in range(count):
        body += (
            f" l{head} = MatMul(hidden, w{head}) a{head} = {draw(st.sampled_from(HEADS))}(l{head})"
        )
        body += f" h{head} = Mul(a{head}, scale{head})"
        constants[f"w{head}"] = weight(seed + head + 1, draw(st.integers(2, 9))) * 2
        constants[f"scale{head}"] = 10.0 ** draw(st.integers(-3, 3 if head else 0))
    others = ", ".join(f"h{head}" for head in range(1, count))
    body += f" masked = Where(allowed, h0, fill) all = Concat<axis = 2>(masked, {others})"
    constants["allowed"] = np.arange(12)[:, None] < draw(st.integers(1, 11))
    constants["fill"] = draw(st.sampled_from([-1e4, -1e9, -np.inf]))
    body += f" {draw(st.sampled_from(MOVES))}"
    network = model(
        f"float[n, 12, {WIDTH}] x", "float[?, ?, ?] y", body, flat=[1, 1, -1], **constants
    )
    return network, draw(st.integers(0, count - 1))


def swap_two_channels(w):
    return w[:, [1, 0, *range(2, w.shape[1])]]


DAMAGES = {
    "a part zeroed": lambda head: {f"scale{head}": np.zeros_like},
    "the mask lost": lambda _: {"allowed": np.ones_like},
    "the mask weakened": lambda _: {"fill": lambda _: -1},
    "two channels swapped": lambda head: {f"w{head}": swap_two_channels},
    "a head's weights replaced": lambda head: {f"w{head}": lambda w: weight(5000, w.shape[1])},
    "the trunk's weights replaced": lambda _: {"w": lambda _: weight(5000, WIDTH)},
}


@settings(max_examples=40)
@given(networks(), st.sampled_from(list(DAMAGES)))
def test_damage_fails_and_rounding_passes(network, damage):
    original, head = network
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        save(original, "model.onnx")
        save(changed(original, **DAMAGES[damage](head)), "damaged.onnx")
        save(changed(original, w=jitter(0.005)), "rounded.onnx")
        save_samples("eval", feeds(2, 12, count=4))
        cli("compare model.onnx damaged.onnx --eval eval --min-sqnr 25", code=1)
        cli("compare model.onnx rounded.onnx --eval eval --min-sqnr 25")
