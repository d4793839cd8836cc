"""Hold a model to the config's keys, and say which of them int8 can do nothing with."""

import onnx_ir as ir

from lpconvert.analysis.layers import LayerKind, written_op
from lpconvert.graph.op_traits import SHAPE_READERS
from lpconvert.graph.walk import all_nodes, is_fp32, is_op, name_of
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.rules.propagation import PASSES_INT8
from lpconvert.settings.policy import OpList, Override

_RULES_OF_INT8 = ("index_arithmetic",)


def config_warnings(graph: Int8Graph) -> list[str]:
    """It raises where `unlisted: error` asks for that."""
    policy, nodes = graph.policy, list(filter(_may_be_fp32, all_nodes(graph.model.graph)))
    warnings = policy.check_unlisted(map(written_op, nodes))
    if graph.conventions.fp16_remainder:  # which takes whatever int8 cannot
        return warnings
    if rules := [rule for rule in policy.skip_rules if rule not in _RULES_OF_INT8]:
        warnings.append(f"In int8, skip_rules has no effect on {', '.join(rules)}.")
    able = [node for node in nodes if has_int8_form(node, graph)]
    asked = {op for op in policy.named_ops if policy.lists[op] is not OpList.DENY}
    asked |= {
        op
        for node in nodes
        if policy.override(name_of(node), op := written_op(node)) is Override.INCLUDE
        # A glob that takes in a whole block also takes in the norms and activations of its layers.
        and (op in policy.overrides.include_ops or node.name in policy.overrides.include_nodes)
    }
    if idle := sorted((asked & set(map(written_op, nodes))) - set(map(written_op, able))):
        names = ", ".join(idle)
        warnings.append(f"Listing or including {names} has no effect: there is no int8 form.")
    return warnings


def has_int8_form(node: ir.Node, graph: Int8Graph) -> bool:
    layer = graph.layers.get(name_of(node))
    if layer is not None:
        return layer.kind is not LayerKind.OTHER
    return graph.conventions.integer_results and is_op(node, *PASSES_INT8)


def _may_be_fp32(node: ir.Node) -> bool:
    ports = [x for x in (*node.inputs, *node.outputs) if x is not None and x.name]
    return not is_op(node, *SHAPE_READERS) and any(is_fp32(x) or x.type is None for x in ports)
