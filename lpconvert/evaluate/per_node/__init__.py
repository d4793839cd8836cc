"""Per-node evidence: ranges, overflow, and the error that each node adds or inherits."""

import contextlib
import math
from collections.abc import Container, Generator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice

import onnx_ir as ir

from lpconvert.errors import ResourceError, RunError, SampleError, naming_memory_errors
from lpconvert.evaluate.op_precisions import Precisions, describe_nodes, precisions
from lpconvert.evaluate.per_node.error_stats import ValueStats
from lpconvert.evaluate.per_node.formats import IntegerFormat
from lpconvert.evaluate.per_node.pairing import Pair, pair_with_inner_values
from lpconvert.evaluate.per_node.rescaling import beside_edited_constants, undone_downstream
from lpconvert.evaluate.per_node.trace import Trace
from lpconvert.evaluate.session import open_faithfully
from lpconvert.graph.walk import ENDLESS, HALF_TYPES, all_nodes, name_of
from lpconvert.passes.inner_values import fused_nodes, with_inner_values
from lpconvert.plan import Precision
from lpconvert.progress import stage
from lpconvert.results import Evidence
from lpconvert.runtime import Runtime
from lpconvert.samples import Feed, Samples

__all__ = ["Findings", "gather_evidence"]

# After the first sample, more are traced while the work stays under this many elements.
_MOST_WORK = 1 << 26
_MOST_SAMPLES = 16
_WORST_NODES = 5
# Negligible: a few roundings to fp16, or a hundredth of the worst node's noise.
_NEGLIGIBLE_DB, _FAR_BETTER_DB = 66.0, 20.0


@dataclass(frozen=True)
class Findings:
    by_node: dict[str, Evidence] = field(default_factory=dict)
    """By the converted model's node names."""
    first_overflow: str | None = None
    worst_nodes: list[str] = field(default_factory=list)
    """By the reference's node names, which `--exclude-nodes` accepts."""
    notes: list[str] = field(default_factory=list)
    """Warnings for the report, each a sentence."""


@stage("Gathering evidence")
def gather_evidence(
    reference: ir.Model,
    converted: ir.Model,
    samples: Samples,
    runtime: Runtime,
    prompt_tokens: int = ENDLESS,
) -> Findings:
    """Trace the first few samples through two prepared models, whichever tool made the second."""
    originals = {name_of(node) for node in all_nodes(reference.graph)}
    fused = fused_nodes(converted, *HALF_TYPES)
    models = with_inner_values(reference, fused), with_inner_values(converted, fused)
    reference, converted = (opened.model for opened in models)
    precision = precisions(converted)
    paired = partial(pair_with_inner_values, *models, precision)
    pairs = paired(set())
    if not pairs or not len(samples):
        return Findings()
    is_quantized = any(x.is_quantized for x in precision.values())
    unlike = beside_edited_constants(pairs, precision) if is_quantized else set()
    if unlike:
        pairs = paired(unlike)
    trace = Trace(reference, converted, pairs, runtime)
    notes = []
    try:
        feeds = _feeds(reference, samples, runtime, prompt_tokens)
        with naming_memory_errors(), contextlib.closing(feeds):
            first = next(feeds)
            trace.add([first])
            if is_quantized and (rescaled := undone_downstream(trace.stats)):
                pairs = paired(unlike | rescaled)
                trace = Trace(reference, converted, pairs, runtime)
                trace.add([first])
            affordable = (_MOST_WORK - _weight_count(reference)) // max(trace.work, 1) - 1
            others = islice(feeds, max(0, min(affordable, _MOST_SAMPLES - 1)))
            while more := list(islice(others, trace.samples_at_once)):
                trace.add(more)
    except (RunError, SampleError, ResourceError) as error:
        # Evidence explains a verdict and never changes it.
        notes.append(f"Per-node evidence is incomplete: {error}")
    by_node = _by_node(trace.stats, originals, precision)
    worst = _worst_nodes(trace.stats, by_node, converted)
    return Findings(by_node, _first_overflow(trace.stats, models[1].inner), worst, notes)


