"""The versions that a result depends on."""

__version__ = "0.1.0"

ENGINE_BUILDER = "tensorrt-rtx-cu13-bindings"


def versions() -> dict[str, str]:
    import platform

    found = {"lpconvert": __version__, "python": platform.python_version()}
    for package in ("onnx", "onnx-ir", "onnxruntime", "numpy", ENGINE_BUILDER):
        if version := _of_runtime() if package == "onnxruntime" else _of_distribution(package):
            found[package] = version
    return found


def _of_distribution(name: str) -> str | None:
    from importlib import metadata  # slow to load, and `--help` needs only `__version__`

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _of_runtime() -> str | None:
    """Of the files that an import finds, which any of several distributions may have written."""
    import re
    from importlib.util import find_spec
    from pathlib import Path

    spec = find_spec("onnxruntime")
    text = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    return next(iter(re.findall(r'^__version__ = "(.+)"', text, re.MULTILINE)), None)
