"""Write recurrent graphs in many spellings, and check their fusion against the original."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lpconvert.graph.inference import check_valid
from lpconvert.graph.serde import to_proto
from lpconvert.graph.walk import all_nodes, all_values
from lpconvert.passes.fusion import apply_rules
from lpconvert.passes.fusion.recurrent.fold_linear import LinearFold
from lpconvert.passes.fusion.recurrent.fuse_cells import CellFusion
from tests.helpers import op_counts, prepared, run

BATCH, FEATURES, HIDDEN = 2, 3, 5


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.5, shape).astype(np.float32)


@dataclass
class Outcome:
    model: object
    fusions: list

    @property
    def ops(self):
        return op_counts(self.model)

    @property
    def products(self):
        return self.ops["MatMul"] + self.ops["Gemm"]

    @property
    def reasons(self):
        return [(fusion.kind, fusion.reason) for fusion in self.fusions]


def fuse_recurrent(model, skip=()):
    return apply_rules(model, [CellFusion, LinearFold], admits=lambda key: key not in skip)


def fuse(model, skip=(), **feed):
    """Fuse a clone, and hold it to everything that any fusion promises."""
    before, fused = to_proto(model).SerializeToString(), model.clone()
    fusions = fuse_recurrent(fused, skip=skip)
    assert to_proto(model).SerializeToString() == before
    check_valid(fused)
    for items in (all_values(fused.graph), all_nodes(fused.graph)):
        names = [item.name for item in items]
        assert len(names) == len(set(names))
    for seed, value in enumerate(model.graph.inputs):
        shape = [size if isinstance(size, int) else BATCH for size in value.shape]
        feed.setdefault(value.name, random(*shape, seed=seed))
    expected, actual = run(model, **feed), run(fused, **feed)
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-5, strict=True)
    assert not any(again.applied for again in fuse_recurrent(fused.clone(), skip=skip))
    return Outcome(fused, fusions)


class Net:
    """Collects the lines of a graph's text."""

    def __init__(self, opset=17):
        self.opset, self.lines, self.constants, self._count = opset, [], {}, 0

    def _name(self):
        self._count += 1
        return f"v{self._count}"

    def op(self, op, *inputs, outputs=1, **attributes):
        names = [self._name() for _ in range(outputs)]
        settings = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        settings = f"<{settings}>" if settings else ""
        self.lines.append(f"{', '.join(names)} = {op}{settings}({', '.join(inputs)})")
        return names[0] if outputs == 1 else names

    def constant(self, data):
        self.constants[name := self._name()] = data
        return name

    def weight(self, *shape):
        return self.constant(random(*shape, seed=self._count))

    def with_axes(self, op, value, *axes):
        if self.opset < 13:
            return self.op(op, value, axes=list(axes))
        return self.op(op, value, self.constant(list(axes)))

    def slice(self, value, start, end, axis):
        if self.opset < 10:
            return self.op("Slice", value, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", value, *(self.constant([x]) for x in (start, end, axis)))

    def split(self, value, parts, axis):
        count = {"num_outputs": parts} if self.opset >= 18 else {}
        pieces = self.op("Split", value, outputs=parts, axis=axis, **count)
        return [pieces] if parts == 1 else pieces

    def stack(self, values, axis):
        return self.op("Concat", *(self.with_axes("Unsqueeze", x, axis) for x in values), axis=axis)

    def body(self, inputs, fill):
        """A subgraph's text. `fill` adds its nodes and returns its outputs as {name: type}."""
        outer, self.lines = self.lines, []
        outputs = ", ".join(f"{kind} {name}" for name, kind in fill().items())
        lines, self.lines = self.lines, outer
        return f"{self._name()}({inputs}) => ({outputs}) {{ {' '.join(lines)} }}"

    def model(self, inputs, *outputs):
        declared = ", ".join(f"float[] {name}" for name in outputs)
        text = f"g({inputs}) => ({declared}) {{ {chr(10).join(self.lines)} }}"
        model = prepared(text, self.opset, **self.constants)
        for value in model.graph.outputs:
            if value.shape is None:  # the checker wants a shape, which inference may not find
                value.shape = ir.Shape([None, None])
        return model


PRODUCTS = ["gemms", "chained_gemms", "matmuls", "sum", "concat", "concat_h_first"]
CUTS = ["split", "slice", "chunk", "reshape", "per_gate"]


class SpelledCell:
    """An LSTM cell whose every call shares one set of weights."""

    def __init__(
        self,
        net,
        width=FEATURES,
        *,
        product="gemms",
        cut="split",
        order="ifgo",
        swap=False,
        forget_bias=False,
    ):
        self.net, self.product, self.cut, self.order = net, product, cut, order
        self.swap, self.forget_bias = swap, forget_bias
        seed = len(net.constants)
        self.w, self.r = (
            random(width, 4 * HIDDEN, seed=seed),
            random(HIDDEN, 4 * HIDDEN, seed=seed + 1),
        )
        self.b = random(4 * HIDDEN, seed=seed)

    def __call__(self, x, h, c):
        """An `h` that is an array, and a `c` of None, are folded as an exporter would."""
        op = self.net.op
        gates = dict(zip(self.order, self._gates(x, h), strict=True))
        if self.forget_bias:
            gates["f"] = self._both("Add", gates["f"], self.net.constant(1.0))
        new_c = self._both("Mul", op("Sigmoid", gates["i"]), op("Tanh", gates["g"]))
        if c is not None:
            new_c = self._both("Add", self._both("Mul", op("Sigmoid", gates["f"]), c), new_c)
        return self._both("Mul", op("Sigmoid", gates["o"]), op("Tanh", new_c)), new_c

    def _both(self, op, left, right):
        return self.net.op(op, right, left) if self.swap else self.net.op(op, left, right)

    def _gates(self, x, h):
        net, starts = self.net, range(0, 4 * HIDDEN, HIDDEN)
        if self.cut == "per_gate":
            return [self._linear(x, h, slice(start, start + HIDDEN)) for start in starts]
        z = self._linear(x, h, slice(None))
        if self.cut == "slice":
            return [net.slice(z, start, start + HIDDEN, 1) for start in starts]
        if self.cut == "reshape":
            rows = net.op("Reshape", z, net.constant([-1, 4, HIDDEN]))
            return [net.op("Gather", rows, net.constant(gate), axis=1) for gate in range(4)]
        if self.cut == "chunk" and net.opset >= 13:
            size = net.op("Gather", net.op("Shape", z), net.constant([1]))
            size = net.op("Div", net.op("Add", size, net.constant([3])), net.constant([4]))
            bounds = [net.op("Mul", size, net.constant([gate])) for gate in range(5)]
            return [net.op("Slice", z, *bounds[k : k + 2], net.constant([1])) for k in range(4)]
        return net.split(z, 4, axis=-1 if self.net.opset >= 11 and self.swap else 1)

    def _linear(self, x, h, units):
        op, constant = self.net.op, self.net.constant
        w, r, b = self.w[:, units], self.r[:, units], self.b[units]
        if isinstance(h, np.ndarray):
            return self._both("Add", op("MatMul", x, constant(w)), constant(h @ r + b))
        if self.product == "gemms":
            from_x = op("Gemm", x, constant(w.T * 2), constant(b), transB=1, alpha=0.5, beta=0.5)
            return self._both("Add", from_x, op("Gemm", h, constant(r), constant(b / 2)))
        if self.product == "chained_gemms":
            return op("Gemm", x, constant(w), op("Gemm", h, constant(r), constant(b)))
        if self.product == "concat":
            return op("Gemm", op("Concat", x, h, axis=1), constant(np.vstack([w, r])), constant(b))
        if self.product == "concat_h_first":
            joined = op("MatMul", op("Concat", h, x, axis=1), constant(np.vstack([r, w])))
            return self._both("Add", joined, constant(b))
        parts = op("MatMul", x, constant(w)), op("MatMul", h, constant(r))
        if self.product == "sum" and self.net.opset >= 8:
            return op("Sum", *parts, constant(b))
        return self._both("Add", self._both("Add", *parts), constant(b))
