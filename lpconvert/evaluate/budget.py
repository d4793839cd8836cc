"""The accuracy that a converted model must keep, and whether a measurement shows that it does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lpconvert.errors import ConfigError
from lpconvert.evaluate.divergence import NextTokenErrors
from lpconvert.evaluate.measure import KlPerNoise, Measurement
from lpconvert.evaluate.metrics import ErrorAccumulator
from lpconvert.evaluate.outputs.classes import LEAST_KEPT
from lpconvert.plan import Precision
from lpconvert.results import Check
from lpconvert.settings.options import BudgetOptions, flag_of
from lpconvert.wording import counted

# Fusion only reorders fp32 arithmetic.
FP32_SQNR_DB = 60.0
_FINE_SQNR_DB = {Precision.FP32: FP32_SQNR_DB, Precision.INT16: 40.0, Precision.FP16: 40.0}
_COARSE_SQNR_DB, _FOUR_BIT_SQNR_DB = 25.0, 15.0
_KL, _FOUR_BIT_KL = 0.02, 0.1
_FOUR_BITS_OR_FEWER = (Precision.INT4, Precision.FP4, Precision.INT2)
# About as many labels change as the error's amplitude is of the signal's: 1% at 40 dB, 5% at 25.
_FINE_LABELS, _COARSE_LABELS = 0.99, 0.95
# A row has a threshold, its neighbours and the last place to be close to, where a label has one.
_FINE_ROWS, _COARSE_ROWS = 0.95, 0.9
_FILL_ERROR = 0.1
_LEAST_KL = 1e-12
# The ends of texts may be harder than the rest. A token's KL also has a long tail, so the mean of
# a few may be several times the true one.
_STEP_RATIO, _STEP_SPREAD = 2.0, 10.0
_LIMITS = ("min_sqnr", "min_cosine", "min_top1", "max_kl", "atol", "rtol", "min_metric")
# The search aims this far inside the budget.
_MARGIN_DB = 0.25


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None
    min_cosine: float | None
    min_top1: float | None
    min_metric: float | None
    explicit: tuple[str, ...]
    """The limits that the user gave. Without any, the precision's default applies."""
    is_fine: bool = True
    max_kl: float | None = None
    """For next-token logits, if the model has them."""
    kl_replaces_sqnr: bool = False
    """Logits carry a large offset that softmax ignores, so their SQNR says little."""

    @classmethod
    def from_options(cls, options: BudgetOptions, precision: Precision) -> "Budget":
        if options.min_metric is not None and options.metric is None:
            raise ConfigError("--min-metric needs --metric FILE.py:FUNC.")
        explicit = tuple(name for name in _LIMITS if getattr(options, name) is not None)
        if precision in _FOUR_BITS_OR_FEWER:
            min_sqnr, max_kl = _FOUR_BIT_SQNR_DB, _FOUR_BIT_KL
        else:
            min_sqnr, max_kl = _FINE_SQNR_DB.get(precision, _COARSE_SQNR_DB), _KL
        # KL says nothing of the outputs beside the logits, so alone it leaves them their default.
        is_kl_alone = explicit == ("max_kl",)
        least_db = options.min_sqnr if explicit and not is_kl_alone else min_sqnr
        most_kl = options.max_kl if explicit else max_kl
        limits = least_db, options.min_cosine, options.min_top1, options.min_metric
        is_fine = precision in _FINE_SQNR_DB
        by_kl_alone = is_kl_alone or (precision.is_quantized and not (explicit or is_fine))
        return cls(*limits, explicit, is_fine, most_kl, by_kl_alone)

    @property
    def kl_per_noise(self) -> KlPerNoise | None:
        """For a model with next-token logits."""
        if self.max_kl is None:
            return None
        if self.min_sqnr is None:
            return KlPerNoise(0.0, 1.0)
        rate = max(self.max_kl, _LEAST_KL) * 10 ** (min(self.min_sqnr, 300) / 10)
        return KlPerNoise(0.0 if self.kl_replaces_sqnr else rate, rate)

    def kl_of(self, measurement: Measurement) -> float | None:
        """The logits' KL, where that and not their SQNR is what the budget limits."""
        logits, rates = measurement.logits, self.kl_per_noise
        return logits.kl if logits and rates and not rates.logits else None

    @property
    def _is_metric_alone(self) -> bool:
        return self.explicit == ("min_metric",)

    def checks(self, measurement: Measurement) -> list[Check]:
        checks = [check for x in measurement.outputs for check in self._output_checks(x)]
        if (limit := self.min_metric) is not None:
            checks.append(_at_least("min_metric", None, "The metric", measurement.metric, limit))
        if measurement.cache is not None:
            checks += self._integrity_checks(measurement.cache)
        return checks

    def require_measurable(self, measurement: Measurement) -> None:
        """A limit that applies to no output must not pass in silence."""
        checks = self.checks(measurement)
        applied = {"atol", "rtol", *(check.limit_name for check in checks)}
        for name in self.explicit if all(check.passed for check in checks) else ():
            is_spared = name != "max_kl" and any(x.is_quantity for x in measurement.outputs)
            if name not in applied and not is_spared:
                is_empty = not any(x.is_measured for x in measurement.outputs)
                why = ", which hold no finite value on these samples" if is_empty else ""
                raise ConfigError(f"{flag_of(name)} applies to none of the model's outputs{why}.")

    def holds(self, measurement: Measurement, *, with_margin: bool = False) -> bool:
        passed = all(check.passed for check in self.checks(measurement))
        return passed and (not with_margin or self.excess(measurement) <= 1)

    def excess(self, measurement: Measurement, *, with_standard_error: bool = False) -> float:
        """Noise power as a multiple of what the continuous limits allow, margin included.

        The standard error at most doubles it.
        """
        excess = 0.0
        for output in measurement.outputs:
            used = [output.tolerance_used**2]
            if isinstance(output, NextTokenErrors) and self.max_kl is not None:
                used.append((output.kl or 0.0) / max(self.max_kl, _LEAST_KL))
            if self._is_judged_by_error(output):
                if self.min_sqnr is not None:
                    used.append(output.cautious_noise_ratio * 10 ** (min(self.min_sqnr, 300) / 10))
                if self.min_cosine is not None:
                    cosine = output.result().cosine or 0
                    used.append((1 - cosine) / max(1 - self.min_cosine, 1e-15))
            elif output.others:
                continue
            if output.is_broken and not self._is_metric_alone:
                return math.inf
            error_factor = 1 + min(output.relative_standard_error, 1) if with_standard_error else 1
            excess = max(excess, max(used) * error_factor * 10 ** (_MARGIN_DB / 10))
        return excess

    def _output_checks(self, output: ErrorAccumulator) -> Iterator[Check]:
        if output.part is None:
            yield from self._integrity_checks(output)
            yield from self._row_checks(output)
        result = output.result()
        if isinstance(output, NextTokenErrors) and self.max_kl is not None and output.is_measured:
            yield _kl_check(output.name, result.kl, self.max_kl)
        if isinstance(output, NextTokenErrors) and not self._is_metric_alone:
            yield from _step_checks(output, _KL if self.max_kl is None else self.max_kl)
        if self._is_judged_by_error(output):
            if self.min_sqnr is not None:
                yield _at_least("min_sqnr", output, "SQNR", result.sqnr_db, self.min_sqnr)
            if self.min_cosine is not None and output.floats:
                yield _at_least("min_cosine", output, "Cosine", result.cosine, self.min_cosine)
        elif output.others and not output.has_parts and (limit := self._least_equal(output)):
            name = "min_equal" if self.min_top1 is None else "min_top1"
            yield (equal := _at_least(name, output, "Agreement", result.equal_share, limit))
            if equal.passed and self.min_top1 is None:
                yield from _class_checks(output)
        if self.min_top1 is not None and (agreement := result.top1_agreement) is not None:
            yield _at_least("min_top1", output, "Agreement", agreement, self.min_top1)
        allowed = _FILL_ERROR if self.min_sqnr is None else 10 ** (-max(self.min_sqnr, 20) / 20)
        if not output.has_parts and (error := output.fill_error) > allowed:
            detail = f"A mask fill in {output.title} changed by {error:.2%}."
            yield Check("mask", output.name, allowed, error, False, detail, output.part)

    def _integrity_checks(self, output: ErrorAccumulator) -> Iterator[Check]:
        name = output.name
        if count := output.new_non_finite:
            detail = f"{name} has {count} NaN or infinite values that the original does not have."
            yield Check("finite", name, 0, count, False, detail)
        if count := output.lost_masks:
            detail = f"{name} has lost {count} of the original's masks, infinities or NaNs."
            yield Check("mask", name, 0, count, False, detail)
        if (count := output.shape_mismatches) and not self._is_metric_alone:
            detail = f"{name} changes shape on {counted(count, 'sample')}."
            yield Check("shape", name, 0, count, False, detail)
        if output.tolerance is not None and output.is_measured:
            used = output.tolerance_used
            detail = f"The worst error in {name} is {used:.3g} times what --atol and --rtol allow."
            yield Check("tolerance", name, 1, used, used <= 1, detail)

    def _row_checks(self, output: ErrorAccumulator) -> Iterator[Check]:
        share, what = output.result().paired_rows, "Agreement in the rows"
        if share is not None and self.min_top1 is not None:
            yield _at_least("min_top1", output, what, share, self.min_top1)
        elif share is not None and not self._is_metric_alone:
            limit = _FINE_ROWS if self.is_fine else _COARSE_ROWS
            yield _at_least("min_rows", output, what, share, limit)

    def _is_judged_by_error(self, output: ErrorAccumulator) -> bool:
        if output.has_parts or not output.floats:
            return False
        if isinstance(output, NextTokenErrors):
            return not self.kl_replaces_sqnr
        if not output.is_quantity:
            return True
        has_error_limit = self.min_sqnr is not None or self.min_cosine is not None
        is_near_enough = output.equal >= (self._least_equal(output) or 0) * output.others
        return has_error_limit and self.min_top1 is None and not is_near_enough

    def _least_equal(self, output: ErrorAccumulator) -> float | None:
        """None where a limit of the user's own takes its place."""
        if self.min_top1 is not None:
            return self.min_top1
        if self._is_metric_alone or (output.tolerance and not output.is_text):
            return None
        return _FINE_LABELS if self.is_fine else _COARSE_LABELS


