"""What a user of `--dynamic` should know that the verdict does not show."""

from collections.abc import Mapping

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, multiply_adds
from lpconvert.analysis.layers import LayerKind, find_layers
from lpconvert.errors import first_few
from lpconvert.graph.walk import all_nodes, name_of
from lpconvert.plan import Decision, Plan, Reason
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.quant.observers import LargestShape, Observe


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


def batch_notes(model: ir.Model, count: int) -> list[str]:
    """For a model with `count` dynamic layers, unless all its inputs have a fixed batch of one."""
    shapes = [x.shape for x in model.graph.inputs if not x.is_initializer()]
    if all(x is not None and x.is_static() and set(x[:1]) <= {1} for x in shapes):
        return []
    return [
        f"In {count} of the layers, one scale serves a whole batch, padding included, so a result "
        "depends on the rows beside it. If you batch or pad, measure on such samples."
    ]


def unreached_notes(model: ir.Model, plan: Plan, observe: Observe) -> list[str]:
    """Layers in bodies are lowered unseen, and the verdict's samples may not reach them either."""
    watches = {
        name: (name_of(next(filter(name_of, layer.node.outputs))), LargestShape())
        for name, layer in find_layers(model).items()
        if plan[name].is_lowered and layer.node.graph is not model.graph
    }
    unreached = [
        x for x, seen in observe(watches, "Finding branches").items() if seen.shape is None
    ]
    if not unreached:
        return []
    return [
        f"No sample reached {len(unreached)} of the int8 layers, so the verdict does not cover "
        f"them: {first_few(unreached)}."
    ]
