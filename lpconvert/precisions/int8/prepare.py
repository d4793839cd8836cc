"""What `quantize` and `calibrate` both settle before they look at a sample."""

from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.layers import find_layers
from lpconvert.errors import ConfigError, ModelError
from lpconvert.graph.op_traits import QUANTIZERS
from lpconvert.graph.walk import op_names, opset_of
from lpconvert.passes.plain_layers import with_plain_layers
from lpconvert.plan import Plan, Precision
from lpconvert.precisions.int8.import_qat import adopt_quantized_weights
from lpconvert.quant.gptq import FP8_WEIGHTS, SEVEN_BITS, WeightLimits
from lpconvert.quant.quantized_weight import QuantizedWeight, WeightKey
from lpconvert.runtime import int8_products_saturate
from lpconvert.settings.options import QuantizationOptions, flag_of
from lpconvert.settings.policy import Policy
from lpconvert.target import Target, all_targets

_PER_CHANNEL_OPSET = 13
_HALF_SCALES_OPSET = 19
_FOR_EVEN_STEPS = ("entropy", "mse")
_AGAINST_DYNAMIC = {
    "weights_only": "quantizes no activation",
    "scales": "holds fixed activation scales",
    "block_size": "has a scale for each block",
}


def check_int8_options(
    target: Target, options: QuantizationOptions, *, has_samples: bool, may_run: bool
) -> None:
    if refusal := target.no_fp8 if options.format == "fp8" else target.no_int8:
        raise ConfigError(refusal)
    if options.weights_only or options.scales is not None:
        return
    if not has_samples and not options.dynamic:
        hint = " Without any, --dynamic finds activation scales at run time." * target.int8.dynamic
        raise ConfigError(
            f"{options.format} needs samples: "
            f"add --calib DATA, or use --scales FILE or --weights-only.{hint}"
        )
    if has_samples and not may_run:
        remedy = "Leave out the samples or --no-verify" if options.dynamic else "Use --scales FILE"
        raise ConfigError(f"calibration runs the model, which --no-verify forbids. {remedy}.")


def check_dynamic_options(target: Target, options: QuantizationOptions) -> None:
    if options.format != "int8":
        raise ConfigError(f"--dynamic writes int8, so it cannot go with --format {options.format}.")
    if not target.int8.dynamic:
        able = " or ".join(x.name for x in all_targets() if x.int8.dynamic)
        raise ConfigError(
            f"--target {target.name} has no integer kernels that find scales at run time. "
            f"--dynamic needs --target {able}."
        )
    for name, conflict in _AGAINST_DYNAMIC.items():
        if getattr(options, name):
            raise ConfigError(f"give either --dynamic or {flag_of(name)}, which {conflict}.")


def check_replay(plan: Plan, options: QuantizationOptions) -> None:
    """A decoder's plan is in blocks with `--dynamic` and without."""
    if plan.is_dynamic and not options.dynamic:
        raise ConfigError("the plan was made with --dynamic. Add that to replay it.")
    if options.dynamic and not (plan.is_dynamic or plan.is_blockwise):
        raise ConfigError("the plan was made without --dynamic. Leave that out to replay it.")


def idle_options(options: QuantizationOptions) -> list[str]:
    """Warnings and not errors, since a config file may set these for other runs."""
    given = {
        "--scales": options.scales is not None,
        "--method": options.method != QuantizationOptions.method,
        "--percentile": options.percentile != QuantizationOptions.percentile,
    }
    if options.weights_only:
        idle, why = list(given), "with --weights-only"
    elif options.dynamic:
        idle, why = list(given), "with --dynamic"
    elif options.scales is not None:
        idle, why = ["--method", "--percentile"], "on the ranges in --scales"
    else:
        idle = [] if options.method == "percentile" else ["--percentile"]
        why = "without --method percentile"
    notes = [f"{flag} has no effect {why}." for flag in idle if given[flag]]
    if options.format == "fp8":
        others = {"--reduce-range": options.reduce_range, "--block-size": options.block_size}
        notes += [f"{flag} has no effect on fp8." for flag, value in others.items() if value]
        if options.method in _FOR_EVEN_STEPS and "--method" not in idle:
            notes.append(f"--method {options.method} has no effect on fp8, which clips nothing.")
    return notes


def int8_form(
    model: ir.Model, target: Target, policy: Policy | None = None
) -> tuple[ir.Model, dict[WeightKey, QuantizedWeight]]:
    """A copy that is ready to plan, and its weights from quantization-aware training."""
    ops, opset, is_fp8 = op_names(model), opset_of(model), target.int8.precision is Precision.FP8
    if is_fp8 and not ops.isdisjoint(QUANTIZERS):
        raise ModelError(
            "the model is quantized already, and its scales cannot serve fp8. "
            "Convert the float model, or keep them with --format int8."
        )
    if ops & {"Conv", "Einsum", "Gemm", "MatMul"} or find_layers(model):
        opset = max(opset, _HALF_SCALES_OPSET if is_fp8 else _PER_CHANNEL_OPSET)
        if target.int8.fp16_remainder:
            opset = target.highest_safe_opset(ops, opset, [_HALF_SCALES_OPSET])
    model = with_plain_layers(model, opset, (policy or Policy()).keeps_as_it_is)
    return model, adopt_quantized_weights(model)


def weight_limits(target: Target, options: QuantizationOptions, *, may_run: bool) -> WeightLimits:
    """What is written must compute here what was measured, so it never saturates here.

    With `--dynamic` it saturates nowhere, since its user may have no samples to notice that with.
    """
    conventions = target.int8
    if conventions.precision is Precision.FP8:
        limits = FP8_WEIGHTS
    elif options.reduce_range:
        limits = SEVEN_BITS
    else:
        is_unknown = options.dynamic or not may_run
        saturates = conventions.saturates and (is_unknown or int8_products_saturate())
        limits = WeightLimits(pairs=saturates)
    return replace(
        limits,
        half_scales=conventions.fp16_remainder,
        shared_by_directions=conventions.needs_adjacent_dequantize,
    )
