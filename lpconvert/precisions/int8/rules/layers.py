"""Decide each layer: integer arithmetic, float arithmetic on stored int8, or plain float."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.analysis.layers import Layer, LayerKind, Weight, written_op
from lpconvert.analysis.masks import MASK
from lpconvert.graph.op_traits import PRODUCTS
from lpconvert.graph.walk import input_at, is_op, op_name
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.settings.policy import OpList, Override, Policy
from lpconvert.target import Int8Conventions, with_input

# Below these, scales take most of what int8 would save.
_MIN_STORED_ELEMENTS, _MIN_STORED_K = 128, 4
_LENGTHS_SLOT = 4

_lowered = partial(Decision, Precision.INT8, Reason.ALLOW)
_QUANTIZED = _lowered("It runs on 8-bit integers.")
_TABLE = _lowered("Its table is stored in int8, with a scale per row.")
_IN_FP8 = Decision(Precision.FP8, Reason.ALLOW, "It runs on 8-bit floats.")
_HALF_OF_LSTM = _lowered(
    "Its input product runs on 8-bit integers, and its recurrent one in float."
)
_NO_FP8_FORM = Decision(
    Precision.FP32, Reason.TARGET, "Only matrix products take fp8. The rest is fp16."
)
_MATRIX_PRODUCTS = (LayerKind.DENSE, LayerKind.BATCHED, LayerKind.WEIGHT_FIRST, LayerKind.PRODUCT)
_DYNAMIC_LSTM = _lowered("It runs on 8-bit integers, and finds activation scales at run time.")
DYNAMIC = replace(_DYNAMIC_LSTM, reason=Reason.DYNAMIC)
DENIED = Decision(Precision.FP32, Reason.DENY, "The op lists keep it in float.")
COMPUTED_WEIGHTS = "Its weights are computed or fed at run time, and not stored."


def why_no_int8_form(node: ir.Node) -> str:
    if is_op(node, "Einsum"):
        return "Its equation is not that of a dense layer with one stored weight."
    if is_op(node, *PRODUCTS) and not any(map(is_constant, node.inputs[:2])):
        return COMPUTED_WEIGHTS
    return "It has no int8 form."


def in_float(layer: Layer, storage: Precision, reason: Reason, detail: str) -> Decision:
    """Float arithmetic, on weights stored in 8 bits where that saves space."""
    is_worthwhile = any(
        weight.size >= _MIN_STORED_ELEMENTS and weight.layout.k >= _MIN_STORED_K
        for weight in layer.weights
    )
    return Decision(Precision.FP32, reason, detail, storage if is_worthwhile else None)


def _weight_peaks(layer: Layer) -> list[float]:
    return [float(np.maximum(-x.min(), x.max())) for x in map(Weight.array, layer.weights)]


def fits_fp16(layer: Layer) -> bool:
    half = HALF_FORMATS[Precision.FP16]
    return all(peak == 0 or half.smallest <= peak <= half.largest for peak in _weight_peaks(layer))


def decide_layer(
    layer: Layer,
    policy: Policy,
    conventions: Int8Conventions,
    pinned: Decision | None,
    *,
    weights_only: bool,
) -> Decision:
    """Whether it may run on integers, speed aside. A `pinned` decision yields only to the user."""
    op, precision = written_op(layer.node), conventions.precision
    override = policy.override(layer.name, op)
    if override is Override.EXCLUDE:
        return Decision(Precision.FP32, Reason.EXCLUDED, "It was excluded.")
    if pinned is not None and override is None:
        return pinned
    if policy.keeps_as_it_is(layer.node) and layer.kind is LayerKind.OTHER:
        return DENIED
    if precision is Precision.FP8 and layer.kind not in _MATRIX_PRODUCTS:
        return _NO_FP8_FORM
    if layer.kind is LayerKind.OTHER:  # nothing says along which axis it may share a scale
        storage = Precision.FP16 if fits_fp16(layer) else None
        return Decision(
            Precision.FP32, Reason.NO_INTEGER_FORM, why_no_int8_form(layer.node), storage
        )
    if override is None and policy.lists.get(op) not in (OpList.ALLOW, OpList.FOLLOW):
        return DENIED
    if not all(peak < MASK for peak in _weight_peaks(layer)):
        detail = "Its constant holds a mask or is not finite."
        return Decision(Precision.FP32, Reason.CONSTANT_RANGE, detail)
    if layer.kind is LayerKind.TABLE:
        return _TABLE
    if weights_only:
        detail = "--weights-only keeps its arithmetic in float."
        return in_float(layer, precision, Reason.WEIGHTS_ONLY, detail)
    is_dynamic = conventions.microsoft_ops and layer.kind is LayerKind.LSTM
    forms = {op_name(layer.node)}
    if layer.kind is LayerKind.LSTM and input_at(layer.node, _LENGTHS_SLOT) is not None:
        forms.add(with_input("LSTM", "sequence_lens"))
    if forms.intersection(conventions.float_only) or (
        is_dynamic and layer.node.attributes.get_int("layout")
    ):
        detail = "It has no integer kernel, so its arithmetic stays float."
        return in_float(layer, precision, Reason.NO_INTEGER_FORM, detail)
    if precision is Precision.FP8:
        return _IN_FP8
    if layer.kind is LayerKind.LSTM and conventions.needs_adjacent_dequantize:
        return _HALF_OF_LSTM
    return _DYNAMIC_LSTM if is_dynamic else _QUANTIZED
