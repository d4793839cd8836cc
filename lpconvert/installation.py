"""What is wrong with the way ONNX Runtime is installed, and how to repair it.

Its builds are distributions of their own that all write the folder `onnxruntime`. pip lets one
overwrite another, and uninstalling either then deletes the files of both.
"""

import sys
from importlib import metadata
from pathlib import Path

from lpconvert.errors import brief

OLDEST_RUNTIME = 22
"""The x of 1.x, as in pyproject.toml. An installation without dependencies can have an older."""
_OWN_FILE = "onnxruntime/__init__.py"


def runtime_builds() -> dict[str, str]:
    """The versions of the distributions that claim the folder, in the first place that has any."""
    for folder in map(Path, sys.path):
        found = (metadata.PathDistribution(x) for x in sorted(folder.glob("o*.dist-info")))
        claims = (x for x in found if f"\n{_OWN_FILE}," in f"\n{x.read_text('RECORD')}")
        if builds := {x.name: x.version for x in claims}:
            return builds
    return {}


def why_unusable(error: Exception) -> str:
    """For an import that failed."""
    builds = runtime_builds()
    if not builds and isinstance(error, ModuleNotFoundError | AttributeError):
        return "ONNX Runtime is not installed. Run: pip install onnxruntime"
    if not builds:
        return f"ONNX Runtime cannot be imported: {brief(error)}"
    return (
        f"{_listed(builds)} cannot be imported ({brief(error).rstrip('.')}). Builds of ONNX "
        f"Runtime share their files, so adding or removing one breaks another. {_repair(builds)}"
    )


def overwritten_notes(running: str) -> list[str]:
    builds = runtime_builds()
    if len(builds) < 2:
        return []
    return [
        f"{_listed(builds)} are installed together, and overwrite each other's files. What runs "
        f"is {running}. {_repair(builds)}"
    ]


def _listed(builds: dict[str, str]) -> str:
    return " and ".join(f"{name} {version}" for name, version in builds.items())


def _repair(builds: dict[str, str]) -> str:
    choices = " or ".join(f"`pip install {name}=={version}`" for name, version in builds.items())
    return f"To repair it, run `pip uninstall -y {' '.join(builds)}`, then {choices}."
