"""Questions about a graph's structure."""

from collections.abc import Iterator

import onnx_ir as ir

# Exporters write "to the end" as this or more.
ENDLESS = 2**31 - 1
HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
BYTE_TYPES = (ir.DataType.INT8, ir.DataType.UINT8)


def op_name(node: ir.Node) -> str:
    """The op as configs and reports spell it: `MatMul`, or `com.microsoft.Gelu`."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def is_op(node: ir.Node | None, *names: str) -> bool:
    return node is not None and op_name(node) in names


def producer_of(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these ops."""
    node = None if value is None else value.producer()
    return node if is_op(node, *ops) else None


def name_of(item: ir.Node | ir.Value) -> str:
    """The name of a node or value. In a prepared model it is unique across all subgraphs."""
    return item.name or ""


def label_of(node: ir.Node) -> str:
    """Its name or, in a model as another tool wrote it, that of its first result."""
    return name_of(node) or next((x.name for x in node.outputs if x.name), "")


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def input_at(node: ir.Node, slot: int) -> ir.Value | None:
    """An input, or None where an optional one is left out."""
    return node.inputs[slot] if slot < len(node.inputs) else None


def required_input(node: ir.Node, slot: int) -> ir.Value:
    value = input_at(node, slot)
    if value is None:
        raise ValueError(f"{node.op_type} node '{node.name}' has no input {slot}")
    return value


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    """The subgraphs that a node holds directly."""
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each control-flow node after the nodes of its bodies."""
    for node in graph:
        for body in bodies(node):
            yield from all_nodes(body)
        yield node


def nodes_of(model: ir.Model, *ops: str) -> list[ir.Node]:
    return [node for node in all_nodes(model.graph) if is_op(node, *ops)]


def op_names(model: ir.Model) -> set[str]:
    return set(map(op_name, all_nodes(model.graph)))


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph and its subgraphs, outermost first."""
    yield graph
    for node in graph:
        for body in bodies(node):
            yield from all_graphs(body)


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every input, initializer and named node output, subgraphs included."""
    for scope in all_graphs(graph):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        for node in scope:
            yield from (value for value in node.outputs if value.name)


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """The one node that reads a value, if the value goes nowhere else."""
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None


def is_tensor_of(value: ir.Value | None, *dtypes: ir.DataType) -> bool:
    """Unlike `value.dtype`, this is false for sequences and optionals."""
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in dtypes


def is_fp32(value: ir.Value | None) -> bool:
    return is_tensor_of(value, ir.DataType.FLOAT)


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """An initializer's tensor, without reading its data."""
    if value is None or not value.is_initializer() or value.is_graph_input():
        return None
    return value.const_value
