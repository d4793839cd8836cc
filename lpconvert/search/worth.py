"""How much of a model a plan converts, and whether that is worth having."""

from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.cost import Shapes, float_time, multiply_adds
from lpconvert.graph.tensor_slots import tensor_slots
from lpconvert.graph.walk import all_nodes, name_of
from lpconvert.model_io import wire
from lpconvert.model_io.encode import Outline
from lpconvert.plan import Plan

# Below this share no format saves more than 4% of the time or the size, which is about as much as
# timings vary from run to run.
NEGLIGIBLE_SHARE = 0.05


@dataclass(frozen=True)
class Worth:
    work: float
    """The share of the model's work that is done in a lower precision."""
    weights: float
    """The share of its weights' bytes that are no longer stored in fp32."""
    is_larger: bool = False
    """Whether its file is larger than the original, or than --max-size allows."""

    @property
    def share(self) -> float:
        """Either saving is enough: some targets only store weights, and some models have none."""
        return max(self.work, self.weights)

    def is_negligible(self, first: "Worth") -> bool:
        """Whether the search left next to nothing. Little to begin with is not its doing."""
        return self.share < NEGLIGIBLE_SHARE and self.share <= first.share / 2

    def undoes(self, base: "Worth") -> bool:
        """Whether going from `base` to this gives up more than a safety margin may."""
        pairs = (self.work, base.work), (self.weights, base.weights)
        return (
            any(now < then / 2 and then >= min(NEGLIGIBLE_SHARE, base.share) for now, then in pairs)
            or self.share < NEGLIGIBLE_SHARE <= base.share
            or (self.is_larger and not base.is_larger)
        )


def worth_of(
    model: ir.Model, plan: Plan, lowered: ir.Model, shapes: Shapes, largest_size: float
) -> Worth:
    """`lowered` is `model` with `plan` carried out. Work is multiply-adds, where there are any."""
    nodes = list(all_nodes(model.graph))
    work_of = multiply_adds if any(multiply_adds(x, shapes) for x in nodes) else float_time
    work = {name_of(node): work_of(node, shapes) for node in nodes}
    lowered_work = sum(work.get(name, 0.0) for name, x in plan.decisions.items() if x.is_lowered)
    # The plan does not show that one reader in fp32 keeps a shared weight in fp32. The model does.
    narrowed_bytes = max(_fp32_bytes(model) - _fp32_bytes(lowered), 0)
    return Worth(
        work=lowered_work / max(sum(work.values()), 1.0),
        weights=narrowed_bytes / max(sum(x.tensor.nbytes for x in tensor_slots(model)), 1),
        is_larger=file_size(lowered) > largest_size,
    )


def file_size(model: ir.Model) -> int:
    return sum(map(wire.size_of, Outline(model).single_file()))


def _fp32_bytes(model: ir.Model) -> int:
    return sum(x.tensor.nbytes for x in tensor_slots(model) if x.tensor.dtype == ir.DataType.FLOAT)
