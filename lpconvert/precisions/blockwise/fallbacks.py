"""What the search may do with each matrix: move it to 8 bits in blocks, and then to float."""

from collections import Counter
from collections.abc import Mapping

from lpconvert.plan import Decision, FallbackGroup, Level, Precision, Reason
from lpconvert.precisions.blockwise.matrices import Fit, Matrix
from lpconvert.precisions.blockwise.planner import IN_FLOAT, Forms

# Noise over signal of bell-shaped weights in 8 bits: in blocks, with a scale for each channel,
# and in 4 bits where no sample measured it.
_BLOCKS_NOISE, _CHANNELS_NOISE, _FOUR_BITS_NOISE = 3e-5, 1.5e-4, 6e-3


def blockwise_fallback_groups(
    choices: Mapping[Matrix, Decision], forms: Forms, fit: Fit, *, rounds_inputs: bool
) -> list[FallbackGroup]:
    """Reading the weights is most of a token's time, so their bytes stand for time as well."""
    total = sum(forms.stored_bytes(decision, matrix) for matrix, decision in choices.items())
    in_8 = forms.in_blocks(Precision.INT8, Reason.BUDGET)
    roles = _roles(list(choices))

    def level(matrix: Matrix, decision: Decision) -> Level:
        first = choices[matrix]
        added = forms.stored_bytes(decision, matrix) - forms.stored_bytes(first, matrix)
        # On a prompt, blocks take about three times as long as one scale.
        slower = matrix.size * (first.block_size is None and decision is not first)
        noises = _own_noises(matrix, decision, fit, rounds_inputs)
        decisions = {layer.name: decision for layer in matrix.layers}
        return Level(decisions, (added + slower) / total, added, *noises)

    groups = []
    for matrix, first in choices.items():
        steps = [first, *[in_8] * (first.form != in_8.form), IN_FLOAT]
        levels = tuple(level(matrix, decision) for decision in steps)
        groups.append(FallbackGroup(matrix.name, levels, role=(roles[matrix], first.form)))
    return groups


def _own_noises(
    matrix: Matrix, decision: Decision, fit: Fit, rounds_inputs: bool
) -> tuple[float, float]:
    """From rounding the weights, and from rounding the input."""
    inputs = fit.inputs.get(matrix)
    if not decision.is_lowered:
        return 0.0, 0.0
    if decision.block_size is None:
        return _CHANNELS_NOISE, inputs.with_one_scale if inputs else 0.0
    input_noise = inputs.in_blocks if inputs and rounds_inputs else 0.0
    if decision.precision is Precision.INT8:
        return _BLOCKS_NOISE, input_noise
    noise = fit.rounded[matrix].noise / inputs.signal if inputs else _FOUR_BITS_NOISE
    return noise, input_noise


def _roles(matrices: list[Matrix]) -> dict[Matrix, object]:
    """A shape, and a place among the layers with one input, tell Q from K and V without names."""
    inputs = {x: x.products[0].data if x.products else x for x in matrices}
    readers, seen, roles = Counter(inputs.values()), Counter[object](), dict[Matrix, object]()
    for matrix, data in inputs.items():
        roles[matrix] = matrix.channels, matrix.k, matrix.is_table, readers[data], seen[data]
        seen[data] += 1
    return roles
