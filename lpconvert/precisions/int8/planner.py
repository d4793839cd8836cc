"""Decide the layers. Each step after the first returns only the decisions that it changes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes
from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.index_arithmetic import IndexArithmetic
from lpconvert.analysis.layers import LayerKind, written_op
from lpconvert.graph.walk import name_of, nodes_of
from lpconvert.plan import Decision, Plan, Precision, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.patterns import data_inputs
from lpconvert.precisions.int8.rules.layers import COMPUTED_WEIGHTS, decide_layer, in_float
from lpconvert.precisions.int8.rules.propagation import refuse_unlike_ranges
from lpconvert.precisions.int8.rules.speed import faster_layers
from lpconvert.quant.observers import Observe, Range
from lpconvert.quant.qparams import QuantParams
from lpconvert.quant.quantized_weight import CalibrationResult
from lpconvert.settings.policy import Override

Decisions = dict[str, Decision]

_UNREACHED = "No sample reached it."
_FROM_QAT = Decision(Precision.INT8, Reason.PREQUANTIZED, "It keeps its trained scales.")
BY_ROW = Decision(
    Precision.INT8,
    Reason.ALLOW,
    "It runs on 8-bit integers, and finds a scale for each row at run time.",
)
OUTLIER_PRODUCT = Decision(
    Precision.FP32, Reason.UNLIKE_RANGES, "It takes the channels too wide for a layer's scale."
)


def plan_layers(
    graph: Int8Graph,
    shapes: Shapes,
    qat_layers: Collection[str],
    *,
    weights_only: bool,
    ignore_speed: bool,
    must_be_reached: bool = True,
) -> Decisions:
    """By the op lists, the overrides, the target's kernels and speed."""
    policy, analysis, pinned = graph.policy, GraphAnalysis(graph.model), dict[ir.Node, Decision]()
    if policy.uses("index_arithmetic"):
        for node, reason, detail, _ in IndexArithmetic(analysis).constraints():
            pinned.setdefault(node, Decision(Precision.FP32, reason, detail))
    decisions = {
        name: decide_layer(
            layer, policy, graph.conventions, pinned.get(layer.node), weights_only=weights_only
        )
        for name, layer in graph.layers.items()
    }
    eligible = {x: y for x, y in graph.layers.items() if decisions[x].is_lowered and y.data_slots}
    faster = set(eligible) if ignore_speed else faster_layers(eligible, graph, shapes)
    # Only a sample gives a value a shape, so one without was in a branch that never ran.
    unreached = {
        name
        for name, layer in eligible.items()
        if must_be_reached
        and layer.node.graph is not graph.model.graph
        and not any(x.name in shapes for x in layer.node.outputs)
    }
    for name, layer in eligible.items():
        is_included = policy.override(name, written_op(layer.node)) is Override.INCLUDE
        if name in qat_layers:
            decisions[name] = _FROM_QAT
        elif name in unreached:
            decisions[name] = in_float(layer, graph.precision, Reason.NOT_MEASURED, _UNREACHED)
        elif name not in faster and not is_included:
            detail = f"{graph.precision} would not make it faster."
            decisions[name] = in_float(layer, graph.precision, Reason.SLOWER, detail)
    for name, layer in graph.layers.items():
        is_idle = decisions[name].reason in (Reason.SLOWER, Reason.WEIGHTS_ONLY)
        has_fixed_operand = not all(x in analysis.activations for x in layer.node.inputs)
        if layer.kind is LayerKind.PRODUCT and is_idle and has_fixed_operand:
            decisions[name] = replace(decisions[name], detail=COMPUTED_WEIGHTS)
    return decisions


def refuse_concats(
    graph: Int8Graph, plan: Plan, known: Mapping[str, QuantParams], observe: Observe
) -> Decisions:
    """Those whose inputs differ too much in range to share a scale."""
    parts = {
        name_of(node): [name_of(value) for value in data_inputs(node)]
        for node in nodes_of(graph.model, "Concat")
        if plan[name_of(node)].is_lowered
    }
    watches = {x: (x, Range()) for names in parts.values() for x in names if x not in known}
    peaks = {name: max(-qparams.low, qparams.high) for name, qparams in known.items()}
    peaks |= {name: seen.peak for name, seen in observe(watches, "Calibrating").items()}
    return {
        name: refusal
        for name, inputs in parts.items()
        if (refusal := refuse_unlike_ranges([peaks.get(x, 0.0) for x in inputs]))
    }


def withdraw_uncalibrated(
    graph: Int8Graph, decisions: Decisions, calibration: CalibrationResult
) -> Decisions:
    withdrawn = {}
    for name, layer in graph.layers.items():
        value = decisions[name].is_lowered and graph.uncalibrated(layer, calibration.activations)
        if graph.is_dynamic(name) and layer.data.name in calibration.masks:
            value = layer.data.name
        if value in calibration.masks:
            detail = f"{value} holds a mask or values that are not finite, which no scale covers."
            withdrawn[name] = in_float(layer, graph.precision, Reason.MASK, detail)
        elif value:
            withdrawn[name] = in_float(layer, graph.precision, Reason.NOT_MEASURED, _UNREACHED)
    return withdrawn


def repair_float_kernels(
    graph: Int8Graph, float_kernels: Mapping[str, str], keep: Collection[str]
) -> tuple[set[str], Decisions]:
    """For layers that would run in float: the products to write as integer ops, and the rest."""
    layers = {name: layer for name, layer in graph.layers.items() if name in float_kernels}
    products = {name for name, layer in layers.items() if layer.kind is LayerKind.DENSE}
    return products, {
        name: in_float(
            x,
            graph.precision,
            Reason.SLOWER,
            f"ONNX Runtime would run it as a float {float_kernels[name]}.",
        )
        for name, x in layers.items()
        if name not in products and name not in keep
    }
