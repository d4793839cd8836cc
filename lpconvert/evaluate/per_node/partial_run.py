"""Run a model a few nodes at a time, so that inner values are seen without all being held.

Exposing every value keeps them all alive to the end of the run. Here each part of the graph
is a model of its own: every node still runs once per sample, and only values that a later node
will read are kept.
"""

import copy
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from lpconvert.errors import RunError
from lpconvert.graph.serde import Skeleton, proto_bodies, proto_graphs, to_skeleton
from lpconvert.runtime import Runtime

Values = dict[str, Any]


class GraphIndex:
    """A prepared model's main graph, indexed once for any number of partial runs."""

    def __init__(self, model: ir.Model) -> None:
        self._skeleton = to_skeleton(model)
        graph = self._skeleton.proto.graph
        self.nodes = list(graph.node)
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._types = {x.name: x.type for x in (*graph.input, *graph.value_info, *graph.output)}
        self.producers = {x: i for i, node in enumerate(self.nodes) for x in node.output if x}
        self._in_scope = {*self.producers, *self._stored, *(value.name for value in graph.input)}
        self.reads = [_names_read(node, self._in_scope) for node in self.nodes]

    def rewired(self, inputs: Mapping[str, str], readers: Container[str]) -> "GraphIndex":
        """A variant in which the named nodes read new inputs in place of some values."""
        variant = copy.copy(self)
        variant.nodes, variant.reads = list(self.nodes), list(self.reads)
        in_scope = {*self._in_scope, *inputs.values()}
        for index, node in enumerate(self.nodes):
            if any(name in inputs for x in _with_inner_nodes(node) for name in x.input):
                edited = variant.nodes[index] = copy.deepcopy(node)
                for reader in _with_inner_nodes(edited):
                    if reader.name in readers:
                        reader.input[:] = [inputs.get(name, name) for name in reader.input]
                variant.reads[index] = _names_read(edited, in_scope)
        return variant

    def part(self, nodes: list[int], outputs: Iterable[str], example: Values) -> Skeleton:
        """A model of these nodes. `example` gives the types that inference could not."""
        whole = self._skeleton.proto
        proto = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
        proto.graph.name = "part"
        proto.graph.node.extend(self.nodes[index] for index in nodes)
        made = {name for index in nodes for name in self.nodes[index].output}
        read = dict.fromkeys(x for index in nodes for x in self.reads[index] if x not in made)
        for name in read:
            if name in self._stored:
                proto.graph.initializer.append(self._stored[name])
            else:
                proto.graph.input.append(self._declared(name, example.get(name)))
        proto.graph.output.extend(self._declared(name, None) for name in outputs)
        weights = self._skeleton.weights
        return Skeleton(proto, {name: weights[name] for name in read if name in weights})

    def _declared(self, name: str, example: Any) -> onnx.ValueInfoProto:
        info = onnx.ValueInfoProto(name=name)
        if name in self._types and self._types[name].WhichOneof("value"):
            info.type.CopyFrom(self._types[name])
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
        elif hasattr(example, "dtype"):
            info.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
        return info


class PartialRun:
    """One pass over a model, for several samples side by side."""

    def __init__(
        self,
        graph: GraphIndex,
        feeds: Sequence[Mapping[str, Any]],
        runtime: Runtime,
        asks: list[str],
    ) -> None:
        """`asks` names each value once for every time that `compute` will be asked for it."""
        self._graph, self._runtime = graph, runtime
        self._held: list[Values] = [dict(feed) for feed in feeds]
        self._done: set[int] = set()
        needed = self._ancestors(asks)
        self._readers = Counter([*asks, *(x for index in needed for x in graph.reads[index])])

    def compute(self, names: list[str], supplied: Sequence[Values] = ()) -> list[Values]:
        """The named values for each sample. `supplied` adds inputs that were not known before."""
        nodes = self._ancestors(names)
        self._done.update(nodes)
        read = [*names, *(x for index in nodes for x in self._graph.reads[index])]
        self._readers.subtract(read)
        scopes = [dict(held) for held in self._held]
        for scope, extra in zip(scopes, supplied, strict=False):
            scope.update(extra)
        if nodes:
            self._run(nodes, set(names), scopes)
        # A result shares its session's memory pool, which only a copy lets go of.
        self._held = [
            {x: held[x] if x in held else copy.copy(new[x]) for x in new if self._readers[x] > 0}
            for held, new in zip(self._held, scopes, strict=True)
        ]
        try:
            return [{name: scope[name] for name in names} for scope in scopes]
        except KeyError as error:
            raise RunError(f"the samples do not give the input {error}") from error

    def _run(self, nodes: list[int], asked: set[str], scopes: list[Values]) -> None:
        made = (name for index in nodes for name in self._graph.nodes[index].output)
        outputs = [name for name in made if name in asked or self._readers[name] > 0]
        # The optimiser would fuse across the very roundings that are being measured.
        session = self._runtime.open(self._graph.part(nodes, outputs, scopes[0]), optimise=False)
        for scope in scopes:
            scope.update(session.run(scope))

    def _ancestors(self, names: Iterable[str]) -> list[int]:
        """The nodes, not yet run, that these values depend on, in graph order."""
        found: set[int] = set()
        pending = list(names)
        while pending:
            index = self._graph.producers.get(pending.pop())
            if index is not None and index not in found and index not in self._done:
                found.add(index)
                pending.extend(self._graph.reads[index])
        return sorted(found)


def _with_inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    yield from (x for body in proto_bodies(node) for g in proto_graphs(body) for x in g.node)


def _names_read(node: onnx.NodeProto, in_scope: Container[str]) -> list[str]:
    """Its inputs, and what its bodies read from the main graph."""
    names = (name for reader in _with_inner_nodes(node) for name in reader.input)
    return [name for name in dict.fromkeys(names) if name in in_scope]
