"""Write rounded weights into a graph, in the form that a target runs."""

from collections.abc import Mapping

import onnx_ir as ir

from lpconvert.graph.edit import Editor, remove_unused
from lpconvert.graph.walk import all_nodes, name_of, op_names, opset_of
from lpconvert.passes.plain_layers import forget_written_ops, with_plain_layers
from lpconvert.precisions.blockwise.lower.dynamic import DynamicWriter
from lpconvert.precisions.blockwise.lower.microsoft import MicrosoftWriter
from lpconvert.precisions.blockwise.lower.standard import StandardWriter
from lpconvert.quant.blocks import BlockWeight
from lpconvert.quant.quantized_weight import QuantizedWeight
from lpconvert.settings.policy import Policy
from lpconvert.target import BlockConventions, Target

_PLAIN_LAYERS_OPSET = 13
_BLOCKS_OPSET = 21


def blockwise_form(model: ir.Model, target: Target, policy: Policy | None = None) -> ir.Model:
    """A copy that is ready to plan, and to pass to `lower_blockwise`."""
    opset = _PLAIN_LAYERS_OPSET if target.blocks.microsoft_ops else _BLOCKS_OPSET
    if not op_names(model) & {"Einsum", "Gather", "Gemm", "MatMul"}:
        opset = opset_of(model)
    return with_plain_layers(model, opset, (policy or Policy()).keeps_as_it_is)


def lower_blockwise(
    model: ir.Model,
    weights: Mapping[str, BlockWeight | QuantizedWeight],
    conventions: BlockConventions,
) -> ir.Model:
    """A new model, in which each named MatMul, plain Gemm or Gather reads its rounded weight.

    Nodes that are given the same object share one stored copy. A `QuantizedWeight` is
    [K, channels], and its layer finds one scale for its whole input as it runs.
    """
    model = model.clone()
    editor = Editor(model)
    layers = [(x, weights[name_of(x)]) for x in all_nodes(model.graph) if name_of(x) in weights]
    in_blocks = MicrosoftWriter if conventions.microsoft_ops else StandardWriter
    in_blocks(editor, conventions).write([(x, y) for x, y in layers if isinstance(y, BlockWeight)])
    dynamic = [(x, y) for x, y in layers if isinstance(y, QuantizedWeight)]
    DynamicWriter(editor, conventions).write(dynamic)
    remove_unused(model)
    forget_written_ops(model)
    return model
