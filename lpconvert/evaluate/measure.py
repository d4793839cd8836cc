"""Run two models on the same samples and measure how far their outputs differ."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.errors import ConfigError, brief, suggestion
from lpconvert.evaluate.divergence import NextTokenErrors
from lpconvert.evaluate.metrics import ErrorAccumulator
from lpconvert.evaluate.outputs.alignment import Compared, aligned
from lpconvert.evaluate.outputs.audio import spectrogram
from lpconvert.evaluate.outputs.cache import add_cache, unseen_states
from lpconvert.evaluate.outputs.channels import ChannelErrors
from lpconvert.evaluate.outputs.errors import OutputErrors
from lpconvert.evaluate.outputs.kinds import OutputKinds, class_axes
from lpconvert.evaluate.outputs.next_token import find_next_token
from lpconvert.evaluate.outputs.parts import OutputParts
from lpconvert.evaluate.outputs.rows import find_selections
from lpconvert.graph.edit import remove_unused
from lpconvert.graph.walk import name_of
from lpconvert.runtime import Runtime, Session
from lpconvert.samples import Samples
from lpconvert.samples.run import Runnable, SampleResult, first_samples, run_samples
from lpconvert.settings.options import BudgetOptions
from lpconvert.settings.user_code import load_function
from lpconvert.wording import counted

# A detector may find nothing in its first few samples.
_MAX_SAMPLES_FOR_ROWS = 32


class KlPerNoise(NamedTuple):
    """Where KL is limited: the KL that uses as much of the budget as a noise ratio of 1 does."""

    logits: float
    others: float


@dataclass(frozen=True)
class Measurement:
    outputs: tuple[ErrorAccumulator, ...]
    """The gated outputs, each followed by its parts."""
    samples: int
    metric: float | None = None
    by_output: Mapping[str, OutputErrors] = field(default_factory=dict)
    """Every output, gated or not, but for the cache's."""
    cache: ErrorAccumulator | None = None
    kl_per_noise: KlPerNoise | None = None

    @property
    def logits(self) -> NextTokenErrors | None:
        """If they are gated."""
        return next((x for x in self.outputs if isinstance(x, NextTokenErrors)), None)

    @property
    def noise_ratio(self) -> float:
        """The worst output's or part's: of those that hold floats, if any do."""
        judged = [x for x in self.outputs if x.is_broken or not x.has_parts]
        floats = [x for x in judged if x.floats or x.is_broken]
        return max((x.noise_ratio for x in floats or judged), default=0.0)

    @property
    def ranking_noise(self) -> float:
        """A noise ratio or, where KL is limited, a KL. Either adds up over layers."""
        return max(map(self._ranking_noise, self.outputs), default=0.0)

    def _ranking_noise(self, output: ErrorAccumulator) -> float:
        if self.kl_per_noise is None or output.is_broken:
            return output.ranking_noise
        if isinstance(output, NextTokenErrors):
            noise = self.kl_per_noise.logits * output.ranking_noise
            return max(output.kl or 0.0, noise, output.fill_error**2)
        return self.kl_per_noise.others * output.ranking_noise

    def noisiest_samples(self) -> list[int]:
        """All the samples, by what they add to the worst output's noise."""
        worst = max(self.outputs, key=self._ranking_noise)
        noises = worst.sample_noises
        if isinstance(worst, NextTokenErrors) and self.kl_per_noise and not worst.is_broken:
            noises = worst.divergences
        return sorted(range(len(noises)), key=lambda index: -noises[index])


