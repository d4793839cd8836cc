"""The inputs that a streaming model feeds from its own outputs."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.errors import ConfigError, suggestion
from lpconvert.samples.decoder import Decoder, length_axis
from lpconvert.samples.inputs import Dim, Input
from lpconvert.samples.stored import Arrays


def state_pairs(given: Sequence[tuple[str, str]], model: ir.Model) -> tuple[tuple[str, str], ...]:
    """The inputs and outputs that `--state` names, with its globs filled in."""
    inputs = [value.name or "" for value in model.graph.inputs if not value.is_initializer()]
    pairs = tuple(pair for globs in given for pair in _matches(*globs, inputs))
    _check_state(pairs, model)
    return pairs


def _matches(source: str, target: str, inputs: list[str]) -> list[tuple[str, str]]:
    """Each `*` of the output stands for what the same `*` of the input matched."""
    if "*" not in source or source in inputs:
        return [(source, target)]
    option = f"--state {source}={target}"
    if source.count("*") != target.count("*"):
        raise ConfigError(f"{option}: the input and the output must have the same number of '*'.")
    pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))))
    if not (found := list(filter(None, map(pattern.fullmatch, inputs)))):
        raise ConfigError(f"{option}: no input matches '{source}'. They are {', '.join(inputs)}.")
    template = target.replace("%", "%%").replace("*", "%s")
    return [(match[0], template % match.groups()) for match in found]


def _check_state(pairs: Sequence[tuple[str, str]], model: ir.Model) -> None:
    inputs = {value.name or "": value for value in model.graph.inputs}
    outputs = {value.name or "": value for value in model.graph.outputs}
    for number, (source, target) in enumerate(pairs):
        option = f"--state {source}={target}"
        if source not in inputs and source in outputs and target in inputs:
            raise ConfigError(f"{option}: the input comes first. Write {target}={source}.")
        for name, known, role in (source, inputs, "input"), (target, outputs, "output"):
            if name not in known:
                hint = suggestion(name, known) or f" Its {role}s are {', '.join(known)}."
                raise ConfigError(f"{option}: the model has no {role} '{name}'.{hint}")
        if any(source == earlier for earlier, _ in pairs[:number]):
            raise ConfigError(f"{option}: the input '{source}' is already fed by another output.")
        given, taken = outputs[target].dtype, inputs[source].dtype
        if given and taken and given.is_floating_point() != taken.is_floating_point():
            raise ConfigError(f"{option}: the input is {taken}, but the output is {given}.")


def initial_state(
    spec: Input, fed: Sequence[Input], feed: dict[str, Any], arrays: Arrays, decoder: Decoder | None
) -> np.ndarray | list[np.ndarray]:
    """Zeros. A free size comes from another input with its name, else a recorded state, else 1.

    A decoder's cache is as long as its mask says, and otherwise empty.
    """
    if spec.is_sequence:
        return []
    named: dict[Dim, int] = {}
    for other in fed:
        if other.dims and not other.is_sequence and other.name in feed:
            named.update(zip(other.dims, feed[other.name].shape, strict=True))
    named.pop(None, None)
    recorded: tuple[int, ...] = getattr(arrays.get(spec.name), "shape", ())
    if spec.dims is None:
        return np.zeros(recorded or 1, spec.dtype)
    rank = len(spec.dims)
    is_recorded = len(recorded) >= rank
    fallback = list(recorded[len(recorded) - rank :]) if is_recorded else [1] * rank
    if decoder and spec in decoder.own_past and (axis := length_axis(spec)) and not is_recorded:
        fallback[axis] = decoder.cached_tokens(feed) or 0
    shape = [
        size if isinstance(size, int) else named.get(size, otherwise)
        for size, otherwise in zip(spec.dims, fallback, strict=True)
    ]
    return np.zeros(shape, spec.dtype)
