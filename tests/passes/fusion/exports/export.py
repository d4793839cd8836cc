"""Write the small untrained transformers beside this file.

    python export.py torch      # needs torch 2.13, transformers 5.27 and onnxscript
    python export.py optimum    # needs torch and optimum-onnx 0.1, with transformers 4.57
    python export.py keras      # needs tensorflow, tf_keras and tf2onnx

Names that follow the exporter's limit it to those models. Each model has two blocks, heads of
width 8, and a dynamic batch and length. `feeds.py` makes their inputs.
"""

import importlib
import sys
from pathlib import Path

import onnx


def strip(graph):
    """Exporters record stack traces, with local paths."""
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for item in (graph, *graph.node, *values):
        item.ClearField("doc_string")
        item.ClearField("metadata_props")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                strip(attribute.g)


def shorten(graph, names):
    """TorchScript names each value after its node, which is a third of a small file."""

    def short(name):
        return names.setdefault(name, f"v{len(names)}") if "_output_" in name else name

    for value in (*graph.initializer, *graph.value_info, *graph.output):
        value.name = short(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(short, node.input)], [*map(short, node.output)]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                shorten(attribute.g, names)


if __name__ == "__main__":
    for name, export in importlib.import_module(f"from_{sys.argv[1]}").EXPORTS.items():
        if name in (sys.argv[2:] or [name]):
            model = export()
            strip(model.graph)
            shorten(model.graph, {})
            onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))
