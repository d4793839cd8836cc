"""Two transformer blocks of any form and head size, and feeds for them."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.passes.fusion.exports.feeds import MASKS

LAYERS, LOWEST = 2, float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Blocks:
    head: int = 64
    heads: int = 4
    key_heads: int = 0
    value_head: int = 0
    width: int = 64
    fill: float | None = LOWEST
    """What the mask adds to a hidden key's score. Minus infinity comes with the NaN guard."""
    causal: bool = False
    cache: bool = False
    cross: bool = False
    rotary: bool = False
    position_bias: bool = False
    rms: bool = False

    def build(self):
        return _Builder(self).model()

    def feed(self, batch=2, length=5, past=3, mask="right", seed=0):
        """The mask `empty` hides the whole of the first row."""
        rng, past = np.random.default_rng(seed), past * (self.cache or self.cross)
        feed = {"x": rng.standard_normal((batch, length, self.width), np.float32)}
        if self.cross:
            feed["memory"] = rng.standard_normal((batch, past + length, self.width), np.float32)
        if self.fill is not None:
            places, pattern = np.arange(past + length), MASKS.get(mask, MASKS["right"])
            rows = np.int64(
                [pattern(places, len(places) * (x + 1) // (batch + 2)) for x in range(batch)]
            )
            feed["attention_mask"] = rows | ~rows.any(1, keepdims=True)
            feed["attention_mask"][0] *= mask != "empty"
        for name, (_, heads, _, head) in self.cache_shapes("past_key_values", "past").items():
            feed[name] = rng.standard_normal((batch, heads, past, head), np.float32)
        return feed

    def cache_shapes(self, prefix, length):
        widths = {"key": self.head, "value": self.value_head or self.head}
        return {
            f"{prefix}.{layer}.{kind}": ["batch", self.key_heads or self.heads, length, head]
            for layer in range(LAYERS * self.cache)
            for kind, head in widths.items()
        }


class _Builder:
    def __init__(self, form):
        self.form, self.rng, self.nodes, self.stored = form, np.random.default_rng(0), [], []

    def op(self, op_type, *operands, output=None, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(np.asarray(x)) for x in operands]
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, array):
        array = np.float32(array) if array.dtype.kind == "f" else array
        self.stored.append(numpy_helper.from_array(array, f"stored_{len(self.stored)}"))
        return self.stored[-1].name

    def model(self):
        form, op, x = self.form, self.op, "x"
        self.length = op("Gather", op("Shape", "x"), 1)
        self.total = op("Gather", op("Shape", "memory"), 1) if form.cross else self.length
        if form.cache:
            past = op("Gather", op("Shape", "past_key_values.0.key"), 2)
            self.total = op("Add", past, self.length)
        self.places = op("Range", op("Sub", self.total, self.length), self.total, 1)
        terms = [*self.score_terms()]
        for layer in range(LAYERS):
            x = op("Add", x, self.attention(self.norm(x), layer, terms))
            inner = self.linear(self.norm(x), form.width, 2 * form.width)
            gate = op("Add", op("Erf", op("Div", inner, 2**0.5)), 1.0)
            inner = op("Mul", op("Mul", inner, gate), 0.5)
            x = op("Add", x, self.linear(inner, 2 * form.width, form.width))
        op("Identity", self.norm(x), output="y")
        graph = helper.make_graph(self.nodes, "blocks", *self.interface(), self.stored)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        onnx.checker.check_model(model)
        return model

    def interface(self):
        form, info = self.form, helper.make_tensor_value_info
        total = "past + length" if form.cache else "total" if form.cross else "length"
        tokens = ["batch", "length", form.width]
        given = {"x": tokens} | form.cache_shapes("past_key_values", "past")
        given |= {"memory": ["batch", total, form.width]} if form.cross else {}
        results = {"y": tokens} | form.cache_shapes("present", total)
        inputs, outputs = (
            [info(name, TensorProto.FLOAT, shape) for name, shape in side.items()]
            for side in (given, results)
        )
        if form.fill is not None:
            inputs.append(info("attention_mask", TensorProto.INT64, ["batch", total]))
        return inputs, outputs

    def score_terms(self):
        form, op = self.form, self.op
        keys, queries = op("Range", 0, self.total, 1), op("Unsqueeze", self.places, [1])
        if form.position_bias:
            distance = op("Min", op("Abs", op("Sub", keys, queries)), 7)
            by_head = op("Gather", self.rng.normal(0, 2, (form.heads, 8)), distance, axis=1)
            yield op("Unsqueeze", by_head, [0])
        if form.fill is not None:
            seen = op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
            if form.causal:
                seen = op("And", op("LessOrEqual", keys, queries), seen)
            yield op("Where", seen, 0.0, form.fill)

    def linear(self, x, rows, columns):
        product = self.op("MatMul", x, self.rng.normal(0, rows**-0.5, (rows, columns)))
        return self.op("Add", product, self.rng.normal(0, 0.2, columns))

    def norm(self, x):
        op, scale = self.op, self.rng.uniform(0.5, 1.5, self.form.width)
        if not self.form.rms:
            return op("LayerNormalization", x, scale, self.rng.normal(0, 0.2, len(scale)))
        mean = op("ReduceMean", op("Pow", x, 2.0), axes=[-1])
        return op("Mul", op("Div", x, op("Sqrt", op("Add", mean, 1e-5))), scale)

    def rotated(self, x):
        op, half = self.op, self.form.head // 2
        places = op("Unsqueeze", op("Cast", self.places, to=TensorProto.FLOAT), [1])
        angles = op("Mul", places, 1e4 ** -(np.arange(half) / half))
        angles = op("Concat", angles, angles, axis=-1)
        first, second = (op("Slice", x, [at], [at + half], [3]) for at in (0, half))
        turned = op("Concat", op("Neg", second), first, axis=-1)
        return op("Add", op("Mul", x, op("Cos", angles)), op("Mul", turned, op("Sin", angles)))

    def operand(self, x, kind, layer):
        form, op = self.form, self.op
        heads = form.heads if kind == "query" else form.key_heads or form.heads
        head = (kind == "value" and form.value_head) or form.head
        x = op("Reshape", self.linear(x, form.width, heads * head), [0, 0, heads, head])
        x = op("Transpose", x, perm=[0, 2, 1, 3])
        if form.rotary and kind != "value":
            x = self.rotated(x)
        if form.cache and kind != "query":
            name = f"{layer}.{kind}"
            x = op("Concat", f"past_key_values.{name}", x, axis=2, output=f"present.{name}")
        if heads < form.heads:
            x = op("Expand", op("Unsqueeze", x, [2]), [1, 1, form.heads // heads, 1, 1])
            x = op("Reshape", x, [0, form.heads, -1, head])
        return x

    def attention(self, x, layer, terms):
        form, op = self.form, self.op
        query = self.operand(x, "query", layer)
        key, value = (
            self.operand("memory" if form.cross else x, y, layer) for y in ("key", "value")
        )
        scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
        scores = op("Mul", scores, form.head**-0.5)
        for term in terms:
            scores = op("Add", scores, term)
        shares = op("Softmax", scores, axis=-1)
        if form.fill == -np.inf:
            shares = op("Where", op("IsNaN", shares), 0.0, shares)
        mixed = op("Transpose", op("MatMul", shares, value), perm=[0, 2, 1, 3])
        joined = form.heads * (form.value_head or form.head)
        return self.linear(op("Reshape", mixed, [0, 0, joined]), joined, form.width)
