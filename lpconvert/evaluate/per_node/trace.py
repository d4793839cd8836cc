"""Walk three models side by side and compare each pair of values.

The reference gives exact values. The converted model gives accumulated error. Its isolated
variant, in which the readers of each paired value are fed the reference's, gives own error.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.float_formats import HALF_FORMATS
from lpconvert.analysis.gates import only_gate
from lpconvert.analysis.masks import MASK
from lpconvert.errors import RunError
from lpconvert.evaluate.per_node.error_stats import ValueStats
from lpconvert.evaluate.per_node.formats import IntegerFormat
from lpconvert.evaluate.per_node.pairing import Pair
from lpconvert.evaluate.per_node.partial_run import GraphIndex, PartialRun, Values
from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import all_graphs, all_nodes, bodies, is_op, name_of
from lpconvert.passes.emulate_half import emulate_half, has_half
from lpconvert.passes.expose_values import ExposedValue, expose_values
from lpconvert.plan import Precision
from lpconvert.progress import advance
from lpconvert.runtime import Runtime

_LABEL = "Tracing error"
# Below this, a hard swish is 0, and a SiLU within 0.15 of it.
_GATE_SHUT = -3.0
_MASKED = -HALF_FORMATS[Precision.FP16].largest_score
# A batch aims at this many elements from each model, going by the largest tensor so far.
_BATCH_ELEMENTS = 1 << 24
_FIRST_BATCH, _LARGEST_BATCH = 4, 256
# A pass takes as many samples as give this many elements of the largest tensor.
_PASS_ELEMENTS = 1 << 19
# Handling a value costs as much as this many elements, however small it is.
_LEAST_ELEMENTS = 1 << 13


@dataclass(frozen=True)
class _View:
    """One of the three models, and where each pair's value leaves it."""

    graph: GraphIndex
    exposed: dict[Pair, ExposedValue]

    def names(self, pairs: Iterable[Pair]) -> list[str]:
        exposed = (self.exposed[pair] for pair in pairs if pair in self.exposed)
        return [name for exposure in exposed for name in (exposure.data, exposure.shapes) if name]

    def read(self, pair: Pair, values: Values | None) -> list[Any]:
        return self.exposed[pair].read(values) if values and pair in self.exposed else []


