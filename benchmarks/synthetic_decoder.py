"""A Llama of a chosen size with random weights, and the interface of Optimum's exports.

Usage: python -m benchmarks.synthetic_decoder FOLDER
"""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.synthetic import moved_out

PASSAGES, PASSAGE_TOKENS = 8, 48
# The logits' standard deviation, for a distribution that is neither flat nor certain.
_LOGIT_SPREAD = 3.0
_ROPE_BASE = 500_000
_LAST = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Size:
    """By default Llama-3.2-1B's."""

    hidden: int = 2048
    mlp: int = 8192
    layers: int = 16
    heads: int = 32
    cache_heads: int = 8
    vocabulary: int = 128_256

    @property
    def head(self) -> int:
        return self.hidden // self.heads


def write_decoder(folder: Path, size: Size) -> None:
    """model.onnx with its weights in model.data, tokenizer.json and calib.txt."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.data").unlink(missing_ok=True)
    onnx.save(_Llama(size, folder / "model.data").build(), folder / "model.onnx")
    words = [f"w{index}" for index in range(size.vocabulary)]
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    passages = np.random.default_rng(1).choice(words, (PASSAGES, PASSAGE_TOKENS))
    (folder / "calib.txt").write_text("".join(" ".join(x) + "\n" for x in passages))


class _Llama:
    def __init__(self, size: Size, data_file: Path) -> None:
        self.size, self.data_file, self.rng = size, data_file, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._numbers = itertools.count()

    def build(self) -> onnx.ModelProto:
        size = self.size
        table = self._weight("embed_tokens", (size.vocabulary, size.hidden), 1)
        x = self._op("Gather", table, "input_ids")
        mask, rotation = self._mask(), self._rotation()
        for layer in range(size.layers):
            x = self._op("Add", x, self._attention(self._norm(x), layer, mask, rotation))
            x = self._op("Add", x, self._mlp(self._norm(x), layer))
        # Random signs, or a tied table would predict each token to follow itself.
        gain = self.rng.permutation(np.resize([-1, 1], size.hidden)) * _LOGIT_SPREAD
        x = self._norm(x, gain / np.sqrt(size.hidden))
        self._op("MatMul", x, self._op("Transpose", table, perm=[1, 0]), output="logits")
        graph = helper.make_graph(self.nodes, "decoder", *self._interface(), self.tensors)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])

    def _interface(self) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
        size, declare = self.size, helper.make_tensor_value_info
        new, past = "sequence_length", "past_sequence_length"
        both = f"{past} + {new}"

        def cache(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            shape = ["batch_size", size.cache_heads, length, size.head]
            parts = itertools.product(range(size.layers), ("key", "value"))
            return [declare(f"{prefix}.{n}.{part}", TensorProto.FLOAT, shape) for n, part in parts]

        lengths = {"input_ids": new, "attention_mask": both, "position_ids": new}
        tokens = [declare(x, TensorProto.INT64, ["batch_size", n]) for x, n in lengths.items()]
        logits = declare("logits", TensorProto.FLOAT, ["batch_size", new, size.vocabulary])
        return [*tokens, *cache("past_key_values", past)], [logits, *cache("present", both)]

    def _mask(self) -> str:
        op = self._op
        total = op("Squeeze", op("Shape", "attention_mask", start=1))
        past = op("Sub", total, op("Squeeze", op("Shape", "input_ids", start=1)))
        queries = op("Unsqueeze", op("Range", past, total, 1), [1])
        causal = op("LessOrEqual", op("Range", 0, total, 1), queries)
        kept = op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
        return op("Where", op("And", causal, kept), 0.0, np.finfo(np.float32).min)

    def _rotation(self) -> tuple[str, str]:
        op, head = self._op, self.size.head
        positions = op("Unsqueeze", op("Cast", "position_ids", to=TensorProto.FLOAT), [1, 3])
        angles = op("Mul", positions, np.tile(_ROPE_BASE ** -(np.arange(0, head, 2) / head), 2))
        return op("Cos", angles), op("Sin", angles)

    def _attention(self, x: str, layer: int, mask: str, rotation: tuple[str, str]) -> str:
        op, size = self._op, self.size

        def project(name: str, heads: int) -> str:
            flat = self._linear(x, f"{layer}.{name}_proj", size.hidden, heads * size.head)
            return op("Transpose", op("Reshape", flat, [0, 0, heads, size.head]), perm=[0, 2, 1, 3])

        def rotate(y: str) -> str:
            half = [size.head // 2]
            low, high = op("Slice", y, [0], half, [3]), op("Slice", y, half, [_LAST], [3])
            turned = op("Concat", op("Neg", high), low, axis=3)
            return op("Add", op("Mul", y, rotation[0]), op("Mul", turned, rotation[1]))

        def remember(y: str, part: str) -> str:
            name = f"{layer}.{part}"
            present = op("Concat", f"past_key_values.{name}", y, axis=2, output=f"present.{name}")
            groups = [1, 1, size.heads // size.cache_heads, 1, 1]
            repeated = op("Expand", op("Unsqueeze", present, [2]), groups)
            return op("Reshape", repeated, [0, size.heads, -1, size.head])

        query = rotate(project("q", size.heads))
        key = remember(rotate(project("k", size.cache_heads)), "key")
        value = remember(project("v", size.cache_heads), "value")
        scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
        weights = op("Softmax", op("Add", op("Mul", scores, size.head**-0.5), mask), axis=-1)
        heads = op("Transpose", op("MatMul", weights, value), perm=[0, 2, 1, 3])
        return self._branch_end(op("Reshape", heads, [0, 0, -1]), f"{layer}.o_proj", size.hidden)

    def _mlp(self, x: str, layer: int) -> str:
        op, size = self._op, self.size
        gate = self._linear(x, f"{layer}.gate_proj", size.hidden, size.mlp)
        up = self._linear(x, f"{layer}.up_proj", size.hidden, size.mlp)
        gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        return self._branch_end(gated, f"{layer}.down_proj", size.mlp)

    def _branch_end(self, x: str, name: str, width: int) -> str:
        """Small, as random layers would otherwise amplify each other's rounding errors."""
        return self._linear(x, name, width, self.size.hidden, 0.5 / np.sqrt(self.size.layers))

    def _norm(self, x: str, gain: np.ndarray | None = None) -> str:
        op = self._op
        mean_square = op("ReduceMean", op("Pow", x, 2.0), [-1])
        normed = op("Mul", x, op("Div", 1.0, op("Sqrt", op("Add", mean_square, 1e-5))))
        if gain is None:
            gain = self.rng.normal(1, 0.1, self.size.hidden)
        return op("Mul", gain, normed)

    def _linear(self, x: str, name: str, rows: int, columns: int, gain: float = 1) -> str:
        weight = self._weight(f"layers.{name}", (rows, columns), gain / np.sqrt(rows))
        return self._op("MatMul", x, weight, output=f"layers.{name}")

    def _weight(self, layer: str, shape: tuple[int, int], deviation: float) -> str:
        array = self.rng.standard_normal(shape, np.float32)
        array *= np.float32(deviation)
        self.tensors.append(moved_out(array, f"{layer}.weight", self.data_file))
        return self.tensors[-1].name

    def _op(self, kind: str, *operands: object, output: str = "", **attributes: object) -> str:
        """Operands that are not names become constants."""
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        output = output or f"{kind}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], f"/{output}", **attributes))
        return output

    def _constant(self, value: object) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.tensors.append(numpy_helper.from_array(array, f"constant_{next(self._numbers)}"))
        return self.tensors[-1].name


if __name__ == "__main__":
    write_decoder(Path(sys.argv[1]), Size())
