"""A tiny causal language model with a tokenizer and text, as exporters leave them in a folder."""

import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

from lpconvert.graph.serde import from_proto
from lpconvert.passes.prepare import prepare

VOCABULARY, HIDDEN, INNER, HEADS, HEAD, POSITIONS = 256, 64, 128, 4, 16, 128
_SYLLABLES = ["".join(x) for x in itertools.product("bdklmnst", "aeio")]
WORDS = ["<pad>", "<unk>", *map("".join, itertools.product(_SYLLABLES, repeat=2))][:VOCABULARY]


def write_decoder(folder, passages=16, **options):
    """model.onnx, tokenizer.json and calib.txt. Returns the model's path."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(decoder(**options), folder / "model.onnx")
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "calib.txt").write_text("".join(f"{line}\n" for line in text_lines(passages)))
    return folder / "model.onnx"


def tokenizer(words=WORDS):
    """One token for each word."""
    result = Tokenizer(models.WordLevel({x: at for at, x in enumerate(words)}, unk_token="<unk>"))
    result.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return result


def text_lines(count, seed=0, shortest=12, longest=32):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(shortest, longest + 1, count)
    return [" ".join(rng.choice(WORDS[2:], length)) for length in lengths]


def loaded(proto):
    model = from_proto(proto)
    prepare(model)
    return model


def renamed(proto, **names):
    """With these words replaced in every name."""
    text = onnx.printer.to_text(proto)
    for old, new in names.items():
        text = text.replace(old, new)
    return onnx.parser.parse_model(text)


def decoder(
    *,
    cache=True,
    gemm=False,
    merged=False,
    builder=False,
    head_size=HEAD,
    length=None,
    ids=np.int64,
    layers=2,
    seed=0,
):
    """A ModelProto in Optimum's interface. Every variant of a seed computes the same logits.

    gemm: layers are Gemm between Reshapes, as in GPT-2.
    merged: an If on use_cache_branch, whose first branch ignores the cache.
    builder: GroupQueryAttention and no position_ids. `head_size` may be a name.
    length: the fixed number of tokens that a call takes.
    """
    net = _Net(seed, layers, gemm, builder)
    tokens = ["batch_size", length or "sequence_length"]
    total = "past_sequence_length + sequence_length" if cache else tokens[1]
    total = "total_sequence_length" if builder else total
    whole, real = helper.np_dtype_to_tensor_dtype(np.dtype(ids)), TensorProto.FLOAT
    info = helper.make_tensor_value_info
    inputs = [info("input_ids", whole, tokens), info("attention_mask", whole, [tokens[0], total])]
    inputs += [] if builder else [info("position_ids", whole, tokens)]
    outputs = [info("logits", real, [*tokens, VOCABULARY])]
    for name in (f"{at}.{x}" for at in range(layers * cache) for x in ("key", "value")):
        past = [tokens[0], HEADS, "past_sequence_length", head_size]
        inputs.append(info(f"past_key_values.{name}", real, past))
        outputs.append(info(f"present.{name}", real, [tokens[0], HEADS, total, head_size]))
    names = [x.name for x in outputs]
    if merged:
        inputs.append(info("use_cache_branch", TensorProto.BOOL, [1]))
        branches = {}
        for branch, has_past in ("else_branch", False), ("then_branch", True):
            nodes = net.forward(f"/{branch}", has_past, [f"{branch}.{x}" for x in names])
            results = [helper.make_value_info(f"{branch}.{x.name}", x.type) for x in outputs]
            branches[branch] = helper.make_graph(nodes, branch, [], results)
        nodes = [helper.make_node("If", ["use_cache_branch"], names, "optimum::if", **branches)]
    else:
        nodes = net.forward("", cache, names)
    used = [numpy_helper.from_array(x, name) for name, x in net.used.items()]
    imports = [helper.make_opsetid("", 17)] + [helper.make_opsetid("com.microsoft", 1)] * builder
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, used)
    return helper.make_model(graph, opset_imports=imports, ir_version=8)


class _Net:
    def __init__(self, seed, layers, gemm, builder):
        self.layers, self.gemm, self.builder = layers, gemm, builder
        rng = np.random.default_rng(seed)
        table = rng.standard_normal((VOCABULARY, HIDDEN)) * 0.35
        self.weights = {"embed_tokens.weight": table, "lm_head.weight": table.T}
        self.weights["embed_positions.weight"] = rng.standard_normal((POSITIONS, HIDDEN)) * 0.2
        shapes = {f"{x}_proj": (HIDDEN, HIDDEN) for x in "qkvo"}
        shapes |= {"up_proj": (HIDDEN, INNER), "down_proj": (INNER, HIDDEN)}
        for at, (name, shape) in itertools.product(range(layers), shapes.items()):
            self.weights[f"layers.{at}.{name}.weight"] = rng.normal(0, shape[0] ** -0.5, shape)
        for name in ("norm", *(f"layers.{at}.norm{x}" for at in range(layers) for x in (1, 2))):
            self.weights[f"{name}.weight"] = rng.uniform(0.8, 1.2, HIDDEN)
        self.used = {}

    def op(self, op_type, *inputs, name=None, outputs=None, **attributes):
        """Inputs are names of values or weights, or else constants."""
        name = f"{self.scope}/{name or f'{op_type}_{len(self.nodes)}'}"
        outputs = outputs or [f"{name}_output"]
        self.nodes.append(
            helper.make_node(op_type, map(self._named, inputs), outputs, name, **attributes)
        )
        return outputs[0]

    def _named(self, value):
        name = value if isinstance(value, str) else f"constant_{value!r}"
        if name in self.weights or name is not value:
            array = np.asarray(self.weights.get(name, value))
            self.used[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def linear(self, x, name):
        weight = f"{name}.weight"
        if not self.gemm:
            return self.op("MatMul", x, weight, name=f"{name}/MatMul")
        rows, columns = self.weights[weight].shape
        self.weights[f"{name}.bias"] = np.zeros(columns)
        flat = self.op("Reshape", x, [-1, rows])
        result = self.op("Gemm", flat, weight, f"{name}.bias", name=f"{name}/Gemm")
        shape = self.op("Concat", self.op("Shape", x, end=2), [columns], axis=0)
        return self.op("Reshape", result, shape)

    def norm(self, x, name):
        mean = self.op("ReduceMean", self.op("Pow", x, 2.0), axes=[-1])
        scaled = self.op("Div", x, self.op("Sqrt", self.op("Add", mean, 1e-5)))
        return self.op("Mul", scaled, f"{name}.weight")

    def forward(self, scope, has_past, outputs):
        self.scope, self.nodes, op = scope, [], self.op
        length = op("Gather", op("Shape", "input_ids"), 1)
        total = op("Gather", op("Shape", "attention_mask"), 1)
        places = op("Range", op("Sub", total, length), total, 1)
        x = op("Gather", "embed_tokens.weight", "input_ids", name="embed_tokens/Gather")
        positions = places if self.builder else "position_ids"
        x = op("Add", x, op("Gather", "embed_positions.weight", positions))
        mask = self.lengths(total) if self.builder else self.causal_mask(places, total)
        for at in range(self.layers):
            layer, normed = f"layers.{at}", self.norm(x, f"layers.{at}.norm1")
            qkv = [self.linear(normed, f"{layer}.{name}_proj") for name in "qkv"]
            past = [f"past_key_values.{at}.{name}" * has_past for name in ("key", "value")]
            attend = self.grouped_attention if self.builder else self.attention
            mixed = attend(*qkv, past, outputs[1 + 2 * at : 3 + 2 * at], mask)
            x = op("Add", x, self.linear(mixed, f"{layer}.o_proj"))
            inner = self.linear(self.norm(x, f"{layer}.norm2"), f"{layer}.up_proj")
            inner = op("Mul", inner, op("Sigmoid", inner))
            x = op("Add", x, self.linear(inner, f"{layer}.down_proj"))
        op("MatMul", self.norm(x, "norm"), "lm_head.weight", name="lm_head", outputs=outputs[:1])
        return self.nodes

    def causal_mask(self, places, total):
        op = self.op
        is_earlier = op("LessOrEqual", op("Range", 0, total, 1), op("Unsqueeze", places, [1]))
        is_real = op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
        return op("Where", op("And", is_earlier, is_real), 0.0, float(np.finfo(np.float32).min))

    def attention(self, query, key, value, past, present, mask):
        op = self.op
        query, *new = (
            op("Transpose", op("Reshape", x, [0, 0, HEADS, HEAD]), perm=[0, 2, 1, 3])
            for x in (query, key, value)
        )
        for at, name in enumerate(present):
            parts = [x for x in (past[at], new[at]) if x]
            new[at] = op("Concat", *parts, axis=2, outputs=[name])
        scores = op("MatMul", query, op("Transpose", new[0], perm=[0, 1, 3, 2]))
        shares = op("Softmax", op("Add", op("Mul", scores, HEAD**-0.5), mask), axis=-1)
        mixed = op("Transpose", op("MatMul", shares, new[1]), perm=[0, 2, 1, 3])
        return op("Reshape", mixed, [0, 0, HIDDEN])

    def lengths(self, total):
        mask = self.op("Cast", "attention_mask", to=TensorProto.INT64)
        last = self.op("Sub", self.op("ReduceSum", mask, [1], keepdims=0), 1)
        return [self.op("Cast", x, to=TensorProto.INT32) for x in (last, total)]

    def grouped_attention(self, query, key, value, past, present, lengths):
        outputs = [f"{self.scope}/attention_{len(self.nodes)}", *present]
        settings = {"domain": "com.microsoft", "num_heads": HEADS, "kv_num_heads": HEADS}
        inputs = query, key, value, *past, *lengths
        return self.op("GroupQueryAttention", *inputs, outputs=outputs, **settings)
