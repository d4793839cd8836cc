"""Convert ONNX models to fp16, bf16, int8, fp8 or int4, and show that they still compute the same.

The names in `__all__` are the public API. Submodules are internal and may change.
"""

from typing import TYPE_CHECKING, Any

from lpconvert.errors import LpconvertError
from lpconvert.results import Report, RunReport
from lpconvert.version import __version__

if TYPE_CHECKING:
    from lpconvert.api import (
        calibrate_model,
        compare_models,
        fuse_model,
        inspect_model,
        run_jobs,
        to_bf16,
        to_fp8,
        to_fp16,
        to_int4,
        to_int8,
    )

__all__ = [
    "LpconvertError",
    "Report",
    "RunReport",
    "__version__",
    "calibrate_model",
    "compare_models",
    "fuse_model",
    "inspect_model",
    "run_jobs",
    "to_bf16",
    "to_fp8",
    "to_fp16",
    "to_int4",
    "to_int8",
]


def __getattr__(name: str) -> Any:
    """Load onnx on first use, so that `lpconvert --help` does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module 'lpconvert' has no attribute '{name}'")
    from lpconvert import api

    return getattr(api, name)
