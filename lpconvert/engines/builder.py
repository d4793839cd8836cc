"""The only importer of TensorRT: a script, since the builder crashes on some valid models.

It reads one JSON request from standard input, and prints the answer as its last line.
"""

import json
import os
import sys
from typing import Any

import tensorrt_rtx_libs  # noqa: F401  (it loads the libraries that the bindings need)

# isort: split
import tensorrt_rtx_bindings as trt


class _Log(trt.ILogger):
    """Without a GPU no engine can be loaded and inspected, so its layers are read from the log."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self.layers = ""

    def log(self, severity: Any, message: str) -> None:
        if severity <= trt.ILogger.ERROR:
            self.errors.append(message)
        elif ", LayerType: " in message:
            self.layers += f"\n{message}"


def _build(path: str, shapes: dict[str, list[int]], values: dict[str, list[int]]) -> dict[str, Any]:
    log = _Log()
    builder = trt.Builder(log)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        if not parser.num_errors:
            return {"error": " ".join(log.errors)}
        error = parser.get_error(0)
        return {"error": error.desc(), "node": error.node_name(), "op": error.node_operator()}
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)  # Ada, the first with fp8
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor and tensor.name in values:
            profile.set_shape_input(tensor.name, *[values[tensor.name]] * 3)
        elif -1 in tensor.shape and tensor.name in shapes:
            profile.set_shape(tensor.name, *[shapes[tensor.name]] * 3)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        return {"error": " ".join(log.errors)}
    return {"layers": log.layers}


if __name__ == "__main__":
    print(f"\n{json.dumps(_build(**json.load(sys.stdin)))}", flush=True)
    os._exit(0)  # the answer stands, whatever the library does as it unloads
