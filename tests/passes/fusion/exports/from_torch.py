"""Models for PyTorch's two exporters, TorchScript and dynamo."""

import functools
import io
import math
from unittest import mock

import onnx
import torch
import transformers
from torch import nn
from torch.nn import functional

BLOCKS, HEADS, HEAD, WIDTH, INNER, VOCABULARY, POSITIONS = 2, 3, 8, 24, 40, 32, 64
LAYER = {"dropout": 0.0, "batch_first": True}
TOKENS = "input_ids", "attention_mask"


def randomise(module):
    """Default weights give zero biases, unit scales and nearly uniform attention."""
    torch.manual_seed(0)
    for owner in module.modules():
        for name, weight in owner.named_parameters(recurse=False):
            if "Norm" in type(owner).__name__ and name == "weight":
                nn.init.uniform_(weight, 0.5, 1.5)
            elif weight.ndim == 1:
                nn.init.normal_(weight, std=0.2)
            else:
                nn.init.normal_(weight, std=1 if type(owner) is nn.Embedding else WIDTH**-0.5)
    return module.eval()


class Pretrained(nn.Module):
    def __init__(self, model, **fixed):
        super().__init__()
        self.model, self.fixed = model, fixed

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **self.fixed)[0]


def sizes(**changes):
    return {
        "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": INNER,
        "num_hidden_layers": BLOCKS, "num_attention_heads": HEADS,
        "max_position_embeddings": POSITIONS,
    } | changes  # fmt: skip


def bert(attention):
    config = transformers.BertConfig(**sizes(), attn_implementation=attention)
    return Pretrained(transformers.BertModel(config, add_pooling_layer=False))


def t5_config(heads=HEADS, **options):
    return transformers.T5Config(
        vocab_size=VOCABULARY, d_model=heads * HEAD, d_kv=HEAD, d_ff=INNER, num_layers=BLOCKS,
        num_heads=heads, relative_attention_num_buckets=8, relative_attention_max_distance=16,
        attn_implementation="eager", **options,
    )  # fmt: skip


def llama_config():
    grouped = sizes(hidden_size=4 * HEAD, intermediate_size=24, num_attention_heads=4)
    return transformers.LlamaConfig(**grouped, num_key_value_heads=2)


class Encoder(nn.Module):
    """A packed in-projection, with the sequence first inside."""

    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, INNER, **LAYER, **options)
        self.encoder = nn.TransformerEncoder(layer, BLOCKS, enable_nested_tensor=False)

    def forward(self, x, attention_mask):
        return self.encoder(x, src_key_padding_mask=attention_mask == 0)


