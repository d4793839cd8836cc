"""Run the fp32 model for its ranges: on the samples, and on probes for whatever those missed."""

from collections.abc import Sequence

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes
from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.analysis.left_out import listed
from lpconvert.calibrate import computed_floats, observe_ranges, observe_shapes
from lpconvert.errors import RunError, SampleError
from lpconvert.graph.op_traits import ATTENTIONS, PRODUCTS
from lpconvert.graph.walk import name_of, nodes_of
from lpconvert.passes.emulate_half import runnable
from lpconvert.passes.inner_values import fused_nodes, with_inner_values
from lpconvert.plan import Plan, Precision
from lpconvert.precisions.base import Context
from lpconvert.precisions.half.rules.observed_range import Observed, beyond_samples, unreached
from lpconvert.samples import Samples


def observe(
    analysis: GraphAnalysis, precision: Precision, context: Context
) -> tuple[list[Observed], list[str]]:
    """What was seen, on the samples first, and a warning for each set that did not run."""
    if not (context.target.computes_in_half and context.policy.uses("observed_range")):
        return [], []
    model = analysis.model
    sampled, notes = _observe_on(model, context.samples, context, is_synthetic=False)
    # bf16 has fp32's range to within a rounding step, which no probe comes near.
    if precision is Precision.BF16 or (sampled and not unreached(analysis, sampled)):
        return [sampled] if sampled else [], notes
    probed, more = _observe_on(model, context.probes, context, is_synthetic=True)
    if sampled and probed:
        probed = beyond_samples(analysis, sampled, probed)
    return [x for x in (sampled, probed) if x], list(dict.fromkeys(notes + more))


def unseen_note(model: ir.Model, plan: Plan, observations: Sequence[Observed]) -> list[str]:
    """The fp16 layers in branches that neither a sample nor a probe took."""

    def is_unseen(name: str) -> bool:
        ranges = [x.ranges[name] for x in observations if name in x.ranges]
        return bool(ranges) and not any(x.count for x in ranges)

    unseen = [
        node
        for node in nodes_of(model, *PRODUCTS, *ATTENTIONS)
        if plan[name_of(node)].precision is Precision.FP16
        and node.graph is not model.graph
        and is_unseen(name_of(node.outputs[0]))
    ]
    if not unseen:
        return []
    return [f"No sample or probe showed the values of {listed(unseen)}, which may overflow fp16."]


def shapes_seen(model: ir.Model, context: Context) -> Shapes:
    """Empty where nothing can be run."""
    if (samples := context.samples or context.probes) is None:
        return {}
    try:
        return observe_shapes(runnable(model), samples, context.runtime)
    except (RunError, SampleError):  # reported where the ranges or the result are measured
        return {}


def _observe_on(
    model: ir.Model, samples: Samples | None, context: Context, *, is_synthetic: bool
) -> tuple[Observed | None, list[str]]:
    if samples is None:
        return None, []
    try:
        opened, inner, _ = with_inner_values(model, fused_nodes(model, ir.DataType.FLOAT))
        held = (name_of(value) for values in inner.values() for value in values.values())
        names = [*computed_floats(model), *held]
        ranges = observe_ranges(runnable(opened), samples, context.runtime, context.executor, names)
    except (RunError, SampleError) as error:
        if isinstance(error, SampleError) and not is_synthetic:
            raise
        where = " beyond the samples" if is_synthetic and context.samples else ""
        return None, [f"Overflow was not looked for{where}: {str(error).rstrip('.')}."]
    by_role = {x: {role: ranges[name_of(y)] for role, y in inner[x].items()} for x in inner}
    return Observed(ranges, is_synthetic, by_role), []
