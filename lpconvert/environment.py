"""The versions that a result depends on."""

import platform
from importlib import metadata

from lpconvert.version import __version__

_PACKAGES = ("onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy")


def versions() -> dict[str, str]:
    found = {"lpconvert": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package.removesuffix("-gpu")] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found
