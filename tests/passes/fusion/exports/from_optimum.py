"""Decoders with a key-value cache, for Optimum's exporter."""

import functools
import tempfile
from pathlib import Path

import onnx
import transformers
from from_torch import (
    BLOCKS,
    HEADS,
    INNER,
    POSITIONS,
    VOCABULARY,
    WIDTH,
    llama_config,
    randomise,
    t5_config,
)
from optimum.exporters.onnx import onnx_export_from_model


def export(build, task, file):
    with tempfile.TemporaryDirectory() as folder:
        model = randomise(build())
        onnx_export_from_model(model, folder, task=f"{task}-with-past", do_validation=False)
        return onnx.load(Path(folder, file))


def gpt2():
    config = transformers.GPT2Config(VOCABULARY, POSITIONS, WIDTH, BLOCKS, HEADS, INNER)
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(llama_config())


def t5():
    return transformers.T5ForConditionalGeneration(t5_config(heads=2, decoder_start_token_id=0))


RECIPES = {
    "optimum_gpt2": (gpt2, "text-generation", "model.onnx"),
    "optimum_llama": (llama, "text-generation", "model.onnx"),
    "optimum_t5_decoder": (t5, "text2text-generation", "decoder_with_past_model.onnx"),
    "optimum_t5_merged": (t5, "text2text-generation", "decoder_model_merged.onnx"),
}
EXPORTS = {name: functools.partial(export, *recipe) for name, recipe in RECIPES.items()}
