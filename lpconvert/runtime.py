"""The only importer of onnxruntime."""

import contextlib
import copy
import ctypes
import functools
import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.errors import ConfigError, RunError, brief, raise_if_out_of_memory
from lpconvert.graph.serde import Skeleton, proto_graphs, to_skeleton
from lpconvert.graph.walk import all_nodes
from lpconvert.installation import OLDEST_RUNTIME, overwritten_notes, why_unusable
from lpconvert.model_io import MAX_FILE_BYTES, LoadedModel, ModelInMemory
from lpconvert.model_io.temporary import temporary_folder

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
# A node in a body does not know its model's opset. Each spelling of an op fits one of these.
_SPELLINGS = (24, 17, 12, 9)
_NUMPY_NUMBERS = {np.dtype(code) for code in "?efd" + np.typecodes["AllInteger"]}
_NUMPY_TENSORS = {f"tensor({ir.DataType.from_numpy(x).name.lower()})" for x in _NUMPY_NUMBERS}
_BF16, _BF16_TENSOR = ir.DataType.BFLOAT16, "tensor(bfloat16)"
_MIN_CAST_ELEMENTS = 1 << 14
# Packing makes runs faster, but copies the weights, and several sessions are open at once.
# Weights in blocks are always packed: only then does their kernel round its input, as deployed.
_NO_PACKING, _MOST_PACKED_BYTES = "session.disable_prepacking", 1 << 30
_NO_COPIES = "session.use_external_initializer_file_buffers_directly"


@functools.cache
def _ort() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library loads
    try:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # a folder that was emptied imports, without this
    except (ImportError, AttributeError) as error:
        raise ConfigError(why_unusable(error)) from error
    if _release_of(onnxruntime) < OLDEST_RUNTIME:
        raise ConfigError(
            f"lpconvert needs ONNX Runtime 1.{OLDEST_RUNTIME} or newer, and "
            f"{_name_of(onnxruntime)} is installed. Upgrade it."
        )
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    return onnxruntime


def _release_of(package: ModuleType) -> int:
    return int(package.__version__.split(".")[1])


def _name_of(package: ModuleType) -> str:
    return f"{getattr(package, 'package_name', '') or 'onnxruntime'} {package.__version__}"


def installed_release() -> int:
    """The x of ONNX Runtime 1.x."""
    return _release_of(_ort())


def installation_notes() -> list[str]:
    return overwritten_notes(_name_of(_ort()))


@functools.cache
def _find_cuda() -> None:
    """CUDA and cuDNN from pip lie where the system's loader does not look."""
    with _unprinted():  # it prints what it misses
        _ort().preload_dlls()


def _unprinted() -> contextlib.AbstractContextManager[object]:
    """Nothing but the report may reach the output of --json."""
    return contextlib.redirect_stdout(io.StringIO())


class Session:
    """A loaded model that takes and returns numpy arrays by name."""

    def __init__(self, native: Any, keep_alive: object = None) -> None:
        self._native, self._keep_alive = native, keep_alive
        self._fixed: Mapping[str, Any] = {}
        self._input_types = {arg.name: arg.type for arg in native.get_inputs()}
        self.output_names: list[str] = [arg.name for arg in native.get_outputs()]
        self.output_types: list[str] = [arg.type for arg in native.get_outputs()]

    def with_inputs(self, fixed: Mapping[str, Any]) -> "Session":
        """The same loaded model, with these added to every feed."""
        session = copy.copy(self)
        session._fixed = fixed
        return session

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        feed = {**feed, **self._fixed}
        inputs = {
            name: self._fitted(name, feed[name]) for name in feed if name in self._input_types
        }
        try:
            return dict(zip(self.output_names, self._results(inputs), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise_if_out_of_memory(error)
            raise RunError(f"ONNX Runtime cannot run the model: {brief(error)}") from error

    def close(self) -> None:
        """Free its memory, whoever still holds it. It cannot run again."""
        self._native = self._keep_alive = None

    def _results(self, inputs: dict[str, Any]) -> list[Any]:
        if _BF16_TENSOR not in self.output_types:
            return list(self._native.run(None, inputs))
        wrap = _ort().OrtValue.ortvalue_from_numpy
        values = {x: wrap(y) if isinstance(y, np.ndarray) else y for x, y in inputs.items()}
        return [_to_numpy(x) for x in self._native.run_with_ort_values(None, values)]

    def _fitted(self, name: str, data: Any) -> Any:
        """One sample feeds both models, though only one may have 16-bit inputs."""
        if self._input_types[name] == _BF16_TENSOR:
            bits = np.asarray(data, _BF16.numpy(), order="C")
            return _ort().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(_BF16))
        wanted = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
        wanted |= {"tensor(double)": np.float64}
        dtype = wanted.get(self._input_types[name])
        with np.errstate(over="ignore"):
            return data if dtype is None else np.asarray(data, dtype)


def _to_numpy(value: Any) -> Any:
    """ONNX Runtime does not know numpy's bf16, so such a result is copied out and widened."""
    if value.data_type() != _BF16_TENSOR:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), math.prod(value.shape()) * _BF16.bitwidth // 8)
    return np.frombuffer(data, _BF16.numpy()).reshape(value.shape()).astype(np.float32)


