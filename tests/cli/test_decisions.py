"""Flags that choose precisions and samples, and plans that replay the choice."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.project import (
    ROOT,
    WIDTH,
    cli,
    feeds,
    precisions,
    refusal,
    report_of,
    save,
    save_network,
    save_samples,
    write,
)
from tests.helpers import parse
from tests.judge import judge


@pytest.mark.parametrize(
    ("flags", "first", "last"),
    [
        ("", "fp16", "fp16"),
        ("--exclude-ops MatMul", "fp32", "fp32"),
        ("--exclude-nodes fi*", "fp32", "fp16"),
        ("--exclude-ops Relu,MatMul --include-nodes last", "fp32", "fp16"),
        ("--config deny.yaml", "fp32", "fp32"),
        ("--config deny.yaml --include-ops MatMul", "fp16", "fp16"),
        ("--config exclude.yaml --include-ops MatMul", "fp16", "fp16"),
        ("--config onnxconverter-common", "fp16", "fp16"),
        ("--config aggressive --target tensorrt", "fp16", "fp16"),
        ("--target generic", "fp16", "fp16"),
    ],
)
def test_overrides_choose_the_nodes(flags, first, last):
    write("deny.yaml", "extends: fp16\nops: {deny: [MatMul]}")
    write("exclude.yaml", "exclude_ops: [MatMul]")
    assert precisions(report_of(f"fp16 {flags}")) == {"first": first, "last": last}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--exclude-ops Matmul", "Did you mean 'MatMul'?"),
        ("--include-ops Conv", "matches no op"),
        ("--exclude-nodes head*", "matches no node"),
        ("--include-nodes frist", "Did you mean 'first'?"),
        ("--config fp61", "Did you mean 'fp16'?"),
        ("--config gone.yaml", "gone.yaml does not exist"),
        ("--target gpu", "'cuda'"),
        ("--custom-ops gone.so", "gone.so"),
        ("--jobs 0", "at least 1"),
        ("--calib gone", "gone does not exist"),
        ("--calib calib --loader feeds.py:f", "not both"),
        ("--weights-only", "No such option"),
    ],
)
def test_a_wrong_flag_is_an_error(flags, cause):
    assert cause in refusal(f"fp16 {flags}")


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a GPU")
def test_the_cuda_provider_never_falls_back():
    assert "CUDA" in refusal("fp16 --provider cuda")


def test_targets_default_by_precision():
    assert report_of("bf16")["target"] == "cuda"
    assert report_of("quantize --weights-only")["target"] == "cpu"


@pytest.mark.parametrize(("flags", "kind"), [("", "FLOAT"), ("--no-keep-io-types", "FLOAT16")])
def test_input_and_output_types_change_only_on_request(flags, kind):
    cli(f"fp16 --eval eval {flags}")
    graph = onnx.load("model.fp16.onnx").graph
    ends = [(x.name, x.type.tensor_type.elem_type) for x in (*graph.input, *graph.output)]
    assert ends == [(name, getattr(onnx.TensorProto, kind)) for name in ("x", "last")]


def test_conversions_fuse_first_unless_told_not_to():
    digits = ROOT / "examples/digits/model.onnx"
    for line, statuses in (("fuse", ["verified"]), ("fp16", ["verified"]), ("fp16 --no-fuse", [])):
        fusions = report_of(f"{line} --dry-run", digits)["fusions"]
        assert [fusion["status"] for fusion in fusions] == statuses


def test_weights_only_needs_no_samples_and_keeps_float_arithmetic():
    report = report_of("quantize --weights-only")
    assert precisions(report) == {"first": "fp32", "last": "fp32"}
    assert report["size_ratio"] < 0.3


def test_reduce_range_keeps_weights_to_seven_bits():
    cli("quantize --calib calib --ignore-speed --reduce-range")
    tensors = map(onnx.numpy_helper.to_array, onnx.load("model.int8.onnx").graph.initializer)
    peaks = [np.abs(x.astype(int)).max() for x in tensors if x.dtype == np.int8 and x.ndim == 2]
    assert len(peaks) == 2
    assert max(peaks) <= 64


def test_scales_follow_the_method_and_belong_to_one_model():
    def scale(flags):
        return report_of(f"calibrate --calib calib {flags}")["tensors"]["x"]["scale"]

    values = np.array([feed["x"] for feed in feeds()])
    assert scale("--method percentile --percentile 90") < 0.7 * scale("--method minmax")
    assert scale("--method minmax") == pytest.approx(np.ptp(values) / 255, rel=0.02)
    line = "quantize --scales model.scales.json --eval eval --ignore-speed"
    assert precisions(report_of(line)) == {"first": "int8", "last": "int8"}
    save_network("model.onnx", seed=9)
    assert "model.scales.json" in refusal(line)


def test_a_loader_and_a_stacked_array_give_the_same_samples_as_files():
    write("loader.py", "from tests.cli.project import feeds")
    np.save("stack.npy", np.concatenate([feed["x"] for feed in feeds()]))
    sources = "--calib calib", "--loader loader.py:feeds", "--calib stack.npy --batch-size 8"
    outputs = [report_of(f"fp16 {source}")["outputs"][0] for source in sources]
    files, loaded, stacked = (output | {"worst_sample": None} for output in outputs)
    assert files == loaded == stacked


def test_samples_that_do_not_fit_are_named():
    save_samples("narrow", [{"x": np.zeros((8, WIDTH - 1), np.float32)}])
    assert "0.npz" in refusal("fp16 --calib narrow")


def test_image_flags_reach_the_model():
    image = pytest.importorskip("PIL.Image")
    graph = "g (float[1, h, w, 3] x) => (float[1, h, w, 1] y) { y = MatMul(x, first_channel) }"
    save(parse(graph, first_channel=np.eye(3, 1)), "pixels.onnx")
    picture = image.new("RGB", (9, 9), (0, 0, 255))
    picture.putpixel((0, 0), (0, 0, 0))  # what never varies gets no scale
    picture.save("blue.png")
    flags = "--image-size 4x6 --image-layout nhwc --image-channels bgr"
    line = f"calibrate pixels.onnx --calib blue.png {flags} --image-mean 0.5,0,0 --image-std 0.25"
    seen = report_of(line)["tensors"]["y"]
    assert (seen["max"], seen["shape"]) == (2.0, [1, 4, 6, 1])


def test_state_is_carried_from_step_to_step():
    graph = """g (float[1, 2] x, float[1, 2] h) => (float[1, 2] total) {
        step = MatMul(x, w) total = Add(step, h)
    }"""
    save(parse(graph, w=np.eye(2)), "sum.onnx")
    save_samples("steps", [{"x": np.ones((1, 2), np.float32)}] * 5)
    write("last.py", "def total(reference, *_): return reference[-1]['total'].max()")
    report = report_of("fp16 sum.onnx --eval steps --state h=total --metric last.py:total")
    assert report["measured"]["metric"] == 5


@pytest.mark.parametrize(
    ("line", "low"), [("fp16", "fp16"), ("quantize --ignore-speed", "int8")], ids=["fp16", "int8"]
)
def test_a_plan_replays_on_retrained_weights_without_a_search(line, low):
    cli(f"{line} --calib calib --exclude-nodes first --save-plan plan.json")
    save_network("model.onnx", seed=7)
    report = report_of(f"{line} --calib calib --plan plan.json")
    assert precisions(report) == {"first": "fp32", "last": low}
    assert report["search"] is None
    assert judge("model.onnx", f"model.{low}.onnx", "eval")["sqnr_db"] > 30


def test_a_plan_cannot_lower_what_now_overflows():
    cli("fp16 --calib calib --save-plan plan.json")
    save_network("model.onnx", gain=1e5)
    report = report_of("fp16 --calib calib --plan plan.json")
    assert precisions(report)["first"] == "fp32"
    assert any("must stay in fp32" in warning for warning in report["warnings"])


def test_a_misspelt_node_in_a_plan_draws_a_warning():
    cli("fp16 --save-plan plan.json")
    write("plan.json", Path("plan.json").read_text().replace('"first"', '"frist"'))
    assert "Did you mean 'first'?" in report_of("fp16 --plan plan.json")["warnings"][0]


def test_a_plan_can_be_saved_over_itself():
    cli("fp16 --exclude-nodes first --save-plan plan.json")
    before = Path("plan.json").read_text()
    cli("fp16 --plan plan.json --save-plan plan.json")
    assert Path("plan.json").read_text() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"precision": "bf16"}, "plan for precision bf16"),
        ({"target": "cpu"}, "plan for target cpu"),
        ({"structure": "xxh3:0"}, "other nodes or shapes"),
        ({"version": 99}, "Upgrade"),
        ({"fusions": "attention"}, "list of names"),
        ({"format": None}, "is not a plan"),
        ({"nodes": {"first": {"precision": "fp9"}}}, "malformed"),
        ({"nodes": {"first": []}}, "malformed"),
        ({"nodes": {"first": {"precision": "int8"}}}, "cannot hold"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(change, cause):
    cli("fp16 --save-plan plan.json")
    write("plan.json", json.dumps(json.loads(Path("plan.json").read_text()) | change))
    assert cause in refusal("fp16 --plan plan.json")
