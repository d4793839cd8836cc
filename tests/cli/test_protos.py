"""The Python functions on an onnx.ModelProto."""

import re
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lpconvert
from lpconvert import LpconvertError, runtime
from lpconvert.model_io import given_proto
from lpconvert.report import from_json
from tests.cli.project import feeds, save_network, snapshot, write
from tests.commands.test_block_formats import BRANCHES, normal
from tests.helpers import parse


@pytest.fixture
def proto():
    proto = onnx.load("model.onnx")
    yield proto
    assert proto.SerializeToString() == Path("model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("to_fp16", {}),
        ("to_bf16", {"external_data": True}),
        ("to_int8", {}),
        ("to_fp8", {"target": "generic", "min_sqnr": 20}),
        ("to_int4", {"min_sqnr": 15}),
        ("fuse_model", {}),
    ],
)
def test_a_proto_gives_what_its_file_gives(proto, function, options):
    convert = getattr(lpconvert, function)
    of_file = convert("model.onnx", output="a/", calib="calib", **options)
    before = snapshot()
    report = convert(proto, output="b/", calib="calib", **options)
    assert report.passed and report.outputs == of_file.outputs
    assert report.original == replace(of_file.original, path="<ModelProto>")
    assert report.model == replace(of_file.model, path=of_file.model.path.replace("a", "b", 1))
    assert {"a" + x[1:] for x in snapshot().keys() - before} == snapshot("a").keys()
    (saved,) = Path("b").glob("*.json")
    assert from_json(saved.read_text()).original == report.original


def test_nothing_is_written_to_a_place_that_was_not_named(proto):
    before = snapshot()
    with pytest.raises(LpconvertError, match="Give output="):
        lpconvert.to_fp16(proto)
    assert lpconvert.to_fp16(proto, eval="eval", dry_run=True).passed
    assert "x" in lpconvert.calibrate_model(proto, calib="calib")["tensors"]
    assert lpconvert.inspect_model(proto).ops == lpconvert.inspect_model().ops
    assert snapshot() == before


def test_either_side_of_a_comparison(proto):
    path = lpconvert.to_fp16().model.path
    expected = lpconvert.compare_models("model.onnx", path, eval="eval")
    for pair in (proto, path), ("model.onnx", onnx.load(path)), (proto, onnx.load(path)):
        report = lpconvert.compare_models(*pair, eval="eval")
        assert report.passed and report.outputs == expected.outputs
    wrong = onnx.load(save_network("other.onnx", seed=1))
    assert lpconvert.compare_models(proto, wrong, eval="eval").passed is False
    wrong.graph.node[1].input[0] = "missing"
    report = lpconvert.compare_models(proto, wrong, eval="eval")
    assert (report.passed, report.model.path) == (False, "<converted ModelProto>")


def test_scales_and_plans_serve_the_proto_and_its_file(proto):
    for maker, user in (proto, "model.onnx"), ("model.onnx", proto):
        lpconvert.calibrate_model(maker, calib="calib", output="s.json")
        made = lpconvert.to_int8(maker, scales="s.json", save_plan="p.json", output="a.onnx")
        used = lpconvert.to_int8(user, scales="s.json", plan="p.json", output="b.onnx")
        assert used.changed and used.model.hash == made.model.hash


def test_files_of_the_current_folder_are_not_taken_for_the_models_own():
    write("tokenizer.json", "{}")
    write("text.txt", "Some words.")
    text = "g(int64[1, n] input_ids) => (float[1, n, 8] y) { y = Gather(table, input_ids) }"
    with pytest.raises(LpconvertError, match="tokenizer") as error:
        lpconvert.to_fp16(parse(text, table=normal(9, 8)), eval="text.txt", dry_run=True)
    assert "--tokenizer" in str(error.value)


def test_external_data_must_have_been_loaded(proto):
    path = save_network("split/model.onnx", save_as_external_data=True)
    unloaded = onnx.load(path, load_external_data=False)
    with pytest.raises(LpconvertError, match=r"<ModelProto> keeps tensor 'w1' in an external"):
        lpconvert.inspect_model(unloaded)
    with pytest.raises(LpconvertError, match="load it with its external data"):
        lpconvert.compare_models(proto, unloaded, eval="eval")
    assert lpconvert.compare_models(proto, onnx.load(path), eval="eval").passed


def test_anything_else_is_refused_by_its_type(proto):
    others = {"bytes": b"\x08", "GraphProto": proto.graph, "Model": ir.from_proto(proto), "int": 1}
    for kind, other in others.items():
        with pytest.raises(LpconvertError, match=rf"a path or an onnx.ModelProto, not \S*{kind}\."):
            lpconvert.to_fp16(other, output="out.onnx")
    with pytest.raises(LpconvertError, match="not NoneType"):
        lpconvert.compare_models(proto, None, eval="eval")
    with pytest.raises(LpconvertError, match="path of a job file"):
        lpconvert.run_jobs(proto)
    with pytest.raises(LpconvertError, match=re.escape("<ModelProto> has no graph")):
        lpconvert.inspect_model(onnx.ModelProto())


@given(st.text(), st.integers(0, 2**40), st.dictionaries(st.text(), st.text(), max_size=2))
def test_a_proto_past_the_limit_is_serialised_as_protobuf_would(doc, version, properties):
    proto = parse(BRANCHES, w=normal(128, 128), zero=0.0)
    proto.graph.doc_string, proto.model_version = doc, version
    onnx.helper.set_model_props(proto, properties)
    node = proto.graph.node[-1]
    parts = {"model": proto, "graph": proto.graph, "node": node, "attribute": node.attribute[0]}
    for kind, part in parts.items():
        assert b"".join(given_proto._field_by_field(part, kind)) == part.SerializeToString()


def test_a_proto_too_large_for_onnx_runtime_to_parse_is_measured(proto, monkeypatch):
    expected = lpconvert.to_fp16(eval=feeds()).outputs
    monkeypatch.setattr(runtime.loading, "MAX_FILE_BYTES", 1000)
    assert lpconvert.to_fp16(proto, eval=feeds(), dry_run=True).outputs == expected
