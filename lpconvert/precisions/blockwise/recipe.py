"""Block-wise weights: plan, observe and round, and then lower any plan."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.left_out import left_out_warnings
from lpconvert.graph.walk import opset_of
from lpconvert.model_io import release_pages
from lpconvert.passes.fed_weights import with_fed_weights
from lpconvert.plan import Decision, FallbackGroup, Plan, Precision
from lpconvert.precisions.base import Context, WeightTrials
from lpconvert.precisions.blockwise import planner
from lpconvert.precisions.blockwise.fallbacks import blockwise_fallback_groups
from lpconvert.precisions.blockwise.fit import fit_matrices
from lpconvert.precisions.blockwise.lower import blockwise_form, lower_blockwise
from lpconvert.precisions.blockwise.matrices import Fit, Matrix, find_matrices
from lpconvert.precisions.blockwise.options import choose_block_size, idle_block_options
from lpconvert.quant.block_rounding import round_blocks
from lpconvert.quant.blocks import BlockWeight
from lpconvert.quant.gptq import WeightLimits
from lpconvert.quant.layout import Layout
from lpconvert.quant.quantized_weight import QuantizedWeight
from lpconvert.settings.options import QuantizationOptions

_Weight = BlockWeight | QuantizedWeight


@dataclass(frozen=True)
class BlockwiseRecipe:
    model: ir.Model
    forms: planner.Forms
    others: Mapping[str, Decision]
    """For the nodes that stay as they are in every plan."""
    choices: Mapping[Matrix, Decision]
    fit: Fit
    limits: WeightLimits
    rounds_inputs: bool
    notes: Sequence[str] = ()
    _rounded_later: dict[tuple[Matrix, object], _Weight] = field(default_factory=dict)

    @cached_property
    def plan(self) -> Plan:
        return self.replan({})

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        return blockwise_fallback_groups(
            self.choices, self.forms, self.fit, rounds_inputs=self.rounds_inputs
        )

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        decisions = dict(self.others)
        for matrix, first in self.choices.items():
            wanted = {layer: choices.get(layer.name, first) for layer in matrix.layers}
            readers = Matrix(tuple(x for x in matrix.layers if wanted[x].is_lowered))
            for layer, decision in wanted.items():
                decisions[layer.name] = self.forms.allowed(decision, readers)
        return Plan(decisions)

    def lower(self, plan: Plan, part: ir.Model | None = None) -> ir.Model:
        release_pages()  # the result needs none of what a run of the original has read
        return lower_blockwise(part or self.model, self._weights(plan), self.forms.conventions)

    def scales(self, plan: Plan) -> dict[str, dict[str, Any]]:
        return {name: _described(weight) for name, weight in self._weights(plan).items()}

    def weight_trials(self) -> WeightTrials:
        slots = {x.name: x.weights[0].slot for matrix in self.choices for x in matrix.layers}
        model, inputs = with_fed_weights(self.model, slots)

        def feed(rounded: Collection[str]) -> dict[str, np.ndarray]:
            release_pages()  # or the rounded weights would lie beside their originals
            arrays = {}
            for matrix, first in self.choices.items():
                values = _values(self._weight(matrix, first)) if matrix.name in rounded else None
                for layer in matrix.layers:
                    weight = layer.weights[0]
                    if values is None:
                        array = weight.array()
                        array = array if weight.perm is None else array.transpose(weight.perm)
                    else:
                        array = values.T if weight.axis else values
                    arrays[inputs[layer.name]] = np.ascontiguousarray(array)
            return arrays

        return WeightTrials(model, feed)

    def _weights(self, plan: Plan) -> dict[str, _Weight]:
        return {
            layer.name: self._weight(matrix, plan[layer.name])
            for matrix in self.choices
            for layer in matrix.layers
            if plan[layer.name].is_lowered
        }

    def _weight(self, matrix: Matrix, decision: Decision) -> _Weight:
        """Eight bits need no samples, so they are rounded only once a plan asks for them."""
        if decision.precision is Precision.INT4 and matrix in self.fit.rounded:
            return self.fit.rounded[matrix]
        if (key := (matrix, decision.form)) not in self._rounded_later:
            array = matrix.array()
            self._rounded_later[key] = (
                round_blocks(array, self.forms.format_of(decision, matrix))
                if decision.block_size
                else QuantizedWeight.rounded(array.T, Layout.along(array.T.shape, 1), self.limits)
            )
        return self._rounded_later[key]


def blockwise_recipe(
    model: ir.Model,
    context: Context,
    options: QuantizationOptions,
    limits: WeightLimits,
    replayed: Plan | None = None,
    *,
    has_held_out: bool,
) -> BlockwiseRecipe:
    """`limits` hold for the layers with one scale for their whole input.

    GPTQ does far better on the samples that it saw, so it runs only if others will judge it.
    """
    target, saved = context.target, replayed.decisions if replayed else {}
    precision = Precision(options.format)
    block_size = choose_block_size(options, replayed, target)
    forms = planner.Forms(precision, block_size, target.blocks)
    prepared = blockwise_form(model, target, context.policy)
    planned = {name for name, decision in saved.items() if decision.is_lowered}
    layers, others = planner.eligible_layers(prepared, context.policy, forms, planned)
    matrices = find_matrices(layers)
    choices = planner.four_bit_choices(matrices, forms) if precision is Precision.INT4 else {}
    formats = {x: forms.format_of(y, x) for x, y in choices.items() if y.precision is precision}
    has_samples = context.samples is not None
    fit = fit_matrices(prepared, matrices, formats, block_size, context, compensates=has_held_out)
    needs_blocks = options.block_size or options.weights_only or target.blocks.fp16_remainder
    inputs = fit.inputs if has_samples and not needs_blocks else {}
    choices = choices or planner.eight_bit_choices(matrices, forms, inputs)
    recipe = BlockwiseRecipe(prepared, forms, others, choices, fit, limits, target.int8.cpu_kernels)
    notes = [*idle_block_options(options), *left_out_warnings(prepared, recipe.plan, precision)]
    if (opset := opset_of(prepared)) != opset_of(model):
        notes.append(f"The opset was raised from {opset_of(model)} to {opset} for {precision}.")
    if planner.NO_TABLE_KERNEL in others.values():
        notes.append(planner.NO_TABLE_KERNEL.detail)
    unreached = sum(bool(x.products) and x not in fit.inputs for x in matrices)
    if formats and not has_samples:
        notes.append("The weights were rounded without samples. --calib makes them more accurate.")
    elif formats and not has_held_out:
        notes.append("GPTQ needs four samples or more. With fewer, the weights are less accurate.")
    if options.dynamic and not has_samples and replayed is None:
        notes.append(
            "One scale for a whole activation often ruins a decoder, so its weights are in 8-bit "
            "blocks. With --calib, the layers that can do with one get it, and a prompt is faster."
        )
    if unreached and has_samples:
        notes.append(f"No sample reached {unreached} of the layers, so they are not measured.")
    return replace(recipe, notes=notes)


def _values(weight: _Weight) -> np.ndarray:
    """[channels, K]."""
    if isinstance(weight, BlockWeight):
        return weight.dequantized()
    return (weight.values * weight.scales).T


def _described(weight: _Weight) -> dict[str, Any]:
    scales = weight.scales
    entry = {"weight_scale_min": float(scales.min()), "weight_scale_max": float(scales.max())}
    if isinstance(weight, QuantizedWeight):
        return entry | {"weight_channels": scales.size}
    return entry | {"weight_channels": weight.channels, "block_size": weight.format.block_size}
