"""Predict the noise of every level of every group from few trials, where groups know their own.

A layer's noise at the outputs is its own noise times how much the model amplifies that. Layers in
the same role and at a like depth are amplified alike, so one trial speaks for a span of them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from lpconvert.plan import FallbackGroup

# Errors that happen to cancel must not make the unmeasured half of a span look harmless.
_LEAST_SHARE = 0.05

_Span = tuple[int, ...]


def level_noises(
    groups: Sequence[FallbackGroup],
    alone: Callable[[Sequence[_Span]], list[float]],
    most_trials: int,
) -> list[dict[int, float]]:
    """`alone` gives the noise with only the weights of each span rounded, as at level 0."""
    noises: list[dict[int, float]] = [{} for _ in groups]
    for span, noise in _measured_spans(groups, alone, most_trials).items():
        gain = noise / (sum(groups[index].levels[0].weight_noise for index in span) or 1)
        for index in span:
            levels = enumerate(groups[index].levels)
            noises[index] = {at: gain * (x.weight_noise + x.input_noise) for at, x in levels}
    return noises


def _measured_spans(
    groups: Sequence[FallbackGroup],
    alone: Callable[[Sequence[_Span]], list[float]],
    most_trials: int,
) -> dict[_Span, float]:
    """Start with a span for each role, and halve the noisiest. A half's noise gives the other's."""
    roles: dict[object, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        roles[group.role if len(groups) > most_trials else index].append(index)
    first = [tuple(span) for span in roles.values()]
    if len(groups) > most_trials and len(first) > (most := most_trials // 2):
        first = [sum(first[start::most], ()) for start in range(most)]
    spans = dict(zip(first, alone(first), strict=True))
    while len(spans) < most_trials and (divisible := [span for span in spans if len(span) > 1]):
        worst = max(divisible, key=spans.__getitem__)
        whole, (early, late) = (
            spans.pop(worst),
            (worst[: len(worst) // 2], worst[len(worst) // 2 :]),
        )
        spans[early] = alone([early])[0]
        spans[late] = max(whole - spans[early], _LEAST_SHARE * whole)
    return spans