def _class_checks(output: ErrorAccumulator) -> Iterator[Check]:
    if lost := output.classes.lost():
        label, seen, kept = lost
        detail = f"Of {seen} labels {label!r} in {output.title}, only {kept} stay."
        yield Check("class", output.name, LEAST_KEPT, kept / seen, False, detail, output.part)


def _kl_check(name: str, kl: float | None, limit: float) -> Check:
    if kl is None:
        return Check("max_kl", name, limit, None, False, f"KL divergence of {name} is undefined.")
    detail = f"KL divergence of {name} is {kl:.3g}; the budget is {limit:g}."
    return Check("max_kl", name, limit, kl, kl <= limit, detail)


def _step_checks(logits: NextTokenErrors, usual: float) -> Iterator[Check]:
    """Steps are few of the tokens in any pooled figure, but all that generating consists of."""
    prompts, steps = logits.of_calls(steps=False), logits.of_calls(steps=True)
    if logits.is_broken or (kl := steps.mean) is None or steps.tokens > prompts.tokens:
        return
    limit = max(usual, prompts.mean or 0.0) * (_STEP_RATIO + _STEP_SPREAD / math.sqrt(steps.tokens))
    if kl > limit:
        detail = (
            f"KL divergence of {logits.name} is {kl:.3g} in single steps on the model's own cache, "
            f"against {prompts.mean or 0.0:.3g} in prompts."
        )
        yield Check("step_kl", logits.name, limit, kl, False, detail)


def size_check(ratio: float, max_size: float) -> Check:
    detail = f"The size is {ratio:.3f} of the original's; the limit is {max_size:g}."
    return Check("max_size", None, max_size, ratio, ratio <= max_size, detail)


def _at_least(
    limit_name: str, output: ErrorAccumulator | None, what: str, value: float | None, limit: float
) -> Check:
    name, part = (output.name, output.part) if output else (None, None)
    what = f"{what} of {output.title}" if output else what
    unit = " dB" if limit_name == "min_sqnr" else ""
    if value is None or math.isnan(value):
        return Check(limit_name, name, limit, None, False, f"{what} is undefined.", part)
    shown = f"{value:z.1f}" if unit else f"{value:.6g}"
    detail = f"{what} is {shown}{unit}; the budget is {limit:g}{unit}."
    return Check(limit_name, name, limit, value, value >= limit, detail, part)
