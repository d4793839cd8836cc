"""Decide every node's precision in sweeps. The first sweep to speak for a node has the last word.

1. Nodes without fp32 tensors, and those that ONNX or the target cannot lower.
2. The user's overrides.
3. The safety rules.
4. The `deny` and `allow` lists, and unlisted ops.
5. `follow` ops, by what feeds them.
6. `clear` ops and control flow, by the Casts that they save.
7. Islands that are not worth their Casts.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis, is_large_weight, outputs_of
from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.analysis.index_arithmetic import IndexArithmetic
from lpconvert.errors import ConfigError, suggestion
from lpconvert.graph.op_traits import CONTROL_FLOW, PRODUCTS, QUANTIZERS, SHAPE_READERS
from lpconvert.graph.walk import all_values, is_fp32, is_op, name_of, op_name, opset_of
from lpconvert.plan import Decision, Plan, Precision, Reason
from lpconvert.precisions.half.cast_count import (
    INTERFACE,
    CastCount,
    CastGraph,
    cast_graph,
    is_quantized,
)
from lpconvert.precisions.half.cast_placement import settle
from lpconvert.precisions.half.rules.accumulation import fine_arithmetic
from lpconvert.precisions.half.rules.constant_range import ConstantRanges
from lpconvert.precisions.half.rules.legality import illegal_nodes, ports_of
from lpconvert.precisions.half.rules.masks import MaskSaturation
from lpconvert.precisions.half.rules.normalisation import normalisations
from lpconvert.precisions.half.rules.observed_range import (
    Observed,
    inner_constraints,
    out_of_range,
    range_constraints,
)
from lpconvert.precisions.half.rules.quantized_products import (
    beside_fp32,
    dequantizers_of_products,
    wide_sums,
)
from lpconvert.settings.policy import OpList, Override, Policy
from lpconvert.target import Target

_FP32 = Precision.FP32
# Such nodes keep their weights exactly as they are.
_NO_STORAGE = (Reason.EXCLUDED, Reason.UNLISTED, Reason.INDEX_ARITHMETIC, Reason.UNKNOWN_TYPE)
_NOT_FLOAT = Decision(Precision.OTHER, Reason.NOT_FLOAT, "It does no float arithmetic.")
_NOT_FP32 = Decision(Precision.OTHER, Reason.UNCHANGED, "Its floats were not fp32 to begin with.")
_AFTER_FP32 = Decision(_FP32, Reason.AFTER_FP32, "It follows a node that must stay in fp32.")
_NOT_FED = Decision(_FP32, Reason.NOT_FED, "No lowered node feeds it.")
_SAVES_CASTS = Decision(_FP32, Reason.SAVES_CASTS, "It sits among fp32 nodes, which saves Casts.")
_ISLAND = Decision(_FP32, Reason.ISLAND, "Lowering it would add more Casts than it saves.")


@dataclass(frozen=True)
class PartialPlan:
    """The outcome of the first five sweeps. It refers to the model by names alone."""

    precision: Precision
    decisions: Mapping[str, Decision | None]
    """In graph order. None for a node that takes whichever side saves Casts."""
    refusals: Mapping[str, str]
    """Why a node can be lowered by no plan."""
    weights: Mapping[str, Mapping[str, int]]
    """By node: the large weights that fit 16 bits, with their bytes in fp32."""
    saturated: frozenset[str]
    """Constants that would become infinite if they were simply cast."""
    masks: MaskSaturation
    half_interface: frozenset[str]
    """The model's inputs and outputs that become 16-bit."""
    cast_graph: CastGraph
    dequantizers: Mapping[str, Sequence[str]]
    """By quantized product, the nodes before it that must take its side."""

    def plan(self, choices: Mapping[str, Decision]) -> Plan:
        self._check(choices)
        decisions = {**self.decisions, **choices}
        clear = Decision(self.precision, Reason.CLEAR, "It sits among lowered nodes.")
        for product, names in self.dequantizers.items():
            if (side := decisions[product]) is not None:
                free = (name for name in names if self.decisions[name] is None)
                decisions |= dict.fromkeys(free, clear if side.is_lowered else _SAVES_CASTS)
        lowered = self.count_casts(decisions).lowered
        return Plan(
            {
                name: decision or (clear if name in lowered else self.stored(name, _SAVES_CASTS))
                for name, decision in decisions.items()
            }
        )

    def count_casts(self, decisions: Mapping[str, Decision | None]) -> CastCount:
        lowered = [name for name, decision in decisions.items() if decision and decision.is_lowered]
        free = {name: None for name, decision in decisions.items() if decision is None}
        return settle(self.cast_graph, lowered, free)

    def stored(self, node: str, decision: Decision) -> Decision:
        """The decision, with the node's large weights in 16 bits if it stays in fp32."""
        if decision.is_lowered or node not in self.weights:
            return decision
        detail = f"{decision.detail} Its weights are stored in {self.precision}."
        return replace(decision, detail=detail, storage=self.precision)

    def _check(self, choices: Mapping[str, Decision]) -> None:
        for name, choice in choices.items():
            if name not in self.decisions:
                hint = suggestion(name, self.decisions)
                raise ConfigError(f"the plan names '{name}', which is not in the model.{hint}")
            asked = choice.precision if choice.is_lowered else choice.storage
            if asked not in (None, self.precision):
                raise ConfigError(f"the plan gives '{name}' {asked}, not {self.precision} or fp32.")
            if choice.is_lowered and name in self.refusals:
                raise ConfigError(f"the plan cannot lower '{name}'. {self.refusals[name]}")


