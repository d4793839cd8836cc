"""Weights in bodies and Constant nodes, which a model over 2 GB cannot keep in its protobuf."""

import numpy as np
import onnx
import pytest

import lpconvert
from lpconvert.graph import serde
from lpconvert.graph.inference import check_valid
from tests.helpers import parse, run, sqnr_db

WIDTH = 64
WEIGHT_BYTES = 4 * WIDTH * WIDTH
A, B, C = np.random.default_rng(0).standard_normal((3, WIDTH, WIDTH), np.float32) / 8
FEEDS = [
    {"x": x, "flag": np.array(index % 2 == 0)}
    for index, x in enumerate(np.random.default_rng(1).standard_normal((8, 16, WIDTH), np.float32))
]
# Each is a branch's body. Both branches call their weight `w`.
BODIES = {"read": "(float[n, 64] r) { r = MatMul(x, w) }", "returned": "(float[64, 64] w) {}"}


@pytest.fixture(autouse=True)
def every_weight_is_too_large_to_copy(monkeypatch):
    monkeypatch.setattr(serde, "_MOST_INNER_BYTES", 0)


def branching(body, stored_as):
    proto = parse(f"""g(float[n, 64] x, bool flag) => (float[m, 64] y) {{
        z = If<then_branch = a() => {BODIES[body]}, else_branch = b() => {BODIES[body]}>(flag)
        y = MatMul(z, last)
    }}""")
    then_branch, else_branch = (attribute.g for attribute in proto.graph.node[0].attribute)
    places = [(then_branch, "w", A), (else_branch, "w", B), (proto.graph, "last", C)]
    for graph, name, array in places:
        tensor = onnx.numpy_helper.from_array(array, name)
        if stored_as == "initializer":
            graph.initializer.append(tensor)
        else:
            graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
    return proto


def expected(body, feed):
    weight = A if feed["flag"] else B
    return (feed["x"] @ weight if body == "read" else weight) @ C


@pytest.mark.parametrize("stored_as", ["initializer", "Constant"])
@pytest.mark.parametrize("body", BODIES)
def test_a_skeleton_holds_no_weight_and_computes_the_same(body, stored_as):
    model = serde.from_proto(branching(body, stored_as))
    before = serde.to_proto(model)
    skeleton = serde.to_skeleton(model)
    assert skeleton.proto.ByteSize() < WEIGHT_BYTES
    assert len(skeleton.weights) == 3
    assert serde.to_proto(model) == before
    check_valid(model)
    for form in (skeleton, skeleton.to_model()):
        for feed in FEEDS[:2]:
            assert sqnr_db(expected(body, feed), run(form, **feed)["y"]) > 100


def test_small_inner_weights_stay_where_the_runtime_will_find_them(monkeypatch):
    monkeypatch.setattr(serde, "_MOST_INNER_BYTES", 2 * WEIGHT_BYTES)
    skeleton = serde.to_skeleton(serde.from_proto(branching("read", "initializer")))
    assert list(skeleton.weights) == ["last"]


@pytest.mark.parametrize("stored_as", ["initializer", "Constant"])
@pytest.mark.parametrize("convert", [lpconvert.to_fp16, lpconvert.to_bf16, lpconvert.to_int8])
def test_conversions_compare_and_inspect_reach_the_inner_weights(convert, stored_as, tmp_path):
    source, output = tmp_path / "model.onnx", tmp_path / "converted.onnx"
    onnx.save(branching("read", stored_as), source)
    report = convert(source, output=output, calib=FEEDS)
    assert report.passed and report.size_ratio < 0.6
    assert lpconvert.compare_models(source, output, eval=FEEDS).passed
    assert lpconvert.inspect_model(source).ops["MatMul"]["fp32"] == 3
