"""The int8 recipe: plan, smooth, calibrate, round, and prove that the integer kernels run."""

from lpconvert.recipes.int8.recipe import Int8Recipe, check_int8_settings

__all__ = ["Int8Recipe", "check_int8_settings"]
