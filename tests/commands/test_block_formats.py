"""Block-wise weights through whole commands: each target's form, plans, jobs and later readers."""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import lpconvert
from lpconvert import runtime
from lpconvert.errors import ConfigError
from lpconvert.graph.serde import to_skeleton
from lpconvert.model_io import load_model
from lpconvert.report import summary
from tests.decoders import write_decoder
from tests.helpers import parse, sqnr_db
from tests.jobs.files import job_file

TARGETS = ["cpu", "cuda", "generic", "tensorrt"]
QUICK = {"search": False, "min_sqnr": 12}
TIED = """g(int64[n] ids) => (float[n, 96] y) {
    rows = Gather(table, ids) hidden = Gemm<alpha = 0.5, transB = 1>(rows, w, b)
    x = Tanh(hidden) y = MatMul(x, head) }"""
DENSE = "g(float[n, 128] x) => (float[n, 128] y) { y = MatMul(x, w) }"
BRANCHES = """g(float[n, 128] x) => (float[n, 128] y) {
    total = ReduceSum<keepdims = 0>(x) c = Greater(total, zero)
    y = If(c) <then_branch = a() => (float[n, 128] p) { p = MatMul(x, w) },
               else_branch = b() => (float[n, 128] q) { r = Neg(x) q = MatMul(r, w) }> }"""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def written(folder, text):
    """A model's path, and the options that convert it."""
    table = normal(96, 128)
    weights = {"table": table, "head": table.T, "w": normal(128, 128) / 11, "b": normal(128)}
    weights = {
        x: y for x, y in (weights | {"zero": 0.0}).items() if f" {x}" in text or x == "table"
    }
    onnx.save(parse(text, **weights), folder / "model.onnx")
    (folder / "calib").mkdir()
    for at in range(6):
        np.savez(folder / f"calib/{at}.npz", **feed(text, at))
    return folder / "model.onnx", {"calib": folder / "calib", **QUICK}


def feed(text, seed=99):
    if text == TIED:
        return {"ids": np.random.default_rng(seed).integers(-96, 96, 40)}
    return {"x": normal(40, 128, seed=seed)}


def result_of(path, inputs, *, optimise=True):
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimise else levels.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs)[
        0
    ]


def forms(report, *names):
    nodes = {node.name: node for node in report.nodes}
    return [
        (x.storage or x.precision, (x.scales or {}).get("block_size"))
        for x in map(nodes.get, names)
    ]


def edited(plan, **nodes):
    content = json.loads(plan.read_text())
    content["nodes"] |= nodes
    plan.write_text(json.dumps(content))
    return plan


@pytest.mark.parametrize(
    ("target", "release"),
    [("cpu", "1.23"), ("cuda", "1.32"), ("generic", "1.23"), ("tensorrt", "1.20")],
)
def test_each_target_with_external_data_is_read_back_and_replayed(tmp_path, target, release):
    model, options = written(tmp_path, TIED)
    options |= {"target": target, "external_data": True}
    plan = tmp_path / "plan.json"
    report = lpconvert.to_int4(model, block_size=64, save_plan=plan, **options)
    path = report.model.path
    assert report.passed and report.min_onnxruntime == release and report.size_ratio < 0.15
    assert sqnr_db(result_of(model, feed(TIED)), result_of(path, feed(TIED))) > 14
    assert forms(report, "rows", "hidden", "y") == [("int4", 64)] * 3
    assert lpconvert.to_int4(model, plan=plan, **options).model.hash == report.model.hash

    for read in (
        lpconvert.inspect_model(path),
        lpconvert.compare_models(model, path, eval=options["calib"]),
    ):
        assert forms(read, "hidden", "y") == [("int4", 64)] * 2
        assert forms(read, "rows")[0][0] == "int4"
        assert "layers in int4, blocks of 64" in dict(summary.facts(read))["Blocks"][0]
    assert read.passed and read.checks[0].limit == 15


