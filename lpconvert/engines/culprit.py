"""Find the node at which a build fails, where the builder crashes or does not say."""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from lpconvert.engines import build_model
from lpconvert.errors import BuildError
from lpconvert.graph.edit import remove_unused
from lpconvert.graph.walk import HALF_TYPES, all_nodes, is_tensor_of
from lpconvert.progress import advance

_LABEL = "Finding the node that does not build"
_RESULT_TYPES = (ir.DataType.FLOAT, *HALF_TYPES, ir.DataType.BOOL)


def first_failing_node(model: ir.Model, feed: Mapping[str, Any]) -> ir.Node | None:
    """For a sorted, typed model that does not build: the end of its shortest such beginning."""
    count, tried = len(model.graph), list[int]()

    def fails(length: int) -> bool:
        advance(_LABEL, len(tried), count.bit_length() + 1)
        tried.append(length)
        beginning = _beginning(model, length)
        try:
            if beginning.graph.outputs:
                build_model(beginning, feed)
        except BuildError:
            return True
        return False

    index = bisect_left(range(1, count), True, key=fails)
    advance(_LABEL, 1, 1)
    return model.graph[index] if count else None


def _beginning(model: ir.Model, length: int) -> ir.Model:
    """Its outputs are what the rest of the model reads."""
    model = model.clone()
    first = list(model.graph)[:length]
    later = set(all_nodes(model.graph)).difference(first)
    results = (x for node in first for x in node.outputs if is_tensor_of(x, *_RESULT_TYPES))
    model.graph.outputs[:] = [
        x for x in results if x.is_graph_output() or not later.isdisjoint(x.consumers())
    ]
    remove_unused(model)
    return model
