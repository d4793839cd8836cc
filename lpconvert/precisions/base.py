"""What the pipeline and the search need from every precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from lpconvert.cluster import Executor
from lpconvert.plan import Decision, FallbackGroup, Plan
from lpconvert.runtime import Runtime
from lpconvert.samples import Samples
from lpconvert.settings.policy import Policy


@dataclass(frozen=True)
class Context:
    """What a recipe may use. With no `samples` and no `probes` it must not run the model."""

    policy: Policy
    runtime: Runtime
    executor: Executor
    samples: Samples | None = None
    """The user's samples for fitting. Those held out for the search are not among them."""
    probes: Samples | None = None
    """Synthetic inputs, where the user gave no samples."""


class Recipe(Protocol):
    plan: Plan
    """The planner's choice, before any search."""
    notes: list[str]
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

    def lower(self, plan: Plan) -> ir.Model:
        """A new model. The same plan always gives the same model, and `model` never changes."""

    def scales(self, plan: Plan) -> Mapping[str, Mapping[str, Any]]:
        """For the report: each quantized node's scales, as JSON."""
