"""What `quantize` and `calibrate` both settle before they look at a sample."""

import onnx_ir as ir

from lpconvert.analysis.layers import find_layers
from lpconvert.errors import ConfigError
from lpconvert.graph.walk import op_names, opset_of
from lpconvert.passes.plain_layers import with_plain_layers
from lpconvert.precisions.int8.import_qat import adopt_quantized_weights
from lpconvert.quant.gptq import SEVEN_BITS, WeightLimits
from lpconvert.quant.quantized_weight import QuantizedWeight, WeightKey
from lpconvert.runtime import int8_products_saturate
from lpconvert.settings.options import QuantizationOptions
from lpconvert.settings.policy import Policy
from lpconvert.target import Target

_PER_CHANNEL_OPSET = 13
_HALF_SCALES_OPSET = 19


def check_int8_options(
    target: Target, options: QuantizationOptions, *, has_samples: bool, may_run: bool
) -> None:
    if target.no_int8:
        raise ConfigError(target.no_int8)
    if options.weights_only or options.scales is not None:
        return
    if not has_samples:
        raise ConfigError(
            "int8 needs samples: add --calib DATA, or use --scales FILE or --weights-only."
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
    return [f"{flag} has no effect {why}." for flag in idle if given[flag]]


def int8_form(
    model: ir.Model, target: Target, policy: Policy | None = None
) -> tuple[ir.Model, dict[WeightKey, QuantizedWeight]]:
    """A copy that is ready to plan, and its weights from quantization-aware training."""
    ops, opset = op_names(model), opset_of(model)
    if ops & {"Conv", "Einsum", "Gemm", "MatMul"} or find_layers(model):
        opset = max(opset, _PER_CHANNEL_OPSET)
        if target.int8.fp16_remainder:
            opset = target.highest_safe_opset(ops, opset, [_HALF_SCALES_OPSET])
    model = with_plain_layers(model, opset, (policy or Policy()).keeps_as_it_is)
    return model, adopt_quantized_weights(model)


def weight_limits(target: Target, *, reduce_range: bool, may_run: bool) -> WeightLimits:
    """What is written must compute here what was measured, so it never saturates here."""
    if reduce_range:
        return SEVEN_BITS
    return WeightLimits(pairs=target.int8.saturates and (not may_run or int8_products_saturate()))
