"""The warning about a CPU holds to what ONNX Runtime really does with the file."""

import math

import onnx
import onnx_ir as ir
import pytest

import lpconvert
from lpconvert.errors import RunError
from lpconvert.graph.serde import proto_graphs
from lpconvert.runtime import Runtime
from tests.decoders import HIDDEN, decoder


def converted(function, folder, target, **form):
    onnx.save(decoder(layers=1, **form), folder / "model.onnx")
    report = function(folder / "model.onnx", target=target, verify=False)
    return ir.load(report.model.path), " ".join(x for x in report.warnings if "--target cpu" in x)


def casts_weights_at_each_call(model):
    graphs = list(proto_graphs(Runtime().optimised_graph(model)))
    weights = {x.name for y in graphs for x in y.initializer if math.prod(x.dims) > HIDDEN}
    return any(x.op_type == "Cast" and x.input[0] in weights for y in graphs for x in y.node)


@pytest.mark.parametrize(
    ("merged", "target", "is_slower"),
    [(True, "cuda", True), (True, "cpu", False), (False, "cuda", False)],
)
def test_fp16_is_called_slower_where_weights_are_cast_at_each_call(
    merged, target, is_slower, tmp_path
):
    model, warning = converted(lpconvert.to_fp16, tmp_path, target, merged=merged)
    assert ("slower than the original" in warning) == casts_weights_at_each_call(model) == is_slower


def test_bf16_is_said_not_to_load_and_the_named_option_loads(tmp_path):
    model, warning = converted(lpconvert.to_bf16, tmp_path, "cuda")
    assert "does not load" in warning
    with pytest.raises(RunError):
        Runtime().open(model)
    model, warning = converted(lpconvert.to_bf16, tmp_path, "cpu")
    assert not warning and not casts_weights_at_each_call(model)
