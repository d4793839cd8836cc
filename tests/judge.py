"""Score a converted ONNX model against its fp32 original, using none of lpconvert's code.

Usage: judge.py ORIGINAL.onnx CONVERTED.onnx DATA_DIR [--time]

Prints one JSON object. Needs numpy, onnx, onnxruntime and PyYAML. Models must be under 2 GB
and keep their input and output types. DATA_DIR holds one .npz file of feeds per inference.

ONNX Runtime's CPU provider computes fp16 nodes in fp32 and has no bf16 kernels, so a model
that computes in 16 bits is rebuilt in fp32 with every such tensor rounded where it is produced.
That reproduces overflow, underflow and rounding between nodes, but not inside a kernel.
SQNR is that of the worst output, pooled over all samples and positions, padding included.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import time
from collections import Counter
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import yaml
from onnx import AttributeProto, TensorProto, helper, numpy_helper

HALVES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
BYTES = {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4}
HEAVY_OPS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN"}
TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype"}
OWN_OUTPUT_TYPE = ("QuantizeLinear", "QLinear", "QGemm", "Range", "GatherND")
QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"}
KERNELS = Path(__file__).resolve().parent.parent / "configs" / "targets"
TYPE_NAMES = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
EXACT_DB = 150.0

ort.set_default_logger_severity(4)


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def constants(model):
    for graph in graphs(model.graph):
        yield from graph.initializer
        for node in graph.node:
            yield from (a.t for a in node.attribute if a.type == AttributeProto.TENSOR)


def declared(graph):
    return [*graph.input, *graph.value_info, *graph.output]


def element_types(graph):
    types = {info.name: info.type.tensor_type.elem_type for info in declared(graph)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


@contextlib.contextmanager
def readable_by_onnx(model):
    """ONNX Runtime puts two norms in the standard domain where onnx has none. Move them aside."""
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    unknown = {"SimplifiedLayerNormalization", *["LayerNormalization"] * (opset < 17)}
    moved = [
        n for g in graphs(model.graph) for n in g.node if not n.domain and n.op_type in unknown
    ]
    for node in moved:
        node.domain = "com.microsoft"
    if moved and all(o.domain != "com.microsoft" for o in model.opset_import):
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    try:
        yield
    finally:
        for node in moved:
            node.domain = ""


def with_types(model):
    """Inline functions and infer types. A com.microsoft op gets its first float input's type."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    while True:
        with readable_by_onnx(model):
            inferred = onnx.shape_inference.infer_shapes(model)
            types, found = {}, []
            for graph in graphs(inferred.graph):
                types |= element_types(graph)
            for graph, original in zip(graphs(inferred.graph), graphs(model.graph), strict=True):
                del original.value_info[:]
                original.value_info.extend(
                    info for info in graph.value_info if info.type.ByteSize()
                )
                for ours, theirs in zip(original.output, graph.output, strict=True):
                    ours.type.CopyFrom(theirs.type)
                found += [(original, n) for n in original.node if n.domain == "com.microsoft"]
        added = 0
        for graph, node in found:
            kinds = [types[x] for x in node.input if types.get(x) in HALVES | {TensorProto.FLOAT}]
            if (
                not kinds
                or node.op_type.startswith(OWN_OUTPUT_TYPE)
                or not types.get(node.input[0])
            ):
                continue
            for slot, name in enumerate(node.output):
                is_index = (node.op_type, slot) == ("EmbedLayerNormalization", 1)
                if name and not types.get(name):
                    kind = TensorProto.INT32 if is_index else kinds[0]
                    graph.value_info.append(helper.make_tensor_value_info(name, kind, None))
                    added += 1
        if not added:
            return model


def widen_type(kind):
    if kind.HasField("sequence_type"):
        widen_type(kind.sequence_type.elem_type)
    elif kind.HasField("optional_type"):
        widen_type(kind.optional_type.elem_type)
    elif kind.tensor_type.elem_type in HALVES:
        kind.tensor_type.elem_type = TensorProto.FLOAT


