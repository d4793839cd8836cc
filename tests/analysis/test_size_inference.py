"""Every size that is inferred is the one that a run gives."""

import math

import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpconvert.analysis import size_algebra as algebra
from lpconvert.analysis.size_inference import Sizes
from lpconvert.model_io import load_model
from lpconvert.passes.prepare import prepare
from lpconvert.runtime import Runtime
from tests.passes.fusion.exports.feeds import EXPORTS, make_feed

_LENGTHS = {"a": 2, "b": 3, "c": 5}


def _value(size):
    factor, unknowns = algebra.factors(size)
    return factor * math.prod(
        sum(map(_value, x.terms)) if isinstance(x, algebra.Sum) else _LENGTHS[x]
        for x in unknowns.elements()
    )


def _combined(children):
    pairs = st.tuples(children, children)
    sums = pairs.map(lambda x: (algebra.total([x[0][0], x[1][0]]), x[0][1] + x[1][1]))
    return sums | pairs.map(lambda x: (algebra.product([x[0][0], x[1][0]]), x[0][1] * x[1][1]))


_leaves = st.integers(-3, 4).map(lambda x: (x, x))
_leaves |= st.sampled_from([(algebra.unknown(x), y) for x, y in _LENGTHS.items()])
_sizes = st.recursive(_leaves, _combined, max_leaves=6)


@given(_sizes, _sizes)
def test_the_algebra_agrees_with_numbers(left, right):
    assert _value(left[0]) == left[1]
    assert not algebra.is_length(left[0]) or left[1] >= 0
    if right[0] != 0:
        assert algebra.quotient(algebra.product([left[0], right[0]]), right[0]) == left[0]


@pytest.mark.parametrize(
    "name", ["optimum_llama", "optimum_t5_decoder", "tf2onnx_keras2", "torchscript_decoder"]
)
def test_equal_sizes_are_equal_in_a_run(name):
    prepare(model := load_model(EXPORTS[name]).model)
    sizes, values = Sizes(model), [x for node in model.graph for x in node.outputs if x.name]
    inferred = {x.name: shape for x in values if (shape := sizes.of(x)) is not None}
    assert len(inferred) > 0.95 * len(values)
    model.graph.outputs.extend(x for x in values if not x.is_graph_output())
    for value in model.graph.outputs:
        value.shape = (
            ir.Shape([None] * len(inferred[value.name])) if value.name in inferred else None
        )
    results, seen = Runtime().open(model, optimise=False).run(make_feed(name, 3, 5, 4)), {}
    for value_name, shape in inferred.items():
        for size, actual in zip(shape, results[value_name].shape, strict=True):
            assert actual == (size if isinstance(size, int) else seen.setdefault(size, actual))
