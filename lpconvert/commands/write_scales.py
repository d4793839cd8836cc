"""The calibrate command: choose a scale for every value that int8 might need one for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.analysis.layers import Layer, LayerKind
from lpconvert.calibrate import observe, observe_shapes
from lpconvert.cluster import open_executor
from lpconvert.commands.checked_fusion import fuse_checked, with_plain_products
from lpconvert.commands.destinations import Destination, check_destinations, input_files
from lpconvert.commands.reference_model import open_reference
from lpconvert.errors import ConfigError, naming_memory_errors
from lpconvert.graph.walk import name_of
from lpconvert.model_io import ModelSource, path_of, write_text
from lpconvert.passes.fusion import rules_for
from lpconvert.plan import Decision, Precision, Reason
from lpconvert.precisions.int8.fit_qparams import choose_qparams, why_no_scale
from lpconvert.precisions.int8.graph import Int8Graph
from lpconvert.precisions.int8.never_varied import unvaried_inputs, unvaried_notes, unvaried_values
from lpconvert.precisions.int8.prepare import check_int8_options, int8_form
from lpconvert.precisions.int8.scales_file import SCALES_FORMAT, SCALES_VERSION, scales_text
from lpconvert.quant.gptq import SEVEN_BITS, WeightLimits
from lpconvert.quant.observers import Histogram
from lpconvert.quant.quantized_weight import QuantizedWeight
from lpconvert.runtime import installation_notes
from lpconvert.settings.config import Config
from lpconvert.settings.options import QuantizationOptions
from lpconvert.settings.policy import Policy
from lpconvert.target import Int8Conventions, choose_target
from lpconvert.version import __version__
from lpconvert.wording import counted

_RECURRENT = (LayerKind.LSTM, LayerKind.OTHER_RECURRENT)


@dataclass(frozen=True)
class WrittenScales:
    content: dict[str, Any]
    summary: str


@naming_memory_errors()
def write_scales(path: ModelSource, config: Config) -> WrittenScales:
    settings, options = config.settings, config.settings.only(QuantizationOptions)
    if path_of(path) is None and settings.output is None:
        settings = replace(settings, dry_run=True)  # there is no folder to write to
    target = choose_target(settings.target, Precision.INT8, settings.runtime_ops)
    if settings.calib is None and settings.loader is None:
        raise ConfigError("calibrate needs samples: add --calib DATA.")
    check_int8_options(target, options, has_samples=True, may_run=True)
    destination = Destination.for_input(path, "scales.json", settings.output).model
    reference = open_reference(path, settings, Precision.INT8)
    assert reference.calib is not None
    if not settings.dry_run:
        check_destinations([destination], [*reference.file.files, *input_files(config, path)])
    reference.model = with_plain_products(reference, Policy())  # the file must serve any overrides
    rules = rules_for(Precision.INT8, target) if settings.fuse else []
    model, _ = int8_form(fuse_checked(reference, rules, config.policy, target).model, target)
    # The file must serve any target, so take the conventions that quantize the most values.
    graph = Int8Graph(model, config.policy, Int8Conventions(integer_results=True))
    values = _candidates(graph)
    with open_executor(settings.jobs, settings.scheduler) as executor:
        watches = {name: (name, Histogram()) for name in values}
        histograms = observe(model, reference.calib, watches, reference.runtime, executor)
    shapes = observe_shapes(model, reference.calib, reference.runtime)
    tensors, skipped = {}, {}
    fixed_inputs = unvaried_inputs(reference.calib)
    unvaried = unvaried_values(model, fixed_inputs)
    for name, histogram in histograms.items():
        if reason := Reason.NEVER_VARIED if name in unvaried else why_no_scale(histogram.range):
            skipped[name] = str(reason)
            continue
        qparams = choose_qparams(values[name], histogram, options, symmetric=target.int8.symmetric)
        tensors[name] = {
            "min": histogram.range.low,
            "max": histogram.range.high,
            "scale": qparams.scale,
            "zero_point": qparams.zero_point,
            "dtype": np.dtype(qparams.dtype).name,
            "shape": list(shapes[name]) if name in shapes else None,
        }
    limits = SEVEN_BITS if options.reduce_range else WeightLimits()
    recurrent = [x for x in graph.layers.values() if x.kind in _RECURRENT]
    content = {
        "format": SCALES_FORMAT,
        "version": SCALES_VERSION,
        "lpconvert": __version__,
        "model": path.name,
        "model_hash": reference.file.digest,
        "target": target.name,
        "method": options.method,
        "samples": reference.calib.count,
        "tensors": tensors,
        "skipped": skipped,
        "unvaried_inputs": fixed_inputs,
        "recurrent": {layer.name: _recurrent_scales(layer, tensors, limits) for layer in recurrent},
    }
    if not settings.dry_run:
        write_text(destination, scales_text(content))
    samples = counted(reference.calib.count, "sample")
    summary = f"Calibrated {counted(len(tensors), 'tensor')} on {samples}"
    summary += (
        f"; skipped {len(skipped):,} as masks, never varied or never reached. " if skipped else ". "
    )
    summary += "Wrote nothing." if settings.dry_run else f"Wrote {destination}"
    warnings = [f"Warning: {note}" for note in installation_notes() + unvaried_notes(fixed_inputs)]
    return WrittenScales(content, "\n".join([*warnings, summary]))


def _candidates(graph: Int8Graph) -> dict[str, ir.Value]:
    """The file must serve any overrides, so every layer counts as quantized."""
    quantized = Decision(Precision.INT8, Reason.ALLOW, "")
    values = graph.quantized_values(graph.plan(dict.fromkeys(graph.layers, quantized)))
    results = (x for layer in graph.layers.values() if layer.data_slots for x in layer.node.outputs)
    return values | {value.name: value for value in results if value.name}


def _recurrent_scales(
    layer: Layer, tensors: dict[str, Any], limits: WeightLimits
) -> dict[str, Any]:
    """One scale for each direction and gate unit. oneDNN-style kernels need W and R to share it."""
    of_w, of_r = (
        QuantizedWeight.rounded(w.array(), w.layout, limits).scales.reshape(w.layout.groups, -1)
        for w in layer.weights
    )
    return {
        "op_type": layer.node.op_type,
        "input": layer.data.name,
        "input_scale": tensors.get(name_of(layer.data), {}).get("scale"),
        "W_scale": of_w.tolist(),
        "R_scale": of_r.tolist(),
        "joint_scale": np.maximum(of_w, of_r).tolist(),
    }
