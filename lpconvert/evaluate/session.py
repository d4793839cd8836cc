"""Open a model so that its results show its real rounding."""

import re
from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.masks import masked_scores
from lpconvert.analysis.norm_fusion import mixed_norms
from lpconvert.errors import RunError
from lpconvert.graph.edit import remove_unused
from lpconvert.graph.op_traits import ADDITIONS, ATTENTIONS, WHERE_OPSET
from lpconvert.graph.walk import (
    HALF_TYPES,
    all_values,
    is_op,
    is_tensor_of,
    name_of,
    opset_of,
    producer_of,
)
from lpconvert.passes.emulate_half import emulate_half
from lpconvert.passes.emulate_tf32 import emulate_tf32, tf32_operands
from lpconvert.passes.exact_block_products import exact_block_products
from lpconvert.passes.fold_dequantize import with_dequantized_weights
from lpconvert.passes.inner_values import fused_nodes, with_inner_values
from lpconvert.passes.spell_out_recurrent import plain_recurrent_nodes, spell_out_recurrent
from lpconvert.runtime import Runtime, Session
from lpconvert.target import Target

_FP32, _FP16, _BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16
_BETWEEN_NODES = "16-bit rounding between nodes"
_AT_EACH_STEP = "rounding at each step of a recurrent layer, doubled as a margin for its kernel"
_IN_TF32 = "TF32 in fp32 products"
_NO_KERNEL = re.compile("Could not find an implementation|Failed to find kernel")


def needs_emulation(model: ir.Model, runtime: Runtime, target: Target | None = None) -> bool:
    """Whether running `model` as it is would hide its rounding, or could not be done at all."""
    return bool(emulated_rounding(model, runtime, target))


def emulated_rounding(model: ir.Model, runtime: Runtime, target: Target | None = None) -> list[str]:
    """What `open_faithfully` has to emulate, in the report's words."""
    if runtime.is_gpu:  # numpy has no bf16 to feed or fetch
        interface = (*model.graph.inputs, *model.graph.outputs)
        return [_BETWEEN_NODES] * any(is_tensor_of(x, _BF16) for x in interface)
    computes_in_half = any(
        value.dtype == _BF16 or (value.dtype == _FP16 and not _is_stored_data(value))
        for value in all_values(model.graph)
    )
    found = {_BETWEEN_NODES: computes_in_half}
    if target is not None:
        found[_IN_TF32] = target.tf32 and any(tf32_operands(model))
        if target.rounds_each_step:
            steps = plain_recurrent_nodes(model)
            found[_AT_EACH_STEP] = any(is_tensor_of(x.inputs[0], *HALF_TYPES) for x in steps)
    return [rounding for rounding, is_present in found.items() if is_present]


def open_faithfully(model: ir.Model, runtime: Runtime, target: Target | None = None) -> Session:
    """A session whose results show the real rounding of a prepared, typed model.

    Without a target, products and recurrent kernels are taken to be exact inside.
    """
    runtime = replace(runtime, tf32=target is not None and target.tf32)
    if not (rounding := emulated_rounding(model, runtime, target)):
        return runtime.open(model, optimise=_is_rewritten_on(target))
    if target is None or target.computes_in_half:
        model = exact_block_products(model)
    in_steps: set[str] = set()
    if _IN_TF32 in rounding or _AT_EACH_STEP in rounding:
        model = model.clone()
        in_steps = spell_out_recurrent(model)
    if _IN_TF32 in rounding:
        attentions = (x for x in fused_nodes(model, _FP32) if is_op(x, *ATTENTIONS))
        model = with_inner_values(model, attentions).model
        remove_unused(model)
        emulate_tf32(model)
    model = with_dequantized_weights(model)
    model = with_inner_values(model, fused_nodes(model, *HALF_TYPES)).model
    # Plain rounding at each step costs 1 to 5 dB where cuDNN, on an H100, lost 3 to 8.5. With its
    # error doubled, the three recurrent models that were measured there lose as much or more.
    return runtime.open(emulate_half(model, in_steps, _fp16_mask_sums(model)), optimise=False)


def _is_rewritten_on(target: Target | None) -> bool:
    """Whether ONNX Runtime may be what loads the model, so that its rewrites matter."""
    return target is None or not target.builds_engine


def _fp16_mask_sums(model: ir.Model) -> set[str]:
    scores = masked_scores(model) if opset_of(model) >= WHERE_OPSET else ()
    return {name_of(x) for x in scores if x.dtype == _FP16 and producer_of(x, *ADDITIONS)}


def check_loads(model: ir.Model, runtime: Runtime, target: Target | None) -> None:
    """Raise RunError if ONNX Runtime's rewrites break the model. None stands for any target."""
    try:
        runtime.open(model, optimise=_is_rewritten_on(target))
    except RunError as error:
        # The CPU has few bf16 kernels, but they are looked for only after all the rewrites.
        has_bf16 = any(value.dtype == _BF16 for value in all_values(model.graph))
        if runtime.is_gpu or not (has_bf16 and _NO_KERNEL.search(str(error))):
            raise
    if not runtime.is_gpu and (target is None or target.half_ops == "kernels"):
        _check_norms(model)


def _check_norms(model: ir.Model) -> None:
    """Some norms are fused only once they are assigned to a GPU, which no load here can show."""
    for norm in mixed_norms(model):
        if norm.is_certain and _BF16 in norm.dtypes:
            raise RunError(
                f"On CUDA, ONNX Runtime fuses the norm at '{norm.scaling.name}' with its Casts "
                "into a node of two types, for which it has no kernel."
            )


def _is_stored_data(value: ir.Value) -> bool:
    if producer := producer_of(value, "Gather", "Transpose"):
        return is_constant(producer.inputs[0])
    return value.is_initializer()
