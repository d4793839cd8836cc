"""The ranking's trials, each of which lowers and runs only what its change affects.

A trial differs in a few nodes from the baseline, in which every group is at its highest level.
The baseline's values are kept at each cut between segments. A trial starts from those, runs the
changed segments as it lowers them, and then the baseline's later ones, which stay loaded.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.errors import RunError, SampleError
from lpconvert.evaluate.measure import MetricSettings
from lpconvert.evaluate.session import open_faithfully
from lpconvert.graph.op_traits import QUANTIZERS
from lpconvert.graph.segments import Segments
from lpconvert.graph.walk import is_tensor_of, name_of, nodes_of
from lpconvert.plan import Decision, Plan
from lpconvert.precisions.base import Recipe
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Feed
from lpconvert.samples.run import Runnable
from lpconvert.search.reference_cache import ReferenceOutputs
from lpconvert.target import Target

# More segments save little more of a run, and each costs a session and a copy of its inputs.
_MOST_SEGMENTS = 16
# Emulation leaves these types as they are, and numpy holds them.
_PASSING_TYPES = tuple(
    ir.DataType[x] for x in ("FLOAT", "DOUBLE", "BOOL", "INT64", "INT32", "INT8", "UINT8")
)

Choices = Mapping[str, Decision]


@dataclass(frozen=True)
class _SegmentRun:
    """Segments that run in turn, each sample from the values kept for it."""

    sessions: Sequence[Session]
    kept: Iterator[Mapping[str, Any]]
    output_names: Sequence[str]

    def run(self, feed: Feed) -> dict[str, Any]:
        values = {**feed, **next(self.kept)}
        for session in self.sessions:
            values |= session.run(values)
        return {name: values[name] for name in self.output_names}


@dataclass(frozen=True)
class _Baseline:
    plan: Plan
    segments: Segments
    node_names: Sequence[set[str]]
    sessions: Sequence[Session | None]
    """None for a segment whose work is all done again by later ones."""
    values: Sequence[Mapping[str, Any]]
    """For each sample."""


@dataclass
class PartialTrials:
    """A worker gets the fields, and works the baseline out for itself."""

    recipe: Recipe
    runtime: Runtime
    target: Target
    metrics: MetricSettings
    reference: ReferenceOutputs
    highest: Choices
    leaders: Container[str]
    """The first node of each group."""

    def noises(self, batch: Sequence[Choices]) -> list[float]:
        return [self.noise_of(self._opened(self.recipe.replan(choices))) for choices in batch]

    def noise_of(self, candidate: Runnable) -> float:
        try:
            return self.reference.measure(candidate, self.metrics).ranking_noise
        except SampleError:  # the original ran on these samples, so rounding broke a shape or index
            return math.inf

    def _opened(self, plan: Plan) -> Runnable:
        if (baseline := self._baseline) is None:
            return open_faithfully(self.recipe.lower(plan), self.runtime, self.target)
        before = baseline.plan.decisions
        changed = {name for name, x in plan.decisions.items() if _differs(x, before[name])}
        touched = [at for at, names in enumerate(baseline.node_names) if names & changed]
        sessions: list[Session | None] = []
        if touched:
            first, last = touched[0], touched[-1]
            sessions = [self._open(plan, baseline.segments, first, last)]
            sessions += baseline.sessions[last + 1 :]
        outputs = list(map(name_of, self.recipe.model.graph.outputs))
        return _SegmentRun([x for x in sessions if x is not None], iter(baseline.values), outputs)

    def _open(self, plan: Plan, segments: Segments, first: int, last: int) -> Session | None:
        part = segments.model(first, last)
        if not part.graph.outputs:
            return None
        runtime = replace(self.runtime, keeps_buffers=False)
        return open_faithfully(self.recipe.lower(plan, part), runtime, self.target)

    @cached_property
    def _baseline(self) -> _Baseline | None:
        """None where only the whole model will do."""
        model, plan = self.recipe.model, self.recipe.replan(self.highest)
        # A stream's inputs depend on the trial. How a shared weight is stored depends on all its
        # readers, and a model's own quantizers belong to the layers on both of their sides.
        is_whole = self.reference.samples.state or nodes_of(model, *QUANTIZERS)
        if is_whole or any(x.storage or x.precision.is_quantized for x in plan.decisions.values()):
            return None
        segments = Segments(model, self.leaders, _MOST_SEGMENTS, _may_pass)
        if (count := len(segments)) == 1:
            return None
        values = [dict(step.feed) for step in self.reference.results]
        try:
            sessions = [self._open(plan, segments, at, at) for at in range(count)]
            for session in filter(None, sessions):
                for known in values:
                    known |= session.run(known)
        except RunError:  # an input is held to its declared shape, which an inner value may belie
            return None
        names = [segments.node_names(at) for at in range(count)]
        return _Baseline(plan, segments, names, sessions, values)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_baseline"}


def _differs(decision: Decision, other: Decision) -> bool:
    return decision is not other and decision.form != other.form


def _may_pass(value: ir.Value) -> bool:
    """A weight must stay one, or its layer would not be found."""
    return is_tensor_of(value, *_PASSING_TYPES) and not is_constant(value)
