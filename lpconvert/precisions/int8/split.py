"""Split the samples into those to fit on and those to check the fit on.

Near-duplicates stay on one side. Otherwise the check would only show how well the fit remembers.
"""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.channel_regions import axes_after_channels
from lpconvert.analysis.layers import find_layers
from lpconvert.calibrate import observe
from lpconvert.cluster import Executor
from lpconvert.graph.walk import name_of
from lpconvert.progress import stage
from lpconvert.quant.likeness import Sketches, near_duplicates
from lpconvert.runtime import Runtime
from lpconvert.samples import Samples
from lpconvert.samples.run import first_samples

_MIN_TO_HOLD_OUT, _MAX_HELD_OUT = 4, 64
_SKETCHED_LAYERS = 16
# Sketches take memory for each sample, so a larger set is split at random.
_MAX_SKETCHED_SAMPLES = 20_000
# A larger group is a mode of the data, such as a class, which fitting cannot do without.
_MAX_GROUP_SHARE = 0.4


class SampleSplit(NamedTuple):
    fitting: Samples
    held_out: Samples | None
    groups: Sequence[int] = ()
    """For each sample of `fitting`, a number that near-duplicates share. Empty without any."""


@stage("Splitting the samples")
def split_samples(
    model: ir.Model, samples: Samples, seed: int, runtime: Runtime, executor: Executor
) -> SampleSplit:
    """If there are enough, about a quarter are held out."""
    streams = samples.streams
    if samples.count < _MIN_TO_HOLD_OUT:
        return SampleSplit(samples, None)
    if len(streams) == 1:  # the check replays the whole stream, of which fitting saw the start
        return SampleSplit(first_samples(samples, len(samples) - len(samples) // 4), samples)
    groups = _stream_groups(model, samples, runtime, executor)
    held = _held_groups(groups, seed)
    fitted = [(x, group) for x, group in zip(streams, groups, strict=True) if group not in held]
    return SampleSplit(
        samples.select(stream for stream, _ in fitted),
        samples.select(x for x, group in zip(streams, groups, strict=True) if group in held),
        [group for x, group in fitted for _ in x] if len(set(groups)) < len(groups) else (),
    )


def _stream_groups(
    model: ir.Model, samples: Samples, runtime: Runtime, executor: Executor
) -> list[int]:
    streams = samples.streams
    apart = list(range(len(streams)))
    layers = [layer for layer in find_layers(model).values() if layer.weights and layer.data_slots]
    if not layers or len(streams) < _MIN_TO_HOLD_OUT or len(samples) > _MAX_SKETCHED_SAMPLES:
        return apart
    watches = {}
    # A language model is slow, and its first layer already shows which words a passage holds.
    last = 0 if samples.are_passages else len(layers) - 1
    for index in np.linspace(0, last, _SKETCHED_LAYERS, dtype=int):
        layer = layers[index]
        axis = -1 - axes_after_channels(layer) if layer.is_linear else -1
        watches[layer.data.name] = name_of(layer.data), Sketches(axis)
    label, is_partial = "Comparing samples", samples.are_passages
    seen = observe(model, samples, watches, runtime, executor, label, only_watched=is_partial)
    parts = [stream[:1] for stream in streams] if samples.are_passages else streams  # the prompts
    groups = near_duplicates([np.array([x.mean(each) for each in parts]) for x in seen.values()])
    is_even = np.bincount(groups).max() <= _MAX_GROUP_SHARE * len(streams)
    return groups.tolist() if is_even else apart


def _held_groups(groups: Sequence[int], seed: int) -> set[int]:
    sizes, held, count = Counter(groups), set[int](), 0
    wanted = max(min(len(groups) // 4, _MAX_HELD_OUT), 1)
    for group in random.Random(seed).sample(list(sizes), len(sizes)):
        if count < wanted and (not held or count + sizes[group] <= len(groups) / 3):
            held.add(group)
            count += sizes[group]
    return held
