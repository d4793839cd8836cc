"""Which layers may be stored in blocks, and in which form each starts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.analysis.index_arithmetic import IndexArithmetic
from lpconvert.analysis.layers import Layer, LayerKind, find_layers, written_op
from lpconvert.analysis.masks import MASK
from lpconvert.analysis.runtime_versions import runs_block_tables
from lpconvert.graph.walk import all_nodes, is_fp32, name_of
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.precisions.blockwise.matrices import Matrix
from lpconvert.quant.blocks import BlockFormat
from lpconvert.quant.input_noise import InputNoise
from lpconvert.settings.policy import OpList, Override, Policy
from lpconvert.target import BlockConventions

# Below these, scales and padding take most of what blocks would save.
_MIN_ELEMENTS, _MIN_K = 512, 16
# Such a table holds positions or types. It puts its error into every token, and saves little.
_SMALL_TABLE_SHARE = 0.02
# On SmolLM2, a fifth of the layers are above this, and 5% of the likeliest tokens change. At 27 dB
# a prompt is a quarter faster, but 7.5% change.
_MOST_ONE_SCALE_NOISE = 10 ** (-30 / 10)

_NOT_FLOAT = Decision(Precision.OTHER, Reason.NOT_FLOAT, "It does not compute in fp32.")
_NO_WEIGHT = Decision(
    Precision.FP32, Reason.NO_INTEGER_FORM, "Only dense layers and tables are stored in blocks."
)
_ONE_SCALE = Decision(
    Precision.INT8,
    Reason.DYNAMIC,
    "It runs on 8-bit integers, and finds its input's scale as it runs.",
)
NO_TABLE_KERNEL = Decision(
    Precision.FP32, Reason.TARGET, "Tables stay in float: in blocks they need ONNX Runtime 1.23."
)
IN_FLOAT = Decision(Precision.FP32, Reason.BUDGET, "The search kept it in float.")


@dataclass(frozen=True)
class Forms:
    """The ways in which one conversion can store a matrix."""

    precision: Precision
    block_size: int
    conventions: BlockConventions

    def in_blocks(self, precision: Precision, reason: Reason, why: str = "") -> Decision:
        bits, size = _bits(precision), self.block_size
        each = "for each channel" if self._is_by_channel(bits) else f"for every {size}"
        detail = f"Its weights are stored in {bits} bits, with a scale {each}. {why}".strip()
        return Decision(precision, reason, detail, block_size=size)

    def format_of(self, decision: Decision, matrix: Matrix) -> BlockFormat:
        bits, conventions = _bits(decision.precision), self.conventions
        size = matrix.k if self._is_by_channel(bits) else self.block_size
        has_zero_points = bits == 4 and not conventions.symmetric
        return BlockFormat(bits, size, has_zero_points, conventions.fp16_remainder)

    def stored_bytes(self, decision: Decision, matrix: Matrix) -> float:
        if not decision.is_lowered:  # each copy that the original stores
            return 4 * matrix.size * len({layer.weights[0].source for layer in matrix.layers})
        if decision.block_size is None:
            return matrix.size + 4 * matrix.channels
        return self.format_of(decision, matrix).stored_bytes(matrix.channels, matrix.k)

    def allowed(self, decision: Decision, matrix: Matrix) -> Decision:
        """The decision, or where the matrix cannot take it, 8 bits in blocks."""
        if decision.precision is Precision.INT4:
            if self.conventions.whole_blocks and matrix.k % self.block_size:
                why = f"The target takes 4 bits only in whole blocks, and K is {matrix.k}."
                return self.in_blocks(Precision.INT8, Reason.TARGET, why)
            return decision if decision.block_size else self.in_blocks(Precision.INT4, Reason.ALLOW)
        has_one_scale = decision.is_lowered and decision.block_size is None
        needs_blocks = self.precision is Precision.INT4 or self.conventions.fp16_remainder
        if has_one_scale and (matrix.is_table or needs_blocks):
            return self.in_blocks(Precision.INT8, Reason.ALLOW)
        return decision

    def _is_by_channel(self, bits: int) -> bool:
        return bits == 8 and self.conventions.int8_by_channel


def _bits(precision: Precision) -> int:
    return 4 if precision is Precision.INT4 else 8


def eligible_layers(
    model: ir.Model, policy: Policy, forms: Forms, planned: Collection[str]
) -> tuple[list[Layer], dict[str, Decision]]:
    """Those, and a decision for every node. `planned` are the nodes that a saved plan lowers."""
    decisions = {
        name_of(node): _NO_WEIGHT if any(map(is_fp32, node.outputs)) else _NOT_FLOAT
        for node in all_nodes(model.graph)
    }
    pinned: dict[ir.Node, Decision] = {}
    if policy.uses("index_arithmetic"):
        for node, reason, detail, _ in IndexArithmetic(GraphAnalysis(model)).constraints():
            pinned.setdefault(node, Decision(Precision.FP32, reason, detail))
    eligible = []
    for name, layer in find_layers(model).items():
        if layer.kind in (LayerKind.DENSE, LayerKind.TABLE) and len(layer.layout.shape) == 2:
            if refusal := _refusal(layer, policy, forms, pinned.get(layer.node), name in planned):
                decisions[name] = refusal
            else:
                eligible.append(layer)
    return eligible, decisions


def _refusal(
    layer: Layer, policy: Policy, forms: Forms, pinned: Decision | None, is_planned: bool
) -> Decision | None:
    op, weight = written_op(layer.node), layer.weights[0]
    override = policy.override(layer.name, op)
    if override is Override.EXCLUDE:
        return Decision(Precision.FP32, Reason.EXCLUDED, "It was excluded.")
    if override is None and not is_planned:
        if pinned is not None:
            return pinned
        if policy.lists.get(op) not in (OpList.ALLOW, OpList.FOLLOW):
            return Decision(Precision.FP32, Reason.DENY, "The op lists keep it in float.")
    if weight.size < _MIN_ELEMENTS or layer.layout.k < _MIN_K:
        return Decision(
            Precision.FP32, Reason.NO_INTEGER_FORM, "It is too small to gain by blocks."
        )
    is_looked_up = layer.kind is LayerKind.TABLE and not forms.conventions.needs_adjacent_dequantize
    if is_looked_up and not runs_block_tables():
        return NO_TABLE_KERNEL
    array = weight.array()
    limit = HALF_FORMATS[Precision.FP16].largest if forms.conventions.fp16_remainder else MASK
    if not np.maximum(-array.min(), array.max()) < limit:
        detail = "Its constant holds a mask, or a number that no scale covers."
        return Decision(Precision.FP32, Reason.CONSTANT_RANGE, detail)
    return None


def four_bit_choices(matrices: Sequence[Matrix], forms: Forms) -> dict[Matrix, Decision]:
    small = _SMALL_TABLE_SHARE * sum(matrix.size for matrix in matrices)
    in_4 = forms.in_blocks(Precision.INT4, Reason.ALLOW)
    in_8 = forms.in_blocks(Precision.INT8, Reason.ALLOW, "So small a table gains little by fewer.")
    return {x: forms.allowed(in_8 if x.is_table and x.size < small else in_4, x) for x in matrices}


def eight_bit_choices(
    matrices: Sequence[Matrix], forms: Forms, inputs: Mapping[Matrix, InputNoise]
) -> dict[Matrix, Decision]:
    """One scale for the whole input is faster, so a layer takes it wherever it is good enough."""

    def choice(matrix: Matrix) -> Decision:
        if matrix.is_table or matrix not in inputs:
            return forms.in_blocks(Precision.INT8, Reason.ALLOW)
        if (noise := inputs[matrix].with_one_scale) <= _MOST_ONE_SCALE_NOISE:
            return _ONE_SCALE
        why = f"One scale for its whole input would leave it only {-10 * np.log10(noise):.0f} dB."
        return forms.in_blocks(Precision.INT8, Reason.UNLIKE_RANGES, why)

    return {matrix: choice(matrix) for matrix in matrices}
