"""ONNX's operator tests, as models to build."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from lpconvert.engines import build_engine
from lpconvert.errors import BuildError


@dataclass(frozen=True)
class Instance:
    name: str
    model: onnx.ModelProto
    feed: Mapping[str, Any]


def operator_tests() -> list[Instance]:
    """Those with an fp32 input or output, in both of their forms."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some divide by zero on purpose
        cases = collect_testcases()
    found: list[Instance] = []
    for case in sorted(cases, key=lambda case: case.name):
        assert case.model is not None and case.data_sets is not None
        graph = case.model.graph
        if any(map(_is_fp32, (*graph.input, *graph.output))):
            arrays = map(_as_array, case.data_sets[0][0])
            feed = dict(zip((x.name for x in graph.input), arrays, strict=False))
            found += forms(Instance(case.name, case.model, feed))
    return found


def forms(instance: Instance) -> Iterator[Instance]:
    """As it is, and with constants for all but its first input, as weights and axes mostly are."""
    yield instance
    rest = list(instance.feed.items())[1:]
    if frozen := {name: x for name, x in rest if isinstance(x, np.ndarray)}:
        model = onnx.ModelProto.FromString(instance.model.SerializeToString())
        model.ir_version = max(model.ir_version, onnx.IR_VERSION_2019_1_22)
        for value in [x for x in model.graph.input if x.name in frozen]:
            model.graph.input.remove(value)
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, frozen.values(), frozen))
        feed = {name: x for name, x in instance.feed.items() if name not in frozen}
        yield Instance(f"{instance.name}/constants", model, feed)


def refusal(model: onnx.ModelProto, feed: Mapping[str, Any]) -> str | None:
    """Why TensorRT builds no engine, or None if it does."""
    with TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        try:
            build_engine(path, feed)
        except BuildError as error:
            return str(error)
    return None


def _is_fp32(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def _as_array(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic | int | float) else data