def emulate(typed):
    """Rewrite a typed model in place: fp32 throughout, rounded wherever it was 16-bit."""
    for tensor in constants(typed):
        if tensor.data_type in HALVES:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    for graph in reversed(list(graphs(typed.graph))):
        types, nodes = element_types(graph), []
        for node in graph.node:
            nodes.append(node)
            for attribute in node.attribute:
                if attribute.name in TYPE_ATTRIBUTES and attribute.i in HALVES:
                    attribute.i = TensorProto.FLOAT
            for slot, name in enumerate(node.output):
                if name and types.get(name) in HALVES:
                    node.output[slot] = wide = f"{name}::unrounded"
                    narrow = f"{name}::rounded"
                    nodes.append(helper.make_node("Cast", [wide], [narrow], to=types[name]))
                    nodes.append(helper.make_node("Cast", [narrow], [name], to=TensorProto.FLOAT))
        rebuilt = onnx.GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(rebuilt.node)
        for info in declared(graph):
            widen_type(info.type)
    return typed


def session(model, optimise):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def computes_in_16_bits(typed):
    """16-bit storage alone does not count: emulating it would bypass the integer kernels."""
    return any(
        types.get(name) in HALVES
        for graph in graphs(typed.graph)
        for types in [element_types(graph)]
        for node in graph.node
        if node.op_type != "Constant"
        for name in node.output
    )


def faithful(path):
    """A session that shows the model's real rounding."""
    typed = with_types(onnx.load(path))
    if computes_in_16_bits(typed):
        return session(emulate(typed).SerializeToString(), optimise=False)
    return session(str(path), optimise=True)


def interface(run):
    return [
        [(arg.name, arg.type) for arg in side] for side in (run.get_inputs(), run.get_outputs())
    ]


def op_counts(model):
    return Counter(node.op_type for graph in graphs(model.graph) for node in graph.node)


@functools.cache
def kernel_table(provider):
    return yaml.safe_load((KERNELS / f"{provider}.yaml").read_text())["kernels"]


def accepted(provider, schema):
    names = set()
    for row in filter(None, kernel_table(provider).get(schema.name, "").split(",")):
        versions, *types = row.split()
        first, _, last = versions.partition("-")
        if int(first) <= schema.since_version <= int(last or first):
            names.update(types)
    return names - {"other"}


def missing_on_cuda(typed):
    """Standard ops that a 16-bit first input takes off the GPU or leaves without any kernel."""
    opset = max((o.version for o in typed.opset_import if o.domain in ("", "ai.onnx")), default=0)
    types = {name: kind for g in graphs(typed.graph) for name, kind in element_types(g).items()}
    uses = {
        (node.op_type, types[node.input[0]])
        for graph in graphs(typed.graph)
        for node in graph.node
        if not node.domain and node.input and types.get(node.input[0]) in HALVES
        if onnx.defs.has(node.op_type, opset)
    }

    missing = set()
    for op, kind in uses:
        schema, name = onnx.defs.get_schema(op, opset), TYPE_NAMES[kind]
        cuda, cpu = accepted("cuda", schema), accepted("cpu", schema)
        leaves_gpu = "fp32" in cuda
        cannot_load = name == "bf16" and cpu and name not in cpu
        if name not in cuda and (leaves_gpu or cannot_load):
            missing.add(op)
    return sorted(missing)


def census(typed):
    """Shares of matrix, convolution and recurrent nodes in 16 bits and of weights in 8."""
    heavy = [
        types.get(next(name for name in node.output if name)) in HALVES
        for graph in graphs(typed.graph)
        for types in [element_types(graph)]
        for node in graph.node
        if node.op_type in HEAVY_OPS
    ]
    sizes = [(t.data_type, int(np.prod(t.dims))) for t in constants(typed) if len(t.dims) > 1]
    narrow, ops = sum(n for kind, n in sizes if kind in BYTES), op_counts(typed)
    return {
        "heavy_nodes_16bit": round(sum(heavy) / max(len(heavy), 1), 2),
        "weights_8bit": round(narrow / max(sum(n for _, n in sizes), 1), 2),
        "quantizers": sum(ops[op] for op in QUANTIZERS),
        "casts": ops["Cast"],
        "missing_on_cuda": missing_on_cuda(typed),
    }


