"""What the pipeline and the search need from every precision."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.cost import Shapes
from lpconvert.calibrate import computed_floats, observe, observe_shapes
from lpconvert.cluster import Executor
from lpconvert.plan import Decision, FallbackGroup, Plan
from lpconvert.quant.observers import Watches
from lpconvert.runtime import Runtime
from lpconvert.samples import Samples
from lpconvert.samples.run import spread_samples
from lpconvert.settings.effort import NORMAL, Effort
from lpconvert.settings.policy import Policy
from lpconvert.target import Target


@dataclass(frozen=True)
class Context:
    """What a recipe may use. With no `samples` and no `probes` it must not run the model."""

    policy: Policy
    target: Target
    runtime: Runtime
    executor: Executor
    samples: Samples | None = None
    """The user's samples for fitting. Those held out for the search are not among them."""
    probes: Samples | None = None
    """Synthetic inputs. Beside `samples`, they speak only for what those never reached."""
    groups: Sequence[int] = ()
    """For each of `samples`, a number that near-duplicates share. Empty without any."""
    state: Sequence[tuple[str, str]] = ()
    """Each input that the user named as a state, and the output that feeds it."""
    effort: Effort = NORMAL
    _shapes: dict[str, tuple[int, ...] | None] = field(default_factory=dict)
    """Rewrites keep a value's shape with its name. None where no sample reached it."""

    def observe(
        self, model: ir.Model, watches: Watches, label: str, *, only_watched: bool = False
    ) -> dict[Any, Any]:
        """As `calibrate.observe`, and empty without samples."""
        if self.samples is None or not watches:
            return {}
        samples, runtime, executor = self.samples, self.runtime, self.executor
        return observe(model, samples, watches, runtime, executor, label, only_watched=only_watched)

    def shapes(self, model: ir.Model) -> Shapes:
        if self.samples is None:
            return {}
        known = self._shapes
        found = observe_shapes(model, self.samples, self.runtime, known)
        known |= {x: found.get(x) for x in computed_floats(model) if x not in known} | found
        return {name: shape for name, shape in known.items() if shape is not None}

    def surveying(self) -> "Context":
        """With fewer samples, for a decision that turns on orders of magnitude."""
        few = self.samples and spread_samples(self.samples, self.effort.survey_samples)
        return replace(self, samples=few, groups=())


class WeightTrials(NamedTuple):
    """A way to try many roundings of a model's weights without loading it each time."""

    model: ir.Model
    """The fp32 model, with its weights as further inputs."""
    feed: Callable[[Collection[str]], dict[str, np.ndarray]]
    """Those inputs: rounded as at level 0 for the named fallback groups, and else exact."""


class Recipe(Protocol):
    """A finished value: no method changes it, and it can be pickled for a worker."""

    @property
    def plan(self) -> Plan:
        """The planner's choice, before any search."""

    @property
    def notes(self) -> Sequence[str]:
        """Warnings for the report, each a sentence."""

    @property
    def model(self) -> ir.Model:
        """The fp32 model that plans refer to. Its opset may have been raised."""

    def fallback_groups(self) -> Sequence[FallbackGroup]:
        """What the search may change, in graph order. No node is in two groups."""

    def replan(self, choices: Mapping[str, Decision]) -> Plan:
        """`plan` with these decisions, and with the nodes that follow them settled again.

        The choices come from fallback groups, or from a saved plan, which names every node.
        """

    def lower(self, plan: Plan, part: ir.Model | None = None) -> ir.Model:
        """A new model. The same plan always gives the same model, and `model` never changes.

        `part` holds some of `model`'s nodes, and is lowered in its place.
        """

    def scales(self, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
        """For the report: each quantized node's scales, as JSON."""

    def weight_trials(self) -> WeightTrials | None:
        """Where the fallback groups have roles. Without it, each trial lowers a plan."""
