"""Probes speak for what the samples never reached, and for nothing else."""

import numpy as np
import pytest

from tests.precisions.half.support import X, convert, graph, normal

CONSTANTS = {"G": normal(8, 8, std=1e3), "S": normal(8, 8, std=1e-3), "zero": 0.0}
ON, OFF = ({"x": X, "flag": np.array(flag)} for flag in (True, False))
OVERFLOW = "g = MatMul(x, G) gg = MatMul(g, G)"


def branching(otherwise, tail="y = MatMul(c, V)"):
    body = f"""c = If(flag) <
        then_branch = t () => (float[4, 8] usual) {{ usual = MatMul(x, W) }},
        else_branch = e () => (float[4, 8] rare) {{ {otherwise} }}> {tail}"""
    return graph(body, "float[4, 8] x, bool flag", **CONSTANTS)


def test_a_branch_that_no_sample_took_is_protected():
    model = branching(f"{OVERFLOW} s = MatMul(gg, S) rare = MatMul(s, S)")
    result = convert(model, samples=[ON], probes=[ON, OFF])
    assert result.reasons("usual", "gg", "y") == ["allow", "overflow", "allow"]
    assert "synthetic probes" in result.recipe.plan["gg"].detail
    assert result.sqnr(**OFF) > 50
    assert not result.recipe.notes


def test_so_is_what_that_branch_feeds():
    model = branching("rare = MatMul(x, G)", "big = MatMul(c, G) y = MatMul(big, S)")
    quiet = ON | {"x": X / 1e3}
    result = convert(model, samples=[quiet], probes=[quiet, OFF])
    assert result.reasons("rare", "big") == ["allow", "overflow"]
    assert result.sqnr(**OFF) > 50


def test_a_loop_that_never_ran_is_protected():
    body = f"""y = Loop(trips, "", x) <
        body = b (int64 i, bool go, float[4, 8] state) => (bool on, float[4, 8] new) {{
        on = Identity(go) {OVERFLOW} new = MatMul(gg, S) }}>"""
    model = graph(body, "float[4, 8] x, int64 trips", **CONSTANTS)
    never, once = ({"x": X, "trips": np.array(trips)} for trips in (0, 1))
    assert convert(model, samples=[never], probes=[once]).sqnr(**once) > 50


def test_so_are_the_layers_of_an_input_that_was_always_zero():
    body = f"{OVERFLOW} s = MatMul(gg, S) a = MatMul(other, W) y = Add(a, s)"
    model = graph(body, "float[4, 8] x, float[4, 8] other", **CONSTANTS)
    feed = {"x": X, "other": X}
    result = convert(model, samples=[feed | {"x": X * 0}], probes=[feed])
    assert result.reasons("gg", "a") == ["overflow", "allow"]
    assert result.sqnr(**feed) > 50


def test_probes_do_not_overrule_samples_on_what_both_reached():
    model = branching("rare = MatMul(x, U)", f"{OVERFLOW} y = Add(c, gg)")
    result = convert(model, samples=[ON | {"x": X / 1e3}], probes=[ON, OFF])
    assert result.reasons("g", "gg") == ["allow", "allow"]


@pytest.mark.parametrize("probes", [None, [ON]])
def test_a_layer_that_nothing_reached_is_named(probes):
    (note,) = convert(branching("rare = MatMul(x, U)"), samples=[ON], probes=probes).recipe.notes
    assert note.startswith("No sample or probe showed the values of rare (MatMul),")