class Trace:
    def __init__(
        self, reference: ir.Model, converted: ir.Model, pairs: list[Pair], runtime: Runtime
    ) -> None:
        self._runtime = runtime
        self._reference = _view(reference, {pair: pair.reference for pair in pairs})
        self._converted = _view(converted, {pair: pair.converted for pair in pairs})
        pairs = [x for x in pairs if x in self._reference.exposed and x in self._converted.exposed]
        repeated = _repeated_graphs(converted)
        alone = [x for x in pairs if not x.is_adapter and x.converted.graph not in repeated]
        editor = Editor(converted)
        self._fed = {pair: editor.fresh_name(f"{pair.converted.name}/exact") for pair in alone}
        # The model's own nodes read the fed values. Those added to expose a body's must not.
        graph = self._converted.graph.rewired(
            {name_of(pair.converted): name for pair, name in self._fed.items()},
            {name_of(node) for node in all_nodes(converted.graph)},
        )
        self._isolated = _View(graph, {pair: self._converted.exposed[pair] for pair in alone})
        self._units = _units(pairs, converted)
        self.stats = {pair: ValueStats(pair.format) for pair in pairs}
        self.work = 0
        """Elements seen so far, a measure of cost that does not depend on the machine."""
        self._largest = 1

    @property
    def samples_at_once(self) -> int:
        """Samples in one pass share its sessions, but all their values are held together."""
        return max(1, _PASS_ELEMENTS // self._largest)

    def add(self, feeds: Sequence[Mapping[str, Any]]) -> None:
        """One pass over the models with these samples."""
        reference, converted, isolated = (
            PartialRun(view.graph, feeds, self._runtime, view.names(self.stats))
            for view in (self._reference, self._converted, self._isolated)
        )
        can_isolate = True
        for batch in self._batches(len(feeds)):
            exact = reference.compute(self._reference.names(batch))
            fed = [self._add_exact(batch, values) for values in exact]
            own: Sequence[Values | None] = [None] * len(feeds)
            try:
                if can_isolate:
                    own = isolated.compute(self._isolated.names(batch), fed)
            except RunError:  # two values share a name and not a shape
                can_isolate = False
            results = converted.compute(self._converted.names(batch))
            for sample in zip(exact, fed, own, results, strict=True):
                for pair in batch:
                    self._add_errors(pair, *sample)
            del exact, fed, own, results, sample  # or two batches would be held at once

    def _batches(self, samples: int) -> Iterator[list[Pair]]:
        done, size = 0, _FIRST_BATCH
        try:
            while done < len(self._units):
                advance(_LABEL, done, len(self._units))
                yield [pair for unit in self._units[done : done + size] for pair in unit]
                done += size
                fitting = _BATCH_ELEMENTS // (self._largest * samples)
                size = max(1, min(fitting, 2 * size, _LARGEST_BATCH))
        finally:
            advance(_LABEL, len(self._units), len(self._units))

    def _exact(self, pair: Pair, exact: Values) -> list[Any]:
        """Neither a mask that was raised to fp16's floor nor a SiLU's cut tail is an error."""
        values = self._reference.read(pair, exact)
        if isinstance(pair.format, IntegerFormat) and only_gate(pair.reference):
            lowest = np.float32(pair.format.lowest * pair.format.scale)
            return [np.maximum(x, lowest) for x in values] if lowest <= _GATE_SHUT else values
        if not (pair.feeds_softmax and pair.converted.dtype == ir.DataType.FLOAT16):
            return values
        return [np.where(x < _MASKED, np.minimum(x, -MASK), x) for x in values]

    def _add_exact(self, batch: list[Pair], exact: Values) -> Values:
        """Record the reference's values, and return them as the isolated model's inputs."""
        fed = {}
        for pair in batch:
            rounded = np.zeros(0, np.float32)  # for a branch that does not run
            for value in self._exact(pair, exact):
                rounded = self.stats[pair].add_reference(value) if _is_fp32(value) else value
                self._largest = max(self._largest, np.size(value) if _is_fp32(value) else 0)
                self.work += max(value.size if _is_fp32(value) else 0, _LEAST_ELEMENTS)
            if pair in self._fed:
                fed[self._fed[pair]] = rounded
        return fed

    def _add_errors(
        self, pair: Pair, exact: Values, fed: Values, own: Values | None, results: Values
    ) -> None:
        value_stats = self.stats[pair]
        alone = self._isolated.read(pair, own)
        wanted, found = self._exact(pair, exact), self._converted.read(pair, results)
        for expected, result in zip(wanted, found, strict=False):
            seen = []
            if _is_comparable(expected, result):
                value_stats.accumulated.add(expected, result)
                seen.append(result)
            if alone and _is_comparable(expected, alone[0]):
                # A selection that passes its rounded input on has added nothing.
                is_exact = pair.is_selection and np.array_equal(alone[0], fed[self._fed[pair]])
                value_stats.own.add(expected, expected if is_exact else alone[0])
                seen.append(alone[0])
            if value_stats.accumulated.is_broken or value_stats.own.is_broken:
                value_stats.add_overflows(expected, seen)


def _is_fp32(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


def _is_comparable(expected: Any, actual: Any) -> bool:
    return _is_fp32(expected) and _is_fp32(actual) and expected.shape == actual.shape


def _view(model: ir.Model, values: Mapping[Pair, ir.Value]) -> _View:
    """A partial run reaches the main graph's values by name. Those in bodies need carrying out."""
    outer = [name_of(x) for x in values.values() if x.graph is model.graph]
    exposed = {name: ExposedValue(name) for name in outer}
    inner = dict.fromkeys(name_of(x) for x in values.values() if x.name not in exposed and x.type)
    if has_half(model):
        model = emulate_half(model)
    elif inner:
        model = model.clone()
    if inner:
        exposed |= expose_values(model, inner)
    found = {pair: exposed[name_of(x)] for pair, x in values.items() if x.name in exposed}
    return _View(GraphIndex(model), found)


def _units(pairs: list[Pair], model: ir.Model) -> list[list[Pair]]:
    """Pairs that are computed together: those of one main-graph node, and of its bodies."""
    outermost = {node: node for node in model.graph}
    for node in model.graph:
        outermost.update((inner, node) for body in bodies(node) for inner in all_nodes(body))
    units: dict[ir.Node, list[Pair]] = {}
    for pair in pairs:
        producer = pair.converted.producer()
        assert producer is not None
        units.setdefault(outermost[producer], []).append(pair)
    return list(units.values())


def _repeated_graphs(model: ir.Model) -> set[ir.Graph]:
    """Bodies that may run many times, where one fed value cannot stand for them all."""
    loops = (node for node in all_nodes(model.graph) if not is_op(node, "If"))
    return {graph for node in loops for body in bodies(node) for graph in all_graphs(body)}
