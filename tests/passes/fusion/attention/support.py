"""Apply the attention rules alone, and hold the result to the original."""

import numpy as np

from lpconvert.graph.inference import check_valid, infer_types
from lpconvert.passes.fusion import apply_rules, rules_for
from lpconvert.passes.raise_opset import raise_opset
from lpconvert.plan import Precision
from lpconvert.runtime import Runtime
from lpconvert.target import choose_target

KINDS = ("rotary", "packed_attention", "grouped_attention", "attention", "attention_mask")
LOWEST = float(np.finfo(np.float32).min)


def fuse(model, target="cuda", excluded=(), opset=0):
    """The fused copy, and each match's kind and reason."""
    rules = rules_for(Precision.FP32, choose_target(target, Precision.FP32, runtime_ops=True))
    fused = raise_opset(model, opset).clone()
    rules = [rule for rule in rules if rule.kind in KINDS]
    fusions = apply_rules(fused, rules, lambda node: node.name in excluded)
    infer_types(fused)
    check_valid(fused)
    return fused, [(fusion.kind, fusion.reason) for fusion in fusions]


def assert_same(model, fused, feeds):
    before, after = (Runtime().open(x, threads=1, optimise=False) for x in (model, fused))
    for feed in feeds:
        expected, actual = before.run(feed), after.run(feed)
        for name, array in expected.items():
            np.testing.assert_allclose(actual[name], array, atol=3e-5, strict=True, err_msg=name)
