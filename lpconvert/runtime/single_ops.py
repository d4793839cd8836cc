"""One op at a time on arrays, by ONNX Runtime's CPU kernels."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.errors import RunError
from lpconvert.graph.serde import Skeleton
from lpconvert.runtime.library import ort
from lpconvert.runtime.loading import Runtime, one_node_model
from lpconvert.runtime.session import Session

# A node in a body does not know its model's opset. Each spelling of an op fits one of these.
_SPELLINGS = (24, 17, 12, 9)
_NUMPY_NUMBERS = {np.dtype(code) for code in "?efd" + np.typecodes["AllInteger"]}
_NUMPY_TENSORS = {f"tensor({ir.DataType.from_numpy(x).name.lower()})" for x in _NUMPY_NUMBERS}
_MIN_CAST_ELEMENTS = 1 << 14


@functools.cache
def int8_products_saturate() -> bool:
    """Whether this processor adds pairs of uint8-by-int8 products in 16 bits, as AVX2 does."""
    model = one_node_model(
        "Pairs(uint8[4, 4] x) => (int32[4, 1] y) <int8[4, 1] w = {127, 127, 127, 127}>"
        "{ y = MatMulInteger(x, w) }"
    )
    result = Runtime().open(model).run({"x": np.full((4, 4), 255, np.uint8)})["y"]
    return bool((result != 4 * 255 * 127).any())


def run_node(node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
    """Run one standard op on arrays. None if it has no kernel, or a type that numpy lacks."""
    feed = {f"x{slot}": array for slot, array in enumerate(inputs) if array is not None}
    if any(array.dtype not in _NUMPY_NUMBERS for array in feed.values()):
        return None
    names = ["" if array is None else f"x{slot}" for slot, array in enumerate(inputs)]
    outputs = [f"y{slot}" for slot in range(len(node.outputs))]
    graph = onnx.GraphProto(name="node", output=[onnx.ValueInfoProto(name=x) for x in outputs])
    alone = graph.node.add(op_type=node.op_type, input=names, output=outputs)
    alone.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    for name, array in feed.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, None))
    session = _node_session(graph.SerializeToString())
    # Some fp8 results would come back as their bits, in an array of uint8.
    if session is None or not _NUMPY_TENSORS.issuperset(session.output_types):
        return None
    return list(session.run(feed).values())


@functools.lru_cache(maxsize=256)
def _node_session(graph: bytes) -> Session | None:
    runtime = Runtime(keeps_buffers=False)
    for opset in _SPELLINGS:
        imports = [onnx.helper.make_opsetid("", opset)]
        proto = onnx.ModelProto(
            ir_version=8, opset_import=imports, graph=onnx.GraphProto.FromString(graph)
        )
        with contextlib.suppress(RunError):
            return runtime.open(Skeleton(proto, {}), threads=1)
    return None


def cast_array(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """Convert between float types, to nearest even. numpy is many times slower at fp16."""
    if array.size < _MIN_CAST_ELEMENTS:
        with np.errstate(all="ignore"):
            return array.astype(dtype.numpy())
    source, result = ir.DataType.from_numpy(array.dtype), np.empty(array.shape, dtype.numpy())
    flat, session = np.ascontiguousarray(array).reshape(-1), _cast_session(source, dtype)
    wrap, binding = ort().OrtValue.ortvalue_from_numpy_with_onnx_type, session.io_binding()
    binding.bind_ortvalue_input("x", wrap(flat, int(source)))
    binding.bind_ortvalue_output("y", wrap(result.reshape(-1), int(dtype)))
    session.run_with_iobinding(binding)
    return result


@functools.cache
def _cast_session(source: ir.DataType, result: ir.DataType) -> Any:
    signature = f"({source.name.lower()}[n] x) => ({result.name.lower()}[n] y)"
    model = one_node_model(f"Cast{signature} {{ y = Cast<to = {int(result)}>(x) }}")
    return Runtime().open(model, threads=1).native
