"""Each command with every dependency at its lower bound. `make test-lowest` sets that up."""

import json
import subprocess
from importlib import metadata
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import soundfile
from packaging.requirements import Requirement
from PIL import Image

import lpconvert
from lpconvert.analysis.constants import constant_array
from lpconvert.graph.serde import from_proto
from tests.cli.project import LPCONVERT, enter_project, feeds, save, save_samples, write
from tests.commands.test_block_formats import BRANCHES, written
from tests.decoders import write_decoder
from tests.helpers import op_counts, parse, prepared
from tests.judge import judge
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed
from tools.lowest_bounds import lowest_bounds

pytestmark = pytest.mark.lowest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


def command(line, code=0):
    done = subprocess.run([*LPCONVERT, *line.split()], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout


def test_every_dependency_is_at_its_bound():
    for pin in map(Requirement, lowest_bounds()):
        assert str(pin.specifier).startswith("=="), f"{pin.name} has no lower bound"
        assert metadata.version(pin.name) in pin.specifier, pin.name


def test_the_command_line_converts_and_reports():
    assert "--calib" in command("quantize --help")
    assert "PASSED" in command("quantize --calib calib --eval eval -j 2 --report r.html")
    assert "<style" in Path("r.html").read_text()
    assert judge("model.onnx", "model.int8.onnx", "eval")["sqnr_db"] > 25
    line = "compare model.onnx model.int8.onnx --eval eval --min-sqnr 90 --json"
    report = json.loads(command(line, code=1))
    assert report["versions"]["onnxruntime"] == metadata.version("onnxruntime")


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (lpconvert.to_fp16, {"config": "onnxconverter-common", "external_data": True}),
        (lpconvert.to_bf16, {"keep_io_types": False}),
        (lpconvert.to_int8, {"target": "generic"}),
        (lpconvert.to_int8, {"dynamic": True}),
        (lpconvert.to_int4, {"target": "generic", "min_sqnr": 15}),
        (lpconvert.to_int4, {"runtime_ops": False, "min_sqnr": 15}),
        (lpconvert.to_fp8, {"target": "tensorrt", "min_sqnr": 20}),
    ],
)
def test_each_precision(convert, options):
    report = convert(onnx.load("model.onnx"), output="out.onnx", calib=feeds(), **options)
    assert report.passed and report.size_ratio < 0.55
    assert lpconvert.inspect_model("out.onnx").model == report.model


@pytest.mark.parametrize("convert", [lpconvert.to_fp16, lpconvert.to_int8])
def test_a_transformer_is_fused(convert):
    model = EXPORTS["torchscript_bert_eager"]
    save_samples("tokens", [make_feed(model.stem, seed=x) for x in range(6)])
    report = convert(model, output="out.onnx", calib="tokens", runtime_ops=True, min_sqnr=20)
    assert report.passed and {x.status for x in report.fusions} <= {"verified", "refused"}
    assert any("Attention" in op for op in report.ops)
    assert judge(model, "out.onnx", "tokens")["sqnr_db"] > 20


def test_a_config_may_name_an_op_that_onnx_does_not_know_yet():
    assert not onnx.defs.has("Swish")
    write("newer.yaml", "ops: {deny: [Swish]}")
    assert "Swish" in lpconvert.to_fp16(config="newer.yaml").config["ops"]["deny"]


def test_what_needs_a_newer_release_names_it():
    with pytest.raises(lpconvert.LpconvertError, match=r"needs ONNX Runtime 1\.32 for fp8"):
        lpconvert.to_fp8(calib="calib", target="generic")
    proto = onnx.load("model.onnx")
    for opset, message in (23, r"Runtime 1\.23 for opset 23"), (24, "Upgrade onnx"):
        proto.opset_import[0].version = opset
        with pytest.raises(lpconvert.LpconvertError, match=message):
            lpconvert.to_fp16(save(proto, "newer.onnx"), eval="eval")
        with pytest.raises(lpconvert.LpconvertError, match=message):
            lpconvert.compare_models("model.onnx", proto, eval="eval")