def _feeds(
    reference: ir.Model, samples: Samples, runtime: Runtime, prompt_tokens: int
) -> Generator[Feed, None, None]:
    """Samples in order. Both models get the reference's state, so drift over steps is left out."""
    # It copies every weight, and a large model is traced on its first feed alone.
    session = cache(partial(open_faithfully, reference, runtime))
    for stream in samples.streams:
        feeds = (samples[index] for index in stream)
        if samples.are_passages:
            calls = samples.calls(stream[0]).shortened(prompt_tokens)
            feeds = (calls.feed(number) for number in range(len(stream)))
        state: Feed = {}
        for given in feeds:
            yield (feed := given | state)
            if samples.state:
                state = samples.carried(feed, session().run(feed))


def _weight_count(model: ir.Model) -> int:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.size for tensor in tensors if tensor is not None) // 4


def _own_db(value_stats: ValueStats) -> float:
    """For ranking: a result that is not finite is the worst, and one never seen is the best."""
    if value_stats.own.is_broken or (value_stats.own.noise and not value_stats.own.signal):
        return -math.inf
    if not value_stats.own.count and value_stats.overflows and value_stats.accumulated.is_broken:
        return -math.inf  # in a loop's body
    return math.inf if value_stats.own.sqnr_db is None else value_stats.own.sqnr_db


def _by_node(
    stats: Mapping[Pair, ValueStats], originals: set[str], precision: Precisions
) -> dict[str, Evidence]:
    """A node with several outputs or inner values shows the worst error and the least headroom."""
    found: dict[str, Evidence] = {}
    for pair in sorted(stats, key=lambda x: (-stats[x].overflows, _own_db(stats[x]))):
        evidence, name = stats[pair].evidence(), name_of(pair.owner)
        source = pair.reference.producer()
        if source is not None and name not in originals and not pair.is_adapter:
            evidence = replace(evidence, original_node=source.name)
        if precision[pair.owner].is_quantized and not isinstance(pair.format, IntegerFormat):
            evidence = replace(evidence, headroom=None)  # its result is a float
        if evidence.low is None:
            continue
        worst = found.setdefault(name, evidence)
        if not worst.overflows and (evidence.headroom or math.inf) < (worst.headroom or 0):
            low, high, headroom = evidence.low, evidence.high, evidence.headroom
            found[name] = replace(worst, low=low, high=high, headroom=headroom)
    return found


def _worst_nodes(
    stats: Mapping[Pair, ValueStats], by_node: Mapping[str, Evidence], converted: ir.Model
) -> list[str]:
    unchanged = (Precision.FP32, Precision.OTHER)
    # An If only hands on its branch's result, and the branch's nodes answer for that.
    nodes = [x for x in describe_nodes(converted, None) if x.name in by_node and x.op_type != "If"]
    lowered = {node.name for node in nodes if node.storage or node.precision not in unchanged}
    suspects = [pair for pair in stats if pair.owner.name in lowered and not pair.is_adapter]
    ranked = [(_own_db(stats[pair]), name_of(pair.owner)) for pair in suspects]
    ranked.sort(key=lambda entry: entry[0])  # ties stay in graph order
    worst = next((db for db, _ in ranked if math.isfinite(db)), math.inf)
    limit = min(_NEGLIGIBLE_DB, worst + _FAR_BETTER_DB)
    names = (by_node[name].original_node or name for db, name in ranked if db < limit)
    return list(dict.fromkeys(names))[:_WORST_NODES]


def _first_overflow(stats: Mapping[Pair, ValueStats], fused: Container[str]) -> str | None:
    """A mask that becomes minus infinity is harmless, unless a NaN comes of it."""
    mask = None
    for pair, value_stats in stats.items():
        error = value_stats.accumulated
        if error.infinities or (error.nans and value_stats.overflows):
            return name_of(pair.owner)
        if mask is None and error.infinite_masks:
            mask = name_of(pair.owner)
        if error.nans and mask is not None:
            return mask
        if error.nans and pair.owner.name in fused and value_stats.own.is_broken:
            return pair.owner.name  # in a value that the reference has no name for
    return None