@pytest.mark.parametrize(("runtime_ops", "lookup"), [(True, "GatherBlockQuantized"), (False, None)])
def test_the_report_names_each_kernel(tmp_path, runtime_ops, lookup):
    model, options = written(tmp_path, TIED)
    report = lpconvert.to_int4(model, runtime_ops=runtime_ops, **options)
    kernels = {node.name: node.kernel for node in report.nodes}
    assert [kernels[x] for x in ("rows", "hidden", "y")] == [lookup, *["MatMulNBits"] * 2]


def test_the_oldest_runtime_of_a_product_follows_its_bits(tmp_path):
    model, options = written(tmp_path, DENSE)
    assert lpconvert.to_int4(model, **options).min_onnxruntime == "1.18"
    in_8 = lpconvert.to_int8(model, block_size=32, weights_only=True, **options)
    assert in_8.min_onnxruntime == "1.22"


@pytest.mark.parametrize(("target", "own_ops"), [*((x, True) for x in TARGETS), ("cuda", False)])
def test_products_in_branches_run_on_a_cpu_and_on_their_target(tmp_path, target, own_ops):
    model, options = written(tmp_path, BRANCHES)
    report = lpconvert.to_int4(model, target=target, runtime_ops=own_ops, **options)
    for sign in 1, -1:
        inputs = {"x": sign * feed(BRANCHES)["x"]}
        assert sqnr_db(result_of(model, inputs), result_of(report.model.path, inputs)) > 15
    graph = onnx.load(report.model.path).graph
    outer = {tensor.name for tensor in graph.initializer}
    nodes = [node for x in graph.node for body in x.attribute for node in body.g.node]
    readers = Counter(node.op_type for node in nodes if outer & set(node.input))
    reads_outside = target == "cuda" and own_ops
    assert readers["MatMulNBits"] == 2 * reads_outside
    assert (report.min_onnxruntime == "1.29") == reads_outside
    assert target != "tensorrt" or not readers["DequantizeLinear"]
    assert report.size_ratio < (0.3 if target == "tensorrt" else 0.2)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("own_ops", [True, False])
def test_products_in_branches_run_on_a_cpu_once_raised_to_8_bits(tmp_path, target, own_ops):
    model, options = written(tmp_path, BRANCHES)
    options |= {"target": target, "runtime_ops": own_ops}
    lpconvert.to_int4(model, save_plan=(plan := tmp_path / "plan.json"), **options)
    edited(plan, p={"precision": "int8"}, q={"precision": "int8"})
    path = lpconvert.to_int4(model, plan=plan, **options).model.path
    for sign in 1, -1:
        inputs = {"x": sign * feed(BRANCHES)["x"]}
        assert sqnr_db(result_of(model, inputs), result_of(path, inputs)) > 35


def test_a_model_published_in_fp16_runs_with_or_without_the_optimiser(tmp_path):
    model, options = written(tmp_path, TIED)
    half = lpconvert.to_fp16(model, keep_io_types=False).model.path
    report = lpconvert.to_int4(half, **options)
    assert report.passed
    for optimise in True, False:
        got = result_of(report.model.path, feed(TIED), optimise=optimise)
        assert sqnr_db(result_of(model, feed(TIED)), got) > 15


@pytest.mark.parametrize("target", ["cpu", "generic"])
def test_a_large_model_is_measured_with_its_inputs_rounded_too(tmp_path, monkeypatch, target):
    model, options = written(tmp_path, DENSE)
    options |= {"target": target, "block_size": 32, "weights_only": True}

    def scores():
        report = lpconvert.to_int8(model, **options)
        again = lpconvert.compare_models(model, report.model.path, eval=options["calib"])
        return [x.outputs[0].sqnr_db for x in (report, again)]

    small = scores()
    monkeypatch.setattr(runtime.loading, "_MOST_PACKED_BYTES", 0)
    assert scores() == pytest.approx(small, abs=0.01)


