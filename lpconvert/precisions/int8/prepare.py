"""What `quantize` and `calibrate` both settle before they look at a sample."""

from dataclasses import replace

import onnx_ir as ir

from lpconvert.analysis.layers import find_layers
from lpconvert.errors import ConfigError, ModelError
from lpconvert.graph.op_traits import QUANTIZERS
from lpconvert.graph.walk import op_names, opset_of
from lpconvert.passes.plain_layers import with_plain_layers
from lpconvert.plan import Precision
from lpconvert.precisions.int8.import_qat import adopt_quantized_weights
from lpconvert.quant.gptq import FP8_WEIGHTS, SEVEN_BITS, WeightLimits
from lpconvert.quant.quantized_weight import QuantizedWeight, WeightKey
from lpconvert.runtime import int8_products_saturate
from lpconvert.settings.options import QuantizationOptions
from lpconvert.settings.policy import Policy
from lpconvert.target import Target

_PER_CHANNEL_OPSET = 13
_HALF_SCALES_OPSET = 19
_FOR_EVEN_STEPS = ("entropy", "mse")


def check_int8_options(
    target: Target, options: QuantizationOptions, *, has_samples: bool, may_run: bool
) -> None:
    if refusal := target.no_fp8 if options.format == "fp8" else target.no_int8:
        raise ConfigError(refusal)
    if options.weights_only or options.scales is not None:
        return
    if not has_samples:
        raise ConfigError(
            f"{options.format} needs samples: "
            "add --calib DATA, or use --scales FILE or --weights-only."
        )
    if not may_run:
        raise ConfigError(
            "calibration runs the model, which --no-verify forbids. Use --scales FILE."
        )


def idle_options(options: QuantizationOptions) -> list[str]:
    """Warnings and not errors, since a config file may set these for other runs."""
    given = {
        "--scales": options.scales is not None,
        "--method": options.method != QuantizationOptions.method,
        "--percentile": options.percentile != QuantizationOptions.percentile,
    }
    if options.weights_only:
        idle, why = list(given), "with --weights-only"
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


def weight_limits(target: Target, *, reduce_range: bool, may_run: bool) -> WeightLimits:
    """What is written must compute here what was measured, so it never saturates here."""
    conventions = target.int8
    if conventions.precision is Precision.FP8:
        limits = FP8_WEIGHTS
    elif reduce_range:
        limits = SEVEN_BITS
    else:
        saturates = conventions.saturates and (not may_run or int8_products_saturate())
        limits = WeightLimits(pairs=saturates)
    return replace(
        limits,
        half_scales=conventions.fp16_remainder,
        shared_by_directions=conventions.needs_adjacent_dequantize,
    )
