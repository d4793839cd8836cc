"""The warning that names the heavy layers which a plan leaves out, each with its cause."""

from collections import defaultdict
from types import MappingProxyType

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, multiply_adds
from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.einsum import einsum_multiply_adds
from lpconvert.errors import first_few
from lpconvert.graph.op_traits import ATTENTIONS, PRODUCTS
from lpconvert.graph.walk import is_fp32, is_op, name_of, op_name, stored_tensor
from lpconvert.plan import Decision, Plan, Precision, Reason

LEFT_OUT = "Heavy layers are left out of"
# Round figures: a smaller layer is a bias or a norm, and a smaller share changes no user's mind.
_MIN_ELEMENTS, _MIN_MULTIPLY_ADDS = 4096, 100_000
_MIN_WEIGHT_SHARE, _MIN_WORK_SHARE = 0.01, 0.1
_AS_ASKED = (
    *(Reason.EXCLUDED, Reason.DENY, Reason.BUDGET),
    *(Reason.PREQUANTIZED, Reason.UNCHANGED, Reason.NOT_FLOAT),
)
# Their details quote each node's own figure, so the heaviest node's stands for all.
_OF_RANGE = (Reason.OVERFLOW, Reason.UNDERFLOW, Reason.CONSTANT_RANGE)
_LAYERS = (*PRODUCTS, *ATTENTIONS, "Gather", "GatherElements", "GatherND")


def left_out_warnings(
    model: ir.Model,
    plan: Plan,
    precision: Precision,
    shapes: Shapes = MappingProxyType({}),
    *,
    wants_arithmetic: bool = False,
) -> list[str]:
    """Layers with one cause are weighed together, since a deep model has no single heavy one.

    With `wants_arithmetic`, a layer is left out even if its weights are stored in `precision`.
    """
    analysis = GraphAnalysis(model)
    weights = {
        node: _weights(node, analysis)
        for node in analysis.nodes
        if (node.domain or is_op(node, *_LAYERS))
        and any(x in analysis.activations for x in node.outputs)
    }
    work = {x: multiply_adds(x, shapes) or einsum_multiply_adds(x, shapes) for x in weights}

    if not wants_arithmetic and not any(plan[name_of(x)].is_lowered for x in work if work[x]):
        work = dict.fromkeys(work, 0.0)  # the plan is only meant to save space

    def size(nodes: list[ir.Node]) -> int:
        return sum({x: count for node in nodes for x, count in weights[node].items()}.values())

    groups: dict[str, list[ir.Node]] = defaultdict(list)
    for node in weights:
        decision = plan[name_of(node)]
        # Products of data with data, as in attention, are seldom meant to be lowered.
        has_work = work[node] >= _MIN_MULTIPLY_ADDS and not is_op(node, "MatMul", *ATTENTIONS)
        is_left_out = _is_left_out(decision, precision, wants_arithmetic and work[node] > 0)
        if (size([node]) >= _MIN_ELEMENTS or has_work) and is_left_out:
            groups[decision.reason if decision.reason in _OF_RANGE else decision.detail].append(
                node
            )
    all_weights, all_work = max(size(list(weights)), 1), max(sum(work.values()), 1)
    parts = []
    for nodes in groups.values():
        wide = [x for x in nodes if not plan[name_of(x)].stores(precision)]
        of_weights, of_work = size(wide) / all_weights, sum(map(work.__getitem__, nodes)) / all_work
        if of_weights >= _MIN_WEIGHT_SHARE or of_work >= _MIN_WORK_SHARE:
            nodes.sort(key=lambda node: (-size([node]), -work[node]))
            share = f"{of_weights:.0%} of the weights"
            share = share if of_weights >= _MIN_WEIGHT_SHARE else f"{of_work:.0%} of the work"
            parts.append(f"{listed(nodes)}, with {share}: {plan[name_of(nodes[0])].detail}")
    return [f"{LEFT_OUT} {precision}. {' '.join(parts)}"] if parts else []


def _is_left_out(decision: Decision, precision: Precision, wants_arithmetic: bool) -> bool:
    """Narrow weights are all that some layers can gain, and all that some targets can use."""
    if decision.is_lowered or decision.reason in _AS_ASKED:
        return False
    is_stored = decision.stores(precision) and decision.reason is not Reason.NO_INTEGER_FORM
    return wants_arithmetic or not is_stored


def _weights(node: ir.Node, analysis: GraphAnalysis) -> dict[ir.Value, int]:
    """The sizes of the stored floats that a node reads, or that its weights are computed from."""
    fixed = [x for x in node.inputs if x is not None and x not in analysis.activations]
    sources = analysis.flow.upstream(
        fixed, lambda _: True, lambda x: is_fp32(x) and x not in analysis.activations
    )
    return {x: tensor.size for x in sources if (tensor := stored_tensor(x)) is not None}


def listed(nodes: list[ir.Node]) -> str:
    return first_few([f"{node.name} ({op_name(node)})" for node in nodes])
