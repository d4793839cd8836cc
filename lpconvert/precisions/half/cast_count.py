"""Who writes and who reads each fp32 value, by name: all that counting Casts needs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from lpconvert.analysis.dataflow import GraphAnalysis
from lpconvert.graph.flow import port_links
from lpconvert.graph.op_traits import CONTROL_FLOW, SHAPE_READERS
from lpconvert.graph.walk import all_graphs, is_fp32, is_op, name_of, required_input

INTERFACE = ""
"""Stands for the caller, as a lowered node that writes 16-bit inputs and reads 16-bit outputs."""


@dataclass
class CastGraph:
    reads: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """By node: the computed values that it takes in 16 bits if it is lowered."""
    writes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    writer: dict[str, str] = field(default_factory=dict)
    readers: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    pinned: set[str] = field(default_factory=set)
    """Values that something reads in fp32 under every plan."""
    deciders: set[str] = field(default_factory=set)
    """Nodes with results, such as indices, that rounding the input would change outright."""

    def connect(self, node: str, reads: Iterable[ir.Value], writes: Iterable[ir.Value]) -> None:
        computed = (value for value in reads if not value.is_initializer())
        self.reads[node] = tuple(dict.fromkeys(map(name_of, computed)))
        self.writes[node] = tuple(dict.fromkeys(name_of(value) for value in writes if value.name))
        self.writer.update(dict.fromkeys(self.writes[node], node))
        for value in self.reads[node]:
            self.readers[value].append(node)

    def groups(self, nodes: Collection[str]) -> Iterator[list[str]]:
        """`nodes`, split into the parts that feed one another."""
        seen: set[str] = set()
        for start in nodes:
            if start in seen:
                continue
            group = [start]
            seen.add(start)
            for node in group:
                fresh = [x for x in self.neighbours(node) if x in nodes and x not in seen]
                group += dict.fromkeys(fresh)
                seen.update(fresh)
            yield group

    def neighbours(self, node: str) -> Iterator[str]:
        yield from self.feeders(node)
        yield from self.fed_by(node)

    def feeders(self, node: str) -> Iterator[str]:
        return (self.writer[value] for value in self.reads[node] if value in self.writer)

    def fed_by(self, node: str) -> Iterator[str]:
        return (reader for value in self.writes[node] for reader in self.readers.get(value, ()))


class CastCount:
    """A set of lowered nodes, which can tell what raising some of them would save."""

    def __init__(self, graph: CastGraph, lowered: Iterable[str]) -> None:
        self._graph, self.lowered = graph, set(lowered)
        self._half_readers = Counter(x for node in self.lowered for x in graph.reads[node])

    def raise_if_cheaper(self, group: Collection[str]) -> bool:
        graph = self._graph
        values = {x for node in group for x in (*graph.reads[node], *graph.writes[node])}
        before = sum(map(self._needs_cast, values))
        self._move(group, lower=False)
        if sum(map(self._needs_cast, values)) < before:
            return True
        self._move(group, lower=True)
        return False

    def _move(self, group: Collection[str], lower: bool) -> None:
        (self.lowered.update if lower else self.lowered.difference_update)(group)
        for node in group:
            for value in self._graph.reads[node]:
                self._half_readers[value] += 1 if lower else -1

    def _needs_cast(self, value: str) -> bool:
        graph, in_half = self._graph, self._half_readers[value]
        if graph.writer.get(value) not in self.lowered:
            return in_half > 0
        return value in graph.pinned or in_half < len(graph.readers.get(value, ()))


def cast_graph(analysis: GraphAnalysis, half_interface: Container[str]) -> CastGraph:
    graph, main = CastGraph(), analysis.model.graph
    ports: set[ir.Value] = set()
    for node in analysis.nodes:
        if is_op(node, *SHAPE_READERS):
            continue
        reads, writes = _convertible(node, analysis)
        graph.connect(name_of(node), reads, writes)
        if is_op(node, *CONTROL_FLOW):
            ports.update(reads)
            continue
        slots = analysis.slots[node].inputs
        fixed = (x for slot, x in enumerate(node.inputs) if slot not in slots and is_fp32(x))
        graph.pinned.update(name_of(value) for value in fixed if value is not None)
        others = (x for x in node.outputs if x not in writes)
        if any(x.uses() or x.is_graph_output() for x in others):
            graph.deciders.add(name_of(node))
    outputs = [value for value in main.outputs if value.name in half_interface]
    graph.connect(INTERFACE, outputs, (x for x in main.inputs if x.name in half_interface))
    ports.update(outputs)
    results = (value for scope in all_graphs(main) for value in scope.outputs)
    graph.pinned.update(name_of(value) for value in results if value not in ports)
    return graph


def is_quantized(value: ir.Value | None) -> bool:
    """Whether the value is the integers between a QuantizeLinear and its DequantizeLinear."""
    if value is None or not is_op(value.producer(), "QuantizeLinear"):
        return False
    return not value.is_graph_output() and is_op(next(iter(value.uses())).node, "DequantizeLinear")


def _convertible(node: ir.Node, analysis: GraphAnalysis) -> tuple[list[ir.Value], list[ir.Value]]:
    if is_op(node, *CONTROL_FLOW):
        links = [link for link in port_links(node) if is_fp32(link[0])]
        return [source for source, _ in links], [sink for _, sink in links]
    slots = analysis.slots[node]
    reads = [value for slot in slots.inputs if (value := node.inputs[slot]) is not None]
    writes = [node.outputs[slot] for slot in slots.outputs]
    # Counting the integers as a float value makes a Q/DQ pair take one side together.
    if is_op(node, "QuantizeLinear") and is_quantized(node.outputs[0]):
        writes.append(node.outputs[0])
    elif is_op(node, "DequantizeLinear") and is_quantized(integers := required_input(node, 0)):
        reads.append(integers)
    return reads, writes
