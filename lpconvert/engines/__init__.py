"""Build TensorRT engines, which needs no GPU, to learn whether and how a model would run."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from lpconvert.engines.layers import EngineLayer, read_layers
from lpconvert.errors import BuildError, ResourceError, raise_if_out_of_memory
from lpconvert.model_io import ModelInMemory, ModelSource, load_model, stage_model
from lpconvert.model_io.temporary import temporary_folder
from lpconvert.version import ENGINE_BUILDER

# An input that holds a shape has one number for each axis, or two if they are pads.
_MOST_SHAPE_ELEMENTS = 16
# SIGKILL, which Windows does not name. A crash of the builder's own comes as another signal.
_KILLED = -9


def builder_name() -> str | None:
    """None without the `tensorrt` extra."""
    try:
        return f"TensorRT for RTX {metadata.version(ENGINE_BUILDER)}"
    except metadata.PackageNotFoundError:
        return None


def build_model(model: ir.Model, feed: Mapping[str, Any]) -> tuple[EngineLayer, ...]:
    with temporary_folder() as folder:
        path = folder / "model.onnx"
        with stage_model(model, path, external_data=False, protect=()) as staged:
            staged.commit()
        return build_engine(path, feed)


def build_engine(path: ModelSource, feed: Mapping[str, Any]) -> tuple[EngineLayer, ...]:
    """The layers of an engine for inputs of `feed`'s shapes. The engine itself is not kept."""
    if isinstance(path, ModelInMemory):
        return build_model(load_model(path).model, feed)
    arrays = {name: x for name, x in feed.items() if isinstance(x, np.ndarray | np.generic)}
    request = {
        "path": str(path),
        "shapes": {name: x.shape for name, x in arrays.items()},
        "values": {
            name: x.astype(np.int64).ravel().tolist()
            for name, x in arrays.items()
            if x.dtype.kind in "iub" and x.size <= _MOST_SHAPE_ELEMENTS
        },
    }
    with temporary_folder() as folder:
        return read_layers(_ask_builder(request, folder))


def _ask_builder(request: Mapping[str, Any], scratch: Path) -> str:
    done = subprocess.run(
        [sys.executable, "-P", str(Path(__file__).with_name("builder.py"))],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"TMPDIR": str(scratch)},
    )
    if done.returncode == _KILLED:
        raise ResourceError(
            "the system killed TensorRT's builder, most likely out of memory. "
            "Free some, or add --no-engine."
        )
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise_if_out_of_memory(RuntimeError(last_words))
        raise BuildError(f"the builder crashed with status {done.returncode}. {last_words}")
    answer = json.loads(done.stdout.splitlines()[-1])
    if "error" in answer:
        raise_if_out_of_memory(RuntimeError(answer["error"]))
        raise BuildError(answer["error"], answer.get("node", ""), answer.get("op", ""))
    return str(answer["layers"])