def fp32_nodes(analysis: GraphAnalysis) -> list[ir.Node]:
    """The nodes about which there is something to decide."""
    return [
        node
        for node in analysis.nodes
        if not is_op(node, *SHAPE_READERS)
        and any(x.dtype == ir.DataType.FLOAT or x.type is None for x in ports_of(node))
    ]


class Planner:
    """Call `run` once."""

    def __init__(
        self,
        analysis: GraphAnalysis,
        half: HalfFormat,
        policy: Policy,
        target: Target,
        observations: Sequence[Observed],
        wanted_interface: Iterable[Sequence[str]],
    ) -> None:
        self.analysis, self.policy, self.target = analysis, policy, target
        self.half, self.precision = half, half.precision
        self.wanted_interface = wanted_interface
        """Inputs and outputs to make 16-bit, in groups that must have one type."""
        self.decided: dict[ir.Node, Decision] = {}
        self.spreading: list[ir.Node] = []
        self.constants, self.indices = ConstantRanges(analysis, half), IndexArithmetic(analysis)
        self.masks, self.observations = self.constants.masks, observations
        is_adjacent = target.int8.needs_adjacent_dequantize
        self.dequantizers = dequantizers_of_products(analysis) if is_adjacent else {}
        has_narrow_sums = target.int8.sums_in_scale_type and self.precision is Precision.FP16
        self.wide_sums = list(wide_sums(self.dequantizers)) if has_narrow_sums else []
        self.unfit = out_of_range(analysis, half, observations, self.masks.scores)

    def run(self) -> PartialPlan:
        open_nodes = fp32_nodes(self.analysis)
        self._set_aside_others(open_nodes)
        self._constrain(illegal_nodes(self.analysis, self.half, self.target))
        refusals = {name_of(node): decision.detail for node, decision in self.decided.items()}
        refused = set(self.decided)
        self._apply_overrides(open_nodes, refused)
        masks = self.masks.saturation({x for x, y in self.decided.items() if not y.is_lowered})
        self._apply_safety_rules(refused)
        self._apply_lists(open_nodes)
        interface = self._half_interface()
        self._follow(open_nodes, interface, refused)
        partial = PartialPlan(
            self.precision,
            {name_of(node): self.decided.get(node) for node in self.analysis.nodes},
            refusals,
            self._weights(open_nodes),
            self._saturated(),
            masks,
            interface,
            cast_graph(self.analysis, interface),
            {name_of(x): list(map(name_of, nodes)) for x, nodes in self.dequantizers.items()},
        )
        decisions = dict(partial.decisions)
        # The Cast after an 8-bit product joins the kernel that scales its sums, and costs nothing.
        if self.policy.uses("island") and not self.wide_sums:
            decisions |= dict.fromkeys(_islands(partial), _ISLAND)
        stored = {name: x and partial.stored(name, x) for name, x in decisions.items()}
        return replace(partial, decisions=stored)

    def _list_of(self, node: ir.Node) -> OpList | None:
        return self.policy.lists.get(op_name(node))

    def _constrain(self, constraints: Iterable[Fp32Constraint]) -> None:
        for node, reason, detail, spreads in constraints:
            earlier = self.decided.setdefault(node, Decision(_FP32, reason, detail))
            # Control flow hands each value on by itself, so it adds nothing to what spreads.
            if spreads and not earlier.is_lowered and not is_op(node, *CONTROL_FLOW):
                self.spreading.append(node)

    def _set_aside_others(self, open_nodes: list[ir.Node]) -> None:
        for node in set(self.analysis.nodes).difference(open_nodes):
            has_floats = any(x.dtype and x.dtype.is_floating_point() for x in ports_of(node))
            is_arithmetic = has_floats and not is_op(node, *SHAPE_READERS)
            self.decided[node] = _NOT_FP32 if is_arithmetic else _NOT_FLOAT

    def _apply_overrides(self, nodes: list[ir.Node], refused: set[ir.Node]) -> None:
        for node in nodes:
            override = self.policy.override(name_of(node), op_name(node))
            if override is Override.EXCLUDE:
                self.decided[node] = Decision(_FP32, Reason.EXCLUDED, "It was excluded by option.")
            elif override is Override.INCLUDE and node not in refused:
                detail = "It was included by option."
                self.decided[node] = Decision(self.precision, Reason.INCLUDED, detail)

    def _apply_safety_rules(self, refused: set[ir.Node]) -> None:
        if self.policy.uses("index_arithmetic"):
            self._constrain(self.indices.constraints())
        if self.policy.uses("normalisation"):
            self._constrain(normalisations(self.analysis))
        if self.policy.uses("constant_range"):
            self._constrain(self.constants.constraints())
        if self.policy.uses("fine_arithmetic"):
            self._constrain(fine_arithmetic(self.analysis))
        if self.policy.uses("observed_range"):
            self._constrain(range_constraints(self.analysis, self.unfit, self.masks.saturates))
            self._constrain(inner_constraints(self.analysis, self.half, self.observations))
            self._constrain(self.masks.range_constraints(self.observations))
        self._constrain(self.wide_sums)
        self._constrain(beside_fp32(self.dequantizers, self._stays_in_fp32))

    def _stays_in_fp32(self, node: ir.Node) -> bool:
        if node in self.decided:
            return not self.decided[node].is_lowered
        return self._list_of(node) in (OpList.DENY, None)

    def _apply_lists(self, nodes: list[ir.Node]) -> None:
        for node in nodes:
            op, op_list = op_name(node), self._list_of(node)
            if op_list is OpList.ALLOW:
                allowed = Decision(self.precision, Reason.ALLOW, f"{op} is on the allow list.")
                self.decided.setdefault(node, allowed)
            elif op_list is OpList.DENY:
                self._constrain([Fp32Constraint(node, Reason.DENY, f"{op} is on the deny list.")])
            elif op_list is None:
                unlisted = Decision(_FP32, Reason.UNLISTED, f"No op list holds {op}.")
                earlier = self.decided.get(node, unlisted)
                is_overridden = earlier.reason in (Reason.INCLUDED, Reason.EXCLUDED)
                self.decided[node] = earlier if is_overridden else unlisted

    def _follow(
        self, nodes: list[ir.Node], interface: frozenset[str], refused: set[ir.Node]
    ) -> None:
        flow, decided = self.analysis.flow, self.decided

        def is_open(node: ir.Node) -> bool:  # whether a scale fits is no matter for its neighbours
            return node not in decided or (is_op(node, *QUANTIZERS) and node not in refused)

        def passes_fp32(node: ir.Node) -> bool:  # a mask that is saturated suits 16 bits
            return node not in decided and node.outputs[0] not in self.masks.scores

        after_fp32 = flow.downstream(outputs_of(self.spreading), passes_fp32)
        lowered = [node for node in nodes if node in decided and decided[node].is_lowered]
        inputs = [value for value in flow.graph.inputs if value.name in interface]
        followers = [x for x in nodes if x not in decided and self._list_of(x) is OpList.FOLLOW]
        for node in followers:
            reads = (node.inputs[slot] for slot in self.analysis.slots[node].inputs)
            if any(x in after_fp32 and not self.masks.saturates(node, x) for x in reads):
                decided[node] = _AFTER_FP32
        lookups = (x for x in nodes if x not in decided and self._reads_half_table(x))
        in_8_bits = (x.node for x in self.wide_sums if decided[x.node].reason is x.reason)
        sources = [*outputs_of([*lowered, *lookups, *in_8_bits]), *inputs]
        fed = flow.downstream(sources, is_open, lambda x: is_fp32(x) or is_quantized(x))
        follows = Decision(self.precision, Reason.FOLLOW, "A lowered node feeds it.")
        for node in followers:
            decided.setdefault(node, follows if any(x in fed for x in node.inputs) else _NOT_FED)

    def _reads_half_table(self, node: ir.Node) -> bool:
        """Such rows come in 16 bits whatever the lookup's own precision is."""
        table = node.inputs[0] if is_op(node, "Gather") else None
        if table is None or not is_large_weight(table) or table in self.indices.values:
            return False
        return self.constants.fits(node, 0, table)

    def _half_interface(self) -> frozenset[str]:
        model = self.analysis.model
        if opset_of(model) < self.half.first_opset:
            return frozenset()
        fitting = {
            name_of(value)
            for value in (*model.graph.inputs, *model.graph.outputs)
            if is_fp32(value) and value not in self.unfit and value not in self.indices.values
        }
        return frozenset().union(*filter(fitting.issuperset, self.wanted_interface))

    def _weights(self, nodes: list[ir.Node]) -> dict[str, dict[str, int]]:
        found: dict[str, dict[str, int]] = {}
        if opset_of(self.analysis.model) < self.half.first_opset:
            return found
        for node in nodes:
            decision = self.decided.get(node)
            if (decision and _needs_exact_weights(node, decision)) or _takes_scales(node):
                continue
            for slot, value in enumerate(node.inputs):
                if value is None or not is_large_weight(value) or value in self.indices.values:
                    continue
                if value.const_value is not None and self.constants.fits(node, slot, value):
                    found.setdefault(name_of(node), {})[name_of(value)] = value.const_value.nbytes
        return found

    def _saturated(self) -> frozenset[str]:
        analysis, largest = self.analysis, self.half.largest
        constants = filter(ir.Value.is_initializer, all_values(analysis.model.graph))
        return frozenset(name_of(x) for x in constants if is_fp32(x) and analysis.peak(x) > largest)


def _needs_exact_weights(node: ir.Node, decision: Decision) -> bool:
    """A rounded Fourier basis leaks loud bins into quiet ones, in whatever type it is applied."""
    makes_spectrum = decision.reason is Reason.NORMALISATION and is_op(node, *PRODUCTS)
    return makes_spectrum or decision.reason in _NO_STORAGE


def _takes_scales(node: ir.Node) -> bool:
    integers = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT4, ir.DataType.UINT4)
    return is_op(node, *QUANTIZERS) or any(x and x.dtype in integers for x in node.inputs)


def _islands(partial: PartialPlan) -> Iterator[str]:
    """Followers that ended up cut off from whatever fed them."""
    count = partial.count_casts(partial.decisions)
    lowered = {name: None for name in (INTERFACE, *partial.decisions) if name in count.lowered}
    for group in partial.cast_graph.groups(lowered):
        decisions = {name: x for name in group if (x := partial.decisions.get(name))}
        is_anchored = any(x.reason is not Reason.FOLLOW for x in decisions.values())
        if not is_anchored and INTERFACE not in group and count.raise_if_cheaper(group):
            yield from decisions
