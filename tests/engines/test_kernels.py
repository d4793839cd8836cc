"""Reading the builder's description, which needs no builder."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import lpconvert
from lpconvert.commands import engine_check
from lpconvert.engines.kernels import product_kernels
from lpconvert.engines.layers import read_layers
from lpconvert.report import summary
from tests.engines.support import dense
from tests.helpers import prepared
from tests.precisions.int8.support import quantize, save


def described(name, kind, inputs, constants, *nodes):
    def tensors(types):
        return ", ".join(
            f"{{ Name: t, Dimensions: [1,8], Datatype: {x}, Format: F }}" for x in types
        )

    labels = "\x1e".join(f"[ONNX Layer: {node}]" for node in nodes)
    return (
        f"\nName: {name}, LayerType: {kind}, Inputs: [ {tensors(inputs)}], "
        f"Constants: [ {tensors(constants)}], Outputs: [ {tensors(['Float'])}], Metadata: {labels}"
    )


def kernel_of(description, name="y"):
    model = prepared("g(float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }")
    model.graph[0].name = name
    return {x: str(y) for x, y in product_kernels(model, read_layers(description)).items()}


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (("y", "gemm", ["Int8"], ["Int8", "Float"]), "int8 gemm"),
        (("y", "gemm", ["FP8", "FP8"], ["Float"]), "fp8 gemm"),
        (("y", "correlation", ["Half", "Int8"], ["Half", "Float"]), "fp16 convolution"),
        (("__myl_CastFc", "runtime_fusion", ["Half"], ["Int4"]), "fp16 gemm on int4 weights"),
        (("_gemm_mha_v2", "kgen", ["Half", "Half"], []), "fp16 fused attention"),
        (("mha/Fc", "gemm", ["Half"], ["Float"]), "fp16 gemm"),
        (
            ("__myl_MulSum", "kgen", ["Int8"], ["Int8", "Float"]),
            "fp32 generated kernel on int8 weights",
        ),
    ],
)
def test_a_product_is_known_by_its_own_layer_among_those_that_name_it(layer, kernel):
    around = described("__myl_Mul", "kgen", ["Float"], [], "y")
    before = around * (layer[0] != "__myl_MulSum")
    assert kernel_of(before + described(*layer, "y") + around) == {"y": kernel}


@given(st.text("ab[]|, /:é", min_size=1).filter(lambda x: x == x.strip()))
@example("layers[0]")
def test_any_node_name_finds_its_kernel_in_a_body_too(name):
    for label in name, f"{name} | then (then_branch) | choice (If)":
        layer = described("y", "gemm", ["Half"], [], "other", label, "last")
        assert kernel_of(layer, name) == {name: "fp16 gemm"}


def test_a_layer_that_fell_back_is_reported_in_float(tmp_path, rng, monkeypatch):
    text = described("a", "gemm", ["Int8"], ["Int8"], "a") + described(
        "y", "gemm", ["Half"], [], "y"
    )
    monkeypatch.setattr(engine_check, "builder_name", lambda: "A builder")
    monkeypatch.setattr(engine_check, "build_model", lambda *_: read_layers(text))
    result = quantize(tmp_path, *dense(rng), target="tensorrt")
    node = result.node("y")
    assert (node.precision, node.storage, node.reason) == ("fp16", "int8", "target")
    assert result.report.ops["Gemm"]["int8"] == 0 and result.node("a").precision == "int8"
    assert any("y (fp16 gemm)" in warning for warning in result.report.warnings)


def test_a_product_that_the_engine_does_not_show_draws_a_warning(tmp_path, rng, monkeypatch):
    text = described("a", "gemm", ["Int8"], ["Int8"], "a")
    monkeypatch.setattr(engine_check, "builder_name", lambda: "A builder")
    monkeypatch.setattr(engine_check, "build_model", lambda *_: read_layers(text))
    report = quantize(tmp_path, *dense(rng), target="tensorrt").report
    assert any("shows no kernel for y." in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("options", "words"), [({}, "pip install 'lpconvert[tensorrt]'"), ({"engine": False}, "--no-")]
)
def test_the_report_says_why_nothing_was_built(tmp_path, rng, monkeypatch, options, words):
    monkeypatch.setattr(engine_check, "builder_name", lambda: None)
    report = lpconvert.to_fp16(save(tmp_path, dense(rng)[0]), target="tensorrt", **options)
    [line] = dict(summary.facts(report))["Engine"]
    assert report.written and report.engine.built is None
    assert line.startswith("Nothing was built") and words in line
