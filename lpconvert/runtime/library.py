"""The only importer of onnxruntime."""

import contextlib
import functools
import io
import os
from types import ModuleType

from lpconvert.errors import ConfigError
from lpconvert.installation import OLDEST_RUNTIME, overwritten_notes, why_unusable

FATAL_ONLY = 4


@functools.cache
def ort() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when the library loads
    try:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # a folder that was emptied imports, without this
    except (ImportError, AttributeError) as error:
        raise ConfigError(why_unusable(error)) from error
    if _release_of(onnxruntime) < OLDEST_RUNTIME:
        raise ConfigError(
            f"lpconvert needs ONNX Runtime 1.{OLDEST_RUNTIME} or newer, and "
            f"{_name_of(onnxruntime)} is installed. Upgrade it."
        )
    onnxruntime.set_default_logger_severity(FATAL_ONLY)
    return onnxruntime


def _release_of(package: ModuleType) -> int:
    return int(package.__version__.split(".")[1])


def _name_of(package: ModuleType) -> str:
    return f"{getattr(package, 'package_name', '') or 'onnxruntime'} {package.__version__}"


def installed_release() -> int:
    """The x of ONNX Runtime 1.x."""
    return _release_of(ort())


def build_name() -> str:
    return _name_of(ort())


def installation_notes() -> list[str]:
    return overwritten_notes(build_name())


@functools.cache
def find_cuda() -> None:
    """CUDA and cuDNN from pip lie where the system's loader does not look."""
    with unprinted():  # it prints what it misses
        ort().preload_dlls()


def unprinted() -> contextlib.AbstractContextManager[object]:
    """Nothing but the report may reach the output of --json."""
    return contextlib.redirect_stdout(io.StringIO())
