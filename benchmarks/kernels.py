"""What a model asks of the runtime: how many kernels, and where their time goes."""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime

from benchmarks.results import Result
from tests import judge

_FLOATS = judge.HALVES | {onnx.TensorProto.FLOAT}
_CONTROL_FLOW = {"If", "Loop", "Scan"}
_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_ATTENTIONS = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_INTEGER_PREFIXES = (
    "ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger", "QAttention",
    "QGemm", "QLinear",
)  # fmt: skip
_PROFILED_RUNS = 5


def count_nodes(typed: onnx.ModelProto) -> Result:
    """Nodes that compute a float tensor at run time, and attentions fused and spelled out."""
    graphs, ops, count = list(judge.graphs(typed.graph)), judge.op_counts(typed), 0
    types = {name: kind for graph in graphs for name, kind in judge.element_types(graph).items()}
    fixed = {"", *(tensor.name for graph in graphs for tensor in graph.initializer)}
    for node in (node for graph in graphs for node in graph.node):
        if fixed.issuperset(node.input):
            fixed.update(node.output)
        elif node.op_type not in _VIEWS | _CONTROL_FLOW:
            count += any(types.get(name) in _FLOATS for name in node.output)
    fused = sum(ops[op] for op in _ATTENTIONS)
    return {"float_nodes": count, "attentions": fused, "softmaxes": ops["Softmax"]}


def share_outside_integer_kernels(path: Path, feed: dict[str, np.ndarray]) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, True
    with TemporaryDirectory() as folder:
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for _ in range(_PROFILED_RUNS):
            session.run(None, feed)
        return _share_outside(json.loads(Path(session.end_profiling()).read_text()))


def _share_outside(events: list[Result]) -> float:
    """Each node counts with its quickest run, as the profiler reads the wall clock."""
    quickest: dict[tuple[str, str], float] = {}
    for event in events:
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTROL_FLOW:
            node = event["args"]["op_name"], event["name"]
            quickest[node] = min(quickest.get(node, math.inf), event["dur"])
    inside = sum(time for (op, _), time in quickest.items() if op.startswith(_INTEGER_PREFIXES))
    return 1 - inside / max(sum(quickest.values()), 1)
