"""Small models, stored in the ways that real ones are."""

import numpy as np
import onnx

from tests.helpers import parse

X = np.ones((1, 160), np.float32)


def weights(seed=0, shape=(160, 160)):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def linear(seed=0):
    text = "linear(float[n, 160] x) => (float[n, 160] y) { p = MatMul(x, w)  y = Add(p, b) }"
    return parse(text, w=weights(seed), b=weights(seed, 160))


def scattered():
    """Weights in an initializer, a subgraph, a Constant and a function: y = x @ w0 @ ... @ w3."""
    proto = parse(
        """scattered(float[n, 160] x) => (float[n, 160] y) <bool yes = {1}> {
            a = MatMul(x, w0)
            b = If(yes) <then_branch = t() => (float[n, 160] u) { u = MatMul(a, w1) },
                         else_branch = e() => (float[n, 160] v) { v = Identity(a) }>
            w2 = Constant <value = float {0}> ()
            c = MatMul(b, w2)
            y = local.Layer(c)
        }
        <domain: "local", opset_import: ["" : 17]>
        Layer(i) => (o) { w3 = Constant <value = float {0}> ()  o = MatMul(i, w3) }""",
        domains=["local"],
        w0=weights(0),
    )
    w1, w2, w3 = (onnx.numpy_helper.from_array(weights(n), f"w{n}") for n in (1, 2, 3))
    proto.graph.node[1].attribute[0].g.initializer.append(w1)
    proto.graph.node[2].attribute[0].t.CopyFrom(w2)
    proto.functions[0].node[0].attribute[0].t.CopyFrom(w3)
    return proto


def save(proto, path, data=None, **options):
    """With `data`, the weights go to a file of that name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if data:
        options |= {"save_as_external_data": True, "location": data, "convert_attribute": True}
    onnx.save(proto, path, **options)
    return path


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
