"""What each of a model's outputs is, which decides how it is compared."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.errors import ConfigError, suggestion
from lpconvert.evaluate.outputs.next_token import NextToken
from lpconvert.evaluate.outputs.parts import OutputParts
from lpconvert.evaluate.outputs.rows import Selection
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import is_op, name_of, producer_of, rank_of
from lpconvert.settings.options import BudgetOptions
from lpconvert.settings.policy import matches_glob

_CLASS_SCORE_WORDS = ("logit", "prob", "class")


@dataclass(frozen=True)
class OutputKinds:
    """By default every output is a plain array, and is gated."""

    audio: Collection[str] = ()
    ungated: Collection[str] = ()
    tuples: Collection[str] = ()
    """The sequences that the graph lists item by item."""
    parts: OutputParts | None = None
    selections: Sequence[Selection] = ()
    next_token: NextToken | None = None
    may_be_cache: Collection[str] = ()
    """These go ungated, in one row, where the samples read them back as a decoder's cache."""

    @classmethod
    def for_model(cls, model: ir.Model, options: BudgetOptions) -> "OutputKinds":
        """As far as the graph and the options show them, without running the model."""
        outputs = {name_of(value): value for value in model.graph.outputs}
        for name in options.audio_output:
            if name not in outputs:
                hint = suggestion(name, outputs)
                raise ConfigError(f"--audio-output '{name}' is not an output of the model.{hint}")
            dtype = outputs[name].dtype
            if not isinstance(outputs[name].type, ir.TensorType) or dtype == ir.DataType.STRING:
                raise ConfigError(f"--audio-output '{name}' is not a tensor of numbers.")
        tuples = [name for name, x in outputs.items() if producer_of(x, "SequenceConstruct")]
        ungated = _ungated(list(outputs), options.gate_outputs)
        may_be_cache = frozenset(ungated if options.gate_outputs else outputs)
        return cls(options.audio_output, ungated, tuples, may_be_cache=may_be_cache)


def class_axes(model: ir.Model, options: BudgetOptions) -> dict[str, int]:
    axes = {name_of(value): _class_axis(value) for value in model.graph.outputs}
    found = {name: axis for name, axis in axes.items() if axis is not None}
    return dict.fromkeys(axes, -1) if options.min_top1 is not None and not found else found


def _ungated(outputs: list[str], globs: Sequence[str]) -> list[str]:
    for glob in globs:
        if not any(matches_glob(name, glob) for name in outputs):
            hint = suggestion(glob, outputs)
            raise ConfigError(f"--gate-outputs '{glob}' matches no output of the model.{hint}")
    return [x for x in outputs if globs and not any(matches_glob(x, glob) for glob in globs)]


def _class_axis(output: ir.Value) -> int | None:
    """Class scores come out of a softmax or a final linear layer, or say so by name."""
    if node := producer_of(output, "Softmax", "LogSoftmax"):
        return node.attributes.get_int("axis", -1) if rank_of(output) else -1
    value: ir.Value | None = output
    while node := producer_of(value, *RESHAPES, "Add", "Identity"):
        computed = [x for x in node.inputs[: 2 if is_op(node, "Add") else 1] if not is_constant(x)]
        value = computed[0] if len(computed) == 1 else None
    if (node := producer_of(value, "MatMul", "Gemm")) and is_constant(node.inputs[1]):
        return -1
    if any(word in name_of(output).lower() for word in _CLASS_SCORE_WORDS):
        return 1 if rank_of(output) == 4 else -1  # segmentation maps are NCHW
    return None