@dataclass(frozen=True)
class Runtime:
    """Where and how lpconvert runs models."""

    provider: str = "cpu"
    custom_ops: tuple[Path, ...] = ()
    optimises: bool = True
    """False for a model that ONNX Runtime is not meant to rewrite."""
    tf32: bool = False
    """Whether a GPU may round the operands of fp32 products, as it does by default."""
    keeps_buffers: bool = True
    """False where many sessions take turns, since each would hold its largest run's memory."""

    @property
    def is_gpu(self) -> bool:
        return self.provider == "cuda"

    def on_cpu(self) -> "Runtime":
        return replace(self, provider="cpu")

    def open(
        self, model: ir.Model | Skeleton, *, optimise: bool = True, threads: int = 0
    ) -> Session:
        """With `threads` given, the session is set up as a deployment's is, and can be timed."""
        skeleton = model if isinstance(model, Skeleton) else to_skeleton(model)
        nodes = (node for graph in proto_graphs(skeleton.proto.graph) for node in graph.node)
        in_blocks = any(x.name == "block_size" for node in nodes for x in node.attribute)
        stored = 0 if in_blocks else sum(tensor.nbytes for tensor in skeleton.weights.values())
        return self._load(skeleton, self._options(threads, optimise=optimise, stored=stored))

    def open_file(self, file: LoadedModel, *, optimise: bool = True, threads: int = 0) -> Session:
        """Let ONNX Runtime read a model itself."""
        source = file.path.content if isinstance(file.path, ModelInMemory) else str(file.path)
        if len(source) > MAX_FILE_BYTES:
            return self.open(file.model, optimise=optimise, threads=threads)
        in_blocks = any("block_size" in node.attributes for node in all_nodes(file.model.graph))
        stored = 0 if in_blocks else file.size
        options = self._options(threads, optimise=optimise, stored=stored)
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # A second mapping of the same data would count as resident memory too.
        data = file.mapped_data() if _is_unpacked(stored, threads) and _maps_files() else {}
        return self._start(source, options, data)

    def optimised_graph(self, model: ir.Model) -> onnx.GraphProto:
        """The nodes that the CPU provider really runs for `model`, without their weights."""
        try:
            return self._optimised_graph(model, with_data_file=True)
        except RunError:  # 1.22 cannot put text, or some 4-bit models' weights, in a data file
            return self._optimised_graph(model, with_data_file=False)

    def _optimised_graph(self, model: ir.Model, *, with_data_file: bool) -> onnx.GraphProto:
        with temporary_folder() as folder:
            options = self._options(threads=1)
            options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
            if with_data_file:
                options.add_session_config_entry(
                    "session.optimized_model_external_initializers_file_name", "weights"
                )
            options.add_session_config_entry(_NO_PACKING, "1")
            self.on_cpu()._load(to_skeleton(model), options)
            return onnx.load(options.optimized_model_filepath, load_external_data=False).graph

    def nodes_on_cpu(self, model: ir.Model) -> dict[str, str]:
        """The op of each node that ONNX Runtime gives to its CPU provider, by the node's name."""
        if not hasattr(_ort().InferenceSession, "get_provider_graph_assignment_info"):
            raise RunError("ONNX Runtime tells where each node runs only from 1.24 on.")
        options = self._options(threads=1)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = self._load(to_skeleton(model), options)
        parts = session._native.get_provider_graph_assignment_info()
        return {
            x.name: x.op_type for part in parts if part.ep_name == _CPU for x in part.get_nodes()
        }

    def check_available(self) -> None:
        """Fail early if the provider or a custom op library cannot be loaded."""
        if self.is_gpu or self.custom_ops:
            self.open(_one_node_model("Abs(float[n] x) => (float[n] y) { y = Abs(x) }"))

    def _options(self, threads: int, *, optimise: bool = True, stored: int = 0) -> Any:
        options = _ort().SessionOptions()
        if not (optimise and self.optimises):
            options.graph_optimization_level = _ort().GraphOptimizationLevel.ORT_DISABLE_ALL
            # Reuse trusts the names of sizes, which a merged decoder's empty caches belie. An
            # emulation's own buffers would trip on that, where the model itself does not.
            options.enable_mem_reuse = False
        if _is_unpacked(stored, threads):
            options.add_session_config_entry(_NO_PACKING, "1")
        options.enable_cpu_mem_arena = self.keeps_buffers
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        # Spinning threads would compete with numpy, which works between the runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        for library in self.custom_ops:
            try:
                options.register_custom_ops_library(str(library))
            except Exception as error:
                raise ConfigError(
                    f"cannot load custom ops from {library}: {brief(error)}"
                ) from error
        return options

    def _load(self, skeleton: Skeleton, options: Any) -> Session:
        if not _maps_files():
            return self._load_by_copying(skeleton, options)
        data = {name: _stored_bytes(x) for name, x in skeleton.data_files().items()}
        return self._start(skeleton.proto.SerializeToString(), options, data)

    def _load_by_copying(self, skeleton: Skeleton, options: Any) -> Session:
        """Weights go in as arrays. Those of under a byte, which no array holds, go in the proto."""
        proto, values = copy.deepcopy(skeleton.proto), {}
        for stub in (x for x in proto.graph.initializer if x.name in skeleton.weights):
            weight = skeleton.weights[stub.name]
            if weight.dtype.bitwidth < 8:
                stub.raw_data = weight.tobytes()
                stub.ClearField("data_location")
                stub.ClearField("external_data")
            else:
                array = np.ascontiguousarray(weight.numpy())
                wrap = _ort().OrtValue.ortvalue_from_numpy_with_onnx_type
                values[stub.name] = wrap(array, int(weight.dtype))
        if values:
            options.add_external_initializers([*values], [*values.values()])
        session = self._start(proto.SerializeToString(), options, {})
        session._keep_alive = values
        return session

    def _start(self, source: str | bytes, options: Any, data: Mapping[str, np.ndarray]) -> Session:
        """`data` stands in for external files. It is not copied, so sessions share its memory."""
        if data:
            options.add_session_config_entry(_NO_COPIES, "1")
            sizes = [array.size for array in data.values()]
            options.add_external_initializers_from_files_in_memory([*data], [*data.values()], sizes)
        providers: list[Any] = [_CPU]
        if self.is_gpu:
            if _CUDA not in _ort().get_available_providers():
                raise ConfigError(
                    f"{_name_of(_ort())} has no CUDA provider. Use --provider cpu, or uninstall it "
                    "and then run pip install 'onnxruntime-gpu[cuda,cudnn]'."
                )
            _find_cuda()
            providers.insert(0, (_CUDA, {"use_tf32": str(int(self.tf32))}))
        try:
            # 1.22 ignores `enable_fallback`, and prints as it tries again on the CPU.
            with _unprinted() if installed_release() < 23 else contextlib.nullcontext():
                native = _ort().InferenceSession(source, options, providers, enable_fallback=False)
            native.disable_fallback()
        except Exception as error:
            raise_if_out_of_memory(error)
            raise RunError(f"ONNX Runtime cannot load the model: {brief(error)}") from error
        if self.is_gpu and _CUDA not in native.get_providers():
            raise ConfigError(
                "ONNX Runtime cannot start its CUDA provider here. "
                "Install CUDA and cuDNN, as pip install 'onnxruntime-gpu[cuda,cudnn]' does, "
                "or use --provider cpu."
            )
        return Session(native, keep_alive=data)


