"""Cut a model into segments that run one after another, each a model of its own."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import accumulate, pairwise

import onnx_ir as ir

from lpconvert.graph.walk import all_nodes, bodies, name_of


class Segments:
    """A value that may not pass between segments is computed again in each that reads it."""

    def __init__(
        self,
        model: ir.Model,
        starts: Container[str],
        most: int,
        may_pass: Callable[[ir.Value], bool],
    ) -> None:
        """A segment begins only at one of the nodes named in `starts`."""
        self._model, self._nodes = model, list(model.graph)
        self._places = {node: place for place, node in enumerate(self._nodes)}
        self._passing = {x for node in self._nodes for x in node.outputs if x.name and may_pass(x)}
        self._last_reads: dict[ir.Value, int] = defaultdict(int)
        # A node that is computed again reads its inputs as late as its own results are read.
        for value in model.graph.outputs:
            self._last_reads[value] = len(self._nodes)
        for node in reversed(self._nodes):
            again = (self._last_reads[x] for x in node.outputs if x not in self._passing)
            place = max([self._places[node], *again])
            for value in self._reads(node):
                self._last_reads[value] = max(self._last_reads[value], place)
        self._bounds = [0, *self._cuts(starts, most), len(self._nodes)]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def node_names(self, segment: int) -> set[str]:
        """Those in bodies too."""
        nodes, _ = self._ancestors(self._outputs(segment, segment), self._bounds[segment])
        return {name_of(x) for node in nodes for x in _with_inner_nodes(node)}

    def model(self, first: int, last: int) -> ir.Model:
        """These segments and those between them, as one."""
        whole, outputs = self._model, self._outputs(first, last)
        nodes, sources = self._ancestors(outputs, self._bounds[first])
        view = ir.GraphView(
            [x for x in sources if x.is_graph_input() or not x.is_initializer()],
            outputs,
            nodes=nodes,
            initializers=[x for x in sources if x.is_initializer()],
            opset_imports=whole.opset_imports,
            name=whole.graph.name,
        )
        return ir.Model(view.clone(), ir_version=whole.ir_version)

    def _cuts(self, starts: Container[str], most: int) -> Iterator[int]:
        """In each of even stretches, the place where the fewest values pass."""
        count = len(self._nodes)
        changes = [0] * (count + 2)
        for value in self._passing:
            made = self._places[value.producer()]  # type: ignore[index]
            changes[made + 1] += 1
            changes[max(self._last_reads[value], made) + 1] -= 1
        passing = list(accumulate(changes))
        for begin, end in pairwise(round(count * (i + 0.5) / most) for i in range(most)):
            places = [x for x in range(max(begin, 1), end) if self._nodes[x].name in starts]
            if places:
                yield min(places, key=lambda x: (passing[x], abs(2 * x - begin - end)))

    def _outputs(self, first: int, last: int) -> list[ir.Value]:
        begin, end = self._bounds[first], self._bounds[last + 1]
        made = (x for node in self._nodes[begin:end] for x in node.outputs)
        outputs = [x for x in made if x in self._passing and self._last_reads[x] >= end]
        if end == len(self._nodes):
            outputs += (x for x in self._model.graph.outputs if x not in self._passing)
        return list(dict.fromkeys(outputs))

    def _ancestors(
        self, values: Sequence[ir.Value], begin: int
    ) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes that compute `values` from what exists at `begin`, and what they read of it."""
        nodes, sources, pending = set[ir.Node](), dict[ir.Value, None](), list(values)
        while pending:
            node = (value := pending.pop()).producer()
            if node is None or (value in self._passing and self._places[node] < begin):
                sources[value] = None
            elif node not in nodes:
                nodes.add(node)
                pending += self._reads(node)
        # A node that is computed again brings all of its results with it.
        return sorted(nodes, key=self._places.__getitem__), [
            x for x in sources if x.producer() not in nodes
        ]

    def _reads(self, node: ir.Node) -> Iterator[ir.Value]:
        """Its inputs, and what its bodies take from the main graph."""
        inputs = (x for reader in _with_inner_nodes(node) for x in reader.inputs)
        return (x for x in inputs if x is not None and x.graph is self._model.graph)


def _with_inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for body in bodies(node):
        yield from all_nodes(body)
