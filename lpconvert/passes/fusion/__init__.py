"""Exact fp32 rewrites that replace several nodes by fewer: the list of rules, and their driver."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.graph.edit import Editor
from lpconvert.graph.walk import name_of, opset_of
from lpconvert.passes.fusion.activations import (
    GeluFusion,
    HardSwishFusion,
    SiluFusion,
    StandardGeluFusion,
)
from lpconvert.passes.fusion.attention.forms import (
    AttentionFusion,
    GroupedAttentionFusion,
    PackedAttentionFusion,
)
from lpconvert.passes.fusion.attention.plain_masks import MaskFusion
from lpconvert.passes.fusion.attention.rotary import RotaryFusion
from lpconvert.passes.fusion.bias_gelu import BiasGeluFusion
from lpconvert.passes.fusion.computed_weights import ComputedWeightFold
from lpconvert.passes.fusion.fold_affine import BatchNormFold, InputScaleFold, OutputScaleFold
from lpconvert.passes.fusion.join_products import ProductJoin
from lpconvert.passes.fusion.norms import LayerNormFusion, RmsNormFusion, RuntimeRmsNormFusion
from lpconvert.passes.fusion.product_scale import ProductScaleFold
from lpconvert.passes.fusion.recurrent.fold_linear import LinearFold
from lpconvert.passes.fusion.recurrent.fuse_cells import CellFusion, OutermostCellFusion
from lpconvert.passes.fusion.repeats import RepeatRemoval
from lpconvert.passes.fusion.rule import Refusal, Rule
from lpconvert.passes.fusion.skip_norm import ResidualSum, SkipNormFusion
from lpconvert.plan import Precision
from lpconvert.target import Target

# In the order applied. Activations come before the folds, which would take their constants.
RULES: tuple[type[Rule], ...] = (
    ComputedWeightFold,
    CellFusion,
    LinearFold,
    LayerNormFusion,
    RmsNormFusion,
    RuntimeRmsNormFusion,
    StandardGeluFusion,
    GeluFusion,
    SiluFusion,
    HardSwishFusion,
    RotaryFusion,
    PackedAttentionFusion,
    GroupedAttentionFusion,
    AttentionFusion,
    MaskFusion,
    BatchNormFold,
    OutputScaleFold,
    InputScaleFold,
    ProductScaleFold,
    SkipNormFusion,
    ResidualSum,
    BiasGeluFusion,
    ProductJoin,
    RepeatRemoval,
)
_EXCLUDED = Refusal("excluded", "It would absorb or change a node that is excluded or denied.")


@dataclass(frozen=True)
class Fusion:
    """One match, applied or refused, by names."""

    kind: str
    node: str
    absorbed: tuple[str, ...]
    applied: bool
    reason: str
    detail: str
    key: str
    """The same on every clone of the model, and for two rules that would do the same."""


def rules_for(precision: Precision, target: Target) -> list[type[Rule]]:
    # A scales file serves both formats, and knows each value by its name.
    precision = Precision.INT8 if precision is Precision.FP8 else precision

    def helps(rule: type[Rule]) -> bool:
        if rule.writes_runtime_ops:
            return target.runtime_ops and target.pays(rule.kind, precision)
        return target.pays(rule.kind, precision) or not rule.needs_listing

    rules = [rule for rule in RULES if precision in rule.precisions and helps(rule)]
    return [OutermostCellFusion if x is CellFusion and target.guards_loops else x for x in rules]


def fusable(
    model: ir.Model, rule: type[Rule], is_excluded: Callable[[ir.Node], bool]
) -> Iterator[ir.Node]:
    """The anchors at which a rule would apply."""
    finder = rule(Editor(model))
    for anchor in finder.anchors():
        matches = (x for x in finder.matches(anchor) if x.rewrite)
        if any(not any(map(is_excluded, (*x.absorbed, *x.edited))) for x in matches):
            yield anchor


def apply_rules(
    model: ir.Model,
    rules: Iterable[type[Rule]],
    is_excluded: Callable[[ir.Node], bool] = lambda _: False,
    admits: Callable[[str], bool] = lambda _: True,
) -> list[Fusion]:
    """Rewrite a prepared model in place, with the fusions whose keys `admits` accepts."""
    editor, fusions = Editor(model), dict[object, Fusion]()

    def is_open(key: str) -> bool:
        return key not in fusions and admits(key)

    for rule in (x for x in rules if x.opset <= opset_of(model)):
        while True:  # one fusion can reveal the next
            sweep = _sweep(rule(editor), is_excluded, is_open)
            if not any(fusion.applied for fusion in sweep):
                break
            fusions |= {fusion.key: fusion for fusion in sweep if fusion.applied}
        for refused in sweep:  # two rules may refuse the same nodes for the same reason
            fusions.setdefault((refused.node, refused.absorbed, refused.reason), refused)
    return list(fusions.values())


def _sweep(
    rule: Rule, is_excluded: Callable[[ir.Node], bool], is_open: Callable[[str], bool]
) -> list[Fusion]:
    fusions, written, rule.is_excluded = [], [], is_excluded
    for anchor in rule.anchors():
        for match in rule.matches(anchor):
            if not is_open(key := f"{match.variant}:{anchor.name}:{match.node}"):
                continue
            if match.rewrite and any(map(is_excluded, (*match.absorbed, *match.edited))):
                match = _EXCLUDED.of(match.node, match.absorbed)
            absorbed = tuple(map(name_of, match.absorbed))
            fused = match.rewrite() if match.rewrite else None
            name = name_of(fused) if fused else match.node
            fusions.append(
                Fusion(rule.kind, name, absorbed, bool(fused), match.reason, match.detail, key)
            )
            if fused:
                written.append(fused)
                break
    if written:
        rule.tidy(written)
    return fusions
