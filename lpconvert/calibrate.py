"""Stream samples through a model and reduce its inner tensors to statistics of fixed size."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.cluster import Executor, SerialExecutor
from lpconvert.graph.serde import Skeleton, to_skeleton
from lpconvert.graph.walk import all_values, is_fp32, name_of
from lpconvert.passes.expose_values import ExposedValue, expose_values, keep_outputs
from lpconvert.progress import track
from lpconvert.quant.observers import LargestShape, Observer, Range, Watches
from lpconvert.runtime import Runtime
from lpconvert.samples import Samples
from lpconvert.samples.run import first_samples, run_samples


@dataclass(frozen=True)
class _Pass:
    """All that a worker needs to observe one shard."""

    model: Skeleton
    runtime: Runtime
    watches: Mapping[Any, tuple[ExposedValue, Observer]]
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
    shards = _shards(samples, executor.workers)
    results = track(executor.map(_observe_shard, work, shards), label, len(shards))
    totals = next(results)
    for partial in results:
        for key, observer in partial.items():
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
    model: ir.Model, samples: Samples, runtime: Runtime
) -> dict[str, tuple[int, ...]]:
    """The fp32 values' shapes on the first sample, or in branches that it skips, on the others."""
    shapes = {  # watching a tied table's transpose would copy it
        name_of(x): x.shape.numpy()
        for x in all_values(model.graph)
        if x.producer() and is_constant(x) and x.shape is not None and x.shape.is_static()
    }
    for subset in (first_samples(samples, 1), samples):
        watches = {x: (x, LargestShape()) for x in computed_floats(model) if x not in shapes}
        if watches:
            seen = observe(model, subset, watches, runtime, SerialExecutor(), "Measuring shapes")
            shapes |= {name: x.shape for name, x in seen.items() if x.shape is not None}
    return shapes


def computed_floats(model: ir.Model) -> list[str]:
    return [name_of(x) for x in all_values(model.graph) if is_fp32(x) and not x.is_initializer()]


def _shards(samples: Samples, count: int) -> list[tuple[list[int], Samples]]:
    """Whole streams, with each sample's place in the full set, so that sharding changes nothing."""
    streams = samples.streams
    count = min(count, len(streams))
    bounds = [len(streams) * i // count for i in range(count + 1)]
    parts = [streams[start:end] for start, end in pairwise(bounds)]
    return [([i for stream in part for i in stream], samples.select(part)) for part in parts]


def _observe_shard(work: _Pass, shard: tuple[list[int], Samples]) -> dict[Any, Observer]:
    places, samples = shard
    session = work.runtime.open(work.model)
    observers = {key: copy.deepcopy(empty) for key, (_, empty) in work.watches.items()}
    for step in track(run_samples(session, samples), work.label, len(samples)):
        for key, (exposure, _) in work.watches.items():
            for array in exposure.read(step.outputs):
                observers[key].observe(array, places[step.sample])
        step.outputs.clear()  # or two samples' tensors would be held at once
    return observers
