"""Run two models on the same samples and measure how far their outputs differ."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from lpconvert.analysis.constants import is_constant
from lpconvert.errors import ConfigError, brief, suggestion
from lpconvert.evaluate.metrics import ErrorAccumulator
from lpconvert.graph.op_traits import RESHAPES
from lpconvert.graph.walk import is_op, name_of, producer_of, rank_of
from lpconvert.runtime import Session
from lpconvert.samples import Samples
from lpconvert.samples.run import SampleResult, run_samples
from lpconvert.settings.options import BudgetOptions
from lpconvert.settings.user_code import load_function

_CLASS_SCORE_WORDS = ("logit", "prob", "class")


@dataclass(frozen=True)
class Measurement:
    outputs: tuple[ErrorAccumulator, ...]
    samples: int
    metric: float | None = None
    worst_sample: int | None = None

    @property
    def noise_ratio(self) -> float:
        """The worst output's."""
        return max((x.noise_ratio for x in self._decisive), default=0.0)

    @property
    def cautious_noise_ratio(self) -> float:
        return max((x.cautious_noise_ratio for x in self._decisive), default=0.0)

    def noisiest_samples(self) -> list[int]:
        """All the samples, by what they add to the worst output's noise."""
        noises = max(self._decisive, key=lambda x: x.cautious_noise_ratio).sample_noises
        return sorted(range(len(noises)), key=lambda index: -noises[index])

    @property
    def _decisive(self) -> list[ErrorAccumulator]:
        """The float outputs, if there are any."""
        return [x for x in self.outputs if not x.others] or list(self.outputs)


@dataclass(frozen=True)
class MetricSettings:
    """What to measure at a model's outputs."""

    class_axes: Mapping[str, int]
    mask: str | None = None
    tolerance: tuple[float, float] | None = None
    metric: str | Callable[..., float] | None = None

    @classmethod
    def for_model(cls, model: ir.Model, options: BudgetOptions) -> "MetricSettings":
        inputs = [name_of(value) for value in model.graph.inputs]
        if options.mask is not None and options.mask not in inputs:
            hint = suggestion(options.mask, inputs)
            raise ConfigError(f"--mask '{options.mask}' is not an input of the model.{hint}")
        if isinstance(options.metric, str):
            load_function(options.metric)  # fail before the long work
        outputs = {name_of(value): _class_axis(value) for value in model.graph.outputs}
        class_axes = {name: axis for name, axis in outputs.items() if axis is not None}
        if options.min_top1 is not None and not class_axes:
            class_axes = dict.fromkeys(outputs, -1)
        has_tolerance = options.atol is not None or options.rtol is not None
        tolerance = (options.atol or 0.0, options.rtol or 0.0) if has_tolerance else None
        return cls(class_axes, options.mask, tolerance, options.metric)

    def measure(
        self, reference: Iterable[SampleResult], candidate: Session, samples: Samples
    ) -> Measurement:
        """`reference` is the original's steps over `samples`. Each model carries its own state."""
        outputs: dict[str, ErrorAccumulator] = {}
        kept: list[tuple[SampleResult, SampleResult]] = []
        worst = (0.0, 0)
        for want, got in zip(reference, run_samples(candidate, samples), strict=True):
            mask = None if self.mask is None else want.feed[self.mask]
            for name, expected in want.outputs.items():
                if name not in outputs:
                    axis = self.class_axes.get(name)
                    outputs[name] = ErrorAccumulator(
                        name, axis, self.tolerance, bool(samples.state)
                    )
                noise = outputs[name].add(expected, got.outputs[name], mask, want.position)
                worst = max(worst, (noise, want.sample))
            if self.metric is not None:
                kept.append((want, got))
        return Measurement(tuple(outputs.values()), len(samples), self._own_metric(kept), worst[1])

    def _own_metric(self, steps: list[tuple[SampleResult, SampleResult]]) -> float | None:
        if self.metric is None:
            return None
        function = load_function(self.metric) if isinstance(self.metric, str) else self.metric
        references, feeds = [want.outputs for want, _ in steps], [want.feed for want, _ in steps]
        try:
            return float(function(references, [got.outputs for _, got in steps], feeds))
        except Exception as error:
            raise ConfigError(f"--metric failed: {type(error).__name__}: {brief(error)}") from error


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
