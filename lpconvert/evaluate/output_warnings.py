"""What a measurement shows that no limit covers."""

from collections.abc import Iterator

from lpconvert.evaluate.budget import Budget
from lpconvert.evaluate.measure import Measurement, MetricSettings
from lpconvert.evaluate.metrics import sqnr_db
from lpconvert.evaluate.outputs.errors import OutputErrors
from lpconvert.results import OutputResult

# Fewer equal predictions than this deserve a warning even where the budget holds.
_WORRYING_AGREEMENT = 0.95
_FAR_WORSE_DB, _GOOD_CHANNEL_DB = 20.0, 25.0
# Noise is often harder on a model than real data, so a near miss on it means little. Below a
# coarse budget, though, the error is large enough to change results.
_PROBE_ALLOWANCE_DB = 10.0


def unmeasured(measurement: Measurement) -> list[str]:
    """The gated outputs that held nothing but masks, or nothing at all."""
    wholes = (x for x in measurement.outputs if x.part is None)
    return [x.name for x in wholes if not (x.is_measured or x.shape_mismatches)]


def output_warnings(
    measurement: Measurement, metrics: MetricSettings, budget: Budget, *, is_real: bool
) -> Iterator[str]:
    """`is_real` is false for synthetic inputs."""
    wholes = [errors.whole for errors in measurement.by_output.values()]
    if metrics.mask is not None and not any(x.masked_samples for x in wholes):
        yield f"No output's leading axes match --mask {metrics.mask}, so it had no effect."
    if not is_real:
        for output in (x.result() for x in wholes if x.name not in metrics.kinds.ungated):
            if fault := _fault_on_probes(output, budget):
                yield f"{output.name} {fault} on synthetic inputs. Check with --calib."
        return
    if names := unmeasured(measurement):
        yield (
            f"Nothing could be measured in {', '.join(names)}: the original gives no finite value "
            "there on any sample. Use other samples, or choose other outputs with --gate-outputs."
        )
    # Where many next tokens are about as likely, the first place says little. KL weighs them all.
    by_kl = measurement.logits if budget.max_kl is not None else None
    for output in (x.result() for x in wholes if budget.min_top1 is None and x is not by_kl):
        if (agreement := output.top1_agreement) is not None and agreement < _WORRYING_AGREEMENT:
            changed = f"{1 - agreement:.0%} of the top-1 predictions in {output.name} changed."
            yield f"{changed} Gate on that with --min-top1."
    missed = {check.output for check in budget.checks(measurement) if not check.passed}
    for name, errors in measurement.by_output.items():
        yield from _poor_channel(errors, budget)
        if errors.may_be_audio and name in missed:
            yield f"If {name} is sound, judge it by its spectrogram: --audio-output {name}"


def _fault_on_probes(output: OutputResult, budget: Budget) -> str | None:
    if output.new_non_finite:
        return "is not finite"
    if output.shape_mismatches:
        return "changes shape"
    if output.kl is not None and budget.kl_replaces_sqnr:
        is_poor = output.kl > (budget.max_kl or 0) * 10 ** (_PROBE_ALLOWANCE_DB / 10)
        return f"has a KL divergence of {output.kl:.2g}" if is_poor else None
    least = (budget.min_sqnr or 0) - _PROBE_ALLOWANCE_DB * budget.is_fine
    is_poor = output.sqnr_db is not None and output.sqnr_db < least
    return f"has only {output.sqnr_db:z.1f} dB" if is_poor else None


def _poor_channel(errors: OutputErrors, budget: Budget) -> Iterator[str]:
    """Among probabilities that add up to 1, an unlikely class always has a large relative error."""
    channel = errors.channels.worst() if errors.channels and not errors.whole.races else None
    figures = (x.result().sqnr_db for x in errors.accumulators)
    whole = min((x for x in figures if x is not None), default=None)
    if channel is None or whole is None:
        return
    own = sqnr_db(channel.signal, channel.noise) or 0.0
    if own < min(whole - _FAR_WORSE_DB, budget.min_sqnr or _GOOD_CHANNEL_DB):
        name = errors.whole.name
        yield (
            f"The channel {name}[{':, ' * channel.axis}{channel.position}] has only {own:z.1f} dB, "
            f"where {name} has {whole:.1f} dB. If it matters by itself, gate it with --metric."
        )
