"""What `quantize` and `calibrate` both settle before they look at a sample."""

import onnx_ir as ir

from lpconvert.analysis.layers import find_layers
from lpconvert.errors import ConfigError
from lpconvert.graph.walk import all_nodes, op_name, opset_of
from lpconvert.passes.canonical_gemm import make_gemms_plain
from lpconvert.passes.raise_opset import raise_opset
from lpconvert.precisions.int8.import_qat import adopt_quantized_weights
from lpconvert.quant.gptq import WeightLimits
from lpconvert.quant.quantized_weight import QuantizedWeight, WeightKey
from lpconvert.runtime import int8_products_saturate
from lpconvert.settings.options import Settings
from lpconvert.target import Target

_PER_CHANNEL_OPSET = 13
_HALF_SCALES_OPSET = 19


def check_int8_settings(settings: Settings) -> None:
    if settings.target == "cuda":
        raise ConfigError(
            "ONNX Runtime's CUDA provider has no fast int8 path. "
            "For NVIDIA GPUs use --target tensorrt, or convert with lpconvert fp16."
        )
    if settings.weights_only or settings.scales is not None:
        return
    if settings.calib is None and settings.loader is None:
        raise ConfigError(
            "int8 needs samples: add --calib DATA, or use --scales FILE or --weights-only."
        )
    if not settings.verify:
        raise ConfigError(
            "calibration runs the model, which --no-verify forbids. Use --scales FILE."
        )


def idle_options(settings: Settings) -> list[str]:
    """Warnings and not errors, since a config file may set these for other runs."""
    given = {
        "--scales": settings.scales is not None,
        "--method": settings.method != Settings.method,
        "--percentile": settings.percentile != Settings.percentile,
    }
    if settings.weights_only:
        idle, why = list(given), "with --weights-only"
    elif settings.scales is not None:
        idle, why = ["--method", "--percentile"], "on the ranges in --scales"
    else:
        idle = [] if settings.method == "percentile" else ["--percentile"]
        why = "without --method percentile"
    return [f"{flag} has no effect {why}." for flag in idle if given[flag]]


def int8_form(
    model: ir.Model, settings: Settings
) -> tuple[ir.Model, dict[WeightKey, QuantizedWeight]]:
    """A copy that is ready to plan, and the codes that it carried from training."""
    ops = {op_name(node) for node in all_nodes(model.graph)}
    if ops & {"Conv", "Gemm", "MatMul"} or find_layers(model):
        opset = max(opset_of(model), _PER_CHANNEL_OPSET)
        if settings.target == "tensorrt":
            opset = Target("tensorrt").highest_safe_opset(ops, opset, [_HALF_SCALES_OPSET])
        model = raise_opset(model, opset)
    model = model.clone()
    make_gemms_plain(model)
    return model, adopt_quantized_weights(model)


def weight_limits(settings: Settings) -> WeightLimits:
    """What is written must compute here what was measured, so it never saturates here."""
    if settings.reduce_range:
        return WeightLimits(peak=64)
    is_paired = settings.target != "tensorrt" and (not settings.verify or int8_products_saturate())
    return WeightLimits(pairs=is_paired)
