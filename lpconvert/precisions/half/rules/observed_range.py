"""Values that were seen to leave the 16-bit range keep their producer and readers in fp32."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from lpconvert.analysis.dataflow import Fp32Constraint, GraphAnalysis
from lpconvert.analysis.float_formats import HalfFormat
from lpconvert.graph.walk import all_values, name_of, producer_of
from lpconvert.plan import Reason
from lpconvert.quant.observers import Range

_SAMPLE_HEADROOM = 2.0
_PROBE_HEADROOM = 4.0  # probes are further from real data than samples are
_TERM_HEADROOM = 32.0

_Unfit = dict[ir.Value, tuple[Reason, str]]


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
    names = map(name_of, analysis.flow.downstream(fresh, lambda _: True))
    return Observed({x: probed.ranges[x] for x in names if x in probed.ranges}, is_synthetic=True)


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
    # Noise leaves many a real model's values small, so on probes only true underflow counts.
    floor = half.smallest * (1.0 if observed.is_synthetic else _SAMPLE_HEADROOM)
    for value in all_values(analysis.model.graph):
        seen = observed.ranges.get(name_of(value))
        if seen is None or value in exempt:
            continue
        reaches = f"'{value.name}' reaches {seen.peak:.3g} on {observed.source}"
        if seen.peak * observed.headroom > half.largest:
            ends = f"{half.precision} ends at {half.largest:.5g}"
            found[value] = Reason.OVERFLOW, f"{reaches}; {ends}."
        elif 0 < seen.peak < floor:
            fades = f"{half.precision} loses digits below {half.smallest:.2g}"
            found[value] = Reason.UNDERFLOW, f"{reaches} at most; {fades}."
    return _near_overflow(half, observed, found) | found if observed.is_synthetic else found


def _near_overflow(half: HalfFormat, observed: Observed, found: _Unfit) -> _Unfit:
    """Large terms of a residual stream that overflows: the next token may make them its peak."""
    terms: _Unfit = {}
    for total, (reason, _) in found.items():
        if reason is not Reason.OVERFLOW or (adder := producer_of(total, "Add", "Sum")) is None:
            continue
        for term in filter(None, adder.inputs):
            seen = observed.ranges.get(name_of(term))
            if seen is not None and seen.peak * _TERM_HEADROOM > half.largest:
                detail = f"'{term.name}' reaches {seen.peak:.3g}, and joins a sum that overflows."
                terms[term] = reason, detail
    return terms


def range_constraints(
    analysis: GraphAnalysis, found: _Unfit, saturates: Callable[[ir.Node, ir.Value], bool]
) -> Iterator[Fp32Constraint]:
    for value, (reason, detail) in found.items():
        for node in (analysis.flow.producer(value), *analysis.converting_readers(value)):
            if node is not None and not saturates(node, value):
                yield Fp32Constraint(node, reason, detail)
