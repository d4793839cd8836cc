"""Following values forwards and backwards, through the ports of If, Loop and Scan as well."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from lpconvert.graph.op_traits import CONTROL_FLOW
from lpconvert.graph.walk import all_nodes, bodies, is_fp32, is_op

Values = dict[ir.Value, None]
"""A set that keeps its order, so that every run makes the same decisions."""
NodeTest = Callable[[ir.Node], bool]
ValueTest = Callable[[ir.Value], bool]


def port_links(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Pairs of a value that a control-flow node takes and a value as which it hands that on."""
    for body in bodies(node):
        given, results = list(node.inputs), list(body.outputs)
        pairs: list[tuple[ir.Value | None, ir.Value]] = []
        if is_op(node, "Loop"):
            given, taken, results = given[2:], list(body.inputs[2:]), results[1:]
            carried = len(taken)
        elif is_op(node, "Scan"):
            taken = list(body.inputs)
            given = given[len(given) - len(taken) :]  # opset 8 has lengths in front
            carried = len(taken) - node.attributes.get_int("num_scan_inputs", 0)
        else:
            given, taken, carried = [], [], 0
        pairs += zip(given, taken, strict=False)
        pairs += zip(results[:carried], taken, strict=False)
        pairs += zip(given[:carried], node.outputs, strict=False)
        pairs += zip(results, node.outputs, strict=False)
        yield from ((source, sink) for source, sink in pairs if source is not None)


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
        return self._walk(
            seeds, through, keep, self._sinks, ir.Value.consumers, lambda node: node.outputs
        )

    def upstream(
        self, seeds: Iterable[ir.Value], through: NodeTest, keep: ValueTest = is_fp32
    ) -> Values:
        """The seeds and the kept values that reach them."""
        return self._walk(seeds, through, keep, self._sources, _producers, lambda node: node.inputs)

    def _walk(
        self,
        seeds: Iterable[ir.Value],
        through: NodeTest,
        keep: ValueTest,
        links: dict[ir.Value, list[ir.Value]],
        neighbours: Callable[[ir.Value], Iterable[ir.Node]],
        far_side: Callable[[ir.Node], Iterable[ir.Value | None]],
    ) -> Values:
        reached: Values = {}
        pending: list[ir.Value | None] = list(seeds)
        visited = set(self._controls)
        while pending:
            value = pending.pop()
            if value is None or value in reached or not keep(value):
                continue
            reached[value] = None
            pending += links.get(value, ())
            for node in neighbours(value):
                if node not in visited:
                    visited.add(node)
                    pending += far_side(node) if through(node) else ()
        return reached


def _producers(value: ir.Value) -> list[ir.Node]:
    producer = value.producer()
    return [] if producer is None else [producer]
