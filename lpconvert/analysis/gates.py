"""Activations that multiply a value by a gate computed from it, as SiLU does."""

import onnx_ir as ir

from lpconvert.analysis.features import data_readers
from lpconvert.graph.walk import is_op, sole_consumer

GATES = ("HardSigmoid", "Sigmoid")
"""Their results lie between 0 and 1."""


def activation_nodes(value: ir.Value) -> list[ir.Node]:
    """The SiLU, hard swish or LeakyRelu that alone reads a value, with any gate first."""
    readers = data_readers(value)
    if value.is_graph_output() or any(node.graph is not value.graph for node in readers):
        return []
    if len(readers) == 1 and is_op(readers[0], "HardSwish", "LeakyRelu"):
        return readers
    gate = next((node for node in readers if is_op(node, *GATES)), None)
    product = sole_consumer(gate.outputs[0]) if gate is not None else None
    if gate is None or product is None or not is_op(product, "Mul"):
        return []
    return [gate, product] if {*readers} == {gate, product} else []


def only_gate(value: ir.Value) -> ir.Node | None:
    """The gate of the SiLU or hard swish that alone reads a value, and so dies away on its left."""
    return next((x for x in activation_nodes(value)[:1] if not is_op(x, "LeakyRelu")), None)
