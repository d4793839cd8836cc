"""Stream samples through a model and reduce its inner tensors to statistics of fixed size."""

import copy
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.cluster import Executor, SerialExecutor
from lpconvert.graph.serde import Skeleton, to_skeleton
from lpconvert.graph.walk import all_values, is_fp32, name_of
from lpconvert.passes.expose_values import ExposedValue, expose_values, keep_outputs
from lpconvert.progress import track
from lpconvert.quant.moments import Gram
from lpconvert.quant.observers import LargestShape, Observer, Range, Watches
from lpconvert.runtime import Runtime
from lpconvert.samples import Samples
from lpconvert.samples.run import first_samples, run_samples

# Past this many, a second set of moments is held while a shard is summed.
_STREAMS_PER_SUM = 512

_Watched = Mapping[Any, tuple[ExposedValue, Observer]]


class _Shard(NamedTuple):
    places: list[int]
    """Each sample's, in the full set."""
    samples: Samples
    keys: list[Any]


@dataclass(frozen=True)
class _Pass:
    """All that a worker needs to observe one shard."""

    model: Skeleton
    runtime: Runtime
    watches: _Watched
    label: str


def observe(
    model: ir.Model,
    samples: Samples,
    watches: Watches,
    runtime: Runtime,
    executor: Executor,
    label: str = "Calibrating",
    *,
    only_watched: bool = False,
) -> dict[Any, Any]:
    """Show each named fp32 value to a copy of its empty observer, and return the copies.

    With `only_watched`, the part of the model that those values do not depend on is not run.
    """
    watched = model.clone()
    exposed = expose_values(watched, dict.fromkeys(name for name, _ in watches.values()))
    if only_watched:
        names = {name for x in exposed.values() for name in (x.data, x.shapes) if name}
        keep_outputs(watched, names, samples.state)
    reachable = {key: (exposed[x], empty) for key, (x, empty) in watches.items() if x in exposed}
    work = _Pass(to_skeleton(watched), runtime, reachable, label)
    shards, totals = _shards(samples, reachable, executor.workers), dict[Any, Observer]()
    for partial in track(executor.map(_observe_shard, work, shards), label, len(shards)):
        for key, observer in partial.items():
            if totals.setdefault(key, observer) is not observer:
                totals[key].merge(observer)
    return {key: totals.get(key, empty) for key, (_, empty) in watches.items()}


def observe_ranges(
    model: ir.Model,
    samples: Samples,
    runtime: Runtime,
    executor: Executor,
    names: Sequence[str] = (),
) -> dict[str, Range]:
    """The ranges of these or all computed fp32 values. One never reached has a count of zero."""
    watches = {name: (name, Range()) for name in names or computed_floats(model)}
    return observe(model, samples, watches, runtime, executor, "Measuring ranges")


def observe_shapes(
    model: ir.Model, samples: Samples, runtime: Runtime, known: Container[str] = ()
) -> dict[str, tuple[int, ...]]:
    """The fp32 values' shapes on the first sample, or in branches that it skips, on the others."""
    shapes = {  # watching a tied table's transpose would copy it
        name_of(x): x.shape.numpy()
        for x in all_values(model.graph)
        if x.producer() and is_constant(x) and x.shape is not None and x.shape.is_static()
    }
    for subset in (first_samples(samples, 1), samples):
        unknown = (x for x in computed_floats(model) if x not in shapes and x not in known)
        if watches := {x: (x, LargestShape()) for x in unknown}:
            seen = observe(model, subset, watches, runtime, SerialExecutor(), "Measuring shapes")
            shapes |= {name: x.shape for name, x in seen.items() if x.shape is not None}
    return shapes


def computed_floats(model: ir.Model) -> list[str]:
    return [name_of(x) for x in all_values(model.graph) if is_fp32(x) and not x.is_initializer()]


def _shards(samples: Samples, watches: _Watched, workers: int) -> list[_Shard]:
    """However many workers there are, each observer adds up the same numbers in the same way."""
    streams, keys = samples.streams, list(watches)
    # Second moments are summed in float32, whose rounding depends on where the samples are cut.
    # So those cuts are fixed, and workers that are left over share out the observers instead.
    has_moments = any(isinstance(empty, Gram) for _, empty in watches.values())
    count = math.ceil(len(streams) / _STREAMS_PER_SUM) if has_moments else workers
    count = min(count, len(streams))
    shares = min(math.ceil(workers / count), len(keys)) if has_moments else 1
    bounds = [len(streams) * i // count for i in range(count + 1)]
    return [
        _Shard([i for stream in part for i in stream], samples.select(part), keys[share::shares])
        for part in (streams[start:end] for start, end in pairwise(bounds))
        for share in range(shares)
    ]


def _observe_shard(work: _Pass, shard: _Shard) -> dict[Any, Observer]:
    session = work.runtime.open(work.model)
    observers = {key: copy.deepcopy(work.watches[key][1]) for key in shard.keys}
    for step in track(run_samples(session, shard.samples), work.label, len(shard.samples)):
        for key, observer in observers.items():
            for array in work.watches[key][0].read(step.outputs):
                observer.observe(array, shard.places[step.sample])
        step.outputs.clear()  # or two samples' tensors would be held at once
    return observers
