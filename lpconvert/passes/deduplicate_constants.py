"""Store once the equal constants that folding made.

An exporter may rearrange one weight in the same way in several places, such as both branches of an
If. Folding each place by itself would make the file grow. onnx-ir's passes for this merge only
within one graph, and read every weight.
"""

from collections.abc import Container

import onnx_ir as ir
import xxhash

from lpconvert.graph.walk import all_graphs, name_of

_MIN_BYTES = 1024


def deduplicate_constants(model: ir.Model, originals: Container[ir.Value]) -> None:
    """Merge equal initializers. `originals` are left alone, so that they are never read."""
    first: dict[tuple[object, ...], ir.Value] = {}
    made = [
        (value, tensor)
        for graph in all_graphs(model.graph)
        for value in graph.initializers.values()
        if value not in originals and not value.is_graph_output()
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING
        if tensor.nbytes > _MIN_BYTES
    ]
    for value, tensor in made:
        key = tensor.dtype, tensor.shape.numpy(), xxhash.xxh3_128_digest(tensor.tobytes())
        kept = first.setdefault(key, value)
        if kept is value:
            continue
        if kept.graph is not value.graph and kept.graph is not model.graph:
            _unregister(kept)
            model.graph.register_initializer(kept)
        value.replace_all_uses_with(kept)
        _unregister(value)


def _unregister(value: ir.Value) -> None:
    assert value.graph is not None
    del value.graph.initializers[name_of(value)]
