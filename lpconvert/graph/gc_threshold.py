"""Keep Python's cycle collector from taking more than its share of a large graph's time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from lpconvert.graph.walk import all_nodes


@contextmanager
def collecting_in_step_with(model: ir.Model) -> Iterator[None]:
    """Space collections by the model's size, since each full one walks every copy of its graph.

    The collector stays on: graphs are cyclic, so only it frees a discarded copy and its weights.
    """
    youngest, *older = gc.get_threshold()
    if youngest:  # zero means that the caller has switched it off
        gc.set_threshold(max(youngest, sum(1 for _ in all_nodes(model.graph))), *older)
    try:
        yield
    finally:
        gc.set_threshold(youngest, *older)
