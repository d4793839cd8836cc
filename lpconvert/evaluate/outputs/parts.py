"""Which part each value of an output belongs to, where a Concat put unlike things side by side."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import xxhash

from lpconvert.errors import RunError
from lpconvert.evaluate.outputs.tracing import trace_parts
from lpconvert.evaluate.session import open_faithfully
from lpconvert.graph.flow import Flow
from lpconvert.graph.op_traits import SHAPE_READERS
from lpconvert.graph.serde import to_skeleton
from lpconvert.graph.walk import is_op, nodes_of
from lpconvert.runtime import Runtime, Session

_MAX_REMEMBERED = 1024


class OutputParts:
    def __init__(self, model: ir.Model, runtime: Runtime) -> None:
        model = model.clone()
        traced = trace_parts(model)
        self.parts, self.labels, self._outputs = traced.parts, traced.labels, traced.outputs
        self._model, self._runtime = to_skeleton(model), runtime
        self._follows_values = _follows_values(model)
        self._session: Session | None = None
        self._seen: dict[Hashable, dict[str, np.ndarray]] = {}

    @property
    def reads_feeds(self) -> bool:
        return bool(self._outputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def numbers(self, feed: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """For each output that has parts, an array of its shape that indexes `parts`."""
        results = {name: np.asarray(outputs[name]) for name in self._outputs}
        if not results:
            return {}
        arrays = (x for x in (*feed.values(), *results.values()) if isinstance(x, np.ndarray))
        key: Hashable = tuple(x.shape for x in arrays)
        if self._follows_values:
            key = key, *(xxhash.xxh3_64_intdigest(x.tobytes()) for x in results.values())
        numbers = self._seen.get(key) or self._trace(feed, results)
        if len(self._seen) < _MAX_REMEMBERED:
            self._seen[key] = numbers
        return {name: np.broadcast_to(numbers[name], x.shape) for name, x in results.items()}

    def _trace(
        self, feed: Mapping[str, Any], results: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """An output that cannot be traced, as where random ops decide its shape, is one part."""
        numbers = dict.fromkeys(results, np.zeros((), np.int32))
        try:
            self._session = self._session or open_faithfully(self._model.to_model(), self._runtime)
            traced = self._session.run(feed)
        except RunError:
            return numbers
        for name, result in results.items():
            if (found := traced[self._outputs[name]]).shape == result.shape:
                numbers[name] = _collapsed(found).astype(np.int32)
        return numbers


def span_of(is_inside: np.ndarray) -> str:
    """Where a part lies, such as `[:, 4:12]`, if it is one slice of one axis."""
    inside = _collapsed(is_inside)
    places = np.flatnonzero(inside)
    if inside.size != max(inside.shape, default=0) or np.ptp(places) + 1 != len(places):
        return ""
    axis = inside.shape.index(inside.size)
    return f"[{':, ' * axis}{places[0]}:{places[-1] + 1}]"


def _collapsed(array: np.ndarray) -> np.ndarray:
    """With size 1 along each axis that changes nothing."""
    for axis in range(array.ndim if array.size else 0):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def _follows_values(model: ir.Model) -> bool:
    """Whether the parts can move when no shape does."""
    graph = model.graph
    used = Flow(graph).upstream(graph.outputs, lambda x: not is_op(x, *SHAPE_READERS), bool)
    return bool(nodes_of(model, "If")) or any(value in used for value in graph.inputs)
