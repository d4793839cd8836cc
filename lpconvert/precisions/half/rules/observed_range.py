"""Values that were seen to leave the 16-bit range keep their producer and readers in fp32."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis
from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.graph.op_traits import SCORES, SUM
from lpconvert.graph.walk import all_values, name_of, producer_of
from lpconvert.plan import Reason
from lpconvert.quant.observers import Range

_SAMPLE_HEADROOM = 2.0
_PROBE_HEADROOM = 4.0  # probes are further from real data than samples are
_TERM_HEADROOM = 32.0

_Misfit = tuple[Reason, str]
_Unfit = dict[ir.Value, _Misfit]


@dataclass(frozen=True)
class Observed:
    ranges: Mapping[str, Range]
    is_synthetic: bool
    inner: Mapping[str, Mapping[str, Range]] = field(default_factory=dict)
    """By fused node, and then by role: the values that it holds without giving them out."""

    @property
    def headroom(self) -> float:
        return _PROBE_HEADROOM if self.is_synthetic else _SAMPLE_HEADROOM

    @property
    def source(self) -> str:
        return "synthetic probes" if self.is_synthetic else "the samples"


def unreached(analysis: GraphAnalysis, observed: Observed) -> list[ir.Value]:
    """The computed values that were never seen, or never seen to be other than zero."""
    seen, values = observed.ranges, all_values(analysis.model.graph)
    return [x for x in values if name_of(x) in seen and not seen[name_of(x)].peak]


def beyond_samples(analysis: GraphAnalysis, sampled: Observed, probed: Observed) -> Observed:
    """The probes' ranges for what only they reached, and for all that is computed from that."""
    fresh = set(unreached(analysis, sampled)).difference(unreached(analysis, probed))
    values = analysis.flow.downstream(fresh, lambda _: True)
    ranges = {x: probed.ranges[x] for x in map(name_of, values) if x in probed.ranges}
    nodes = {name_of(node) for value in values if (node := value.producer())}
    return Observed(ranges, True, {x: seen for x, seen in probed.inner.items() if x in nodes})


def out_of_range(
    analysis: GraphAnalysis,
    half: HalfFormat,
    observations: Sequence[Observed],
    exempt: Container[ir.Value],
) -> _Unfit:
    """Where several observations object to a value, the first gives the reason."""
    found: _Unfit = {}
    for observed in observations:
        found = _out_of_range(analysis, half, observed, exempt) | found
    return found


def _out_of_range(
    analysis: GraphAnalysis, half: HalfFormat, observed: Observed, exempt: Container[ir.Value]
) -> _Unfit:
    found = {}
    for value in all_values(analysis.model.graph):
        seen = None if value in exempt else observed.ranges.get(name_of(value))
        if seen and (misfit := _misfit(f"'{value.name}'", seen, half, observed)):
            found[value] = misfit
    if not observed.is_synthetic:
        return found
    totals = (x for x, (reason, _) in found.items() if reason is Reason.OVERFLOW)
    terms = [x for total in totals if (y := producer_of(total, "Add", "Sum")) for x in y.inputs]
    for node, role, reason, _ in _inner_misfits(analysis, half, observed):
        terms += node.inputs[:2] if (role, reason) == (SUM, Reason.OVERFLOW) else ()
    return _near_overflow(half, observed, filter(None, terms)) | found


def _misfit(what: str, seen: Range, half: HalfFormat, observed: Observed) -> _Misfit | None:
    # Noise leaves many a real model's values small, so on probes only true underflow counts.
    floor = half.smallest * (1.0 if observed.is_synthetic else _SAMPLE_HEADROOM)
    reaches = f"{what} reaches {seen.peak:.3g} on {observed.source}"
    if seen.peak * observed.headroom > half.largest:
        return Reason.OVERFLOW, f"{reaches}; {half.precision} ends at {half.largest:.5g}."
    if 0 < seen.peak < floor:
        fades = f"{half.precision} loses digits below {half.smallest:.2g}"
        return Reason.UNDERFLOW, f"{reaches} at most; {fades}."
    return None


def _near_overflow(half: HalfFormat, observed: Observed, terms: Iterable[ir.Value]) -> _Unfit:
    """Large terms of a residual stream that overflows: the next token may make them its peak."""
    found: _Unfit = {}
    for term in terms:
        seen = observed.ranges.get(name_of(term))
        if seen is not None and seen.peak * _TERM_HEADROOM > half.largest:
            detail = f"'{term.name}' reaches {seen.peak:.3g}, and joins a sum that overflows."
            found[term] = Reason.OVERFLOW, detail
    return found


def _inner_misfits(
    analysis: GraphAnalysis, half: HalfFormat, observed: Observed
) -> Iterator[tuple[ir.Node, str, Reason, str]]:
    for node in analysis.nodes:
        for role, seen in observed.inner.get(name_of(node), {}).items():
            misfit = _misfit(f"Inside it, the tensor of its {role}", seen, half, observed)
            # Softmax makes the same of tiny scores as of zeros.
            if misfit and (role, misfit[0]) != (SCORES, Reason.UNDERFLOW):
                yield node, role, *misfit


def inner_constraints(
    analysis: GraphAnalysis, half: HalfFormat, observations: Sequence[Observed]
) -> Iterator[Fp32Constraint]:
    """The fused nodes that hold a value which does not fit."""
    for observed in observations:
        for node, _, reason, detail in _inner_misfits(analysis, half, observed):
            yield Fp32Constraint(node, reason, detail)


def range_constraints(
    analysis: GraphAnalysis, found: _Unfit, saturates: Callable[[ir.Node, ir.Value], bool]
) -> Iterator[Fp32Constraint]:
    for value, (reason, detail) in found.items():
        for node in (analysis.flow.producer(value), *analysis.converting_readers(value)):
            if node is not None and not saturates(node, value):
                yield Fp32Constraint(node, reason, detail)