def test_a_decoder_from_text_gets_what_this_release_runs():
    model = write_decoder("decoder")
    options = {"calib": "decoder/calib.txt", "search": False, "max_kl": 1}
    report = lpconvert.to_int4(model, **options)
    assert report.passed and report.min_onnxruntime <= "1.22" and "Gather" in report.ops
    assert any("in blocks they need ONNX Runtime 1.23" in x for x in report.warnings)
    report = lpconvert.to_fp16(model, runtime_ops=True, **options)
    assert report.passed and {x.status for x in report.fusions} <= {"verified", "refused"}


def test_no_verdict_rests_on_a_kernel_that_is_known_to_be_wrong(project):
    (project / "branches").mkdir()
    model, options = written(project / "branches", BRANCHES)
    with pytest.raises(lpconvert.LpconvertError, match=r"1\.29 .* would compute it wrongly"):
        lpconvert.to_int4(model, target="cuda", **options)
    report = lpconvert.to_int4(model, target="cuda", verify=False)
    assert any("needs ONNX Runtime 1.29" in x for x in report.warnings)
    with pytest.raises(lpconvert.LpconvertError, match="would compute it wrongly"):
        lpconvert.compare_models(report.model.path, report.model.path, eval=options["calib"])


def test_bf16_is_read_as_numbers_and_not_as_their_bits():
    text = "g(float[2] x) => (float[2] y) { b = Cast<to = 16>(w) c = Cast<to = 17>(w) y = Abs(x) }"
    model = from_proto(parse(text, 21, w=[1.5, 100.3]))
    assert constant_array(model.graph[0].outputs[0]).tolist() == [1.5, 100.5]
    assert constant_array(model.graph[1].outputs[0]) is None
    bits = feeds()[0]["x"].astype(ml_dtypes.bfloat16)
    sample = onnx.TensorProto(name="x", dims=bits.shape, data_type=16, raw_data=bits.tobytes())
    Path("x.pb").write_bytes(sample.SerializeToString())
    expected = lpconvert.to_fp16(eval=[{"x": bits.astype(np.float32)}]).outputs[0]
    assert lpconvert.to_fp16(eval="x.pb").outputs[0].max_abs_error == expected.max_abs_error


def test_what_this_runtime_cannot_bear_is_kept_from_it():
    divided = prepared("g(int64[1] x) => (int64[1] y) { q = Div(w, w) y = Add(x, q) }", w=[0])
    assert op_counts(divided)["Div"] == 1
    text = """g(float[n, 128] x) => (float[n, 128] y, string[2] labels) <string[2] s = {"a", "b"}> {
        y = MatMul(x, w) labels = Identity(s) }"""
    proto = parse(text, w=np.eye(128))
    assert lpconvert.to_int8(proto, calib=feeds(), dry_run=True).passed


def test_images_and_sound_are_read(rng):
    Path("images").mkdir()
    Image.fromarray(rng.integers(256, size=(20, 30, 3), dtype=np.uint8)).save("images/a.png")
    Path("sounds").mkdir()
    soundfile.write("sounds/a.flac", rng.uniform(-1, 1, 4410), 44100)
    for folder, shape, options in (
        ("images", "1, 3, 8, 8", {}),
        ("sounds", "1, n", {"sample_rate": 16000}),
    ):
        proto = parse(f"g(float[{shape}] x) => (float[{shape}] y) {{ y = Tanh(x) }}")
        assert lpconvert.to_fp16(proto, eval=folder, dry_run=True, **options).passed


def test_a_form_on_which_the_optimiser_may_abort_is_not_given_to_it():
    text = """g(float[n, 128] x) => (float[n, 128] last) {
        d = DequantizeLinear<axis = 0>(w, s) t = Transpose<perm = [1, 0]>(d)
        last = MatMul(x, t) }"""
    proto = parse(text, 21, w=np.eye(128, dtype=np.int8), s=np.ones(128))
    with pytest.raises(lpconvert.LpconvertError, match=r"1\.28 .* may abort"):
        lpconvert.compare_models("model.onnx", proto, eval="eval")