def accuracy(reference, candidate, feeds):
    """The worst output's SQNR over all samples, and top-1 agreement on the first output."""
    names = [output.name for output in reference.get_outputs()]
    signal, noise = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    agree, integers_equal = [], True
    for feed in feeds:
        for name, want, got in zip(
            names, reference.run(names, feed), candidate.run(names, feed), strict=True
        ):
            if want.shape != got.shape:
                raise ValueError(f"output {name} has shape {got.shape}, not {want.shape}")
            if want.dtype.kind != "f":
                integers_equal &= bool(np.array_equal(want, got))
                continue
            if not np.isfinite(got).all():
                raise ValueError(f"output {name} is not finite")
            signal[name] += float(np.square(want, dtype=np.float64).sum())
            noise[name] += float(np.square(want - got.astype(np.float64)).sum())
            if name == names[0] and want.size and want.ndim:
                agree.append(np.mean(want.argmax(-1) == got.argmax(-1)))
    decibels = [10 * np.log10(signal[n] / noise[n]) if noise[n] else EXACT_DB for n in names]
    return {
        "sqnr_db": round(float(min(decibels)), 1),
        "top1_agreement": round(float(np.mean(agree)), 3) if agree else None,
        "integers_equal": integers_equal,
    }


def speedup(reference, candidate, feeds, seconds=3.0):
    """Median fp32/converted latency over interleaved single-thread runs."""
    ratios, deadline = [], time.perf_counter() + seconds
    while len(ratios) < 9 or time.perf_counter() < deadline:
        spent = []
        for run in (reference, candidate):
            start = time.thread_time()
            run.run(None, feeds[len(ratios) % len(feeds)])
            spent.append(time.thread_time() - start)
        if all(spent):  # a virtual machine's clock can stand still through a short run
            ratios.append(spent[0] / spent[1])
    return round(statistics.median(ratios), 2)


def stored_bytes(path):
    model = onnx.load(path, load_external_data=False)
    files = {e.value for t in constants(model) for e in t.external_data if e.key == "location"}
    return path.stat().st_size + sum((path.parent / name).stat().st_size for name in files)


def judge(original, converted, data, timed=False):
    """Return the scores, or {"error": ...} if the converted model is invalid or cannot run."""
    feeds = [dict(np.load(path)) for path in sorted(Path(data).glob("*.npz"))]
    if not feeds:
        raise SystemExit(f"no .npz files in {data}")
    reference = session(str(original), optimise=True)
    try:
        onnx.checker.check_model(str(converted), full_check=True)
        typed = with_types(onnx.load(converted))
        scores = census(typed)
        used = {kind for g in graphs(typed.graph) for kind in element_types(g).values()}
        scores["has_16bit"] = bool(used & HALVES)
        if TensorProto.BFLOAT16 not in used:
            candidate = native = session(str(converted), optimise=True)
            if timed:
                scores["speedup"] = speedup(reference, native, feeds)
        if TensorProto.BFLOAT16 in used or computes_in_16_bits(typed):
            candidate = session(emulate(typed).SerializeToString(), optimise=False)
        shown = candidate if TensorProto.BFLOAT16 in used else native
        if interface(shown) != interface(reference):
            raise ValueError("input or output names or types changed")
        scores["size_ratio"] = round(
            stored_bytes(Path(converted)) / stored_bytes(Path(original)), 3
        )
        return accuracy(reference, candidate, feeds) | scores
    except Exception as error:
        return {"error": " ".join(str(error).split())[:200]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("original", "converted", "data"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--time", action="store_true", help="also measure the CPU speed-up")
    args = parser.parse_args()
    result = judge(args.original, args.converted, args.data, args.time)
    print(json.dumps(result))
    raise SystemExit("error" in result)
