"""Which layers find their input's scale as they run, for `--dynamic`.

Only an integer matrix product can, so a convolution must be written as one over its patches.
"""

from collections.abc import Collection, Mapping

from lpconvert.analysis.cost import Shapes, multiply_adds
from lpconvert.analysis.layers import Layer, LayerKind, written_op
from lpconvert.analysis.qdq import existing_qparams
from lpconvert.graph.walk import all_nodes
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.rules.layers import in_float
from lpconvert.precisions.int8.rules.speed import has_patches, is_faster_dynamically
from lpconvert.settings.policy import Override

_DYNAMIC = Decision(
    Precision.INT8, Reason.DYNAMIC, "It runs on 8-bit integers, and finds its input's scale as it runs."
)
_SLOWER = "Finding its input's scale at run time would not make it faster."
_NO_KERNEL = "It has no integer kernel that finds a scale at run time."


def decide_dynamic(
    graph: Int8Graph,
    decisions: Mapping[str, Decision],
    shapes: Shapes,
    wanted: Collection[str],
) -> dict[str, Decision]:
    """For the layers that `decisions` lowers. Those in `wanted` need not be faster."""
    decided = {}
    for name, layer in graph.layers.items():
        is_trained = decisions[name].reason is Reason.PREQUANTIZED and existing_qparams(layer.data)
        if is_trained or not (decisions[name].is_lowered and layer.data_slots):
            continue
        override = graph.policy.override(name, written_op(layer.node))
        is_wanted = name in wanted or override is Override.INCLUDE
        has_kernel = _has_kernel(layer, graph)
        if has_kernel and (is_wanted or is_faster_dynamically(layer, graph, shapes)):
            decided[name] = _DYNAMIC
        elif has_kernel or (layer.kind is LayerKind.CONV and not is_wanted):
            decided[name] = in_float(layer, graph.precision, Reason.SLOWER, _SLOWER)
        else:
            decided[name] = in_float(layer, graph.precision, Reason.NO_INTEGER_FORM, _NO_KERNEL)
    return decided


def _has_kernel(layer: Layer, graph: Int8Graph) -> bool:
    if layer.kind is LayerKind.LSTM:
        return graph.conventions.microsoft_ops
    return layer.kind in (LayerKind.DENSE, LayerKind.BATCHED) or has_patches(layer)


def float_convolution_notes(
    graph: Int8Graph, decisions: Mapping[str, Decision], shapes: Shapes
) -> list[str]:
    """If they are most of the work, the result is smaller and hardly faster."""
    kept = (x for x in graph.layers.values() if decisions[x.name].reason is Reason.SLOWER)
    work = sum(multiply_adds(x.node, shapes) for x in kept if x.kind is LayerKind.CONV)
    share = work / max(sum(multiply_adds(x, shapes) for x in all_nodes(graph.model.graph)), 1)
    note = (
        f"Convolutions with {share:.0%} of the work keep float arithmetic. "
        "To speed them up, give --calib without --dynamic."
    )
    return [note] if share > 1 / 2 else []
