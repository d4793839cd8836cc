"""An old complaint of onnx's checker never hides a new one."""

import itertools

import numpy as np
import pytest

from lpconvert.errors import ModelError
from lpconvert.graph.checker import complaints
from lpconvert.graph.inference import check_valid, drop_inferable_types, infer_types
from lpconvert.graph.serde import from_proto, to_proto
from tests.helpers import parse

STFT = "STFT(x, step, w)"
OLD = {
    "norm": "a = SimplifiedLayerNormalization(x, w)",
    "signal": f"a = {STFT}",
    "in a body": f"""a = If(flag) <then_branch = t() => (float[] p) {{ p = {STFT} }},
        else_branch = e() => (float[] q) {{ q = SimplifiedLayerNormalization(x, w) }}>""",
}
NEW = {
    "types": "h = Cast<to = 10>(a) y = Add(a, h)",
    "shapes": "y = MatMul(x, x)",
    "attribute": "y = Relu<slope = 1>(a)",
    "op": "y = Unheard(a)",
    "order": "y = Relu(later) later = Neg(a)",
}


def model(body):
    text = f"g(float[1, 8] x, bool flag) => (float[] y) {{ {body} }}"
    typed = from_proto(parse(text, w=np.ones(8), step=4))
    infer_types(typed)
    return typed


@pytest.mark.parametrize(("old", "new"), list(itertools.product(OLD, NEW)))
def test_a_new_complaint_is_found_behind_an_old_one(old, new):
    original = model(f"{OLD[old]} y = Relu(a)")
    tolerated = complaints(original)
    assert {x.op for x in tolerated} & {"STFT", "SimplifiedLayerNormalization"}
    check_valid(model(f"{OLD[old]} renamed = Neg(a) y = Relu(renamed)"), tolerated)
    with pytest.raises(ModelError, match="y"):
        check_valid(model(f"{OLD[old]} {NEW[new]}"), tolerated)


def test_a_new_complaint_is_found_on_the_same_node():
    tolerated = complaints(model(f"y = {STFT}"))
    with pytest.raises(ModelError, match="Input 2 cannot be of type float16"):
        check_valid(model("h = Cast<to = 10>(w) y = STFT(x, step, h)"), tolerated)


def test_only_types_that_inference_gives_again_are_dropped():
    proto = to_proto(model("n = Neg(x) a = SimplifiedLayerNormalization(n, w) y = Relu(a)"))
    drop_inferable_types(proto)
    assert [info.name for info in proto.graph.value_info] == ["a"]
