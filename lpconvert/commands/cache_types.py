"""What a conversion tells the user about the type of a decoder's cache."""

import onnx_ir as ir

from lpconvert.analysis.kv_cache import find_cache
from lpconvert.graph.flow import Flow
from lpconvert.graph.op_traits import SELECTIONS
from lpconvert.graph.walk import HALF_TYPES, is_op, is_tensor_of
from lpconvert.samples.state import state_pairs
from lpconvert.settings.options import Settings


def cache_hints(command: str, result: ir.Model, settings: Settings) -> list[str]:
    if command == "fuse" or not (settings.keep_cache_types and settings.keep_io_types):
        return []
    if not (inputs := _cache_inputs(result, settings)):
        return []
    held = Flow(result.graph).downstream(inputs, lambda node: is_op(node, *SELECTIONS, "Concat"))
    readers = (node for value in held for node in value.consumers())
    hint = (
        "Add --no-keep-cache-types, if your code can hold the key-value cache in 16 bits. "
        "In fp32 the whole cache is cast at every step."
    )
    return [hint] * any(
        is_op(x, "Cast") and is_tensor_of(x.outputs[0], *HALF_TYPES) for x in readers
    )


def cache_notes(result: ir.Model, settings: Settings) -> list[str]:
    if settings.keep_cache_types:
        return []
    if not (inputs := _cache_inputs(result, settings)):
        return ["--no-keep-cache-types has no effect: no key-value cache was found."]
    if not any(is_tensor_of(x, *HALF_TYPES) for x in inputs):
        return ["--no-keep-cache-types has no effect: this result has no 16-bit use for its cache."]
    return []


def _cache_inputs(model: ir.Model, settings: Settings) -> list[ir.Value]:
    cache = find_cache(model, state_pairs(settings.state, model))
    names = cache.names if cache else ()
    return [x for x in model.graph.inputs if x.name in names]
