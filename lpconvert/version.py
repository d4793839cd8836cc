"""The versions that a result depends on."""

__version__ = "0.1.0"

_PACKAGES = ("onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy")
ENGINE_BUILDER = "tensorrt-rtx-cu13-bindings"


def versions() -> dict[str, str]:
    import platform
    from importlib import metadata  # slow to load, and `--help` needs only the line above

    found = {"lpconvert": __version__, "python": platform.python_version()}
    for package in (*_PACKAGES, ENGINE_BUILDER):
        try:
            found[package.removesuffix("-gpu")] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found