class Decoder(nn.Module):
    """Causal self attention, then cross attention to a padded memory."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerDecoderLayer(2 * HEAD, 2, INNER, **LAYER)
        self.decoder = nn.TransformerDecoder(layer, BLOCKS)

    def forward(self, x, encoder_hidden_states, encoder_attention_mask):
        causal = torch.full((x.size(1), x.size(1)), -math.inf).triu(1)
        return self.decoder(
            x, encoder_hidden_states, tgt_mask=causal, tgt_is_causal=False,
            memory_key_padding_mask=encoder_attention_mask == 0,
        )  # fmt: skip


class Block(nn.Module):
    """A pre-norm block with one product for queries, keys and values."""

    def __init__(self, activation):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, INNER), activation, nn.Linear(INNER, WIDTH))

    def forward(self, x, *mask):
        heads = self.attend(self.qkv(self.norm1(x)), *mask)
        x = x + self.proj(heads.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.norm2(x))


def split_heads(qkv):
    batch, length, _ = qkv.shape
    return [x.view(batch, length, HEADS, HEAD).transpose(1, 2) for x in qkv.split(WIDTH, 2)]


class VitBlock(Block):
    def attend(self, qkv):
        batch, length, _ = qkv.shape
        q, k, v = qkv.reshape(batch, length, 3, HEADS, HEAD).permute(2, 0, 3, 1, 4).unbind(0)
        return ((q * HEAD**-0.5) @ k.transpose(-2, -1)).softmax(-1) @ v


class GptBlock(Block):
    def __init__(self, activation):
        super().__init__(activation)
        self.register_buffer("past", torch.ones(1, 1, POSITIONS, POSITIONS).tril())

    def attend(self, qkv):
        (q, k, v), length = split_heads(qkv), qkv.size(1)
        scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(HEAD))
        return scores.masked_fill(self.past[:, :, :length, :length] == 0, -math.inf).softmax(-1) @ v


class SdpaBlock(Block):
    def attend(self, qkv, mask):
        return functional.scaled_dot_product_attention(*split_heads(qkv), mask[:, None, None] != 0)


class Stack(nn.Module):
    def __init__(self, block, activation):
        super().__init__()
        self.blocks = nn.ModuleList(block(activation) for _ in range(BLOCKS))

    def forward(self, x, attention_mask=None):
        for block in self.blocks:
            x = block(x) if attention_mask is None else block(x, attention_mask)
        return x


def examples(names, width):
    ids, memory = torch.randint(VOCABULARY, (2, 5)), torch.randn(2, 7, width)
    masks = [(torch.arange(n) < torch.tensor([[n], [3]])).long() for n in (5, 7)]
    known = {"input_ids": ids, "x": torch.randn(2, 5, width), "attention_mask": masks[0]}
    known |= {"encoder_hidden_states": memory, "encoder_attention_mask": masks[1]}
    axes = {name: {0: "batch", 1: "memory" if "encoder" in name else "length"} for name in names}
    return tuple(known[name] for name in names), axes


def unflatten_last(x, _axis, sizes):
    """With its own `unflatten`, TorchScript freezes the length inside nn.MultiheadAttention."""
    return x.reshape(*x.shape[:-1], *sizes)


@mock.patch.object(torch.Tensor, "unflatten", unflatten_last)
def torchscript(build, names, opset, width=WIDTH):
    (inputs, axes), file = examples(names, width), io.BytesIO()
    torch.onnx.export(
        randomise(build()), inputs, file, input_names=[*names], output_names=["y"], dynamo=False,
        dynamic_axes=axes | {"y": {0: "batch", 1: "length"}}, opset_version=opset,
    )  # fmt: skip
    return onnx.load_from_string(file.getvalue())


def dynamo(build, names):
    inputs, axes = examples(names, WIDTH)
    return torch.onnx.export(
        randomise(build()), inputs, input_names=[*names], output_names=["y"], dynamo=True,
        dynamic_shapes=list(axes.values()), opset_version=18, verbose=False,
    ).model_proto  # fmt: skip


def t5_encoder():
    return Pretrained(transformers.T5EncoderModel(t5_config()))


def llama():
    return Pretrained(transformers.LlamaForCausalLM(llama_config()), use_cache=False)


PADDED, CROSS = ("x", "attention_mask"), ("x", "encoder_hidden_states", "encoder_attention_mask")
RECIPES = {
    "torchscript_bert_eager": (torchscript, lambda: bert("eager"), TOKENS, 12),
    "torchscript_bert_sdpa": (torchscript, lambda: bert("sdpa"), TOKENS, 14),
    "torchscript_encoder": (torchscript, Encoder, PADDED, 17),
    "torchscript_decoder": (torchscript, Decoder, CROSS, 17, 2 * HEAD),
    "torchscript_vit": (torchscript, lambda: Stack(VitBlock, nn.GELU()), ("x",), 13),
    "torchscript_nanogpt": (torchscript, lambda: Stack(GptBlock, nn.GELU("tanh")), ("x",), 17),
    "dynamo_bert": (dynamo, lambda: bert("sdpa"), TOKENS),
    "dynamo_encoder": (dynamo, lambda: Encoder(norm_first=True, activation="gelu"), PADDED),
    "dynamo_t5_encoder": (dynamo, t5_encoder, TOKENS),
    "dynamo_llama": (dynamo, llama, TOKENS),
    "dynamo_sdpa": (dynamo, lambda: Stack(SdpaBlock, nn.SiLU()), PADDED),
}
EXPORTS = {name: functools.partial(*recipe) for name, recipe in RECIPES.items()}
