"""Apply a conversion's rules to a small model, and check that every output is as it was."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from lpconvert.graph.inference import check_valid, infer_types
from lpconvert.passes.fusion import apply_rules, rules_for
from lpconvert.plan import Precision
from lpconvert.runtime import Runtime
from lpconvert.target import choose_target
from tests.helpers import op_counts, sqnr_db


class Fused(NamedTuple):
    model: ir.Model
    ops: Counter
    reasons: list[tuple[str, str]]


def fused(
    model, *feeds, target="cuda", precision=Precision.FP16, runtime_ops=True, excluded=(), only=()
):
    """Each feed gives an input as an array, or as the shape of random numbers."""
    rules = rules_for(precision, choose_target(target, precision, runtime_ops))
    rules = [rule for rule in rules if rule.kind in only or not only]
    copy, rng = model.clone(), np.random.default_rng(0)
    fusions = apply_rules(copy, rules, lambda node: node.name in excluded)
    infer_types(copy)
    check_valid(copy)
    sessions = [Runtime().open(x, threads=1) for x in (model, copy) if feeds and fusions]
    for feed in feeds if fusions else ():
        arrays = {
            name: np.float32(rng.normal(1, 2, x)) if isinstance(x, tuple) else x
            for name, x in feed.items()
        }
        expected, actual = (session.run(arrays) for session in sessions)
        assert list(expected) == list(actual)
        assert min(sqnr_db(expected[name], actual[name]) for name in expected) > 100
    return Fused(copy, op_counts(copy), [(x.kind, x.reason) for x in fusions])
