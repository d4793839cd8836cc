"""When `quantize` stores weights in blocks, and what its options mean then."""

import onnx_ir as ir

from lpconvert.errors import ConfigError
from lpconvert.graph.walk import nodes_of
from lpconvert.plan import Plan
from lpconvert.settings.options import QuantizationOptions, flag_of
from lpconvert.target import Target

_OF_CALIBRATED_RANGES = ("scales", "method", "percentile")


def asks_for_blocks(options: QuantizationOptions) -> bool:
    return options.format == "int4" or (options.format == "int8" and options.block_size is not None)


def check_block_options(
    target: Target, options: QuantizationOptions, *, has_samples: bool, may_run: bool
) -> None:
    if target.no_int8 and options.format == "int8":
        raise ConfigError(target.no_int8)
    if options.block_size not in (None, *target.blocks.sizes):
        sizes = ", ".join(map(str, sorted(target.blocks.sizes)))
        raise ConfigError(f"--block-size is {options.block_size}, and {target.name} takes {sizes}.")
    if options.format == "int4" and has_samples and not may_run:
        raise ConfigError(
            "rounding on samples runs the model, which --no-verify forbids. "
            "Leave out the samples or --no-verify."
        )


def suits_blocks(decoder: ir.Model, target: Target, options: QuantizationOptions) -> bool:
    """Whether plain int8 for a language model is block-wise. Its outliers defeat fixed ranges."""
    wants_ranges = not options.dynamic and _given(options, "weights_only", *_OF_CALIBRATED_RANGES)
    is_trained = bool(nodes_of(decoder, "DequantizeLinear"))
    return not (wants_ranges or is_trained or target.blocks.fp16_remainder)


def choose_block_size(options: QuantizationOptions, plan: Plan | None, target: Target) -> int:
    planned = (x.block_size for x in plan.decisions.values()) if plan else ()
    sizes = set(filter(None, [*planned, options.block_size]))
    if len(sizes) > 1:
        listed = " and ".join(map(str, sorted(sizes)))
        sources = "--block-size and the plan give" if options.block_size else "the plan gives"
        raise ConfigError(f"{sources} the block sizes {listed}. All layers share one.")
    return sizes.pop() if sizes else target.blocks.sizes[0]


def idle_block_options(options: QuantizationOptions) -> list[str]:
    """Warnings and not errors, since a config file may set these for other runs."""
    idle = _given(options, *_OF_CALIBRATED_RANGES, "ignore_speed")
    return [f"{flag_of(name)} has no effect on weights in blocks." for name in idle]


def _given(options: QuantizationOptions, *names: str) -> list[str]:
    return [x for x in names if getattr(options, x) != getattr(QuantizationOptions, x)]
