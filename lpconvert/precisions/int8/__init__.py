"""The int8 recipe: plan, smooth, calibrate, round, and prove that the integer kernels run."""

import onnx_ir as ir

from lpconvert.precisions.base import Context, Recipe
from lpconvert.precisions.int8.recipe import Int8Recipe
from lpconvert.precisions.int8.scales_file import Scales
from lpconvert.precisions.int8.with_fp16 import WithHalfRemainder


def int8_recipe(model: ir.Model, context: Context, saved: Scales | None) -> Recipe:
    recipe = Int8Recipe(model, context, saved)
    is_tensorrt = context.policy.settings.target == "tensorrt"
    return WithHalfRemainder(recipe, context) if is_tensorrt else recipe
