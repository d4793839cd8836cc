"""A model that draws random numbers is searched only for a budget that it meets itself."""

import numpy as np
import pytest

import lpconvert
from tests.cli.project import WIDTH, feeds, save
from tests.helpers import parse


@pytest.mark.parametrize(("scale", "is_in_reach"), [(1.0, False), (1e-5, True)])
def test_no_search_for_a_budget_that_the_original_misses(tmp_path, scale, is_in_reach):
    text = f"""g(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
        h = MatMul(x, w) noise = RandomNormalLike<scale={scale:f}>(h) y = Add(h, noise) }}"""
    weight = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
    report = lpconvert.to_fp16(save(parse(text, w=weight), tmp_path / "model.onnx"), calib=feeds())
    assert report.passed is is_in_reach and (report.search is not None) == is_in_reach
    assert any(x.startswith("No search ran") for x in report.warnings) != is_in_reach
    assert any("draws random numbers" in x for x in report.warnings)
