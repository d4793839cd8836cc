"""Loading a model for a provider, with as few copies of its weights as can be."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.errors import ConfigError, RunError, brief, raise_if_out_of_memory
from lpconvert.graph.serde import Skeleton, proto_graphs, to_skeleton
from lpconvert.graph.walk import all_nodes
from lpconvert.model_io import MAX_FILE_BYTES, LoadedModel, ModelInMemory
from lpconvert.model_io.temporary import temporary_folder
from lpconvert.runtime.library import (
    FATAL_ONLY,
    build_name,
    find_cuda,
    installed_release,
    ort,
    unprinted,
)
from lpconvert.runtime.session import Session

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Packing makes runs faster, but copies the weights, and several sessions are open at once.
# Weights in blocks are always packed: only then does their kernel round its input, as deployed.
_NO_PACKING, _MOST_PACKED_BYTES = "session.disable_prepacking", 1 << 30
_NO_COPIES = "session.use_external_initializer_file_buffers_directly"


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
        if not hasattr(ort().InferenceSession, "get_provider_graph_assignment_info"):
            raise RunError("ONNX Runtime tells where each node runs only from 1.24 on.")
        options = self._options(threads=1)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = self._load(to_skeleton(model), options)
        parts = session.native.get_provider_graph_assignment_info()
        return {
            x.name: x.op_type for part in parts if part.ep_name == _CPU for x in part.get_nodes()
        }

    def check_available(self) -> None:
        """Fail early if the provider or a custom op library cannot be loaded."""
        if self.is_gpu or self.custom_ops:
            self.open(one_node_model("Abs(float[n] x) => (float[n] y) { y = Abs(x) }"))

    def _options(self, threads: int, *, optimise: bool = True, stored: int = 0) -> Any:
        options = ort().SessionOptions()
        if not (optimise and self.optimises):
            options.graph_optimization_level = ort().GraphOptimizationLevel.ORT_DISABLE_ALL
            # Reuse trusts the names of sizes, which a merged decoder's empty caches belie. An
            # emulation's own buffers would trip on that, where the model itself does not.
            options.enable_mem_reuse = False
        if _is_unpacked(stored, threads):
            options.add_session_config_entry(_NO_PACKING, "1")
        options.enable_cpu_mem_arena = self.keeps_buffers
        options.log_severity_level = FATAL_ONLY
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
                wrap = ort().OrtValue.ortvalue_from_numpy_with_onnx_type
                values[stub.name] = wrap(array, int(weight.dtype))
        if values:
            options.add_external_initializers([*values], [*values.values()])
        session = self._start(proto.SerializeToString(), options, {})
        session.keep_alive = values
        return session

    def _start(self, source: str | bytes, options: Any, data: Mapping[str, np.ndarray]) -> Session:
        """`data` stands in for external files. It is not copied, so sessions share its memory."""
        if data:
            options.add_session_config_entry(_NO_COPIES, "1")
            sizes = [array.size for array in data.values()]
            options.add_external_initializers_from_files_in_memory([*data], [*data.values()], sizes)
        providers: list[Any] = [_CPU]
        if self.is_gpu:
            if _CUDA not in ort().get_available_providers():
                raise ConfigError(
                    f"{build_name()} has no CUDA provider. Use --provider cpu, or uninstall it "
                    "and then run pip install 'onnxruntime-gpu[cuda,cudnn]'."
                )
            find_cuda()
            providers.insert(0, (_CUDA, {"use_tf32": str(int(self.tf32))}))
        try:
            # 1.22 ignores `enable_fallback`, and prints as it tries again on the CPU.
            with unprinted() if installed_release() < 23 else contextlib.nullcontext():
                native = ort().InferenceSession(source, options, providers, enable_fallback=False)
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
    return hasattr(ort().SessionOptions, "add_external_initializers_from_files_in_memory")


def _is_unpacked(stored: int, threads: int) -> bool:
    return stored > _MOST_PACKED_BYTES and not threads


def _stored_bytes(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


def one_node_model(graph_text: str) -> ir.Model:
    return ir.from_onnx_text(f'<ir_version: 8, opset_import: ["" : 17]> {graph_text}')
