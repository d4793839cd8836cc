"""Inputs that were the same in every sample. Nothing is fitted to what follows from them alone."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.graph.flow import Flow, Values
from lpconvert.graph.op_traits import SELECTIONS, SHAPE_READERS
from lpconvert.graph.walk import is_fp32, is_op, name_of
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.quant.quantized_weight import CalibrationResult
from lpconvert.samples import Samples


def unvaried_inputs(samples: Samples) -> list[str]:
    """Those that hold one number throughout, or one tensor while another input changes."""
    first, has_steps = samples[0], len(samples) > len(samples.streams)
    fed_back = {name for name, _ in samples.state if has_steps}
    repeated = given = first.keys() - fed_back
    numbers = {name: x[0] for name in given if (x := _flat(first[name])).size}
    for feed in samples:
        repeated = {x for x in repeated if np.array_equal(_flat(feed.get(x)), _flat(first[x]))}
        numbers = {x: y for x, y in numbers.items() if (_flat(feed.get(x)) == y).all()}
        if not repeated and not numbers:
            break
    if repeated == first.keys():  # in effect a single sample, whose own spread must serve
        repeated = set()
    return [name for name in first if name in repeated or name in numbers]


def _flat(fed: Any) -> np.ndarray:
    is_sequence = isinstance(fed, list) and len(fed) > 0
    return np.concatenate([np.ravel(x) for x in fed]) if is_sequence else np.ravel(fed)


def unvaried_values(model: ir.Model, inputs: Collection[str]) -> frozenset[str]:
    """What is computed from `inputs` alone, and what holds such floats beside others."""
    flow = Flow(model.graph)

    def reached(seeds: Iterable[ir.Value]) -> Values:
        return flow.downstream(seeds, lambda node: not is_op(node, *SHAPE_READERS), lambda _: True)

    varied = reached(x for x in model.graph.inputs if x.name not in inputs)
    unvaried = [
        x for x in reached(x for x in model.graph.inputs if x.name in inputs) if x not in varied
    ]
    joined = flow.downstream(
        filter(is_fp32, unvaried), lambda node: is_op(node, *SELECTIONS, "Concat")
    )
    return frozenset(name_of(x) for x in (*unvaried, *joined) if x.name)


def withdraw_unvaried(
    graph: Int8Graph, decisions: Mapping[str, Decision], calibration: CalibrationResult
) -> dict[str, Decision]:
    """Float arithmetic for the layers that need a scale for a value that never varied."""
    withdrawn, unvaried = {}, calibration.unvaried - calibration.activations.keys()
    for name, layer in graph.layers.items():
        values = graph.values_of(layer.node) if decisions[name].is_lowered else []
        if value := next((x.name for x in values if x.name in unvaried), None):
            detail = f"All or part of {value} never varied in calibration, so its range is unknown."
            storage = graph.precision if layer.weights else None  # as it would have had anyway
            withdrawn[name] = Decision(Precision.FP32, Reason.NEVER_VARIED, detail, storage)
    return withdrawn


def unvaried_notes(inputs: Iterable[str]) -> list[str]:
    return [
        f"Input '{name}' never varied in calibration. If it varies in use, add such samples."
        for name in inputs
    ]
