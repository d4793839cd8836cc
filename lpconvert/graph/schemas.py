"""Which of a node's fp32 inputs and outputs change type together, according to its schema."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from lpconvert.graph.op_traits import CONTROL_FLOW, RANDOM_DRAWS
from lpconvert.graph.walk import bodies, input_at, is_fp32, is_op, op_name

TYPE_ATTRIBUTES = dict.fromkeys((*RANDOM_DRAWS, "EyeLike"), "dtype")
TYPE_ATTRIBUTES |= {"Cast": "to", "ConstantOfShape": "value"}
"""Ops whose result takes its type from an attribute."""

_HALVES = {"tensor(float16)": ir.DataType.FLOAT16, "tensor(bfloat16)": ir.DataType.BFLOAT16}
# The schema gives these several float parameters, but kernels need them to be equal.
_ONE_FLOAT_TYPE = (
    *("Attention", "BatchNormalization", "DequantizeLinear", "LinearAttention"),
    *("QuantizeLinear", "RMSNormalization"),
    *TYPE_ATTRIBUTES,
    *CONTROL_FLOW,
)
# ONNX Runtime's own ops have no schema in onnx. These slots are fp32 whatever the others are.
_FP32_INPUTS = {"com.microsoft.GroupQueryAttention": (12, 13)}
FP32_OUTPUTS = {
    "LayerNormalization": (1, 2),
    "SimplifiedLayerNormalization": (1,),
    "com.microsoft.SkipLayerNormalization": (1, 2),
    "com.microsoft.SkipSimplifiedLayerNormalization": (1, 2),
}


@dataclass(frozen=True)
class Signature:
    """An op's schema at one opset, as plain data."""

    since: int
    inputs: tuple[str, ...]
    """Each slot's type parameter. The last one stands for all further slots."""
    outputs: tuple[str, ...]
    types: Mapping[str, frozenset[str]]
    """What each type parameter admits, as in `tensor(float)`."""
    mixed: frozenset[str]
    """Parameters of variadic slots whose values need not share a type."""
    is_function: bool
    is_deprecated: bool
    optional_inputs: Mapping[int, str]
    """Each one's name, by slot."""

    def input_parameter(self, slot: int) -> str:
        return self.inputs[min(slot, len(self.inputs) - 1)] if self.inputs else ""

    def output_parameter(self, slot: int) -> str:
        return self.outputs[min(slot, len(self.outputs) - 1)]


@dataclass(frozen=True)
class Slots:
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    dtypes: frozenset[ir.DataType] = frozenset()
    """The 16-bit types that these slots admit."""


@functools.cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None
    inputs, outputs = (tuple(x.type_str for x in side) for side in (schema.inputs, schema.outputs))
    types = {name: frozenset([name]) for name in (*inputs, *outputs)}
    types |= {c.type_param_str: frozenset(c.allowed_type_strs) for c in schema.type_constraints}
    is_function = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    mixed = frozenset(x.type_str for x in (*schema.inputs, *schema.outputs) if not x.is_homogeneous)
    optional = {i: x.name for i, x in enumerate(schema.inputs) if x.option == x.option.Optional}
    return Signature(
        schema.since_version,
        inputs,
        outputs,
        types,
        mixed,
        is_function,
        schema.deprecated,
        optional,
    )


def signature_of(node: ir.Node, opsets: Mapping[str, int]) -> Signature | None:
    return signature(node.domain, node.op_type, opsets.get(node.domain, 1))


def optional_inputs(node: ir.Node, opsets: Mapping[str, int]) -> list[str]:
    """The schema's names for those that the node has."""
    found = signature_of(node, opsets)
    names = found.optional_inputs if found else {}
    return [name for slot, name in names.items() if input_at(node, slot) is not None]


def float_slots(node: ir.Node, opsets: Mapping[str, int]) -> Slots:
    """The slots that carry the node's main fp32 tensor, and those tied to it."""
    inputs, outputs = _fp32_slots(node.inputs), _fp32_slots(node.outputs)
    if not is_op(node, *CONTROL_FLOW) and (list(bodies(node)) or not (inputs or outputs)):
        return Slots()
    found, op = signature_of(node, opsets), op_name(node)
    if found is None:
        inputs = tuple(slot for slot in inputs if slot not in _FP32_INPUTS.get(op, ()))
        outputs = tuple(slot for slot in outputs if slot not in FP32_OUTPUTS.get(op, ()))
        return Slots(inputs, outputs, frozenset(_HALVES.values()))
    if op in _ONE_FLOAT_TYPE:
        parameters = {*map(found.input_parameter, inputs), *map(found.output_parameter, outputs)}
        parameters = parameters or {found.output_parameter(0)}
    else:
        main = _main_parameter(found, inputs, outputs)
        inputs = tuple(slot for slot in inputs if found.input_parameter(slot) == main)
        outputs = tuple(slot for slot in outputs if found.output_parameter(slot) == main)
        if main is None or not inputs:
            return Slots()
        parameters = {main}
    admitted = (d for name, d in _HALVES.items() if all(name in found.types[p] for p in parameters))
    return Slots(inputs, outputs, frozenset(admitted))


def _fp32_slots(values: Sequence[ir.Value | None]) -> tuple[int, ...]:
    return tuple(slot for slot, value in enumerate(values) if is_fp32(value))


def _main_parameter(found: Signature, inputs: Sequence[int], outputs: Sequence[int]) -> str | None:
    if outputs and found.output_parameter(outputs[0]) in map(found.input_parameter, inputs):
        return found.output_parameter(outputs[0])
    return found.input_parameter(0) if 0 in inputs and not outputs else None
