"""Values that were seen to leave the 16-bit range keep their producer and readers in fp32."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.graph.walk import all_values, name_of
from lpconvert.plan import Reason
from lpconvert.planning.half.survey import Hold, Survey
from lpconvert.stats import Range

_SAMPLE_HEADROOM = 2.0
_PROBE_HEADROOM = 4.0  # probes are further from real data than samples are


@dataclass(frozen=True)
class Observed:
    ranges: Mapping[str, Range]
    is_synthetic: bool
    """Small values on probes say nothing about real data, so only overflow counts."""


def out_of_range(
    survey: Survey, observed: Observed, exempt: Container[ir.Value]
) -> dict[ir.Value, tuple[Reason, str]]:
    half, found = survey.half, {}
    headroom = _PROBE_HEADROOM if observed.is_synthetic else _SAMPLE_HEADROOM
    source = "synthetic probes" if observed.is_synthetic else "the samples"
    for value in all_values(survey.model.graph):
        seen = observed.ranges.get(name_of(value))
        if seen is None or value in exempt:
            continue
        reaches = f"'{value.name}' reaches {seen.peak:.3g} on {source}"
        if seen.peak * headroom > half.largest:
            found[value] = (
                Reason.OVERFLOW,
                f"{reaches}; {half.precision} ends at {half.largest:.5g}.",
            )
        elif not observed.is_synthetic and 0 < seen.peak < half.smallest * headroom:
            fades = f"{half.precision} loses digits below {half.smallest:.2g}"
            found[value] = Reason.UNDERFLOW, f"{reaches} at most; {fades}."
    return found


def range_holds(survey: Survey, found: Mapping[ir.Value, tuple[Reason, str]]) -> Iterator[Hold]:
    for value, (reason, detail) in found.items():
        for node in (survey.flow.producer(value), *survey.converting_readers(value)):
            if node is not None:
                yield Hold(node, reason, detail)