def _maps_files() -> bool:
    """From 1.24 on, memory can stand in for a model's data files."""
    return hasattr(_ort().SessionOptions, "add_external_initializers_from_files_in_memory")


def _is_unpacked(stored: int, threads: int) -> bool:
    return stored > _MOST_PACKED_BYTES and not threads


def _stored_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


@functools.cache
def int8_products_saturate() -> bool:
    """Whether this processor adds pairs of uint8-by-int8 products in 16 bits, as AVX2 does."""
    model = _one_node_model(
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
            return runtime._load(Skeleton(proto, {}), runtime._options(threads=1))
    return None


def cast_array(array: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """Convert between float types, to nearest even. numpy is many times slower at fp16."""
    if array.size < _MIN_CAST_ELEMENTS:
        with np.errstate(all="ignore"):
            return array.astype(dtype.numpy())
    source, result = ir.DataType.from_numpy(array.dtype), np.empty(array.shape, dtype.numpy())
    flat, session = np.ascontiguousarray(array).reshape(-1), _cast_session(source, dtype)
    wrap, binding = _ort().OrtValue.ortvalue_from_numpy_with_onnx_type, session.io_binding()
    binding.bind_ortvalue_input("x", wrap(flat, int(source)))
    binding.bind_ortvalue_output("y", wrap(result.reshape(-1), int(dtype)))
    session.run_with_iobinding(binding)
    return result


@functools.cache
def _cast_session(source: ir.DataType, result: ir.DataType) -> Any:
    signature = f"({source.name.lower()}[n] x) => ({result.name.lower()}[n] y)"
    model = _one_node_model(f"Cast{signature} {{ y = Cast<to = {int(result)}>(x) }}")
    return Runtime().open(model, threads=1)._native


def _one_node_model(graph_text: str) -> ir.Model:
    return ir.from_onnx_text(f'<ir_version: 8, opset_import: ["" : 17]> {graph_text}')
