"""All use of ONNX Runtime."""

from lpconvert.runtime.library import installation_notes, installed_release
from lpconvert.runtime.loading import Runtime
from lpconvert.runtime.session import Session
from lpconvert.runtime.single_ops import cast_array, int8_products_saturate, run_node

__all__ = [
    "Runtime",
    "Session",
    "cast_array",
    "installation_notes",
    "installed_release",
    "int8_products_saturate",
    "run_node",
]