@pytest.mark.parametrize("target", ["generic", "tensorrt"])
def test_four_bit_weights_do_not_count_towards_protobufs_limit(tmp_path, target):
    model, options = written(tmp_path, DENSE)
    path = lpconvert.to_int4(model, target=target, **options).model.path
    skeleton = to_skeleton(load_model(tmp_path / path).model)
    assert skeleton.proto.ByteSize() < 128 * 128 / 2
    got = runtime.Runtime().open(skeleton).run(feed(DENSE))["y"]
    np.testing.assert_array_equal(got, result_of(path, feed(DENSE)))


def test_a_plan_may_part_the_readers_of_a_tied_table(tmp_path):
    model, options = written(tmp_path, TIED)
    lpconvert.to_int4(model, save_plan=(plan := tmp_path / "plan.json"), **options)
    for table, head in ("int8", "int4"), ("int4", "fp32"):
        edited(plan, rows={"precision": table}, y={"precision": head})
        report = lpconvert.to_int4(model, plan=plan, **options)
        assert report.passed
        assert forms(report, "rows", "y") == [
            (x, None if x == "fp32" else 32) for x in (table, head)
        ]


@pytest.mark.parametrize(
    ("entry", "flags", "message"),
    [
        ({"block_size": [32]}, {}, r"node 'y' has the block size \[32\], and the target takes 16"),
        ({"precision": "fp32", "storage": "int4"}, {}, "node 'y' has a 'storage'"),
        ({}, {"block_size": 128}, "block sizes 32 and 128"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused(tmp_path, entry, flags, message):
    model, options = written(tmp_path, TIED)
    lpconvert.to_int4(model, save_plan=(plan := tmp_path / "plan.json"), **options)
    with pytest.raises(ConfigError, match=message):
        lpconvert.to_int4(
            model, plan=edited(plan, y={"precision": "int4"} | entry), **flags, **options
        )


@pytest.mark.parametrize(
    ("flags", "block_size"), [({"exclude_ops": ["Gather"]}, None), ({"block_size": 16}, 16)]
)
def test_an_int8_plan_says_that_it_is_block_wise(tmp_path, flags, block_size):
    write_decoder(tmp_path, passages=4, layers=1)
    model, options = tmp_path / "model.onnx", {"calib": tmp_path / "calib.txt", "max_kl": 1}
    saved = lpconvert.to_int8(model, save_plan=tmp_path / "plan.json", **flags, **options)
    layers = [x for x in saved.nodes if x.scales]
    assert {x.scales.get("block_size") for x in layers} == {block_size}
    replayed = lpconvert.to_int8(model, plan=tmp_path / "plan.json", **options)
    assert replayed.model.hash == saved.model.hash


def test_a_result_can_be_converted_again(tmp_path):
    model, options = written(tmp_path, TIED)
    path = lpconvert.to_int4(model, **options).model.path
    again = lpconvert.to_int4(path, **options)
    assert not again.changed and "in blocks already" in again.warnings[0]
    half = lpconvert.to_fp16(path, calib=options["calib"])
    assert half.passed and half.outputs[0].sqnr_db > 55
    assert forms(half, "rows", "y") == [("int4", 32)] * 2


def test_a_job_file_takes_int4_for_a_decoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_decoder(tmp_path, passages=3, layers=1)
    int4 = {"target": "cuda", "keep_cache_types": False, "block_size": 16, "max_kl": 1}
    job_file({"path": "model.onnx", "calib": "calib.txt", "int4": int4}, precisions=["int4"])
    for status in "converted", "skipped":
        assert [job.status for job in lpconvert.run_jobs("lpconvert.yaml").jobs] == [status]
    assert forms(lpconvert.inspect_model("model.int4.onnx"), "/lm_head") == [("int4", 16)]
    inputs = onnx.load("model.int4.onnx").graph.input
    cache = [x.type.tensor_type.elem_type for x in inputs if x.name.startswith("past")]
    assert cache == [onnx.TensorProto.FLOAT16] * 2
