"""The accuracy that a converted model must keep, and whether a measurement shows that it does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from lpconvert.errors import ConfigError
from lpconvert.evaluate.measure import Measurement
from lpconvert.evaluate.metrics import ErrorAccumulator
from lpconvert.plan import Precision
from lpconvert.results import Check
from lpconvert.settings.options import BudgetOptions, flag_of

DEFAULT_SQNR_DB = {Precision.FP16: 40.0, Precision.BF16: 25.0, Precision.INT8: 25.0}
# Fusion only reorders fp32 arithmetic.
FP32_SQNR_DB = 60.0
_LIMITS = ("min_sqnr", "min_cosine", "min_top1", "atol", "rtol", "min_metric")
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

    @classmethod
    def from_options(cls, options: BudgetOptions, precision: Precision) -> "Budget":
        if options.min_metric is not None and options.metric is None:
            raise ConfigError("--min-metric needs --metric FILE.py:FUNC.")
        explicit = tuple(name for name in _LIMITS if getattr(options, name) is not None)
        min_sqnr = options.min_sqnr if explicit else DEFAULT_SQNR_DB.get(precision, FP32_SQNR_DB)
        return cls(min_sqnr, options.min_cosine, options.min_top1, options.min_metric, explicit)

    def checks(self, measurement: Measurement) -> list[Check]:
        checks = [check for x in measurement.outputs for check in self._output_checks(x)]
        if (limit := self.min_metric) is not None:
            checks.append(_at_least("min_metric", None, "The metric", measurement.metric, limit))
        return checks

    def require_measurable(self, measurement: Measurement) -> None:
        """A limit that applies to no output must not pass in silence."""
        applied = {"atol", "rtol", *(check.limit_name for check in self.checks(measurement))}
        for name in self.explicit:
            if name not in applied:
                raise ConfigError(f"{flag_of(name)} applies to none of the model's outputs.")

    def holds(self, measurement: Measurement, *, with_margin: bool = False) -> bool:
        passed = all(check.passed for check in self.checks(measurement))
        return passed and (not with_margin or self.excess(measurement) <= 1)

    def excess(self, measurement: Measurement, *, with_standard_error: bool = False) -> float:
        """Noise power as a multiple of what the continuous limits allow, margin included.

        The standard error at most doubles it.
        """
        excess = 0.0
        for output in measurement.outputs:
            if output.others:
                continue
            used = [output.tolerance_used**2]
            if self.min_sqnr is not None:
                used.append(output.cautious_noise_ratio * 10 ** (min(self.min_sqnr, 300) / 10))
            if self.min_cosine is not None:
                used.append((1 - (output.result().cosine or 0)) / max(1 - self.min_cosine, 1e-15))
            error_factor = 1 + min(output.relative_standard_error, 1) if with_standard_error else 1
            excess = max(excess, max(used) * error_factor * 10 ** (_MARGIN_DB / 10))
        return excess

    def _output_checks(self, output: ErrorAccumulator) -> Iterator[Check]:
        result, name = output.result(), output.name
        if count := output.new_non_finite:
            detail = f"{name} has {count} NaN or infinite values that the original does not have."
            yield Check("finite", name, 0, count, False, detail)
        if count := output.shape_mismatches:
            yield Check("shape", name, 0, count, False, f"{name} changes shape on {count} samples.")
        if self.min_sqnr is not None and not output.others and output.noise_ratio + output.floats:
            yield _at_least("min_sqnr", name, "SQNR", result.sqnr_db, self.min_sqnr)
        if self.min_cosine is not None and output.floats:
            yield _at_least("min_cosine", name, "Cosine", result.cosine, self.min_cosine)
        agreement = result.equal_share if output.others else result.top1_agreement
        if self.min_top1 is not None and agreement is not None:
            yield _at_least("min_top1", name, "Agreement", agreement, self.min_top1)
        if output.tolerance is not None:
            used = output.tolerance_used
            detail = f"The worst error in {name} is {used:.3g} times what --atol and --rtol allow."
            yield Check("tolerance", name, 1, used, used <= 1, detail)


def size_check(ratio: float, max_size: float) -> Check:
    detail = f"The size is {ratio:.3f} of the original's; the limit is {max_size:g}."
    return Check("max_size", None, max_size, ratio, ratio <= max_size, detail)


def _at_least(
    limit_name: str, output: str | None, what: str, value: float | None, limit: float
) -> Check:
    what = what if output is None else f"{what} of {output}"
    unit = " dB" if limit_name == "min_sqnr" else ""
    if value is None or math.isnan(value):
        return Check(limit_name, output, limit, None, False, f"{what} is undefined.")
    shown = f"{value:z.1f}" if unit else f"{value:.6g}"
    detail = f"{what} is {shown}{unit}; the budget is {limit:g}{unit}."
    return Check(limit_name, output, limit, value, value >= limit, detail)