@dataclass(frozen=True)
class MetricSettings:
    """What to measure at a model's outputs."""

    class_axes: Mapping[str, int] = field(default_factory=dict)
    kinds: OutputKinds = field(default_factory=OutputKinds)
    mask: str | None = None
    tolerance: tuple[float, float] | None = None
    metric: str | Callable[..., float] | None = None
    by_channel: bool = False
    kl_per_noise: KlPerNoise | None = None

    @classmethod
    def for_model(cls, model: ir.Model, options: BudgetOptions) -> "MetricSettings":
        inputs = [name_of(value) for value in model.graph.inputs]
        if options.mask is not None and options.mask not in inputs:
            hint = suggestion(options.mask, inputs)
            raise ConfigError(f"--mask '{options.mask}' is not an input of the model.{hint}")
        if isinstance(options.metric, str):
            load_function(options.metric)  # fail before the long work
        has_tolerance = options.atol is not None or options.rtol is not None
        tolerance = (options.atol or 0.0, options.rtol or 0.0) if has_tolerance else None
        kinds = OutputKinds.for_model(model, options)
        return cls(class_axes(model, options), kinds, options.mask, tolerance, options.metric)

    def with_parts_and_rows(
        self, model: ir.Model, runtime: Runtime, original: Session, samples: Samples
    ) -> "MetricSettings":
        """With what only running the original shows of its outputs."""
        next_token = find_next_token(model, runtime, original, samples)
        pasts = {present: past for past, present in samples.state if samples.are_passages}
        unseen = unseen_states(model, pasts, self.kinds.ungated) if pasts else set()
        cache = frozenset(self.kinds.may_be_cache) - unseen
        known = self._pasts(samples).keys() - unseen
        if next_token:
            known.add(next_token.output)
        if known:
            model = model.clone()
            model.graph.outputs[:] = [x for x in model.graph.outputs if x.name not in known]
            remove_unused(model)
        results = run_samples(original, first_samples(samples, _MAX_SAMPLES_FOR_ROWS))
        selections = find_selections(model, runtime, results)
        kinds = replace(self.kinds, parts=OutputParts(model, runtime), selections=selections)
        return replace(self, kinds=replace(kinds, next_token=next_token, may_be_cache=cache))

    def needed(self, step: SampleResult, samples: Samples) -> SampleResult:
        """A step of the original's without its cache, unless the verdict may depend on that."""
        if self.metric is not None or (self.kinds.parts and self.kinds.parts.reads_feeds):
            return step
        pasts = self._pasts(samples)
        feed = {name: x for name, x in step.feed.items() if name not in pasts.values()}
        outputs = {name: x for name, x in step.outputs.items() if name not in pasts}
        return step._replace(feed=feed, outputs=outputs)

    def _pasts(self, samples: Samples) -> dict[str, str]:
        """The cache's outputs, each with the input that reads it back."""
        names = samples.cache_outputs.intersection(self.kinds.may_be_cache)
        return {present: past for past, present in samples.state if present in names}

    def measure(
        self, reference: Iterable[SampleResult], candidate: Runnable, samples: Samples
    ) -> Measurement:
        """`reference` is the original's steps over `samples`. Each model carries its own state."""
        errors: dict[str, OutputErrors] = {}
        kept: list[tuple[SampleResult, SampleResult]] = []
        pasts, is_stream, kind = self._pasts(samples), bool(samples.state), self.kinds.next_token
        cache = ErrorAccumulator(f"cache ({counted(len(pasts), 'output')})")
        logits, apart = None, set(pasts)
        if kind is not None:
            logits = NextTokenErrors(kind.output, -1, self.tolerance, is_stream, kind=kind)
            apart.add(kind.output)
            errors[logits.name] = OutputErrors(logits, [], None)
        for want, got in zip(reference, run_samples(candidate, samples), strict=True):
            mask = None if self.mask is None else want.feed[self.mask]
            if logits is not None:
                logits.add_call(want, got.outputs[logits.name], self.mask)
            if pasts and pasts.keys() <= want.outputs.keys():
                add_cache(cache, want, got.outputs, pasts)
            outputs = self._compared(want, got, apart)
            rows = {k: x for y in self.kinds.selections for k, x in aligned(y, outputs).items()}
            for name, output in outputs.items():
                if name not in errors:
                    errors[name] = self._errors(name, output, is_stream=is_stream)
                errors[name].add(rows.get(name, output), mask, want.position)
                if output.parts is not None:
                    errors[name].name_parts(output.parts)
            if self.metric is not None:
                kept.append((want, got))
        gated = (x for name, x in errors.items() if name not in self.kinds.ungated)
        accumulators = tuple(x for output in gated for x in output.accumulators)
        metric, pooled = self._own_metric(kept), cache if cache.samples else None
        return Measurement(accumulators, len(samples), metric, errors, pooled, self.kl_per_noise)

    def _compared(
        self, want: SampleResult, got: SampleResult, apart: set[str]
    ) -> dict[str, Compared]:
        parts, outputs = self.kinds.parts, {}
        numbers = parts.numbers(want.feed, want.outputs) if parts else {}
        for name, expected in want.outputs.items():
            if name in apart:
                continue
            output = Compared(expected, got.outputs[name])
            if name in self.kinds.audio:
                if np.shape(output.want) == np.shape(output.got):
                    output = Compared(spectrogram(output.want), spectrogram(output.got))
            elif parts and name in numbers:
                is_label = np.array([part.is_label for part in parts.parts])[numbers[name]]
                output = output._replace(parts=numbers[name], is_label=is_label)
            elif parts:
                output = output._replace(is_label=name in parts.labels)
            outputs[name] = output
        return outputs

    def _errors(self, name: str, first: Compared, *, is_stream: bool) -> OutputErrors:
        kinds, dtype = self.kinds, getattr(first.want, "dtype", np.dtype(object))
        has_rows = any(name in selection.axes for selection in kinds.selections)
        is_plain = not has_rows and name not in kinds.audio
        is_label = bool(kinds.parts and name in kinds.parts.labels and name not in kinds.audio)
        # Pixels, sound and the corners of boxes. A wider integer elsewhere is an index or a count.
        may_be_rounded = dtype.kind in "iu" and (dtype.itemsize <= 2 or has_rows)
        whole = ErrorAccumulator(
            name,
            self.class_axes.get(name) if is_plain else None,
            self.tolerance,
            is_stream,
            has_parts=first.parts is not None or name in kinds.tuples,
            is_label=is_label,
            is_quantity=may_be_rounded and bool(kinds.parts) and not is_label,
        )
        channels = ChannelErrors() if self.by_channel and is_plain else None
        parts = kinds.parts.parts if kinds.parts else []
        return OutputErrors(whole, parts, channels, is_tuple=name in kinds.tuples)

    def _own_metric(self, steps: list[tuple[SampleResult, SampleResult]]) -> float | None:
        if self.metric is None:
            return None
        function: Any = load_function(self.metric) if isinstance(self.metric, str) else self.metric
        references, feeds = [want.outputs for want, _ in steps], [want.feed for want, _ in steps]
        try:
            return float(function(references, [got.outputs for _, got in steps], feeds))
        except Exception as error:
            raise ConfigError(f"--metric failed: {type(error).__name__}: {brief(error)}") from error
