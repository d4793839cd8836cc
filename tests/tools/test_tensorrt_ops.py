"""What TensorRT builds in fp32 it builds after conversion. ALL_OPERATORS=1 tries every test."""

import os
import random

import onnx
import pytest

import lpconvert
from lpconvert.engines import builder_name
from lpconvert.target import load_target
from tools.more_instances import more_instances
from tools.operator_tests import operator_tests, refusal
from tools.tensorrt_ops import derive

pytestmark = pytest.mark.skipif(builder_name() is None, reason="needs the tensorrt extra")

SHARE = 20
# One for each way in which a conversion has to give way to TensorRT.
AWKWARD = {
    *("test_hardswish", "test_gridsample", "test_tensorscatter", "test_convtranspose"),
    *(
        "gru_after_product/constants",
        "LSTM_with_lens",
        "scan_total",
        "test_linear_attention_delta_expanded/constants",
    ),
}


@pytest.fixture(scope="module")
def instances():
    return {x.name: x for x in (*operator_tests(), *more_instances())}


def refusals(instance, folder):
    source, output, seen = folder / "model.onnx", folder / "converted.onnx", set()
    onnx.save(instance.model, source)
    for convert in (lpconvert.to_fp16, lpconvert.to_bf16):
        for preset in ({}, {"config": "aggressive"}):
            output.unlink(missing_ok=True)
            convert(source, target="tensorrt", output=output, verify=False, engine=False, **preset)
            model = onnx.load(output)
            if (graph := model.graph.SerializeToString()) not in seen:
                seen.add(graph)
                if (why := refusal(model, instance.feed)) is not None:
                    yield instance.name, convert.__name__, preset, why


def test_what_builds_in_fp32_builds_after_conversion(instances, tmp_path):
    share = len(instances) if os.environ.get("ALL_OPERATORS") else SHARE
    names = sorted({*AWKWARD, *random.Random(0).sample(sorted(instances), share)})
    built = [x for x in map(instances.get, names) if refusal(x.model, x.feed) is None]
    assert {x.name for x in built} >= AWKWARD and len(built) > len(names) / 3
    assert [found for x in built for found in refusals(x, tmp_path)] == []


def test_the_table_is_what_building_gives(instances):
    names = "test_relu", "test_hardswish", "test_gridsample", "RNN_with_h", "RNN_with_lens"
    table, target = derive(instances[name] for name in (*names, "nonzero")), load_target("tensorrt")
    rows = "GridSample", "HardSwish", "RNN", "RNN with sequence_lens", "Relu"
    assert table.built_ops == {row: target.built_ops[row] for row in rows}
    assert table.one_float_type == target.one_float_type
