"""Following values forwards and backwards, through the ports of If, Loop and Scan as well."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from lpconvert.graph.op_traits import CONTROL_FLOW, LOOPS
from lpconvert.graph.walk import all_nodes, bodies, is_fp32, is_op

Values = dict[ir.Value, None]
"""A set that keeps its order, so that every run makes the same decisions."""
NodeTest = Callable[[ir.Node], bool]
ValueTest = Callable[[ir.Value], bool]


def port_links(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Pairs of a value that a control-flow node takes and a value as which it hands that on."""
    states = carried_states(node) if is_op(node, *LOOPS) else []
    skipped = int(is_op(node, "Loop"))  # its condition, and among the inputs the trip count too
    for body in bodies(node):
        taken = body.inputs[2 * skipped :]
        given = node.inputs[len(node.inputs) - len(taken) :]  # opset 8's Scan has lengths in front
        pairs = [
            *zip(given, taken, strict=False),
            *((after, before) for before, after in states),
            *zip(given[: len(states)], node.outputs, strict=False),
            *zip(body.outputs[skipped:], node.outputs, strict=False),
        ]
        yield from ((source, sink) for source, sink in pairs if source is not None)


def carried_states(loop: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """For each state of a Loop or Scan, the body's input and its output for the next trip."""
    body = loop.attributes["body"].as_graph()
    if is_op(loop, "Loop"):
        return list(zip(body.inputs[2:], body.outputs[1:], strict=False))
    count = len(body.inputs) - loop.attributes.get_int("num_scan_inputs", 0)
    return list(zip(body.inputs[:count], body.outputs, strict=False))


class Flow:
    """Each walk takes time in proportion to what it reaches."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.nodes = list(all_nodes(graph))
        self._sinks: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._owners: dict[ir.Value, ir.Node] = {}
        self._controls = {node for node in self.nodes if is_op(node, *CONTROL_FLOW)}
        for node in filter(self._controls.__contains__, self.nodes):
            for source, sink in port_links(node):
                self._sinks[source].append(sink)
                self._sources[sink].append(source)
                self._owners[sink] = node

    def producer(self, value: ir.Value) -> ir.Node | None:
        """For an input of a body, this is the node that holds the body."""
        return self._owners.get(value) or value.producer()

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """For an output of a body, these include the node that holds the body."""
        owners = (self._owners[sink] for sink in self._sinks.get(value, ()))
        return list(dict.fromkeys([*value.consumers(), *owners]))

    def downstream(
        self, seeds: Iterable[ir.Value], through: NodeTest, keep: ValueTest = is_fp32
    ) -> Values:
        """The seeds and the kept values that they reach. Control flow is always passed."""
        return self._walk(seeds, through, keep, forwards=True)

    def upstream(
        self, seeds: Iterable[ir.Value], through: NodeTest, keep: ValueTest = is_fp32
    ) -> Values:
        """The seeds and the kept values that reach them."""
        return self._walk(seeds, through, keep, forwards=False)

    def _walk(
        self, seeds: Iterable[ir.Value], through: NodeTest, keep: ValueTest, *, forwards: bool
    ) -> Values:
        reached: Values = {}
        pending: list[ir.Value | None] = list(seeds)
        visited = set(self._controls)
        while pending:
            value = pending.pop()
            if value is None or value in reached or not keep(value):
                continue
            reached[value] = None
            pending += (self._sinks if forwards else self._sources).get(value, ())
            for node in value.consumers() if forwards else [value.producer()]:
                if node is not None and node not in visited:
                    visited.add(node)
                    if through(node):
                        pending += node.outputs if forwards else node.inputs
        return reached
