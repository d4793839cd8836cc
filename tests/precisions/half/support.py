"""Convert a small graph, and check on the way what must hold for every conversion."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from lpconvert.cluster import SerialExecutor
from lpconvert.graph.serde import from_proto, to_proto
from lpconvert.graph.walk import all_nodes, all_values
from lpconvert.passes.emulate_half import emulate_half
from lpconvert.passes.inner_values import fused_nodes, with_inner_values
from lpconvert.passes.prepare import prepare
from lpconvert.plan import Precision
from lpconvert.precisions.base import Context
from lpconvert.precisions.half.recipe import HalfRecipe, half_recipe
from lpconvert.runtime import Runtime
from lpconvert.samples import open_samples
from lpconvert.settings.config import resolve_config
from lpconvert.settings.options import SampleOptions
from lpconvert.target import choose_target
from tests.helpers import parse, run, sqnr_db

FP32, FP16, BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def normal(*shape, std=1.0, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, std, shape).astype(np.float32)


X = normal(4, 8)
WEIGHTS = {name: normal(8, 8, std=0.35, seed=seed) for seed, name in enumerate("WVU", 1)}


def graph(body, inputs="float[4, 8] x", outputs="float[4, 8] y", opset=17, domains=(), **constants):
    """A ModelProto that may use the 8 by 8 weights W, V and U."""
    text = f"g ({inputs}) => ({outputs}) {{ {body} }}"
    return parse(text, opset, domains, **WEIGHTS | constants)


@functools.cache
def default_config(precision):
    """Reading it takes longer than converting a small graph."""
    return resolve_config(precision, {})


def recipe_for(proto, precision="fp16", samples=None, probes=None, **options):
    model = from_proto(onnx.ModelProto.FromString(proto.SerializeToString()))
    prepare(model)
    data = (feeds and open_samples(feeds, model, SampleOptions()) for feeds in (samples, probes))
    config = resolve_config(precision, options) if options else default_config(precision)
    half = Precision(precision)
    target = choose_target(config.settings.target, half)
    context = Context(config.policy, target, Runtime(), SerialExecutor(), *data)
    return half_recipe(model, half, context, keep_io_types=config.settings.keep_io_types)


@dataclass
class Converted:
    recipe: HalfRecipe
    model: ir.Model

    @property
    def lowered(self):
        return {name for name, x in self.recipe.plan.decisions.items() if x.is_lowered}

    @property
    def casts(self):
        return sum(node.op_type == "Cast" for node in all_nodes(self.model.graph))

    def reasons(self, *names):
        return [str(self.recipe.plan[name].reason) for name in names]

    def value(self, name):
        return next(value for value in all_values(self.model.graph) if value.name == name)

    def run(self, **feed):
        opened = with_inner_values(self.model, fused_nodes(self.model, FP16, BF16))
        return Runtime().open(emulate_half(opened.model), optimise=False).run(feed)

    def sqnr(self, **feed):
        """Of the worst output, with real rounding."""
        expected, actual = run(self.recipe.model, **feed), self.run(**feed)
        return min(sqnr_db(expected[name], actual[name]) for name in expected)


def lowered(recipe, plan):
    model = recipe.lower(plan)
    onnx.checker.check_model(to_proto(model), full_check=True)
    casts = Counter(
        (node.inputs[0], node.outputs[0].dtype, node.graph)
        for node in all_nodes(model.graph)
        if node.op_type == "Cast" and node.name not in plan.decisions
    )
    assert max(casts.values(), default=1) == 1
    return Converted(recipe, model)


def convert(proto, precision="fp16", **options):
    recipe = recipe_for(proto, precision, **options)
    return lowered(recipe, recipe.plan)
