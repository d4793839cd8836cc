"""Layers of every kind that holds a weight, for the tests of TensorRT's form and of its engines."""

import numpy as np
import pytest

from lpconvert.engines import builder_name
from tests.helpers import parse
from tests.precisions.int8.support import kernel, normal_feeds, weight

needs_builder = pytest.mark.skipif(builder_name() is None, reason="needs the tensorrt extra")


def _model(rng, shape, result, body, **weights):
    text = f"g(float{list(shape)} x) => (float{list(result)} y) {{ {body} }}"
    return parse(text, **weights), normal_feeds(rng, 8, x=shape)


def dense(rng):
    body = "a = MatMul(x, u) b = Add(a, c) h = Relu(b) y = Gemm<transB=1>(h, v)"
    weights = {"u": weight(rng, 64, 96), "c": rng.normal(size=96), "v": kernel(rng, 32, 96)}
    return _model(rng, (8, 64), (8, 32), body, **weights)


def tied(rng):
    proto = parse(
        """g(int64[2, 8] ids) => (float[2, 8, 200] y) {
            rows = Gather(table, ids) h = Tanh(rows) t = Transpose(table) y = MatMul(h, t) }""",
        table=rng.normal(size=(200, 64)),
    )
    return proto, [{"ids": rng.integers(0, 200, (2, 8))} for _ in range(8)]


def stacked(rng):
    weights = {"u": rng.normal(size=(4, 32, 32)) / 6, "v": weight(rng, 48, 16)}
    return _model(rng, (4, 16, 32), (4, 48, 32), "a = MatMul(x, u) y = MatMul(v, a)", **weights)


def residual(rng):
    """A block with a plain skip, one with a convolution on its skip, and a last layer."""
    body = """
        stem = Conv(x, k0) r0 = Relu(stem)
        c1 = Conv(r0, k1) r1 = Relu(c1) c2 = Conv(r1, k2) plain = Add(c2, r0) r2 = Relu(plain)
        short = Conv(r2, k3) c4 = Conv(r2, k4) r4 = Relu(c4) c5 = Conv(r4, k5)
        projected = Add(short, c5) r5 = Relu(projected) c6 = Conv(r5, k6) y = Add(c6, r5)"""
    weights = {f"k{number}": kernel(rng, 32, 32, 1, 1) for number in range(7)}
    return _model(rng, (1, 32, 8, 8), (1, 32, 8, 8), body, **weights)


def faint(rng):
    """Its weight's scales are below fp16's smallest normal number."""
    body = "a = Conv(x, k) b = Mul(a, a) y = Conv(b, k2)"
    weights = {"k": kernel(rng, 32, 32, 1, 1), "k2": kernel(rng, 32, 32, 1, 1) / 300}
    return _model(rng, (1, 32, 8, 8), (1, 32, 8, 8), body, **weights)


def upsampling(rng):
    body = "a = Conv(x, k) y = ConvTranspose(a, t)"
    weights = {"k": kernel(rng, 32, 32, 1, 1), "t": kernel(rng, 32, 16, 3, 3)}
    return _model(rng, (1, 32, 8, 8), (1, 16, 10, 10), body, **weights)


def recurrent(rng, op="LSTM", directions=2):
    rows = 32 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op]
    way = "bidirectional" if directions == 2 else "forward"
    body = f'y = {op}<hidden_size=32, direction="{way}">(x, w, r)'
    w, r = (rng.normal(size=(directions, rows, k)) / 12 for k in (64, 32))
    return _model(rng, (3, 2, 64), (3, directions, 2, 32), body, w=w, r=r)


def branching(rng):
    """Both branches read one weight of the outer graph."""
    proto = parse(
        """g(float[8, 64] x, bool flag) => (float[8, 64] y) { y = If(flag) <
            then_branch = t () => (float[8, 64] p) { p = MatMul(x, w) },
            else_branch = e () => (float[8, 64] q) { h = Tanh(x) q = MatMul(h, w) }> }""",
        w=weight(rng, 64, 64),
    )
    feeds = normal_feeds(rng, 16, x=(8, 64))
    return proto, [feed | {"flag": np.array(at % 2 == 0)} for at, feed in enumerate(feeds)]


def attention(rng):
    body = """
        q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
        qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4)
        vt = Transpose<perm=[0,2,1,3]>(v4)
        scores = MatMul(qt, kt) scaled = Mul(scores, eighth) p = Softmax(scaled)
        mixed = MatMul(p, vt) back = Transpose<perm=[0,2,1,3]>(mixed) flat = Reshape(back, whole)
        y = MatMul(flat, wo)"""
    weights = {name: weight(rng, 128, 128) for name in ("wq", "wk", "wv", "wo")}
    shapes = {"heads": [1, 32, 2, 64], "whole": [1, 32, 128]}
    return _model(rng, (1, 32, 128), (1, 32, 128), body, eighth=0.125, **weights, **shapes)


MODELS = {
    "dense": dense,
    "tied": tied,
    "stacked": stacked,
    "residual": residual,
    "faint": faint,
    "upsampling": upsampling,
    "lstm": recurrent,
    "gru": lambda rng: recurrent(rng, "GRU"),
    "rnn": lambda rng: recurrent(rng, "RNN", 1),
    "branching": branching,
    "attention": attention,
}
