"""The awkward graphs of tests/cases.py, scored by the independent judge."""

import onnx
import pytest

from lpconvert.graph.serde import to_proto
from lpconvert.runtime import int8_products_saturate
from tests import cases, judge
from tests.precisions.half.support import convert


@pytest.mark.parametrize(("precision", "least_db"), [("fp16", 40), ("bf16", 25)])
@pytest.mark.parametrize("name", cases.names("half_"))
def test_case(name, precision, least_db, tmp_path):
    folder = cases.write_case(name, tmp_path)
    original = onnx.load(folder / "model.onnx")
    result = convert(original, precision)
    onnx.save(to_proto(result.model), tmp_path / "out.onnx")
    scores = judge.judge(folder / "model.onnx", tmp_path / "out.onnx", folder / "data")
    assert "error" not in scores
    assert scores["integers_equal"] and not scores["missing_on_cuda"]
    if precision == "fp16" or judge.op_counts(original)["MatMul"]:
        assert scores["heavy_nodes_16bit"] > 0
    if judge.op_counts(original)["QuantizeLinear"] and int8_products_saturate():
        # The judge's reference then runs an integer kernel that is itself 22 dB off.
        plain = [judge.session(x.SerializeToString(), optimise=False) for x in (
            original, judge.emulate(judge.with_types(to_proto(result.model)))
        )]  # fmt: skip
        scores = judge.accuracy(*plain, cases.build_case(name)[1])
    assert scores["sqnr_db"] >= least_db


@pytest.mark.parametrize("name", cases.names("half_"))
def test_converting_an_output_again_changes_nothing(name):
    once = to_proto(convert(cases.build_case(name)[0]).model)
    twice = convert(once)
    assert not twice.recipe.plan.changes_model
    assert judge.op_counts(to_proto(twice.model)) == judge.op_counts(once)
